"""Gradient checkpointing, and the activation memory when only the last blocks are adapted."""

import pytest
import torch
from models import create_images
from stacks.common import (
    assert_logits_and_gradients_close,
    create_adapted_model,
    create_base_model,
    inject_random_adapter,
    parametrize_family,
    parametrize_kind,
    run_forward_backward,
)
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import hyperpeft


def is_block(module):
    return hasattr(module, "attn") and hasattr(module, "mlp")


def measure_saved_bytes(model):
    """The size of the tensors that a forward pass saves for backward."""
    sizes = []

    def record_size(tensor):
        sizes.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        model.train()(create_images(4))
    return sum(sizes)


@parametrize_family
@parametrize_kind
@pytest.mark.parametrize("blocks", [None, [-1]], ids=["all", "last"])
@pytest.mark.usefixtures("select_checkpointing")
def test_checkpointing_preserves_gradients_and_reduces_saved_bytes(family, kind, blocks):
    model = create_adapted_model(family, kind, blocks=blocks).train()
    expected, saved_bytes = run_forward_backward(model), measure_saved_bytes(model)
    model.set_grad_checkpointing()
    assert_logits_and_gradients_close(run_forward_backward(model), expected, 1e-6)
    assert measure_saved_bytes(model) < saved_bytes


@parametrize_family
@parametrize_kind
@pytest.mark.usefixtures("select_checkpointing")
def test_checkpointing_before_inject_replays_dropout(family, kind):
    results = []
    for enable in (False, True):
        model = create_base_model(family, drop_path_rate=0.2)
        model.set_grad_checkpointing(enable)
        inject_random_adapter(model, kind, dropout=0.3).train()
        torch.manual_seed(0)
        results.append(run_forward_backward(model))
    assert_logits_and_gradients_close(*results, 1e-6)


@parametrize_family
@parametrize_kind
@pytest.mark.usefixtures("select_checkpointing")
def test_checkpointing_under_autocast_preserves_gradients(family, kind):
    model = create_adapted_model(family, kind).train()
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    expected = run_forward_backward(model)
    model.set_grad_checkpointing()
    assert_logits_and_gradients_close(run_forward_backward(model), expected, 1e-2)


@parametrize_family
@parametrize_kind
def test_checkpoint_wrapper_preserves_gradients_and_adapter_file(family, kind, tmp_path):
    model = create_adapted_model(family, kind).train()
    expected, saved_bytes = run_forward_backward(model), measure_saved_bytes(model)
    hyperpeft.save_adapter(model, unwrapped_path := tmp_path / "unwrapped.safetensors")
    apply_activation_checkpointing(model, check_fn=is_block)
    assert_logits_and_gradients_close(run_forward_backward(model), expected, 1e-6)
    assert measure_saved_bytes(model) < saved_bytes
    hyperpeft.save_adapter(model, wrapped_path := tmp_path / "wrapped.safetensors")
    assert wrapped_path.read_bytes() == unwrapped_path.read_bytes()


@parametrize_kind
@pytest.mark.parametrize("checkpointing", [False, True])
def test_blocks_before_first_adapter_save_no_activations(kind, checkpointing):
    """The saved bytes are equal with six such blocks and with none."""

    def measure_at_depth(depth):
        model = inject_random_adapter(create_base_model("vit", depth=depth), kind, blocks=[-2, -1])
        model.set_grad_checkpointing(checkpointing)
        requires_grad_flags = []
        for block in model.blocks:
            block.register_forward_hook(
                lambda module, args, output: requires_grad_flags.append(output.requires_grad)
            )
        model.train()(create_images())
        assert requires_grad_flags == [False] * (depth - 2) + [True] * 2
        model.set_grad_checkpointing(False)
        return measure_saved_bytes(model)

    assert measure_at_depth(8) == measure_at_depth(2) > 0


@parametrize_family
def test_inactive_adapter_saves_no_activations(family):
    model = inject_random_adapter(create_adapted_model(family, "arc", name="early"), "hyper", blocks=[-1])
    expected_bytes = measure_saved_bytes(create_adapted_model(family, "hyper", blocks=[-1]))
    assert measure_saved_bytes(model) == expected_bytes
    assert measure_saved_bytes(model) < measure_saved_bytes(create_adapted_model(family, "hyper")) / 2
