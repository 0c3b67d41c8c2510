"""Compile each distinct block of a model once."""

import itertools
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from types import FunctionType
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._utils.dtypes import get_matmul_dtype
from .._utils.module_tree import InjectedModule, get_named_tensors, has_call_overrides
from .._utils.patching import get_original_class
from .._utils.torch_internals import get_children
from ..backbones.discovery import describe_blocks, get_library
from ..backbones.library import ModelLibrary
from .block import AdaptedBlock, patch_block
from .execution import BlockCall, run_block
from .manager import AdapterManager
from .proxy import Substitutes, needs_module_call

_FUNCTION_IDS = itertools.count()


def compile_blocks[Model: nn.Module](model: Model, **compile_options: Any) -> Model:
    """Run the transformer blocks of an adapted model through torch.compile, in place.

    Blocks of equal structure share one graph, whatever their index and the adapter's name. Each graph is
    compiled at its first call. State dict keys, saving and switching are unaffected; `remove` and
    `merge_arc` undo it. A block runs uncompiled while one of its layers has a hook.

    Args:
        model: A model with adapters.
        **compile_options: For `torch.compile`, such as `mode`, `dynamic` or `fullgraph`.
    """
    backbone = AdapterManager.require(model, "compile the blocks").backbone
    torch.compile(run_block, **compile_options)  # Validates the options, without compiling.
    blocks = [block.module for block in describe_blocks(backbone)]
    library = get_library(backbone)
    has_drop_path = any(rate for block in blocks for rate in library.get_drop_path_rates(block).values())
    functions = _CompiledFunctions(compile_options)
    for block in blocks:
        patch_block(block).block_runner = _CompiledRunner(functions, _describe_block(block), has_drop_path)
    return model


def _describe_block(block: nn.Module) -> str:
    shapes = [tuple(tensor.shape) for tensor in get_named_tensors(block, "").values()]
    return f"{get_original_class(block).__name__}{shapes}"


class _CompiledFunctions:
    """Compiled copies of `run_block`, by a key that describes the call.

    Dynamo caches at most 8 graphs for a code object, and makes a size dynamic once it has seen two values
    there. With one code object for all keys, the stages of Swin would exhaust the cache and become dynamic.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        self.functions: dict[Hashable, Callable[..., Any]] = {}

    def get_or_compile(self, key: Hashable) -> Callable[..., Any]:
        if key not in self.functions:
            code = run_block.__code__.replace(co_name=f"run_block_{next(_FUNCTION_IDS)}")
            self.functions[key] = torch.compile(FunctionType(code, run_block.__globals__), **self.options)
        return self.functions[key]

    def __deepcopy__(self, memo: object) -> Self:
        return self  # The functions hold no weights, so a copy of the model can use the same graphs.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.options,)


class _CompiledRunner:
    """The `BlockRunner` of one block. It removes the differences between blocks that need no other graph."""

    def __init__(self, functions: _CompiledFunctions, description: str, has_drop_path: bool) -> None:
        self.functions, self.description, self.has_drop_path = functions, description, has_drop_path

    def __call__(
        self, block: AdaptedBlock, call: BlockCall, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        x = args[0] if args else None
        hook_substitutes = _find_hook_substitutes(block, block.library)
        if x is None or hook_substitutes is None or _has_hooked_adapter(call):
            return run_block(block, call, args, kwargs)
        call = call._replace(substitutes=hook_substitutes | call.substitutes)
        x = x.contiguous()
        has_gradients = torch.is_grad_enabled()
        if has_gradients and not x.requires_grad and _has_trainable_adapter(call):
            x = x.detach().requires_grad_()  # As in the later blocks.
        if self.has_drop_path:
            call = call._replace(substitutes=call.substitutes | _get_drop_path_substitutes(block, x.device))
        adapter_keys = [
            (
                site.key,
                type(adapter),
                None if weights is None else (weights.down.ndim, *weights.down.shape[-2:]),
            )
            for site, adapter, weights in zip(call.sites, call.adapters, call.weights, strict=True)
        ]
        modes = block.training, has_gradients, get_matmul_dtype(x), call.shortcut is None
        return self.functions.get_or_compile((self.description, modes, *adapter_keys))(
            block, call, (x, *args[1:]), kwargs
        )


def _has_trainable_adapter(call: BlockCall) -> bool:
    tensors = (
        adapter.parameters() if weights is None else (weights.basis, weights.down)
        for adapter, weights in zip(call.adapters, call.weights, strict=True)
    )
    return any(tensor.requires_grad for each in tensors for tensor in each)


def _has_hooked_adapter(call: BlockCall) -> bool:
    adapters = (each for each, weights in zip(call.adapters, call.weights, strict=True) if weights is None)
    return any(has_call_overrides(layer) for adapter in adapters for layer in adapter.modules())


def _find_hook_substitutes(module: nn.Module, library: ModelLibrary) -> Substitutes | None:
    """Substitutes that bypass the idle hooks of the module's layers, or None if a hook has to run.

    Dynamo does not check for hooks before it reuses a graph, so it would skip those of another block.
    """
    substitutes: Substitutes = {}
    for name, child in get_children(module).items():
        if child is None or isinstance(child, InjectedModule):
            continue
        has_overrides = has_call_overrides(child)
        nested = _find_hook_substitutes(child, library)
        if nested is None or (has_overrides and needs_module_call(child, library)):
            return None
        if nested or has_overrides:
            substitutes[name] = nested
    return substitutes


def _get_drop_path_substitutes(block: AdaptedBlock, device: torch.device) -> Substitutes:
    """Stochastic depth with its rate as a graph input. As a constant, it would differ in every block."""
    rates = block.library.get_drop_path_rates(block)
    if not block.training and not any(rates.values()):
        return dict.fromkeys(rates, _return_input)
    return {name: partial(_drop_path, _get_keep_probability(rate, device)) for name, rate in rates.items()}


@lru_cache(maxsize=1024)
def _get_keep_probability(rate: float, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((1,), 1 - rate, device=device)


def _drop_path(keep_probability: Tensor, x: Tensor) -> Tensor:
    samples = torch.rand((x.shape[0],) + (1,) * (x.ndim - 1), device=x.device)
    return x * torch.where(samples < keep_probability, 1 / keep_probability, 0).to(x.dtype)


def _return_input(x: Tensor) -> Tensor:
    return x
