"""`ConsistencyLoss` against a literal implementation, its memory limit and its errors."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hyperpeft import ConsistencyLoss


@given(st.lists(st.lists(st.integers(-1, 5), min_size=1, unique=True), min_size=1, max_size=6))
def test_loss_and_gradient_equal_a_loop_over_the_samples(index_batches):
    consistency, previous = ConsistencyLoss(6, 3, weight=0.5), {}
    for indices in index_batches:
        outputs = torch.randn(len(indices), 3, requires_grad=True)
        expected = 0 * outputs.sum()
        for index, row in zip(indices, outputs, strict=True):
            if index in previous:
                expected = expected + 0.5 * (row - previous[index]).square().sum() / len(indices)
            if index >= 0:
                previous[index] = row.detach()
        actual = consistency(outputs, torch.tensor(indices))
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(*(torch.autograd.grad(loss, outputs) for loss in (actual, expected)))


def test_evaluation_mode_has_no_loss_and_stores_nothing():
    consistency, indices = ConsistencyLoss(2, 3), torch.arange(2)
    consistency(torch.zeros(2, 3), indices)
    assert consistency.eval()(torch.ones(2, 3), indices) == 0
    assert consistency.train()(torch.zeros(2, 3), indices) == 0


def test_state_dict_restores_the_previous_outputs():
    first, second, indices = ConsistencyLoss(2, 3, 1), ConsistencyLoss(2, 3, 1), torch.arange(2)
    first(torch.zeros(2, 3), indices)
    second.load_state_dict(first.state_dict())
    assert second(torch.ones(2, 3), indices) == 3


def test_overflow_in_float16_does_not_affect_the_next_call():
    consistency, indices = ConsistencyLoss(1, 3, 1), torch.arange(1)
    consistency(torch.tensor([[torch.inf, torch.nan, 0]], dtype=torch.float16), indices)
    assert consistency(torch.full((1, 3), 300, dtype=torch.float16), indices) == 90_000


def test_large_dataset_stays_within_the_default_limit():
    with torch.device("meta"):
        consistency = ConsistencyLoss(1_281_167, 1000)
    assert 0 < sum(buffer.nbytes for buffer in consistency.buffers()) <= 64 * 2**20


def test_beyond_the_limit_the_samples_cover_all_outputs_together():
    consistency, indices = ConsistencyLoss(4, 7, max_bytes=5 * 2 * 4), torch.arange(4)
    consistency(torch.zeros(4, 7), indices)
    outputs = torch.ones(4, 7, requires_grad=True)
    consistency(outputs, indices).backward()
    assert (outputs.grad != 0).sum(1).tolist() == [2] * 4
    assert outputs.grad.any(0).all()


@pytest.mark.parametrize(
    ("outputs", "indices", "error", "message"),
    [
        (torch.ones(2, 4), torch.arange(2), ValueError, r"outputs must be \[batch, 3\], got \[2, 4\]"),
        (torch.ones(2, 3), torch.arange(3), ValueError, r"indices must be .* shape \[2\]"),
        (torch.ones(2, 3), torch.ones(2), ValueError, "got torch.float32"),
        (torch.ones(2, 3), [0, 1], TypeError, "indices must be a tensor, got list"),
        (torch.ones(2, 3), torch.tensor([0, 5]), IndexError, "index 5 .* sample_count=5"),
        (torch.ones(2, 3), torch.tensor([0, -2]), IndexError, "index -2"),
        (torch.ones(2, 3, device="meta"), torch.arange(2), ValueError, r"\.to\(device\)"),
    ],
)
def test_invalid_input_is_rejected_and_nothing_is_stored(outputs, indices, error, message):
    consistency = ConsistencyLoss(5, 3)
    with pytest.raises(error, match=message):
        consistency(outputs, indices)
    assert consistency.previous_outputs.isnan().all()


@pytest.mark.parametrize("argument", [{"sample_count": 0}, {"weight": -1}, {"max_bytes": 23}], ids=str)
def test_invalid_argument_is_named(argument):
    with pytest.raises(ValueError, match=f"{next(iter(argument))} must be at least"):
        ConsistencyLoss(**{"sample_count": 5, "output_count": 3} | argument)
