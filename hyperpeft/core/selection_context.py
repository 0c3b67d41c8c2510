"""Find the selection of adapters that applies to a call, also when a checkpoint repeats it in backward."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, Protocol

from torch import Tensor, UntypedStorage, nn

from .._utils.torch_internals import get_running_autograd_node, iterate_autograd_nodes
from ..adapters.update import PreparedWeights
from .execution import Site

_METADATA_KEY = "hyperpeft_selections"


class BlockAdapters(NamedTuple):
    """The first three fields of a `BlockCall`."""

    sites: list[Site]
    adapters: list[nn.Module]
    weights: list[PreparedWeights | None]


class Selection(Protocol):
    @property
    def modules(self) -> frozenset[nn.Module]:
        """The backbone and its blocks."""

    def resolve_block(self, block: nn.Module, x: Tensor) -> BlockAdapters: ...


class _SelectionCounter:
    """Counts this process's open selections. Dynamo cannot read a ContextVar."""

    def __init__(self) -> None:
        self.is_positive, self._count = False, 0
        self._mutex = threading.Lock()

    def increment(self, amount: int) -> None:
        with self._mutex:
            self._count += amount
            self.is_positive = self._count > 0


SELECTION_COUNTER = _SelectionCounter()
_SELECTIONS: ContextVar[tuple[Selection, ...]] = ContextVar("hyperpeft_selections", default=())
_SELECTIONS_BY_BLOCK_INPUT: weakref.WeakKeyDictionary[UntypedStorage, Selection] = weakref.WeakKeyDictionary()


@contextmanager
def use_selection(selection: Selection) -> Iterator[None]:
    _SELECTIONS.set((selection, *_SELECTIONS.get()))
    SELECTION_COUNTER.increment(1)
    try:
        yield
    finally:
        SELECTION_COUNTER.increment(-1)
        selections = _SELECTIONS.get()
        if selection not in selections:
            raise RuntimeError(
                "a `with select_adapters(...)` block ended in another thread or task than it began in, so it "
                "did not apply to the code between. Open it in the function that calls the model."
            )
        _SELECTIONS.set(tuple(other for other in selections if other is not selection))


def find_selection(module: nn.Module, x: object = None) -> Selection | None:
    """The innermost selection for a backbone, or for a block with the input `x`.

    In backward, it is that of the forward pass. Backward may run after the `with` block and on another
    thread, so a checkpoint cannot use the context.
    """
    if (node := get_running_autograd_node()) is None:
        selections = _SELECTIONS.get()
    else:
        selections = node.metadata.get(_METADATA_KEY, ())
        if not selections and type(x) is Tensor and x.untyped_storage() in _SELECTIONS_BY_BLOCK_INPUT:
            selections = (_SELECTIONS_BY_BLOCK_INPUT[x.untyped_storage()],)
    return next((selection for selection in selections if module in selection.modules), None)


def attach_to_graph(selection: Selection, outputs: object, first_sequence_number: int) -> None:
    """Record `selection` in the autograd nodes of its forward pass, which trigger any recomputation."""
    for node in iterate_autograd_nodes(outputs, first_sequence_number):
        node.metadata.setdefault(_METADATA_KEY, []).append(selection)


def attach_to_block_input(selection: Selection, x: Tensor) -> None:
    """For the nodes that `attach_to_graph` cannot reach, such as those of a loss that a hook computes."""
    _SELECTIONS_BY_BLOCK_INPUT[x.untyped_storage()] = selection
