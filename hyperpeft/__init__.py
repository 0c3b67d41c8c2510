"""Adapters for frozen vision transformers."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .adapters import ARCAdapter, HyperAdapter, TokenAdapter
    from .backbones.registration import register_block
    from .core.activation import activate
    from .core.batch_selection import select_adapters
    from .core.compilation import compile_blocks
    from .core.injection import inject, remove
    from .core.merge import merge_arc
    from .core.summary import summary
    from .lean_training import lean
    from .optim import ConsistencyLoss, create_optimizer
    from .storage import adapter_info, load_adapter, save_adapter

__all__ = [
    "ARCAdapter",
    "ConsistencyLoss",
    "HyperAdapter",
    "TokenAdapter",
    "activate",
    "adapter_info",
    "compile_blocks",
    "create_optimizer",
    "inject",
    "lean",
    "load_adapter",
    "merge_arc",
    "register_block",
    "remove",
    "save_adapter",
    "select_adapters",
    "summary",
]

_DEFINING_MODULES = {
    "ARCAdapter": "adapters",
    "ConsistencyLoss": "optim",
    "HyperAdapter": "adapters",
    "TokenAdapter": "adapters",
    "activate": "core.activation",
    "adapter_info": "storage",
    "compile_blocks": "core.compilation",
    "create_optimizer": "optim",
    "inject": "core.injection",
    "lean": "lean_training",
    "load_adapter": "storage",
    "merge_arc": "core.merge",
    "register_block": "backbones.registration",
    "remove": "core.injection",
    "save_adapter": "storage",
    "select_adapters": "core.batch_selection",
    "summary": "core.summary",
}


def __getattr__(name: str) -> object:
    # Names are imported on first use, so that `hyperpeft --help` does not import torch.
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f".{_DEFINING_MODULES[name]}", __name__)
    return globals().setdefault(name, getattr(module, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
