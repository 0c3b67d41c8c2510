"""Adapted models and a training step, shared by the tests of the training stacks."""

import pytest
import torch
from models import (
    KINDS,
    compute_relative_error,
    create_images,
    create_swin,
    create_vit,
    randomize_trainable_parameters,
)
from torch.nn import functional as F

import hyperpeft

FAMILIES = {"vit": create_vit, "swin": create_swin}
parametrize_family = pytest.mark.parametrize("family", FAMILIES)
parametrize_kind = pytest.mark.parametrize("kind", KINDS)
parametrize_half_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def create_base_model(family, **kwargs):
    """A base model without drop path. Average pooling makes the logits depend on every adapter."""
    return FAMILIES[family](**{"drop_path_rate": 0.0, "global_pool": "avg"} | kwargs)


def create_shallow_model(family, depth=1):
    """A base model with `depth` blocks, since compilation and export time grows with the block count."""
    size_kwargs = {"depth": depth} if family == "vit" else {"depths": (depth,), "num_heads": (2,)}
    return create_base_model(family, **size_kwargs)


def inject_random_adapter(model, kind, seed=1, **options):
    """Inject an adapter, and randomize it and the head with `seed`, so that it is not the identity."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        hyperpeft.inject(model, adapter=kind, **{"rank": 4, "dropout": 0.0} | options)
        return randomize_trainable_parameters(model)


def create_adapted_model(family, kind, **options):
    return inject_random_adapter(create_base_model(family), kind, **options)


def get_trainable_parameters(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def compute_loss(logits):
    labels = torch.arange(len(logits), device=logits.device) % logits.shape[1]
    return F.cross_entropy(logits.float(), labels)


def run_forward_backward(model, x=None):
    """Return the logits and the concatenated gradients. Each trainable parameter's must be nonzero."""
    model.zero_grad()
    logits = model(create_images(4) if x is None else x)
    compute_loss(logits).backward()
    gradients = [parameter.grad for parameter in get_trainable_parameters(model).values()]
    assert all(gradient is not None and gradient.any() for gradient in gradients)
    return logits.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def assert_logits_and_gradients_close(actual, expected, tolerance=1e-4):
    """Compare two results of `run_forward_backward`."""
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert compute_relative_error(actual_tensor.cpu(), expected_tensor.cpu()) < tolerance


def run_training_steps(model, steps=2):
    optimizer = torch.optim.SGD(get_trainable_parameters(model).values(), lr=0.1, momentum=0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        compute_loss(model.train()(create_images(4))).backward()
        optimizer.step()
    return model.eval()


def copy_state_dict(model):
    return {key: tensor.clone() for key, tensor in model.state_dict().items()}


def find_changed_keys(before, model):
    return {key for key, tensor in model.state_dict().items() if not torch.equal(tensor, before[key])}


def get_dtype_tolerance(dtype):
    return 12 * torch.finfo(dtype).eps


def run_grad_scaler_step(model, x, autocast):
    optimizer = torch.optim.AdamW(get_trainable_parameters(model).values())
    scaler = torch.amp.GradScaler(x.device.type, init_scale=256.0)
    with torch.autocast(x.device.type, torch.float16, enabled=autocast):
        loss = compute_loss(model.train()(x))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
