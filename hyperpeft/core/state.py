"""The modules that hyperpeft adds to a backbone, apart from those in its blocks.

The attribute names `adaptation`, `tasks`, `shared` and `parked` are part of the stored state dict keys.
"""

from typing import NamedTuple

from torch import Tensor, nn

from .._utils.module_tree import InjectedModule
from .._utils.torch_internals import UnregisteredChild
from .adapter_spec import AdapterSpec
from .baseline import Baseline
from .execution import ExecutionMode
from .fingerprint import TensorFingerprint
from .heads import Head

STATE_ATTRIBUTE = "adaptation"


class SkippedSite(NamedTuple):
    block_index: int
    block_path: str
    branch: str


class HeadAssignment(NamedTuple):
    """See head_assignment.py."""

    replaced_head: Head
    fingerprints: dict[str, TensorFingerprint]  # Of the assigned head, at the time of the assignment.


class AdapterEntry(nn.Module):
    """Everything outside the blocks that belongs to one adapter name."""

    def __init__(self, spec: AdapterSpec) -> None:
        super().__init__()
        self.spec = spec
        self.skipped_sites: list[SkippedSite] = []
        self.shared = nn.ModuleDict()  # The modules that several sites share.
        self.parked: Head | None = None  # The head, while the adapter is inactive.
        self.frozen_keys: set[str] = set()  # The parameters that were frozen when it was last deactivated.
        self.unused_shared_keys: set[str] = set()  # The shared modules whose blocks were all pruned.
        self.initial_digest: str | None = None  # Of its untrained tensors. None if it was loaded from a file.
        # The options that every site's adapter stores under the same name, where the user can change them.
        self.option_attributes = set(spec.options)

    def record_option_attributes(self, adapter: nn.Module) -> None:
        attributes = vars(adapter)
        self.option_attributes = {
            name
            for name in self.option_attributes
            if isinstance(attributes.get(name), bool | int | float | str)
            and attributes[name] == self.spec.options[name]
        }


class AdapterState(InjectedModule):
    """The backbone's child `adaptation`."""

    def __init__(self, baseline: Baseline, base_head: Head, frozen_keys: set[str]) -> None:
        super().__init__()
        self.tasks = nn.ModuleDict()  # An `AdapterEntry` for each adapter name.
        self.active_name: str | None = None
        self.execution_mode: ExecutionMode | None = None
        self.baseline = baseline
        self.base_head = UnregisteredChild(base_head)  # The head from before the first `inject`.
        self.frozen_keys = (
            frozen_keys  # The backbone's parameters that were frozen before the first `inject`.
        )
        self.has_batch_norm = False
        self.head_assignment: HeadAssignment | None = None
        self.peft_keys: set[str] = set()  # The parameters of peft's layers that have been seen.

    def forward(self, x: Tensor) -> Tensor:
        return x  # timm's feature extractors call every child in order.
