"""The adaptation methods that the benchmarks compare. A name has the form `method+modifier+...`."""

import copy

import peft  # noqa: F401  Imported for every method, so that peak memory is comparable.
import torch
from torch import Tensor, nn

import hyperpeft
from hyperpeft.recipes.training.baselines import add_lora

METHODS = ("floor", "stock", "lora", "lora-all", "literal", "hyper", "loop", "token", "arc", "merged")
MODIFIERS = ("lean", "int8", "checkpoint", "compile", "graphs", "whole", "muon")


class LiteralHyperAdapter(hyperpeft.HyperAdapter):
    """Equations 3 to 6 of the paper in the published order, with plain autograd and default options."""

    def delta(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        patches = x[:, self.prefix_tokens :]
        unit_patches = nn.functional.normalize(patches, dim=-1)
        unit_prototypes = nn.functional.normalize(self.prototypes, dim=-1)
        cosines = unit_patches @ unit_prototypes.t()
        routing = (cosines / self.temperature).softmax(-1)
        hyperedges = routing.mT @ patches / routing.sum(1).unsqueeze(-1)
        update = self.scale * (routing @ self.up(nn.functional.gelu(self.down(hyperedges))))
        return torch.cat([torch.zeros_like(x[:, : self.prefix_tokens]), update], 1)


def build_model(name: str, base_model: nn.Module) -> nn.Module:
    """The model for the method `name`. It shares the frozen weights of `base_model`, to save memory."""
    method, *modifiers = name.split("+")
    if method not in METHODS or set(modifiers) - set(MODIFIERS):
        raise ValueError(f"name must be one of {METHODS}, joined by + to any of {MODIFIERS}, got {name!r}")
    head_parameters = set(base_model.get_classifier().parameters())
    frozen_parameters = [p.requires_grad_(False) for p in base_model.parameters() if p not in head_parameters]
    # deepcopy reuses the objects in its memo. Merging modifies the weights, so that method needs real copies.
    memo = {} if method == "merged" else {id(parameter): parameter for parameter in frozen_parameters}
    model = copy.deepcopy(base_model, memo)
    model.set_grad_checkpointing("checkpoint" in modifiers)
    if method == "floor":  # Backpropagates to the first block, without any adapter.
        model.patch_embed.register_forward_hook(lambda module, args, output: output.detach().requires_grad_())
    elif method.startswith("lora"):
        add_lora(model, targets="qkv" if method == "lora" else "qkv+attn.proj+fc1+fc2")
    elif method == "merged":
        hyperpeft.merge_arc(hyperpeft.inject(model, adapter="arc"))
    elif method == "loop":
        hyperpeft.inject(model, self_loop=True)
    elif method != "stock":
        hyperpeft.inject(model, adapter=LiteralHyperAdapter if method == "literal" else method)
    if {"lean", "int8"} & set(modifiers):
        hyperpeft.lean(model, int8="int8" in modifiers)
    if not is_compiled(name):
        return model
    mode = "reduce-overhead" if "graphs" in modifiers else None  # Replays CUDA graphs.
    compile_model = (
        torch.compile if "whole" in modifiers or method.startswith("lora") else hyperpeft.compile_blocks
    )
    return compile_model(model, fullgraph=True, dynamic=False, mode=mode)


def is_compiled(name: str) -> bool:
    """`compile` and `graphs` use `compile_blocks` on an adapter. `whole` compiles it like LoRA."""
    return bool({"compile", "graphs", "whole"} & set(name.split("+")))


def create_optimizer(name: str, model: nn.Module) -> torch.optim.Optimizer:
    if "muon" in name.split("+"):
        return hyperpeft.create_optimizer(model, 1e-4)
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4, fused=True)
