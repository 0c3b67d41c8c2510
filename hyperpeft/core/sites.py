"""The containers of a block's adapters."""

from collections.abc import Iterable

from torch import nn

from .._utils.module_tree import InjectedModule
from .execution import Site


class SiteAdapters(nn.ModuleDict):
    """The adapters of one name in one block, by site key."""

    def __init__(self) -> None:
        super().__init__()
        self.sites: tuple[Site, ...] = ()
        self.tensor_keys: frozenset[str] = frozenset()  # At injection.

    def get_sites(self) -> tuple[list[Site], list[nn.Module]]:
        """The sites, and their modules."""
        return list(self.sites), [self[site.key] for site in self.sites]


class NamedAdapters(InjectedModule, nn.ModuleDict):
    """A block's child `adapters`: its `SiteAdapters`, by adapter name."""


def get_adapter_parameters(shared: nn.Module, blocks: Iterable[SiteAdapters]) -> dict[str, nn.Parameter]:
    """The parameters of one name without its head, under keys that pruning and sharding do not change."""
    parameters = dict(shared.named_parameters("shared"))
    for adapters in blocks:
        parameters.update(adapters.named_parameters(f"adapter.{adapters.sites[0].block_index}"))
    return parameters
