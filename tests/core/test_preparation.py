"""The weights of all sites are prepared together, once for each forward pass."""

import pytest
import torch
from models import KINDS, concatenate_gradients, create_images, create_vit, randomize_trainable_parameters
from operators import OperatorTrace

import hyperpeft


def create_model(kind, **kwargs):
    model = hyperpeft.inject(create_vit(global_pool="avg", **kwargs), adapter=kind, dropout=0.0)
    return randomize_trainable_parameters(model).train()


@pytest.mark.parametrize(("kind", "max_count"), [("hyper", 120), ("token", 70), ("arc", 55)])
def test_operator_count_for_each_block_is_bounded(kind, max_count):
    """The count includes a copy of each gradient, which autograd makes because the trace refers to it."""
    counts = []
    for depth in (2, 3):
        model = create_model(kind, depth=depth)
        with OperatorTrace() as trace:
            model(create_images()).sum().backward()
        counts.append(trace.count_operators())
    assert counts[1] - counts[0] <= max_count


@pytest.mark.parametrize("kind", KINDS)
def test_stacked_weights_give_the_gradients_of_separate_ones(kind):
    model = create_model(kind)
    hyperpeft.summary(model).sites[2].adapter.requires_grad_(False)
    model(create_images()).square().sum().backward()
    actual = concatenate_gradients(model)
    model.zero_grad()
    for site in hyperpeft.summary(model).sites:  # An adapter with a hook prepares its own weights.
        site.adapter.register_forward_hook(lambda *args: None)
    model(create_images()).square().sum().backward()
    torch.testing.assert_close(actual, concatenate_gradients(model), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_write_through_data_takes_effect_in_the_next_pass(kind):
    model = create_model(kind)
    before = model(create_images())
    for parameter in hyperpeft.summary(model).sites[0].adapter.parameters():
        parameter.data.mul_(2)
    assert not torch.allclose(model(create_images()), before)


def test_two_forward_passes_have_separate_backward_passes():
    model = create_model("hyper")
    first, second = model(create_images()).sum(), model(create_images()).sum()
    first.backward()
    expected = 2 * concatenate_gradients(model)
    second.backward()
    torch.testing.assert_close(concatenate_gradients(model), expected)
