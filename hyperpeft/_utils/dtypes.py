"""Rules for mixed precision."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from .torch_internals import is_any_autocast_enabled


def get_matmul_dtype(x: Tensor) -> torch.dtype:
    """The dtype of a matrix multiplication with `x`: the autocast dtype if enabled, else `x.dtype`."""
    return torch.get_autocast_dtype(x.device.type) if is_autocast_enabled(x) else x.dtype


def is_autocast_enabled(x: Tensor) -> bool:
    """Whether autocast applies to operators on `x`."""
    if not isinstance(x, Tensor) or not is_any_autocast_enabled():  # Under torch.fx, x is a Proxy.
        return False
    return x.dtype != torch.float64 and not x.is_meta and torch.is_autocast_enabled(x.device.type)


def disable_autocast(x: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(x.device.type, enabled=False) if is_autocast_enabled(x) else nullcontext()


def promote_to_float32(dtype: torch.dtype) -> torch.dtype:
    """float32 for a half-precision `dtype`, otherwise `dtype`."""
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


def to_float32_or_wider(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):  # Under torch.fx, the dtype is known only at run time.
        return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return tensor.float() if is_half_precision(tensor) else tensor


def is_half_precision(tensor: Tensor) -> bool:
    return tensor.dtype != promote_to_float32(tensor.dtype)


def to_float64(tensor: Tensor) -> Tensor:
    """`tensor` in float64: on its own device, or on the CPU if that is MPS, which has no float64."""
    return tensor.to("cpu" if tensor.is_mps else tensor.device).double()
