"""Let the operators that consume the same tensor share one quantized copy of it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .._utils.torch_internals import get_functional_mutation_count, get_tensor_version
from .quantization import SavedActivation, quantize_rows_portably


class _Entry(NamedTuple):
    tensor: Tensor
    saved: SavedActivation
    version: int | Tensor  # Under torch.compile, the handle from `_record_write_counts`.


class ActivationCache:
    """Maps tensors, by identity, to their `SavedActivation`.

    An entry is valid until its tensor's version counter changes. Every in-place operator increments that
    counter, whether it writes to the tensor itself, to a view of it or to a detached alias.
    """

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._is_enabled = True

    def add(self, tensor: Tensor, saved: SavedActivation) -> None:
        if self._is_enabled:
            is_compiling = torch.compiler.is_compiling()
            version = _record_write_counts(tensor) if is_compiling else get_tensor_version(tensor)
            self._entries.append(_Entry(tensor, saved, version))

    def find(self, tensor: Tensor) -> SavedActivation | None:
        """The saved form of the current values of `tensor`, or None."""
        for entry in self._entries:
            if entry.tensor is not tensor:
                continue
            if isinstance(entry.version, Tensor):
                return SavedActivation(*_refresh_if_modified(tensor, entry.version, *entry.saved))
            if torch.compiler.is_compiling():
                return None  # The entry precedes a graph break, and the graph cannot compare its version.
            if entry.version == get_tensor_version(tensor):
                return entry.saved
        return None

    def find_or_quantize(self, tensor: Tensor) -> SavedActivation:
        saved = self.find(tensor)
        return SavedActivation.from_tensor(tensor) if saved is None else saved

    def disable(self) -> None:
        """Discard all entries, and ignore new ones."""
        self._entries = []
        self._is_enabled = False


# Dynamo cannot branch on a version counter, and does not show every write to a torch function mode. The two
# `allow_in_graph` functions below therefore run later, when AOTAutograd functionalizes the graph and counts
# every write. They add operators to the compiled code only for a modified tensor.

# Handle -> write counts. A handle from before a graph break has no entry, so its tensor counts as modified.
_RECORDED_WRITE_COUNTS = WeakTensorKeyDictionary()


def _get_write_counts(tensor: Tensor) -> tuple[int, int]:
    return get_tensor_version(tensor), get_functional_mutation_count(tensor)


@torch.compiler.allow_in_graph
def _record_write_counts(tensor: Tensor) -> Tensor:
    """Store the write counts of `tensor` under a new handle. Only tensors can pass between graph nodes."""
    handle = tensor.new_empty(0)
    _RECORDED_WRITE_COUNTS[handle] = _get_write_counts(tensor)
    return handle


@torch.compiler.allow_in_graph
def _refresh_if_modified(tensor: Tensor, handle: Tensor, *fields: Tensor | None) -> tuple[Tensor | None, ...]:
    """`fields` if `tensor` is unmodified, or else fields of the same shapes that hold its current values."""
    if _RECORDED_WRITE_COUNTS.get(handle) == _get_write_counts(tensor):
        return fields
    data, mean, rstd, norm_weight, norm_bias = fields
    assert data is not None
    rows = tensor.detach().float().reshape(*data.shape[:-1], -1)
    return (  # The norm becomes the identity.
        quantize_rows_portably(rows),
        None if mean is None else torch.zeros_like(mean),
        None if rstd is None else torch.ones_like(rstd),
        None if norm_weight is None else torch.ones_like(norm_weight),
        None if norm_bias is None else torch.zeros_like(norm_bias),
    )
