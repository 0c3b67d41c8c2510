"""lean on models that users have modified, or that they run in an unusual way."""

from functools import partial

import pytest
import torch
from lean_training.common import (
    assert_approximates,
    assert_int8_approximates_eval_mode,
    count_quantized_tensors,
    create_adapted_model,
    parametrize_int8,
    record_saved_tensors,
    requires_int8_kernel,
    run_step,
)
from models import compute_relative_error, create_images, create_vit, randomize_trainable_parameters
from torch import nn
from torch.nn import functional as F
from variants import VARIANTS

import hyperpeft


class TokenMixer(nn.Module):
    def forward(self, x):
        return x + x.mean(1, keepdim=True)


class CustomAdapter(nn.Module):
    """Modifies tensors in place, has a nearly saturated gate, and passes tensors to torch by keyword."""

    def __init__(self, dim):
        super().__init__()
        self.down, self.up, self.gate = nn.Linear(dim, 16), nn.Linear(16, dim), nn.Parameter(torch.zeros(1))

    def delta(self, x):
        normalized = F.layer_norm(x, x.shape[-1:])
        torch.clamp_(normalized, min=0)
        codes = F.relu(self.down(normalized), inplace=True)[:, None]
        codes = F.scaled_dot_product_attention(codes, key=codes, value=codes)[:, 0]
        return self.up(codes) * torch.sigmoid(self.gate - 8) * 1000


def halve_output(module):
    original_forward = module.forward
    module.forward = lambda *args, **kwargs: original_forward(*args, **kwargs) / 2


MODIFICATIONS = {
    "patched attention": lambda block: halve_output(block.attn),
    "mixer before the mlp": lambda block: setattr(block, "norm2", nn.Sequential(block.norm2, TokenMixer())),
    "mixer in the mlp": lambda block: setattr(block.mlp, "norm", TokenMixer()),
    "in-place activation": lambda block: setattr(block.mlp, "act", nn.ReLU(inplace=True)),
}


@parametrize_int8
@pytest.mark.parametrize("modification", MODIFICATIONS)
def test_modified_last_block_keeps_its_behavior(modification, use_int8):
    model = create_adapted_model()
    MODIFICATIONS[modification](model.blocks[-1])
    exact = run_step(model)
    actual = run_step(hyperpeft.lean(model, int8=use_int8))
    assert_approximates(actual, exact, use_int8, gradient_tolerance=0.2 if use_int8 else None)


@pytest.mark.parametrize("block_count", [0, 1])
def test_blocks_can_be_pruned_or_replaced_after_lean(block_count):
    model = hyperpeft.lean(create_adapted_model())
    model.blocks = create_adapted_model().blocks[:block_count]
    images = create_images().requires_grad_()
    with record_saved_tensors() as saved_tensors:
        logits = model(images)
    assert count_quantized_tensors(saved_tensors) == 1  # The input of the final norm.
    torch.testing.assert_close(logits, model.eval()(images))


@pytest.mark.parametrize("compiled", [False, True])
def test_custom_adapter_gets_accurate_gradients(compiled):
    torch.compiler.reset()
    model = create_adapted_model(adapter=CustomAdapter, blocks=[1], sites="attn", placement="pre")
    model.patch_embed.requires_grad_(True)  # So that the input of the adapter's norm requires a gradient.
    adapter = hyperpeft.summary(model).sites[0].adapter
    exact = run_step(model)
    expected_gate_grad, expected_down_grad = adapter.gate.grad, adapter.down.weight.grad
    model = torch.compile(hyperpeft.lean(model), fullgraph=True, backend="aot_eager", disable=not compiled)
    assert_approximates(run_step(model), exact)
    assert compute_relative_error(adapter.gate.grad, expected_gate_grad) < 0.1
    assert compute_relative_error(adapter.down.weight.grad, expected_down_grad) < 0.05


@pytest.mark.parametrize(
    "create_backbone", [partial(create_vit, depth=2), VARIANTS["eva02"].build], ids=["vit", "eva"]
)
def test_checkpointing_compiles_to_one_graph(create_backbone):
    torch.compiler.reset()
    model = randomize_trainable_parameters(hyperpeft.inject(create_backbone(), adapter="token")).train()
    exact = run_step(model)
    hyperpeft.lean(model).set_grad_checkpointing()
    assert_approximates(run_step(torch.compile(model, fullgraph=True, backend="aot_eager")), exact)


@requires_int8_kernel
@pytest.mark.parametrize("index", [..., (5, ...), (..., 5)], ids=["all", "row", "column"])
def test_int8_detects_writes_that_bypass_the_version_counter(index):
    model = hyperpeft.lean(create_adapted_model(), int8=True)
    run_step(model)
    model.blocks[0].mlp.fc1.weight.data[index] *= -20
    assert_int8_approximates_eval_mode(model)


def test_lean_is_active_if_only_the_adapters_are_in_train_mode():
    model = create_adapted_model()
    exact = run_step(model)
    for site in hyperpeft.summary(hyperpeft.lean(model).eval()).sites:
        site.adapter.train()
    assert run_step(model).saved_bytes < 0.6 * exact.saved_bytes


def test_fx_traces_a_lean_model():
    model = create_adapted_model(adapter="token")
    exact = run_step(model)
    hyperpeft.lean(model).eval()
    traced = torch.fx.symbolic_trace(model, concrete_args={"attn_mask": None, "is_causal": False})
    torch.testing.assert_close(traced(create_images()), model(create_images()))
    assert_approximates(run_step(model.train()), exact)
