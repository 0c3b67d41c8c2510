import pytest
import timm
import torch
from torch import nn

import hyperpeft

VIT = {"img_size": (32, 48), "patch_size": 8, "embed_dim": 24, "depth": 3, "num_heads": 2}
SWIN = {"img_size": (32, 48), "embed_dim": 8, "depths": (2, 1, 1), "num_heads": (1, 1, 2), "window_size": 4}


@pytest.fixture
def create_model():
    """A function that creates a tiny model. All weights are random, since zeros would hide faults."""

    def create_model(name="vit_tiny_patch16_224", adapter="hyper", options=None, **overrides):
        defaults = SWIN if "swin" in name else VIT
        if name.startswith(("hiera", "nest")):
            defaults = {}
        model = timm.create_model(name, **{"num_classes": 5, **defaults, **overrides})
        if adapter:
            hyperpeft.inject(model, adapter=adapter, **options or {})
        for parameter in model.parameters():
            nn.init.normal_(parameter, mean=parameter.mean().item(), std=0.2)
        return model.eval()

    return create_model


@pytest.fixture
def pictures():
    return torch.rand(2, 3, 32, 48)


@pytest.fixture
def inputs(pictures):
    return pictures * 4 - 2


@pytest.fixture
def capture_state():
    """A function that returns the flags, attributes, hooks and gradients that an analysis could modify."""

    def capture_module_state(module):
        flags = [getattr(module, flag, None) for flag in ("training", "fused_attn", "grad_checkpointing")]
        hook_counts = len(module._forward_pre_hooks), len(module._forward_pre_hooks_with_kwargs)
        return flags, sorted(vars(module)), hook_counts

    def capture_state(model):
        module_states = [capture_module_state(module) for module in model.modules()]
        parameter_states = [(p.requires_grad, p.grad is None) for p in model.parameters()]
        return module_states, parameter_states

    return capture_state
