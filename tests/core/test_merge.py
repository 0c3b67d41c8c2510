import copy
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import (
    compute_relative_error,
    create_images,
    create_swin,
    create_vit,
    randomize_trainable_parameters,
)
from safetensors.torch import save_file

import hyperpeft
from hyperpeft.adapters.protocols import MergeFactors

MODELS = {
    "vit": (create_vit, {}),
    "no-qkv-bias": (create_vit, {"qkv_bias": False}),
    "padded-swin": (create_swin, {"strict_img_size": False}),
}


def create_arc_model(create_model=create_vit, placement="pre", **options):
    return randomize_trainable_parameters(
        hyperpeft.inject(create_model(), placement, adapter="arc", rank=5, **options)
    )


@given(
    st.sampled_from(list(MODELS)),
    st.sampled_from(["pre", "post"]),
    st.sampled_from(["none", "site", "all"]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, [0], [1, -1]]),
)
def test_merged_state_dict_loads_into_base_model(name, placement, sharing, symmetric, bias, blocks):
    create_model, kwargs = MODELS[name]
    options = {"sharing": sharing, "symmetric": symmetric, "bias": bias, "blocks": blocks}
    model, base_model = (
        create_arc_model(lambda: create_model(**kwargs), placement, **options),
        create_model(seed=1, **kwargs),
    )
    # At size 40, Swin pads its windows, which it did not do at the size for which it was created.
    x = create_images(size=40 if create_model is create_swin else 32)
    expected = model(x)
    base_model.load_state_dict(hyperpeft.merge_arc(model).state_dict(), strict=True)
    assert compute_relative_error(base_model(x), expected) <= 1e-5


@pytest.mark.parametrize("create_model", [create_vit, create_swin])
def test_merged_model_has_operators_and_modules_of_base_model(create_model):
    def record_operators(model):
        with torch.profiler.profile(record_shapes=True) as profile:
            model(create_images())
        return [
            (event.name, event.input_shapes) for event in profile.events() if event.name.startswith("aten::")
        ]

    merged, base_model = hyperpeft.merge_arc(create_arc_model(create_model)), create_model()
    assert (
        record_operators(merged)
        == record_operators(base_model)
        != record_operators(create_arc_model(create_model))
    )
    expected_modules = [(path, type(module)) for path, module in base_model.named_modules()]
    assert [(path, type(module)) for path, module in merged.named_modules()] == expected_modules


def test_merged_model_runs_without_hyperpeft(tmp_path):
    model = create_arc_model()
    expected = model(create_images()).detach()
    save_file(hyperpeft.merge_arc(model).state_dict(), tmp_path / "weights")
    torch.save((model, create_images(), expected), tmp_path / "pickled_model")
    code = """
import sys; sys.modules["hyperpeft"] = None
import timm, torch, safetensors.torch
model, x, expected = torch.load("pickled_model", weights_only=False)
base_model = timm.create_model("vit_tiny_patch16_224", img_size=32, patch_size=8, embed_dim=24,
                               depth=3, num_heads=2, num_classes=5)
base_model.load_state_dict(safetensors.torch.load_file("weights"))
torch.testing.assert_close((model(x), base_model(x)), (expected, expected))
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)


def test_merge_is_idempotent_and_independent_of_training_mode():
    model = create_arc_model(dropout=0.5)
    before = copy.deepcopy(model.state_dict())
    model_copy = copy.deepcopy(model).train()
    torch.testing.assert_close(model.train().eval().state_dict(), before, rtol=0, atol=0)
    merged_once, merged_twice = (
        hyperpeft.merge_arc(model),
        hyperpeft.merge_arc(hyperpeft.merge_arc(model_copy)),
    )
    torch.testing.assert_close(merged_once.state_dict(), merged_twice.state_dict(), rtol=0, atol=0)


def test_mismatched_state_dicts_fail_to_load():
    merged = hyperpeft.merge_arc(create_arc_model())
    for target, source in (
        (create_arc_model(), merged),
        (merged, create_arc_model()),
        (create_arc_model(), create_arc_model(placement="post")),
    ):
        with pytest.raises(RuntimeError, match="key"):
            target.load_state_dict(source.state_dict())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_rounded_once(dtype):
    model = create_arc_model(lambda: create_vit().to(dtype))
    expected = hyperpeft.merge_arc(copy.deepcopy(model).double()).to(dtype)
    torch.testing.assert_close(hyperpeft.merge_arc(model).state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_model_without_adapters_is_returned_unchanged():
    assert hyperpeft.merge_arc(layer := torch.nn.Linear(2, 2)) is layer


@pytest.mark.filterwarnings("ignore:merge_arc")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "'hyper'"),
        ({"adapter": "token"}, "'token'"),
        ({"adapter": "arc", "placement": "parallel"}, "'parallel'"),
    ],
)
def test_unmergeable_adapter_is_rejected_without_modifying_model(arguments, message):
    model = randomize_trainable_parameters(hyperpeft.inject(create_vit(), **arguments))
    before = model(create_images())
    with pytest.raises(ValueError, match=f"{message}.*exported unmerged"):
        hyperpeft.merge_arc(model)
    assert torch.equal(model(create_images()), before)


def test_adapter_with_nan_is_rejected_without_modifying_backbone():
    model = create_arc_model()
    hyperpeft.summary(model).sites[-1].adapter.coefficients.data[0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        hyperpeft.merge_arc(model)
    assert torch.equal(hyperpeft.remove(model)(create_images()), create_vit()(create_images()))


def test_custom_class_merges_only_where_the_layers_can_absorb_its_bias():
    class Shift(torch.nn.Module):
        def __init__(self, dim):
            super().__init__()
            self.offset = torch.nn.Parameter(torch.zeros(dim))

        def delta(self, x):
            return self.offset.expand_as(x)

        def compute_merge_factors(self):
            factor = torch.zeros(len(self.offset), 1, dtype=torch.float64)
            return MergeFactors(factor, factor, self.offset.double())

    model = randomize_trainable_parameters(hyperpeft.inject(create_vit(), "pre", adapter=Shift))
    expected = model(create_images())
    assert compute_relative_error(hyperpeft.merge_arc(model)(create_images()), expected) < 1e-5
    model = hyperpeft.inject(create_vit(qkv_bias=False), "pre", adapter=Shift)
    with pytest.raises(ValueError, match="cannot absorb its bias"):
        hyperpeft.merge_arc(model)
