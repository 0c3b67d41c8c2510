"""Distinguish an ordinary call from one that a tracer, a compiler or a function transform observes."""

import torch
from torch import Tensor

from .torch_internals import is_forward_ad_active, is_functorch_active


def is_eager(x: object) -> bool:
    """Whether operators on `x` run at once, under nothing but reverse-mode autograd."""
    if not isinstance(x, Tensor) or torch.compiler.is_compiling():  # Under torch.fx, x is a Proxy.
        return False
    return not (torch.jit.is_tracing() or is_functorch_active() or is_forward_ad_active())
