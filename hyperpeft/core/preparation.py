"""Prepare the weights of all adapters of a model at once, with one operator for each step of preparation."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.dtypes import get_matmul_dtype
from .._utils.module_tree import InjectedModule, has_call_overrides
from .._utils.torch_internals import get_children, has_saved_tensors_hooks, is_fsdp_managed
from ..adapters.base import Adapter
from ..adapters.update import PreparedWeights
from .sites import NamedAdapters

type ParameterTensors = tuple[Tensor | None, ...]
type AdapterLookup = Callable[[Any], list[nn.Module]]  # From a block to the adapters that it will run.


class ForwardPass:
    """The prepared weights during one call of a backbone. No weight outlives it, so none can be stale."""

    def __init__(self, backbone: nn.Module, get_adapters: AdapterLookup) -> None:
        self.backbone, self._get_adapters = backbone, get_adapters
        self._weights: dict[tuple[torch.dtype, bool], dict[nn.Module, PreparedWeights]] = {}

    def get_weights(self, adapter: nn.Module, dtype: torch.dtype) -> PreparedWeights | None:
        key = dtype, torch.is_grad_enabled()
        if key not in self._weights:
            self._weights[key] = _prepare_stacked(self._iterate_adapters(self.backbone), dtype)
        return self._weights[key].get(adapter)

    def _iterate_adapters(self, module: nn.Module) -> Iterator[nn.Module]:
        """The adapters whose parameters can be read before their block runs.

        A hook may load a block's parameters, as FSDP's does, or detach its input from the graph.
        """
        for child in get_children(module).values():
            if child is None or isinstance(child, InjectedModule) or not get_children(child):
                continue
            if has_call_overrides(child) or is_fsdp_managed(child):
                continue
            if isinstance(get_children(child).get("adapters"), NamedAdapters):
                yield from self._get_adapters(child)
            else:
                yield from self._iterate_adapters(child)


CURRENT_PASS: ContextVar[ForwardPass | None] = ContextVar("hyperpeft_forward_pass", default=None)


def run_in_forward_pass(
    backbone: nn.Module,
    get_adapters: AdapterLookup,
    method: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    token = CURRENT_PASS.set(ForwardPass(backbone, get_adapters))
    try:
        return method(backbone, *args, **kwargs)
    finally:
        CURRENT_PASS.reset(token)


def get_prepared_weights(adapters: list[nn.Module], x: Tensor) -> list[PreparedWeights | None]:
    """The weights of each adapter for the block input `x`, or None if it must be called as a module."""
    if not isinstance(x, Tensor):  # torch.fx records module calls.
        return [None] * len(adapters)
    dtype = get_matmul_dtype(x)
    # A checkpoint repeats the block after the pass has ended, and must then save the same tensors.
    forward_pass = None if torch.compiler.is_compiling() or has_saved_tensors_hooks() else CURRENT_PASS.get()
    all_weights = []
    for adapter in adapters:
        weights = None if forward_pass is None else forward_pass.get_weights(adapter, dtype)
        if weights is None and isinstance(adapter, Adapter) and is_plain_adapter(adapter):
            weights = prepare_weights(adapter, adapter.get_parameter_tensors(), dtype)
        all_weights.append(weights)
    return all_weights


def is_plain_adapter(adapter: Adapter) -> bool:
    """Whether calling `adapter` is equivalent to `add_update` with its weights."""
    cls = type(adapter)
    return cls.forward is Adapter.forward and cls.delta is Adapter.delta and not has_call_overrides(adapter)


def prepare_weights(adapter: Adapter, tensors: ParameterTensors, dtype: torch.dtype) -> PreparedWeights:
    weights = adapter.prepare_weights(*tensors).to(dtype)
    return weights if weights.basis.is_cpu else weights.pad_codes()


def get_stacking_key(adapter: Adapter, tensors: ParameterTensors) -> tuple[object, ...]:
    """Equal for adapters whose parameters can be prepared as one stack."""
    layouts = [None if tensor is None else (tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
    return type(adapter), *adapter.get_preparation_options(), *layouts


def _prepare_stacked(adapters: Iterable[nn.Module], dtype: torch.dtype) -> dict[nn.Module, PreparedWeights]:
    groups: dict[tuple[object, ...], dict[Adapter, ParameterTensors]] = defaultdict(dict)
    for adapter in adapters:
        if isinstance(adapter, Adapter) and is_plain_adapter(adapter):
            tensors = adapter.get_parameter_tensors()
            # Frozen adapters form their own group, so that they do not start an autograd graph.
            flags = [tensor is not None and tensor.requires_grad for tensor in tensors]
            groups[get_stacking_key(adapter, tensors), *flags][adapter] = tensors
    weights_by_adapter: dict[nn.Module, PreparedWeights] = {}
    for group in groups.values():
        stacks = tuple(_stack(column) for column in zip(*group.values(), strict=True))
        all_weights = prepare_weights(next(iter(group)), stacks, dtype).unbind()
        weights_by_adapter.update(zip(group, all_weights, strict=True))
    return weights_by_adapter


def _stack(tensors: tuple[Tensor | None, ...]) -> Tensor | None:
    if tensors[0] is None:
        return None
    stacked = torch.stack(tensors)  # type: ignore[arg-type]
    if stacked.requires_grad:
        # Autograd then uses each slice as a parameter's gradient. It would copy non-contiguous slices.
        stacked.register_hook(_make_contiguous)
    return stacked


def _make_contiguous(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.contiguous()
