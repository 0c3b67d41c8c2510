"""Read and modify tensors that may be sharded, or were created under `torch.inference_mode`."""

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def gather_full_tensor(tensor: Tensor) -> Tensor:
    """The detached, unsharded tensor. Under FSDP2 this is a collective call."""
    detached = tensor.detach()
    return detached.full_tensor() if is_sharded(tensor) else detached  # type: ignore[attr-defined]


def set_requires_grad(tensor: Tensor, requires_grad: bool) -> None:
    if tensor.requires_grad != requires_grad:
        with torch.inference_mode(tensor.is_inference()):
            tensor.requires_grad_(requires_grad)


def copy_values(target: Tensor, source: Tensor) -> None:
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(source)
