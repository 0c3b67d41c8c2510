"""What a backbone does around its own forward pass."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.patching import ModuleMixin
from .._utils.torch_internals import disable_compiler, is_replica
from ..backbones.discovery import LIBRARIES
from ..backbones.spec import ClassTokenShortcut
from .batch_selection import OpenSelection
from .block import AdaptedBlock
from .execution import is_training_call
from .lock import get_backbone_lock
from .manager import AdapterManager
from .preparation import CURRENT_PASS, run_in_forward_pass
from .selected_pass import SelectedPass
from .selection_context import SELECTION_COUNTER, find_selection

_FEATURE_METHODS = ("forward_features", "forward_intermediates")
_HEAD_METHODS = (
    "forward",
    "forward_head",
    *(name for library in LIBRARIES for name in library.image_methods),
)


class BackboneForwardMixin(ModuleMixin):
    """Wraps the methods that run blocks or the head. The wrappers keep their signatures for torch.fx."""

    class_token_shortcut: ClassTokenShortcut | None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "mixins" not in vars(cls):  # Another library's subclass inherits the wrappers.
            return
        for name in {*_FEATURE_METHODS, *_HEAD_METHODS}:
            if hasattr(cls, name):
                setattr(cls, name, _wrap_method(getattr(cls, name), name))

    def remove_mixin_attributes(self) -> None:
        del self.class_token_shortcut
        super().remove_mixin_attributes()


def _wrap_method(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    def run_with_shortcut(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        shortcut = _find_usable_shortcut(self, args[0]) if name == "forward" and args else None
        return (method if shortcut is None else shortcut.forward)(self, *args, **kwargs)

    @functools.wraps(method)
    def run_method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, BackboneForwardMixin):
            return method(self, *args, **kwargs)
        if args and isinstance(args[0], torch.fx.Proxy):
            if find_selection(self) is not None:
                raise RuntimeError("torch.fx cannot trace under select_adapters: call activate instead")
            x = args[0] if name == "forward_head" else _add_shared_parameters_to_graph(self, args[0])
            return method(self, x, *args[1:], **kwargs)
        if not torch.compiler.is_dynamo_compiling():
            return _run_pass(self, run_with_shortcut, name in _HEAD_METHODS, args, kwargs)
        if SELECTION_COUNTER.is_positive:  # A graph cannot depend on the calling thread's selection.
            return _run_pass_uncompiled(self, run_with_shortcut, name in _HEAD_METHODS, args, kwargs)
        return run_with_shortcut(self, *args, **kwargs)

    return run_method


def _run_pass(
    backbone: nn.Module,
    method: Callable[..., Any],
    uses_head: bool,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    current_pass = CURRENT_PASS.get()
    if current_pass is not None and current_pass.backbone is backbone:  # One wrapped method calls another.
        return method(backbone, *args, **kwargs)
    if SELECTION_COUNTER.is_positive and is_replica(backbone):
        raise RuntimeError("select_adapters does not support DataParallel: use one model for each device")
    selection = find_selection(backbone)
    if isinstance(selection, OpenSelection):
        return selection.run_method(method, uses_head, args, kwargs)
    if isinstance(selection, SelectedPass):  # The user's wrapper has kept a bound method of the backbone.
        return method(selection.model, *args, **kwargs)
    lock = get_backbone_lock(backbone)
    # Another thread may switch, replace or remove the active adapter during the pass. The output would then
    # mix two adapters, so the pass is repeated while such calls wait.
    with lock.commit_mutex:
        switch_count = lock.switch_count
    try:
        output = run_in_forward_pass(backbone, _get_active_adapters, method, args, kwargs)
    except Exception:
        if not lock.was_switched_by_other_thread(switch_count):
            raise
    else:
        if not lock.was_switched_by_other_thread(switch_count):
            return output
    with lock.mutex:
        return run_in_forward_pass(backbone, _get_active_adapters, method, args, kwargs)


_run_pass_uncompiled = disable_compiler(_run_pass)


def _get_active_adapters(block: AdaptedBlock) -> list[nn.Module]:
    return block.get_active_sites()[1] if isinstance(block, AdaptedBlock) else []


def _find_usable_shortcut(backbone: nn.Module, x: object) -> ClassTokenShortcut | None:
    """The shortcut through the last block, in training only: it changes the rounding of that block."""
    shortcut = getattr(backbone, "class_token_shortcut", None)
    if shortcut is None or not is_training_call(backbone.training, x):
        return None
    return shortcut if isinstance(shortcut.get_last_block(backbone), AdaptedBlock) else None


def _add_shared_parameters_to_graph(backbone: nn.Module, x: torch.fx.Proxy) -> torch.fx.Proxy:
    """Make a torch.fx graph refer to the shared parameters.

    A traced model owns only the modules and parameters that its graph refers to. If blocks are leaves of
    the graph, nothing else refers to the parameters that they share.
    """
    entries = AdapterManager(backbone, backbone).entries.values()
    parameters = [parameter for entry in entries for parameter in entry.shared.parameters()]
    if not parameters or x.node.target is retain_parameters:
        return x
    return x.tracer.create_proxy("call_function", retain_parameters, (x, *parameters), {})


def retain_parameters(x: Tensor, *parameters: Tensor) -> Tensor:
    return x
