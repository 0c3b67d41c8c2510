"""Record what a model was before its first `inject`, and find what has changed since."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from .._utils.module_tree import get_named_tensors
from .._utils.tensors import gather_full_tensor
from ..backbones.discovery import get_head_modules, get_library
from .fingerprint import (
    TensorFingerprint,
    compute_digest,
    compute_drift_tolerance,
    compute_fingerprint,
    measure_ulp_drift,
)
from .heads import Head
from .structure import LayerDescription, describe_structure

# 1e-3 to 2e-3 of an element's value. A float32 EMA with a decay of 0.9999 drifts by up to a third of that.
_MAX_DRIFT_ULPS = 2**14


def get_base_tensors(root: nn.Module, backbone: nn.Module) -> dict[str, Tensor]:
    """The tensors that belong to no adapter and no head.

    The backbone's have the prefix `backbone.`, and those of the user's module around it `outer.`.
    """
    heads = get_head_modules(backbone, get_library(backbone)).values()
    visited_ids = {id(tensor) for head in heads for tensor in get_named_tensors(head, "").values()}
    candidates = get_named_tensors(backbone, "backbone")
    if root is not backbone:
        candidates |= get_named_tensors(root, "outer")
    tensors = {}
    for key, tensor in candidates.items():
        if id(tensor) not in visited_ids and not nn.parameter.is_lazy(tensor):
            visited_ids.add(id(tensor))
            tensors[key] = tensor
    return tensors


def describe_base_structure(root: nn.Module, backbone: nn.Module) -> dict[str, LayerDescription]:
    """The structure of the backbone without its head, and that of the user's module around it."""
    library = get_library(backbone)
    head_prefixes = tuple(f"backbone.{name}{end}" for name in library.head_names for end in ".:")
    structure = describe_structure(backbone, "backbone", library)
    structure = {path: layer for path, layer in structure.items() if not f"{path}.".startswith(head_prefixes)}
    return structure | describe_structure(root, "outer", library, skipped_module=backbone)


@dataclass
class Baseline:
    # The original fingerprint of each base tensor, followed by the latest one from `set_input_size`, if any.
    fingerprints: dict[str, tuple[TensorFingerprint, ...]]
    structure: dict[str, LayerDescription]
    has_classifier: bool
    global_pool: str | None

    @classmethod
    def record(cls, root: nn.Module, backbone: nn.Module) -> Baseline:
        tensors, head = get_base_tensors(root, backbone), Head.from_backbone(backbone)
        fingerprints = {key: (compute_fingerprint(tensor),) for key, tensor in tensors.items()}
        structure = describe_base_structure(root, backbone)
        return cls(dict(fingerprints), structure, head.has_classifier(), head.get_global_pool())

    def find_modified_keys(self, tensors: Mapping[str, Tensor]) -> set[str]:
        """The keys of the tensors that are new, or differ by more than a cast or an EMA's rounding.

        Under FSDP2 this is a collective call.
        """
        drifts = {key: self._measure_drift(key, tensor) for key, tensor in tensors.items()}
        known_keys = [key for key in tensors if key in self.fingerprints]
        element_counts = [tensors[key].numel() for key in known_keys]
        tolerance = compute_drift_tolerance(
            [drifts[key] for key in known_keys], element_counts, _MAX_DRIFT_ULPS
        )
        return {key for key, drift in drifts.items() if drift > tolerance}

    def accept_resampled(self, previous: Mapping[str, Tensor], current: Mapping[str, Tensor]) -> None:
        """Count the tensors that `set_input_size` replaced as unmodified, if their predecessors were."""
        replaced_keys = [key for key in previous if key in current and current[key] is not previous[key]]
        if not replaced_keys:
            return
        modified_keys = self.find_modified_keys(previous)
        for key in replaced_keys:
            if key not in modified_keys:
                self.fingerprints[key] = self.fingerprints[key][0], compute_fingerprint(current[key])

    def _measure_drift(self, key: str, tensor: Tensor) -> float:
        """0 if `tensor` equals its baseline or a cast of it, else the distance in units in the last place."""
        versions = [version for version in self.fingerprints.get(key, ()) if version.shape == tensor.shape]
        if not versions:
            return math.inf
        values = gather_full_tensor(tensor)
        digest = compute_digest(values)
        if any(version.matches_digest(digest) for version in versions):
            return 0.0
        # The digests differ, so the distance is at least 1, even if the changes cancel in the estimate.
        return max(1.0, min(measure_ulp_drift(values, version) for version in versions))
