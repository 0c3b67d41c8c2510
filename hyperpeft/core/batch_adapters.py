"""Give each image of a batch its own adapter, inside a block."""

from collections import defaultdict
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from .._utils.dtypes import get_matmul_dtype
from ..adapters.base import Adapter
from ..adapters.update import PreparedWeights
from .inactive import TrainableAliases
from .preparation import get_prepared_weights, prepare_weights
from .selection_context import BlockAdapters
from .snapshot import AdapterLayout, AdapterSnapshot, ParameterTable


class _Group(NamedTuple):
    """The names that have one layout. They run as one batched matrix multiplication."""

    layout: AdapterLayout
    tables: list[ParameterTable]
    # For each image, an index into `tables`, or `len(tables)` for zero weights if it belongs to another
    # group. Shapes are then the same for any mix of names. None stands for one image for each table.
    table_indices: Tensor | None


class BatchAdapters:
    """The adapters of the blocks, for one forward pass.

    Args:
        snapshots: The distinct selected names, in the order of their first images.
        row_indices: An index into `snapshots` for each image. Unused if there is only one snapshot.
    """

    def __init__(
        self,
        snapshots: list[AdapterSnapshot],
        row_indices: list[int],
        aliases: TrainableAliases,
        device: torch.device,
    ) -> None:
        self.snapshots, self.row_count, self.aliases = snapshots, len(row_indices), aliases
        self.is_uniform = len(snapshots) == 1
        self.groups: list[_Group] = []
        self.module_rows: list[tuple[AdapterSnapshot, Tensor | None]] = []  # The names without a layout.
        if self.is_uniform and not aliases:
            return
        tables_by_layout: dict[AdapterLayout, dict[int, ParameterTable]] = defaultdict(dict)
        for index, snapshot in enumerate(snapshots):
            if not snapshot.by_block:
                continue
            table = snapshot.get_parameter_table()
            if table.layout is not None:
                tables_by_layout[table.layout][index] = table
                continue
            rows = [row for row, each in enumerate(row_indices) if each == index]
            self.module_rows.append(
                (snapshot, None if self.is_uniform else torch.tensor(rows, device=device))
            )
        for layout in sorted(tables_by_layout, key=lambda layout: layout.sort_key):  # For compiled graphs.
            tables = tables_by_layout[layout]
            positions = {index: position for position, index in enumerate(tables)}
            table_indices = None
            if not self.is_uniform and len(tables) < len(row_indices):
                indices = [positions.get(index, len(tables)) for index in row_indices]
                table_indices = torch.tensor(indices, device=device)
            self.groups.append(_Group(layout, list(tables.values()), table_indices))

    def get_uniform_adapters(self, block: nn.Module) -> list[nn.Module]:
        """The adapters of `block`, if they run exactly as an active adapter does."""
        site_adapters = self.snapshots[0].by_block.get(block)
        if not self.is_uniform or self.aliases or site_adapters is None:
            return []
        return site_adapters.get_sites()[1]

    def resolve_block(self, block: nn.Module, x: Tensor) -> BlockAdapters:
        if adapters := self.get_uniform_adapters(block):
            sites = list(self.snapshots[0].by_block[block].sites)
            return BlockAdapters(sites, adapters, get_prepared_weights(adapters, x))
        resolved = BlockAdapters([], [], [])
        for group in self.groups:
            if block in group.layout.stacks:
                sites, adapters = group.tables[0].by_block[block].get_sites()
                resolved.sites.extend(sites)
                resolved.adapters.extend(adapters)
                resolved.weights.extend(self._gather_weights(group, block, adapters, get_matmul_dtype(x)))
        for snapshot, rows in self.module_rows:
            if block in snapshot.by_block:
                sites, adapters = self.aliases.get_module(snapshot.by_block[block]).get_sites()
                resolved.sites.extend(sites)
                resolved.adapters.extend(
                    each if rows is None else _RowAdapter(each, rows, self.row_count) for each in adapters
                )
                resolved.weights.extend([None] * len(sites))
        return resolved

    def _gather_weights(
        self, group: _Group, block: nn.Module, adapters: list[nn.Module], dtype: torch.dtype
    ) -> list[PreparedWeights]:
        """The weights of each site, with a leading dimension of images unless the batch is uniform."""
        tensors_by_name = [table.tensors[block] for table in group.tables]
        weights_by_site: dict[int, PreparedWeights] = {}
        for site_indices in group.layout.stacks[block]:
            leading_shape = (len(site_indices),) + (() if self.is_uniform else (len(group.tables),))
            rows = [tensors[index] for index in site_indices for tensors in tensors_by_name]
            stacks = tuple(self._stack(column, leading_shape) for column in zip(*rows, strict=True))
            weights = prepare_weights(cast(Adapter, adapters[site_indices[0]]), stacks, dtype)
            if group.table_indices is not None:
                weights = weights.select_images(group.table_indices)
            weights_by_site.update(zip(site_indices, weights.unbind(), strict=True))
        return [weights_by_site[index] for index in range(len(adapters))]

    def _stack(self, tensors: tuple[Tensor | None, ...], leading_shape: tuple[int, ...]) -> Tensor | None:
        if tensors[0] is None:
            return None
        # For thousands of small tensors, `cat` takes a fraction of the host time of `stack`.
        concatenated = torch.cat(self.aliases.get_tensors(cast(tuple[Tensor, ...], tensors)))
        return concatenated.view(*leading_shape, *tensors[0].shape)


class _RowAdapter(nn.Module):
    """Calls an adapter on some images of the batch."""

    def __init__(self, adapter: nn.Module, rows: Tensor, row_count: int) -> None:
        super().__init__()
        self.adapter, self.rows, self.row_count = adapter, rows, row_count
        self.training = adapter.training

    def forward(self, x: Tensor, mask: Tensor | None, base: Tensor) -> Tensor:
        def select_rows(tensor: Tensor) -> Tensor:
            return tensor.unflatten(0, (self.row_count, -1))[self.rows].flatten(0, 1)

        # The first dimension has several entries for each image if an affine adapter applies to windows.
        output = self.adapter(
            select_rows(x), mask=None if mask is None else mask[self.rows], base=select_rows(base)
        )
        by_image = base.unflatten(0, (self.row_count, -1))
        return by_image.index_copy(0, self.rows, output.unflatten(0, (len(self.rows), -1))).flatten(0, 1)
