"""Autocast, and backbones in half precision."""

import pytest
import torch
from models import PLACEMENTS, compute_relative_error, create_images
from stacks.common import (
    assert_logits_and_gradients_close,
    copy_state_dict,
    create_adapted_model,
    create_base_model,
    find_changed_keys,
    get_dtype_tolerance,
    get_trainable_parameters,
    inject_random_adapter,
    parametrize_family,
    parametrize_half_dtype,
    parametrize_kind,
    run_forward_backward,
    run_grad_scaler_step,
)
from torch import nn

import hyperpeft


@parametrize_kind
@parametrize_half_dtype
@pytest.mark.parametrize(
    ("family", "placement"), [("swin", None), *(("vit", placement) for placement in PLACEMENTS)]
)
@pytest.mark.filterwarnings("ignore:merge_arc will not")
def test_autocast_matches_float32_within_tolerance(family, kind, dtype, placement):
    model = create_adapted_model(family, kind, placement=placement).train()
    expected = run_forward_backward(model)
    model.forward = torch.autocast("cpu", dtype)(model.forward)
    actual = run_forward_backward(model)
    assert (actual[0].dtype, actual[1].dtype) == (dtype, torch.float32)
    assert_logits_and_gradients_close(actual, expected, get_dtype_tolerance(dtype))


@parametrize_family
@parametrize_kind
@parametrize_half_dtype
def test_inject_preserves_logits_under_autocast(family, kind, dtype):
    model = create_base_model(family)
    with torch.no_grad(), torch.autocast("cpu", dtype):
        expected = model(create_images())
        assert torch.equal(hyperpeft.inject(model, adapter=kind)(create_images()), expected)


@parametrize_family
@parametrize_kind
@parametrize_half_dtype
@pytest.mark.parametrize("autocast", [False, True], ids=["no-autocast", "autocast"])
def test_half_backbone_trains_in_float32(family, kind, dtype, autocast):
    model = inject_random_adapter(create_base_model(family).to(dtype), kind).train()
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
    assert {p.dtype for p in model.parameters() if not p.requires_grad} == {dtype}
    model.forward = torch.autocast("cpu", dtype, enabled=autocast)(model.forward)
    actual = run_forward_backward(model, create_images(4) if autocast else create_images(4).to(dtype))
    expected = run_forward_backward(create_adapted_model(family, kind).train())
    assert_logits_and_gradients_close(actual, expected, get_dtype_tolerance(dtype))


@parametrize_family
@parametrize_kind
@pytest.mark.parametrize("autocast", [False, True], ids=["no-autocast", "autocast"])
def test_grad_scaler_steps_a_float16_backbone(family, kind, autocast):
    model = inject_random_adapter(create_base_model(family).half(), kind)
    before = copy_state_dict(model)
    run_grad_scaler_step(model, create_images(4).half(), autocast)
    assert find_changed_keys(before, model) == set(get_trainable_parameters(model))
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@parametrize_family
@pytest.mark.parametrize("method", ["reset_classifier", "assignment"])
def test_new_head_on_a_float16_backbone_trains_in_float32(family, method):
    model = inject_random_adapter(create_base_model(family).half(), "hyper")
    if method == "reset_classifier":
        model.reset_classifier(7)
    elif family == "vit":
        model.head = nn.Linear(model.num_features, 7)
    else:
        model.head.fc = nn.Linear(model.num_features, 7)
    before = copy_state_dict(model)
    run_grad_scaler_step(model, create_images(4).half(), autocast=False)
    assert model.get_classifier().weight.dtype == torch.float32
    assert find_changed_keys(before, model) == set(get_trainable_parameters(model))
    expected_modules = [
        (type(module), module._forward_pre_hooks) for module in create_base_model(family).modules()
    ]
    hyperpeft.remove(model)
    assert [(type(module), module._forward_pre_hooks) for module in model.modules()] == expected_modules


@parametrize_family
@parametrize_kind
@parametrize_half_dtype
def test_adapter_file_loads_across_dtypes(family, kind, dtype, tmp_path):
    half_model = inject_random_adapter(create_base_model(family).to(dtype), kind)
    hyperpeft.save_adapter(half_model, tmp_path / "half.safetensors")
    float32_model = hyperpeft.load_adapter(create_base_model(family), tmp_path / "half.safetensors")
    hyperpeft.save_adapter(float32_model, tmp_path / "float32.safetensors")
    reloaded_model = hyperpeft.load_adapter(
        create_base_model(family).to(dtype), tmp_path / "float32.safetensors"
    )
    x = create_images().to(dtype)
    assert torch.equal(reloaded_model(x), half_model(x))
    assert compute_relative_error(half_model(x), float32_model(create_images())) < get_dtype_tolerance(dtype)


@parametrize_family
@parametrize_kind
@parametrize_half_dtype
def test_adapted_model_can_be_cast_to_half_for_inference(family, kind, dtype):
    model = create_adapted_model(family, kind)
    with torch.inference_mode():
        expected = model(create_images())
    model.to(dtype)
    with torch.inference_mode():
        assert compute_relative_error(model(create_images().to(dtype)), expected) < get_dtype_tolerance(dtype)
