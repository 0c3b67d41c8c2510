"""Under autocast, the frozen weights are cast once, and a cast is never stale."""

import copy
import gc
import pickle

import pytest
import torch
from models import compute_relative_error, create_images, create_vit, randomize_trainable_parameters
from operators import OperatorTrace
from variants import VARIANTS

import hyperpeft
from hyperpeft.core import autocast


def create_model():
    return randomize_trainable_parameters(hyperpeft.inject(create_vit()))


def run_autocast(model, images=None):
    with torch.autocast("cpu"):
        return model(create_images() if images is None else images)


def get_casts(parameter):
    return list(autocast._CASTS.get(parameter.untyped_storage(), {}).values())


@pytest.mark.parametrize("use_lean", [False, True])
def test_second_step_casts_no_frozen_weight(use_lean):
    model = hyperpeft.lean(create_model().train()) if use_lean else create_model().train()
    original = copy.deepcopy(model.state_dict())
    shape = model.blocks[0].mlp.fc1.weight.shape
    cast_counts = []
    for _ in range(2):
        with OperatorTrace() as trace:
            run_autocast(model).sum().backward()
        inputs = [
            args[0] for operator, args, *_ in trace.calls if operator is torch.ops.aten._to_copy.default
        ]
        cast_counts.append(sum(tensor.shape == shape for tensor in inputs))
    assert cast_counts == [len(model.blocks), 0]
    torch.testing.assert_close(model.state_dict(), original, rtol=0, atol=0)


@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_cached_casts_give_the_outputs_of_autocast(variant):
    model, images = VARIANTS[variant].build(), VARIANTS[variant].create_images()
    expected = run_autocast(model.requires_grad_(False), images)  # The flag affects the choice of kernels.
    actual = run_autocast(hyperpeft.inject(model, adapter="token"), images)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.mul_(3),
        lambda weight: weight.data[2, 3].fill_(50),
        lambda weight: weight.numpy().fill(0.5),
        lambda weight: setattr(weight, "data", weight * 3),
    ],
    ids=["in place", "one element through data", "numpy", "assignment"],
)
def test_any_write_to_a_frozen_weight_takes_effect(write):
    model, reference = create_model(), create_model()
    reference.load_state_dict(model.state_dict())
    before = run_autocast(model)
    for each in (model, reference):
        write(each.blocks[0].mlp.fc1.weight)
    assert torch.equal(run_autocast(model), run_autocast(reference))
    assert not torch.equal(run_autocast(model), before)


def test_write_through_an_earlier_numpy_view_takes_effect():
    model = create_model()
    values = model.blocks[0].mlp.fc1.weight.numpy()
    before = run_autocast(model)
    values *= 3
    assert not torch.equal(run_autocast(model), before)


def test_unfrozen_weight_gets_a_gradient_after_it_was_cached():
    model = create_model().train()
    run_autocast(model)
    weight = model.blocks[0].mlp.fc1.weight.requires_grad_(True)
    [actual] = torch.autograd.grad(run_autocast(model).sum(), weight)
    [expected] = torch.autograd.grad(model(create_images()).sum(), weight)
    assert compute_relative_error(actual, expected) < 0.1


def test_cast_survives_an_access_that_writes_nothing():
    """A captured CUDA graph reads the cast at a fixed address."""
    model = create_model()
    with torch.inference_mode():
        run_autocast(model)
    [cast] = get_casts(weight := model.blocks[0].mlp.fc1.weight)
    weight.data_ptr()
    run_autocast(model.train()).sum().backward()
    assert get_casts(weight)[0] is cast


def test_casts_are_not_pickled_and_are_freed():
    gc.collect()
    model, initial_count = create_model(), len(autocast._CASTS)
    size = len(pickle.dumps(model))
    run_autocast(model)
    assert len(autocast._CASTS) > initial_count
    assert len(pickle.dumps(model)) == size
    hyperpeft.remove(model)
    assert len(autocast._CASTS) == initial_count


def test_shared_memory_weights_are_cast_by_autocast():
    model = create_model()
    expected = run_autocast(model)
    assert torch.equal(run_autocast(model.share_memory()), expected)
