"""Tests that need a CUDA GPU. The results on the CPU are the reference."""

import copy
from contextlib import nullcontext

import pytest
import torch
from models import compute_relative_error, create_images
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
from hyperpeft.lean_training.mode import LeanMode

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICE = "cuda"
TF32_TOLERANCE = 1e-2  # By default cuDNN rounds the inputs of the patch embedding to 10 bits.


def create_cuda_model(family, kind, dtype=torch.float32):
    return inject_random_adapter(create_base_model(family).to(DEVICE, dtype), kind).train()


def create_cuda_images(dtype=torch.float32):
    return create_images(4).to(DEVICE, dtype)


@parametrize_family
@parametrize_kind
def test_gpu_matches_the_cpu_whether_moved_before_or_after_inject(family, kind):
    expected = run_forward_backward(create_adapted_model(family, kind))
    for model in (create_cuda_model(family, kind), create_adapted_model(family, kind).to(DEVICE)):
        actual = run_forward_backward(model, create_cuda_images())
        assert_logits_and_gradients_close(actual, expected, TF32_TOLERANCE)
        with hyperpeft.activate(model, None):
            base_logits = create_base_model(family)(create_images(4))
            assert compute_relative_error(model(create_cuda_images()).cpu(), base_logits) < TF32_TOLERANCE


@parametrize_family
@parametrize_kind
@parametrize_half_dtype
@pytest.mark.parametrize("half_backbone", [False, True])
def test_autocast_with_checkpointing_matches_float32_within_tolerance(family, kind, dtype, half_backbone):
    model = create_cuda_model(family, kind, dtype if half_backbone else torch.float32)
    model.set_grad_checkpointing()
    model.forward = torch.autocast(DEVICE, dtype)(model.forward)
    actual = run_forward_backward(model, create_cuda_images())
    expected = run_forward_backward(create_adapted_model(family, kind))
    assert_logits_and_gradients_close(actual, expected, get_dtype_tolerance(dtype) + TF32_TOLERANCE)


@parametrize_family
@parametrize_kind
@pytest.mark.parametrize("autocast", [False, True])
def test_grad_scaler_steps_a_float16_backbone(family, kind, autocast):
    model = create_cuda_model(family, kind, torch.float16)
    before = copy_state_dict(model)
    run_grad_scaler_step(model, create_cuda_images(torch.float16), autocast)
    assert find_changed_keys(before, model) == set(get_trainable_parameters(model))


@parametrize_kind
def test_inductor_preserves_logits_and_gradients(kind):
    torch.compiler.reset()
    model = create_cuda_model("vit", kind)
    actual = run_forward_backward(torch.compile(model, fullgraph=True), create_cuda_images())
    expected = run_forward_backward(model, create_cuda_images())
    assert_logits_and_gradients_close(actual, expected, TF32_TOLERANCE)


@parametrize_family
@parametrize_kind
def test_adapter_file_loads_across_devices(family, kind, tmp_path):
    model = create_cuda_model(family, kind).eval()
    hyperpeft.save_adapter(model, gpu_path := tmp_path / "gpu.safetensors")
    hyperpeft.save_adapter(create_adapted_model(family, kind), cpu_path := tmp_path / "cpu.safetensors")
    assert gpu_path.read_bytes() == cpu_path.read_bytes()
    loaded = hyperpeft.load_adapter(create_base_model(family, num_classes=9).to(DEVICE), cpu_path)
    torch.testing.assert_close(loaded(create_cuda_images()), model(create_cuda_images()))


@parametrize_family
@parametrize_kind
@pytest.mark.parametrize("compiled", [False, True])
def test_lean_preserves_logits_and_gradients_within_tolerance(family, kind, compiled):
    torch.compiler.reset()
    model = create_cuda_model(family, kind)
    expected = run_forward_backward(model, create_cuda_images())
    with pytest.warns(UserWarning, match="no int8 kernel is enabled on cuda"):
        hyperpeft.lean(model, int8=True)
    model = torch.compile(model, fullgraph=True, disable=not compiled)
    assert_logits_and_gradients_close(run_forward_backward(model, create_cuda_images()), expected, 0.05)


@parametrize_half_dtype
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float32])
def test_lean_attention_supports_mask(dtype, mask_dtype):
    inputs = torch.randn(3, 2, 4, 50, 32, device=DEVICE, requires_grad=True)
    mask = torch.ones(50, 50, device=DEVICE).tril().to(mask_dtype)
    gradients = []
    for mode in (LeanMode(), nullcontext()):
        with torch.autocast(DEVICE, dtype), mode:
            output = nn.functional.scaled_dot_product_attention(*inputs, mask)
        gradients += torch.autograd.grad(output.float().square().sum(), inputs)
    assert 0 < compute_relative_error(*gradients) < 0.05


@parametrize_family
def test_lean_step_does_not_synchronize(family):
    model, x = hyperpeft.lean(create_cuda_model(family, "hyper")), create_cuda_images()
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(parameter.grad is not None for parameter in get_trainable_parameters(model).values())


@parametrize_family
def test_merge_matches_the_cpu(family):
    model = create_cuda_model(family, "arc")
    expected = hyperpeft.merge_arc(copy.deepcopy(model).cpu()).state_dict()
    torch.testing.assert_close(hyperpeft.merge_arc(model).cpu().state_dict(), expected)
