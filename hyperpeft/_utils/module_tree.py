"""Traverse, name and copy module trees."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from .torch_internals import WRAPPED_MODULE_ATTRIBUTES, get_children, has_hooks, iterate_own_tensors


class InjectedModule(nn.Module):
    """Marks the root of a subtree that hyperpeft added to a model."""


def get_peft_base_name(module: nn.Module) -> str | None:
    """For a layer of Hugging Face peft, such as a LoRA, the name of the child that it wraps."""
    if not hasattr(type(module), "adapter_layer_names"):
        return None
    return next((name for name in ("base_layer", "original_module") if name in get_children(module)), None)


def iterate_base_modules(
    root: nn.Module,
    prefix: str = "",
    *,
    canonical_paths: bool = False,
    is_leaf: Callable[[nn.Module], bool] | None = None,
) -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, without injected subtrees, so the cost is independent of the adapter count.

    Args:
        root: The module to traverse.
        prefix: The path of `root`.
        canonical_paths: Give a module that torch.compile, a checkpoint or peft wraps its wrapper's path.
        is_leaf: Selects modules whose children are skipped.
    """
    visited: set[nn.Module] = set()
    stack = [(prefix, root)]
    while stack:
        path, module = stack.pop()
        if module in visited:
            continue
        visited.add(module)
        yield path, module
        if is_leaf is not None and is_leaf(module):
            continue
        for name, child in reversed(list(module.named_children())):
            if isinstance(child, InjectedModule):
                continue
            if canonical_paths and _is_wrapped_module(module, name):
                stack.append((path, child))
            else:
                stack.append((f"{path}.{name}" if path else name, child))


def _is_wrapped_module(parent: nn.Module, name: str) -> bool:
    return name in WRAPPED_MODULE_ATTRIBUTES or name == get_peft_base_name(parent)


def get_named_tensors(module: nn.Module, prefix: str) -> dict[str, Tensor]:
    """The parameters and persistent buffers of `iterate_base_modules`, by canonical path."""
    return {
        f"{path}.{name}": tensor
        for path, owner in iterate_base_modules(module, prefix, canonical_paths=True)
        for name, tensor in iterate_own_tensors(owner)
    }


def get_nested_attribute(module: nn.Module, path: str) -> Any:
    """The attribute at a dotted `path`, or None if there is none."""
    attribute: Any = module
    for name in path.split("."):
        attribute = getattr(attribute, name, None)
    return attribute


def copy_module[Module: nn.Module](module: Module) -> Module:
    """`copy.deepcopy`, which by itself rejects the computed weight that `weight_norm` or `prune` caches."""
    memo = {
        id(value): value.detach().clone()
        for submodule in module.modules()
        for value in vars(submodule).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(module, memo)


def has_call_overrides(module: nn.Module) -> bool:
    """Whether calling `module` runs more than the `forward` of its class."""
    return "forward" in module.__dict__ or has_hooks(module)
