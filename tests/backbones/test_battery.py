"""Inject, train, save, load and merge, for every block variant, adapter and placement."""

import copy
import itertools
import warnings
from functools import cache

import pytest
import torch
from library_variants import LIBRARY_VARIANTS, compute_outputs
from models import KINDS, PLACEMENTS, compute_relative_error, randomize_trainable_parameters
from variants import VARIANTS as TIMM_VARIANTS

import hyperpeft
from hyperpeft.backbones.discovery import LIBRARIES

VARIANTS = TIMM_VARIANTS | LIBRARY_VARIANTS
# What depends on the block is the placement, ARC's merge and HyperAdapter's routing.
LIBRARY_CASES = (("hyper", "parallel"), ("hyper", "pre"), ("token", "post"), ("arc", "pre"), ("arc", "post"))
CASES = [
    *itertools.product(TIMM_VARIANTS, KINDS, PLACEMENTS),
    *((variant, *case) for variant in LIBRARY_VARIANTS for case in LIBRARY_CASES),
]
SHAPE_CHANGING_VARIANTS = ("hiera", "sam2-padded", "mvit", "mvit-class-token")
UNMERGEABLE_CASES = (("gemma4-clipped", "pre"), ("gemma4-clipped", "post"), ("maxvit-parallel", "post"))


@cache
def get_cached_model(variant):
    return VARIANTS[variant].build()


def create_base_model(variant):
    return copy.deepcopy(get_cached_model(variant))


def compute_features(model, x):
    features = model.forward_features(x) if hasattr(model, "forward_features") else compute_outputs(model, x)
    if isinstance(features, list):
        return torch.cat([branch_features.flatten(1) for branch_features in features], 1)
    return features


def test_variants_cover_every_block_spec():
    modules = [module for variant in VARIANTS for module in get_cached_model(variant).modules()]
    for library in LIBRARIES:
        assert set(map(library.find_block_spec_key, modules)) >= set(library.block_specs)


@pytest.mark.parametrize(("variant", "kind", "placement"), CASES)
def test_adapter_injects_trains_reloads_and_merges(variant, kind, placement, tmp_path):
    model, x = create_base_model(variant), VARIANTS[variant].create_images()
    is_mergeable = kind == "arc" and placement != "parallel" and (variant, placement) not in UNMERGEABLE_CASES
    # These outputs may depend only on class tokens, which the last HyperAdapters affect only with cls_update.
    reads_class_token = variant == "pit-distilled" or variant in LIBRARY_VARIANTS
    options = {"cls_update": "mean"} if reads_class_token and kind == "hyper" else {}
    with torch.no_grad():
        base_logits = compute_outputs(model, x)
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        hyperpeft.inject(model, placement, adapter=kind, rank=3, **options)
    has_merge_warning = any("merge_arc" in str(warning.message) for warning in caught_warnings)
    assert has_merge_warning == (kind == "arc" and not is_mergeable)
    torch.testing.assert_close(compute_outputs(model, x), base_logits)

    sites = hyperpeft.summary(model).sites
    adapters = [site.adapter for site in sites if site.adapter is not None]
    has_skipped_sites = len(adapters) < len(sites)
    assert has_skipped_sites == (variant in SHAPE_CHANGING_VARIANTS and placement == "parallel")
    randomize_trainable_parameters(model)
    assert_adapters_receive_gradients(model, x, adapters)
    if kind == "hyper":
        assert_routing_is_per_image(model, x, adapters, VARIANTS[variant].grid_sizes)

    with torch.no_grad():
        adapted_logits = compute_outputs(model, x)
        hyperpeft.save_adapter(model, path := tmp_path / "adapter.safetensors")
        assert torch.equal(
            compute_outputs(hyperpeft.load_adapter(create_base_model(variant), path), x), adapted_logits
        )
        if is_mergeable:
            assert_merge_preserves_logits(model, x, create_base_model(variant))
        else:
            with pytest.raises(ValueError, match="exported unmerged"):
                hyperpeft.merge_arc(model)
            torch.testing.assert_close(compute_outputs(hyperpeft.remove(model), x), base_logits)


def assert_adapters_receive_gradients(model, x, adapters):
    features = compute_features(model, x)
    (features * torch.randn_like(features)).sum().backward()
    assert adapters
    for adapter in adapters:
        assert all(p.grad is not None and p.grad.abs().sum() > 0 for p in adapter.parameters())


@torch.no_grad()
def assert_routing_is_per_image(model, x, adapters, grid_sizes):
    """Each adapter routes all patches of an image, and none of another image."""
    routing_shapes = []
    hooks = [
        adapter.register_forward_pre_hook(
            lambda module, args: routing_shapes.append(module.routing(args[0]).shape)
        )
        for adapter in adapters
    ]
    batch_logits = compute_outputs(model, x)
    for hook in hooks:
        hook.remove()
    assert len(routing_shapes) == len(adapters)
    assert {shape[:2] for shape in routing_shapes} == {(len(x), size**2) for size in grid_sizes}
    torch.testing.assert_close(compute_outputs(model, x[1:]), batch_logits[1:], rtol=1e-3, atol=1e-4)


def assert_merge_preserves_logits(model, x, base_model):
    expected = compute_outputs(model.double(), x.double())
    base_model.double().load_state_dict(hyperpeft.merge_arc(model).state_dict(), strict=True)
    # The tolerance allows for layers that compute in float32.
    assert compute_relative_error(compute_outputs(base_model, x.double()), expected) < 1e-6
