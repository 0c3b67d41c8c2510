"""Cast the frozen linear layers of a block once. Autocast caches casts only for trainable parameters."""

import inspect
import threading
from functools import cache
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .._utils.module_tree import InjectedModule
from .._utils.patching import get_original_class
from .._utils.torch_internals import get_children, is_unwritten, watch_for_writes
from ..backbones.library import ModelLibrary
from .proxy import ProxyMethod, Substitutes, needs_module_call

type _CastKey = tuple[torch.dtype, int, torch.Size, tuple[int, ...]]  # With the offset, shape and strides.

# Keyed weakly by storage instead of stored on the model, so copies, pickles and state dicts never contain a
# cast, and a cast is freed with its original.
_CASTS: WeakKeyDictionary[torch.UntypedStorage, dict[_CastKey, Tensor]] = WeakKeyDictionary()
_CASTS_LOCK = threading.Lock()


def get_cast_substitutes(block: nn.Module, library: ModelLibrary, dtype: torch.dtype) -> Substitutes:
    """Substitutes that give the frozen linear layers of `block` their parameters in `dtype`."""
    substitutes = _collect_substitutes(block, library, dtype)
    # Some blocks call their layers from a method other than forward.
    return substitutes | _get_proxy_methods(get_original_class(block)) if substitutes else substitutes  # type: ignore[arg-type]


def clear_casts(module: nn.Module) -> None:
    for parameter in module.parameters():
        if type(parameter) is nn.Parameter:
            _CASTS.pop(parameter.untyped_storage(), None)


def _collect_substitutes(module: nn.Module, library: ModelLibrary, dtype: torch.dtype) -> Substitutes:
    substitutes = {}
    for name, child in get_children(module).items():
        if type(child) is nn.Linear:
            casts = {"weight": _get_cast(child.weight, dtype), "bias": _get_cast(child.bias, dtype)}
            child_substitutes = {key: cast for key, cast in casts.items() if cast is not None}
        elif child is None or isinstance(child, InjectedModule) or not get_children(child):
            continue
        else:
            child_substitutes = (
                _collect_substitutes(child, library, dtype) if library.supports_proxy(child) else {}
            )
        if child_substitutes and not needs_module_call(child, library):
            substitutes[name] = child_substitutes
    return substitutes


@cache
def _get_proxy_methods(cls: type[nn.Module]) -> Substitutes:
    methods = {name: inspect.getattr_static(cls, name) for name in dir(cls) if not hasattr(nn.Module, name)}
    return {name: ProxyMethod(method) for name, method in methods.items() if inspect.isfunction(method)}


def _get_cast(parameter: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """The cached cast of a frozen float32 parameter. None leaves the cast to autocast."""
    if type(parameter) is not nn.Parameter or parameter.requires_grad or parameter.dtype != torch.float32:
        return None
    storage = parameter.untyped_storage()
    key = dtype, int(parameter.storage_offset()), parameter.shape, parameter.stride()
    if not storage.resizable():  # NumPy may have a view of it, and writes through that cannot be detected.
        return None
    if is_unwritten(parameter) and (cast := _CASTS.get(storage, {}).get(key)) is not None:
        return cast
    if parameter.is_meta or (parameter.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    with _CASTS_LOCK, torch.inference_mode(False):  # The cast may later be saved for backward.
        casts = _CASTS.pop(storage, {})
        if not is_unwritten(parameter):
            # Some operators request write access only to read. A CUDA graph needs such a cast to stay alive.
            casts = {key: cast for key, cast in casts.items() if cast.equal(_cast_view(parameter, key))}
        if key not in casts:
            casts[key] = _cast_view(parameter, key)
        if not watch_for_writes(parameter):
            return None
        _CASTS[storage] = casts
        return casts[key]


def _cast_view(parameter: Tensor, key: _CastKey) -> Tensor:
    dtype, offset, shape, strides = key
    return parameter.as_strided(shape, strides, offset).to(dtype)
