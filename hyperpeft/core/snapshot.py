"""The modules of one adapter name, which a request keeps using if the name is replaced or removed."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from torch import Tensor, nn

from .._utils.module_tree import has_call_overrides
from .._utils.torch_internals import ModuleWatcher
from ..adapters.base import Adapter
from .heads import Head
from .preparation import ParameterTensors, get_stacking_key, is_plain_adapter
from .sites import SiteAdapters, get_adapter_parameters
from .state import AdapterEntry


class AdapterLayout:
    """Names with the same layout object have equal sites, shapes and options, and so run as one batch."""

    def __init__(self, key: Hashable, stacks: dict[nn.Module, list[list[int]]]) -> None:
        self.sort_key = hash(key)
        self.stacks = stacks  # For each block, the groups of site indices whose parameters can be stacked.


class ParameterTable(NamedTuple):
    """What a mixed batch reads from an adapter. Collecting it takes longer than a narrow model runs."""

    layout: AdapterLayout | None  # None if the adapters must be called as modules.
    tensors: dict[nn.Module, list[ParameterTensors]]  # By block and site index.
    by_block: dict[nn.Module, SiteAdapters]
    watcher: ModuleWatcher


_LAYOUTS: WeakValueDictionary[Hashable, AdapterLayout] = WeakValueDictionary()
_TABLES: WeakKeyDictionary[AdapterEntry, ParameterTable] = WeakKeyDictionary()


class AdapterSnapshot(NamedTuple):
    name: str | None
    entry: AdapterEntry | None  # None for the base model.
    by_block: dict[nn.Module, SiteAdapters]
    head: Head

    def is_active(self) -> bool:
        return self.entry is not None and self.entry.parked is None

    def get_inactive_trainable_parameters(self) -> list[nn.Parameter]:
        """The parameters that are frozen only because the adapter is inactive."""
        if self.entry is None or self.is_active():
            return []
        parameters = get_adapter_parameters(self.entry.shared, self.by_block.values())
        parameters.update(self.head.named_parameters("head"))
        return [
            parameter
            for key, parameter in parameters.items()
            if key not in self.entry.frozen_keys and not parameter.requires_grad
        ]

    def get_parameter_table(self) -> ParameterTable:
        assert self.entry is not None
        table = _TABLES.get(self.entry)
        if table is None or table.by_block != self.by_block or table.watcher.has_changed():
            table = _TABLES[self.entry] = _create_parameter_table(self.entry, self.by_block)
        return table


def _create_parameter_table(entry: AdapterEntry, by_block: dict[nn.Module, SiteAdapters]) -> ParameterTable:
    adapters_by_block = {block: each.get_sites()[1] for block, each in by_block.items()}
    adapters = [adapter for each in adapters_by_block.values() for adapter in each]
    layers = [layer for module in (*adapters, *entry.shared.values()) for layer in module.modules()]
    builtin_adapters = [each for each in adapters if isinstance(each, Adapter) and is_plain_adapter(each)]
    if len(builtin_adapters) < len(adapters) or any(map(has_call_overrides, layers)):
        return ParameterTable(None, {}, {}, ModuleWatcher([], []))
    remaining_adapters = iter(builtin_adapters)
    tensors: dict[nn.Module, list[ParameterTensors]] = defaultdict(list)
    stacks, site_keys = {}, []
    for block, site_adapters in by_block.items():
        indices_by_key = defaultdict(list)
        for index, (site, adapter) in enumerate(zip(site_adapters.sites, remaining_adapters, strict=False)):
            tensors[block].append(adapter.get_parameter_tensors())
            stacking_key = get_stacking_key(adapter, tensors[block][index])
            indices_by_key[stacking_key].append(index)
            options = adapter.create_encoder(), adapter.get_noise_std()
            site_keys.append((id(block), site.key, stacking_key, options))
        stacks[block] = list(indices_by_key.values())
    if not all(
        _is_plain_parameter(tensor) for sites in tensors.values() for site in sites for tensor in site
    ):
        return ParameterTable(None, {}, {}, ModuleWatcher([], []))
    key: tuple[object, ...] = tuple(site_keys)
    option_owners = [*builtin_adapters, *(layer for layer in layers if isinstance(layer, nn.Dropout))]
    watcher = ModuleWatcher([*by_block.values(), *layers], option_owners)
    return ParameterTable(_LAYOUTS.setdefault(key, AdapterLayout(key, stacks)), tensors, by_block, watcher)


def _is_plain_parameter(tensor: Tensor | None) -> bool:
    """False for a sharded parameter, or the result of a parametrization."""
    return tensor is None or type(tensor) is nn.Parameter
