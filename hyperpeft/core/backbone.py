"""Mixins that keep a backbone's adapters consistent when other code acts on the model."""

import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._utils.patching import ModuleMixin
from .._utils.torch_internals import StateDictLoadingMixin
from .baseline import get_base_tensors
from .freezing import freeze_batch_norms
from .heads import Head
from .manager import AdapterManager
from .peft_layers import get_peft_tensors
from .state import STATE_ATTRIBUTE


class AdaptedBackboneMixin(ModuleMixin, StateDictLoadingMixin):
    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        modules = super().named_modules(*args, **kwargs)
        if torch.compiler.is_compiling():
            return modules
        # Pruning, peft and `convert_sync_batchnorm` do not notify the model. Optimizers, DDP and `update_bn`
        # find its layers through this method, so it is the last opportunity to react to them.
        manager = AdapterManager(self, self)
        if "peft" in sys.modules:
            _undo_peft_freezing(manager)
        if manager.state.has_batch_norm:
            freeze_batch_norms(self)
        if (name := manager.state.active_name) is not None:
            manager.freeze_unused_shared_modules(name)
        if len(manager.entries) < 2:
            return modules
        ranks = {module: rank for rank, head in enumerate(_get_heads(manager)) for module in head.modules()}
        return iter(sorted(modules, key=lambda item: ranks.get(item[1], -1)))

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state_dict = super().state_dict(*args, **kwargs)
        manager = AdapterManager(self, self)
        if len(manager.entries) > 1:
            prefix = kwargs.get("prefix", "")
            for name, head in zip([*manager.entries, None], _get_heads(manager), strict=True):
                head_prefix = (
                    prefix if name == manager.state.active_name else _get_parked_prefix(prefix, name)
                )
                for key in filter(state_dict.__contains__, head.state_dict(prefix=head_prefix)):
                    state_dict[key] = state_dict.pop(key)
        return state_dict

    def train(self, mode: bool = True) -> Self:
        if AdapterManager(self, self).state.has_batch_norm:
            freeze_batch_norms(self)
        return super().train(mode)

    def prepare_loading(self, state_dict: dict[str, Tensor], prefix: str) -> AbstractContextManager[object]:
        _reassign_head_keys(AdapterManager(self, self), state_dict, prefix)
        return nullcontext()


def _get_heads(manager: AdapterManager) -> list[Head]:
    """The heads in the order that `named_modules` and `state_dict` list them, whichever one is installed.

    An EMA pairs the tensors of two models by position, and the two may have different active adapters.
    """
    return [manager.get_head(name) for name in (*manager.entries, None)]


def _get_parked_prefix(prefix: str, name: str | None) -> str:
    return f"{prefix}{STATE_ATTRIBUTE}.tasks.{name}.parked."


def _undo_peft_freezing(manager: AdapterManager) -> None:
    """peft freezes every other parameter when it adds layers. Unfreeze the active adapter once after that."""
    name, state = manager.state.active_name, manager.state
    if name is not None:
        first_owner = next(iter(manager.get_site_adapters(name).values()), None) or manager.get_head(name)
        if any(parameter.requires_grad for parameter in first_owner.parameters()):
            return
    peft_keys = set(get_peft_tensors(manager.backbone, ""))
    has_new_layers = not peft_keys <= state.peft_keys
    state.peft_keys = peft_keys
    if has_new_layers and name is not None:
        manager.restore_requires_grad(name)


def _reassign_head_keys(manager: AdapterManager, state_dict: dict[str, Tensor], prefix: str) -> None:
    """Rename the head keys of a state dict that was saved while another adapter was active.

    The keys `head.*` hold the head of the adapter that was active, and would overwrite another's.
    """
    active_name = manager.state.active_name
    has_adapters, saved_name = _find_saved_active_name(manager, state_dict, prefix)
    if not has_adapters or saved_name == active_name:
        return

    head = manager.get_head(active_name)
    head_prefixes = tuple(f"{prefix}{head_name}." for head_name in head.library.head_names)
    for key in [key for key in state_dict if key.startswith(head_prefixes)]:
        tensor = state_dict.pop(key)
        if saved_name is not None:  # The head of the base model is not stored while an adapter is active.
            state_dict[_get_parked_prefix(prefix, saved_name) + key.removeprefix(prefix)] = tensor
    if active_name is None:
        state_dict.update(head.state_dict(prefix=prefix, keep_vars=True))
        return
    parked_prefix = _get_parked_prefix(prefix, active_name)
    for key in [key for key in state_dict if key.startswith(parked_prefix)]:
        state_dict[prefix + key.removeprefix(parked_prefix)] = state_dict.pop(key)


def _find_saved_active_name(
    manager: AdapterManager, state_dict: dict[str, Tensor], prefix: str
) -> tuple[bool, str | None]:
    """Whether `state_dict` has adapters, and the name that was active: the one without a parked head."""
    parked_pattern = re.compile(rf"{re.escape(prefix)}{STATE_ATTRIBUTE}\.tasks\.([^.]+)\.parked\.")
    adapter_pattern = re.compile(rf"{re.escape(prefix)}.+?\.adapters\.([^.]+)\.")
    parked_names = {match[1] for key in state_dict if (match := parked_pattern.match(key))}
    adapter_names = {match[1] for key in state_dict if (match := adapter_pattern.match(key))}
    # An active linear probe has no keys of its own. An adapter without a head never has parked keys.
    probe_names = {name for name, entry in manager.entries.items() if entry.spec.adapter_class is None}
    headless_names = {name for name in manager.entries if not manager.get_head(name).state_dict()}
    candidates = adapter_names - parked_names - headless_names or probe_names - parked_names - headless_names
    active_name = manager.state.active_name
    if active_name in candidates or (not candidates and active_name in headless_names):
        return True, active_name
    return bool(parked_names or adapter_names), min(candidates, default=None)


class ResizableBackboneMixin(ModuleMixin):
    """For a model with `set_input_size`, which resamples its position tables."""

    def set_input_size(self, *args: Any, **kwargs: Any) -> Any:
        previous_tensors = get_base_tensors(self, self)
        result = super().set_input_size(*args, **kwargs)  # type: ignore[misc]
        baseline = AdapterManager(self, self).state.baseline
        baseline.accept_resampled(previous_tensors, get_base_tensors(self, self))
        return result
