"""Select adapters for the current thread or asyncio task, without modifying the model."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor, nn

from .._utils.generators import check_not_suspended, find_enclosing_generator
from .._utils.torch_internals import list_tensors
from ..backbones.discovery import iterate_blocks
from .batch_heads import run_by_rows
from .lock import get_backbone_lock
from .manager import AdapterManager
from .selected_pass import SelectedPass
from .selection_context import BlockAdapters, find_selection, use_selection
from .snapshot import AdapterSnapshot


def select_adapters(
    model: nn.Module, names: str | Iterable[str | None] | None
) -> AbstractContextManager[None]:
    """Use the given adapters and their heads inside a `with` block, in this thread or asyncio task only.

    Child tasks and `asyncio.to_thread` inherit the selection, as they do any context variable.
    The block keeps the adapters that it started with, even if another thread replaces or removes them. With
    gradients enabled, backward reaches exactly the selected adapters, whether or not they are active.

    Args:
        model: A model with adapters.
        names: One name, None for the base model, or a sequence with one of those for each image. Logits are
            then [batch, largest class count], and -inf after each row's own class count.
    """
    is_single = names is None or isinstance(names, str)
    if not is_single and (not isinstance(names, Iterable) or isinstance(names, bytes | Set | Mapping)):
        raise TypeError(f"names must be a str, None or a sequence of those, got {type(names).__name__}")
    row_names: list[Any] = [names] if is_single else list(names)  # type: ignore[arg-type]
    if not row_names:
        raise ValueError("names is empty: pass one name for each image")
    manager = AdapterManager.require(model, "select adapters")
    for index, name in enumerate(row_names):
        if not isinstance(name, str | None):
            raise TypeError(f"names[{index}] must be a str or None, got {name!r}")
    return _open_selection(manager, row_names, is_single)


@contextmanager
def _open_selection(manager: AdapterManager, row_names: list[str | None], is_single: bool) -> Iterator[None]:
    if isinstance(enclosing := find_selection(manager.backbone), OpenSelection):
        check_not_suspended(enclosing.generator, "select_adapters")
    lock = get_backbone_lock(manager.backbone)
    indices = {name: index for index, name in enumerate(dict.fromkeys(row_names))}
    with lock.commit_mutex:
        blocks = [block for _, block in iterate_blocks(manager.backbone)]
        snapshots = manager.create_snapshots(list(indices), blocks)
        lock.selection_count += 1
    row_indices = None if is_single else [indices[name] for name in row_names]
    selection = OpenSelection(
        manager.backbone, frozenset([manager.backbone, *blocks]), snapshots, row_indices
    )
    selection.generator = find_enclosing_generator()
    try:
        with use_selection(selection):
            yield
    finally:
        selection.close()
        with lock.commit_mutex:
            lock.selection_count -= 1
        if not manager.entries:  # `remove` defers this step while a selection is open.
            with lock.mutex:
                manager.detach_if_unused()


class OpenSelection:
    """One `with select_adapters(...)` block."""

    def __init__(
        self,
        backbone: nn.Module,
        modules: frozenset[nn.Module],
        snapshots: list[AdapterSnapshot],
        row_indices: list[int] | None,
    ) -> None:
        self.backbone, self.modules, self.snapshots = backbone, modules, snapshots
        self.row_indices = row_indices  # An index into `snapshots` for each image, or None for any batch.
        self.generator: FrameType | None = None  # The generator that contains the `with` statement, if any.

    def close(self) -> None:
        """A task that began inside the block keeps this object in its context."""
        self.snapshots, self.generator = [], None

    def _start_pass(self) -> SelectedPass:
        if not (snapshots := self.snapshots):
            raise RuntimeError(
                "this task or thread began inside a `with select_adapters(...)` block that has ended. "
                "Wait for it inside that block, or call select_adapters in the task."
            )
        return SelectedPass(self.backbone, self.modules, snapshots, self.row_indices or [])

    def resolve_block(self, block: nn.Module, x: Tensor) -> BlockAdapters:
        """For a block that the user calls directly, outside a forward pass of the backbone."""
        self._validate_batch_size(x)
        return self._start_pass().resolve_block(block, x)

    def run_method(
        self, method: Callable[..., Any], uses_head: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Call `method` of the backbone with the selected adapters and heads."""
        # The images have the most axes. A model such as CLIP also takes text, in a batch of another size.
        if inputs := [tensor for tensor in list_tensors((args, kwargs)) if tensor.is_floating_point()]:
            self._validate_batch_size(max(inputs, key=lambda tensor: tensor.ndim))
        if uses_head and len(self.snapshots) > 1:
            self._validate_heads()
            # Pooling precedes the head modules, so images that differ in it need separate passes.
            keys = [(each.head.get_global_pool(), *each.head.get_modules()) for each in self.snapshots]
            if len(distinct_keys := list(dict.fromkeys(keys))) > 1:
                partitions = [distinct_keys.index(keys[index]) for index in self.row_indices or ()]
                parts = [self._select_rows(partitions, index) for index in range(len(distinct_keys))]
                functions = [partial(_run_part, part, method) for part in parts]
                return run_by_rows(functions, partitions, args, kwargs)
        return self._start_pass().run_method(method, uses_head, args, kwargs)

    def _select_rows(self, partitions: list[int], partition: int) -> OpenSelection:
        indices = [
            index for index, each in zip(self.row_indices or (), partitions, strict=True) if each == partition
        ]
        positions = {index: position for position, index in enumerate(dict.fromkeys(indices))}
        snapshots = [self.snapshots[index] for index in positions]
        return OpenSelection(self.backbone, self.modules, snapshots, [positions[index] for index in indices])

    def _validate_batch_size(self, x: Tensor) -> None:
        if self.row_indices is not None and len(self.row_indices) != x.shape[0]:
            raise ValueError(
                f"select_adapters got {len(self.row_indices)} names, but the batch has {x.shape[0]} images: "
                "pass one name for each image"
            )

    def _validate_heads(self) -> None:
        """Features can share a batch, as can logits, but not both."""
        headless = [snapshot for snapshot in self.snapshots if not snapshot.head.has_classifier()]
        if 0 < len(headless) < len(self.snapshots):
            name = headless[0].name
            description = "the base model (None)" if name is None else f"the adapter {name!r}"
            raise ValueError(
                f"the head of {description} is not a classifier, so it cannot share a batch with "
                "classifiers. Run it in a batch of its own, or call forward_features."
            )


def _run_part(selection: OpenSelection, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return selection.run_method(method, True, args, kwargs)
