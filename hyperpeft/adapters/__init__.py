"""The adapters, as modules on [batch, tokens, dim] tensors. This package knows no model library."""

from .arc import ARCAdapter
from .hyper import HyperAdapter
from .token import TokenAdapter

__all__ = ["ARCAdapter", "HyperAdapter", "TokenAdapter"]
