"""Shared parameters under pruning and torch.fx, and subclasses of ARCAdapter."""

import pytest
import timm
import torch
from models import KINDS, create_images, create_swin, create_vit, randomize_trainable_parameters
from storage.helpers import assert_load_refused, assert_round_trip
from torch import nn
from torchvision.models.feature_extraction import create_feature_extractor
from variants import VARIANTS

import hyperpeft


def prune_with_timm(model):
    model.prune_intermediate_layers([0])


def delete_last_stage(model):
    del model.layers[1]
    model.norm, model.head = nn.Identity(), nn.Identity()


@pytest.mark.parametrize("prune", [prune_with_timm, delete_last_stage])
def test_pruned_stage_leaves_no_unused_trainable_parameter(prune, tmp_path):
    model, base_model = (
        randomize_trainable_parameters(hyperpeft.inject(create_swin(), adapter="arc")),
        create_swin(),
    )
    prune(model)
    prune(base_model)
    model(create_images()).square().sum().backward()
    assert [
        key
        for key, parameter in model.named_parameters()
        if parameter.requires_grad and parameter.grad is None
    ] == []
    assert_round_trip(model, base_model, tmp_path / "adapter")
    assert_load_refused(tmp_path / "adapter", "also has backbone.layers.1", create_swin())


def test_restored_stage_trains_its_projections_again():
    model = hyperpeft.inject(create_swin(), adapter="arc")
    expected = {parameter for parameter in model.parameters() if parameter.requires_grad}
    stages, model.layers = model.layers, model.layers[:1]
    assert sum(parameter.requires_grad for key, parameter in model.named_parameters() if "shared" in key) == 2
    with hyperpeft.activate(model, None):
        model.layers = stages
    assert {parameter for parameter in model.parameters() if parameter.requires_grad} == expected


def test_adapters_are_renumbered_after_a_block_is_deleted(tmp_path):
    model, base_model = (
        randomize_trainable_parameters(hyperpeft.inject(create_vit(), blocks=[0, 2])),
        create_vit(),
    )
    del model.blocks[1], base_model.blocks[1]
    assert_round_trip(model, base_model, tmp_path / "adapter")


def trace(model):
    leaves = {
        "leaf_modules": [*timm.models.get_notrace_modules(), hyperpeft.HyperAdapter],
        "autowrap_functions": timm.models.get_notrace_functions(),
    }
    return create_feature_extractor(model, ["head"], tracer_kwargs=leaves, suppress_diff_warning=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("variant", ["tinyvit-padded", "naflex"])
def test_traced_model_has_the_logits_and_every_trainable_parameter(variant, kind):
    model = randomize_trainable_parameters(hyperpeft.inject(VARIANTS[variant].build(), adapter=kind))
    inputs, traced = VARIANTS[variant].create_images(), trace(model)
    torch.testing.assert_close(traced(inputs)["head"], model(inputs))
    assert {parameter for parameter in model.parameters() if parameter.requires_grad} <= set(
        traced.parameters()
    )


class ForwardingARC(hyperpeft.ARCAdapter):
    def __init__(self, dim, gain=2.0, **options):
        super().__init__(dim, **options)
        self.gain = gain

    def delta(self, x, mask=None):
        return self.gain * super().delta(x, mask)


class UnsharedARC(hyperpeft.ARCAdapter):
    def __init__(self, dim, rank=3):
        super().__init__(dim, rank=rank)


class FixedRankARC(hyperpeft.ARCAdapter):
    def __init__(self, dim, share=None):
        super().__init__(dim, rank=3, share=share, symmetric=False)


@pytest.mark.parametrize(
    ("adapter_class", "projection_count"), [(ForwardingARC, 4), (UnsharedARC, 8), (FixedRankARC, 4)]
)
def test_arc_subclass_trains_and_round_trips_but_is_not_merged(adapter_class, projection_count, tmp_path):
    model = randomize_trainable_parameters(hyperpeft.inject(create_swin(), adapter=adapter_class))
    assert len({site.adapter.projection for site in hyperpeft.summary(model).sites}) == projection_count
    assert_round_trip(model, create_swin(), tmp_path / "adapter")
    with pytest.raises(ValueError, match=f"{adapter_class.__name__}.*exported unmerged"):
        hyperpeft.merge_arc(model)


def test_constructor_that_rejects_its_options_is_named():
    class ConflictingARC(hyperpeft.ARCAdapter):
        def __init__(self, dim, **options):
            super().__init__(dim, rank=3, **options)

    with pytest.raises(TypeError, match=r"cannot construct ConflictingARC.*multiple values.*'rank'"):
        hyperpeft.inject(create_vit(), adapter=ConflictingARC)
