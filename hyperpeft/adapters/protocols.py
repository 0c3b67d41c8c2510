"""What an adapter class can declare to the core, in addition to its `delta` method."""

from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor, nn


class MergeFactors(NamedTuple):
    """The affine map `x M + bias`, or `(x + bias) M` with `bias_first`, where `M = I + down @ up^T`."""

    down: Tensor  # [D, r]
    up: Tensor  # [D, r]
    bias: Tensor | None  # [D]


@runtime_checkable
class SupportsMerge(Protocol):
    """An affine adapter, which can be merged into the adjacent linear layers.

    If its constructor has the parameters `bias` and `bias_first`, `inject` sets them to the form of bias
    that the site's layers can absorb. A subclass is merged only if it defines this method itself.
    """

    def compute_merge_factors(self) -> MergeFactors:
        """The factors in float64."""


@runtime_checkable
class SupportsSharing(Protocol):
    """An adapter whose sites share weights. Its constructor takes the shared module as `share`."""

    def extract_shared_module(self) -> nn.Module:
        """Move the shared weights into a new module, which this adapter then refers to."""

    def get_shared_module(self) -> nn.Module | None:
        """The module that owns the shared weights, or None if this adapter owns them."""
