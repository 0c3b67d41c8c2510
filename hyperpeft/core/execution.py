"""One call of a block with its adapters. This is the function that `compile_blocks` compiles."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from .._utils.patching import get_original_class
from .._utils.torch_internals import disable_compiler, is_exporting, is_functorch_active
from ..adapters import ARCAdapter, HyperAdapter, TokenAdapter
from ..adapters.base import Adapter
from ..adapters.update import ActivationCompressor, PreparedWeights, add_update
from ..backbones.merge_plan import MergePlan
from ..backbones.spec import ClassTokenShortcut, InterceptionPoint, Interceptor
from ..backbones.tokens import compute_token_mask, get_window_layout, merge_windows, split_windows
from .proxy import ModuleProxy, SubclassProxy, Substitutes


@dataclass(frozen=True)  # Dynamo would guard on every field of a named tuple, such as the block's index.
class Site:
    """The position of one adapter. It reads the tensor at `source`, and adds to the one at `target`."""

    key: str  # The adapter's key in its `SiteAdapters`.
    block_index: int  # At injection.
    block_path: str
    branch: str
    source: InterceptionPoint
    target: InterceptionPoint
    mask_argument: tuple[int, str] | None  # As in `BlockInfo`.
    merge_plan: MergePlan | None  # None unless the adapter is affine.


class OperatorMode(ActivationCompressor, AbstractContextManager[Any], Protocol):
    """Replaces operators while it is entered, and compresses the adapters' saved activations."""


class ExecutionMode(Protocol):
    """Changes how the blocks of a model run while it trains. `lean` is the implementation."""

    @property
    def reads_original_weights(self) -> bool:
        """Whether its operators need the frozen parameters themselves, instead of casts."""

    def create_operator_mode(self, query_count: int | None) -> OperatorMode:
        """For one call of a block. With `query_count`, only that many leading tokens need attention."""

    def release(self, backbone: nn.Module) -> None:
        """Free any resources, after the last adapter has been removed."""

    def describe(self, blocks: list[Any]) -> list[str]:
        """Notes for `summary`."""


class BlockCall(NamedTuple):
    """Everything that is looked up for a call, so that running it does not depend on an adapter's name."""

    sites: list[Site]
    adapters: list[nn.Module]
    weights: list[PreparedWeights | None]  # None for an adapter that must be called as a module.
    substitutes: Substitutes
    execution_mode: ExecutionMode | None
    shortcut: ClassTokenShortcut | None  # Set if only the class token of the output is read.


def is_training_call(training: bool, x: object) -> bool:
    """Whether a call with the input `x` is part of a training step, as opposed to inference or export."""
    return (
        training
        and torch.is_grad_enabled()
        and isinstance(x, Tensor)
        and not (torch.jit.is_tracing() or is_exporting())
        and (torch.compiler.is_compiling() or not is_functorch_active())
    )


def run_block(block: nn.Module, call: BlockCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    forward = get_original_class(block).forward
    calls_super = "__class__" in forward.__code__.co_freevars
    if calls_super and torch.compiler.is_dynamo_compiling():
        return _run_block_uncompiled(block, call, args, kwargs)
    interceptors, query_count = (
        _restrict_to_class_token(call, args[0].shape[1]) if call.shortcut else ([], None)
    )
    mode = None if call.execution_mode is None else call.execution_mode.create_operator_mode(query_count)
    invocations = []
    for site, adapter, weights in zip(call.sites, call.adapters, call.weights, strict=True):
        invocation = _AdapterInvocation(block, site, adapter, weights, mode, args, kwargs)
        invocations.append(invocation)
        interceptors.append(Interceptor(site.target, invocation.add_update))
        if not invocation.reads_target:
            interceptors.append(Interceptor(site.source, invocation.record_source))
    proxy = (SubclassProxy if calls_super else ModuleProxy)(block, interceptors, call.substitutes)
    with nullcontext() if mode is None else mode:
        output = forward(proxy, *args, **kwargs)
    proxy.release()
    for invocation in invocations:
        if not invocation.was_applied:
            site = invocation.site
            raise RuntimeError(
                f"the {site.branch} adapter of {site.block_path} did not run: the block no longer calls "
                f"{site.source.path!r} or {site.target.path!r}. Undo the change to that layer."
            )
    return output


_run_block_uncompiled = disable_compiler(run_block)


def _restrict_to_class_token(call: BlockCall, token_count: int) -> tuple[list[Interceptor], int | None]:
    """Interceptors that skip the patch tokens, and the number of tokens that need attention, or None."""
    assert call.shortcut is not None
    mixing_points = []
    for site, adapter, weights in zip(call.sites, call.adapters, call.weights, strict=True):
        if weights is None or type(adapter) not in (HyperAdapter, TokenAdapter, ARCAdapter):
            return [], None  # A custom adapter or a hook may read any token.
        if getattr(adapter, "cls_update", "none") != "none":
            mixing_points.append(site.source)
    interceptors, has_single_query = call.shortcut.create_interceptors(token_count, mixing_points)
    return interceptors, 1 if has_single_query else None


class _AdapterInvocation:
    """One adapter, during one call of its block."""

    def __init__(
        self,
        block: nn.Module,
        site: Site,
        adapter: nn.Module,
        weights: PreparedWeights | None,
        compressor: ActivationCompressor | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.site, self.adapter, self.weights, self.compressor = site, adapter, weights, compressor
        self.reads_target = site.source == site.target
        self.source: Tensor | None = None
        self.was_applied = False
        self.mask = None
        if site.mask_argument is not None:
            index, name = site.mask_argument
            attention_mask = args[index] if index < len(args) else kwargs.get(name)
            if attention_mask is not None:
                self.mask = compute_token_mask(attention_mask, args[0])
        self.window_layout = None
        if site.source.is_windowed or site.target.is_windowed:
            # Once merged, an affine adapter applies to a window's padding too, so it must before merging.
            includes_padding = site.merge_plan is not None and self.reads_target
            self.window_layout = None if includes_padding else get_window_layout(block, args[0])

    def record_source(self, tensor: Tensor) -> Tensor:
        self.source = tensor
        return tensor

    def add_update(self, tensor: Tensor) -> Tensor:
        source = tensor if self.reads_target else self.source
        if source is None:  # Several branches share this drop_path, and this call belongs to another one.
            return tensor
        if self.was_applied:
            raise RuntimeError(
                f"the {self.site.branch} adapter of {self.site.block_path} would run twice: the block calls "
                f"{self.site.source.path!r} more than once. Give each branch its own layers."
            )
        self.source, self.was_applied = None, True
        layout = self.window_layout
        if layout is None:
            if self.weights is not None and source.ndim == tensor.ndim == 3:
                return self._run_adapter(source, tensor)
            tokens = source.flatten(1, -2)
            return self._run_adapter(tokens, tokens if self.reads_target else tensor.flatten(1, -2)).view_as(
                tensor
            )
        tokens = merge_windows(source, layout) if self.site.source.is_windowed else source.flatten(1, -2)
        if not self.site.target.is_windowed:
            return self._run_adapter(tokens, tensor.flatten(1, -2)).view_as(tensor)
        update = self._run_adapter(tokens, tokens.new_zeros(tokens.shape))
        return tensor + split_windows(update, layout).reshape_as(tensor).to(tensor.dtype)

    def _run_adapter(self, tokens: Tensor, base: Tensor) -> Tensor:
        adapter = self.adapter
        if self.weights is None or not isinstance(adapter, Adapter):
            return adapter(tokens, mask=self.mask, base=base)
        encoder, noise_std = adapter.create_encoder(), adapter.get_noise_std()
        return add_update(tokens, base, self.mask, self.weights, encoder, self.compressor, noise_std)
