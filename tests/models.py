"""Tiny random models, seeded inputs, and helpers to compare outputs and gradients."""

import timm
import torch
from torch import nn

KINDS = ("hyper", "token", "arc")
PLACEMENTS = ("parallel", "pre", "post")


def randomize_parameters(model, trainable_only=False):
    """Randomize in place. Zero-initialized weights, biases and layer scales would hide faults."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if trainable_only and not parameter.requires_grad:
                continue
            noise = torch.randn(parameter.shape)
            if parameter.ndim > 1:
                parameter.copy_(noise * 0.7 / parameter[0].numel() ** 0.5)
            else:
                parameter.copy_(noise * 0.2 + (0 if "bias" in name else 0.8))
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d) and not trainable_only:
                module.running_mean.normal_(std=0.1)
                module.running_var.uniform_(0.5, 1.5)
    return model


def create_random_model(name, seed=0, **kwargs):
    """A timm model in eval mode. The backbone's weights depend on `seed`, and not on the head."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = timm.create_model(name, **{"num_classes": 5, **kwargs})
        torch.manual_seed(seed)
        return randomize_parameters(model).eval()


def create_vit(**kwargs):
    defaults = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 3, "num_heads": 2}
    return create_random_model("vit_tiny_patch16_224", **defaults | kwargs)


def create_swin(**kwargs):
    defaults = {"img_size": 32, "embed_dim": 12, "depths": (2, 2), "num_heads": (2, 2), "window_size": 4}
    return create_random_model("swin_tiny_patch4_window7_224", **defaults | kwargs)


def create_images(batch=2, size=32):
    return torch.randn(batch, 3, size, size, generator=torch.Generator().manual_seed(batch))


def randomize_trainable_parameters(model):
    return randomize_parameters(model, trainable_only=True)


def compute_relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def concatenate_gradients(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
