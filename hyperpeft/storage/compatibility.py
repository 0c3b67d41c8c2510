"""Check that a model is the backbone on which an adapter file was trained."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..backbones.discovery import get_library, get_stem_layer
from ..core.baseline import Baseline, describe_base_structure
from ..core.fingerprint import (
    HALF_DTYPES,
    TensorFingerprint,
    compute_drift_tolerance,
    compute_fingerprint,
    measure_relative_distance,
)
from ..core.structure import find_structure_mismatch
from . import format_1
from .backbone_fingerprint import BackboneFingerprint
from .tensor_keys import KeyResolver

# The fingerprint of one tensor before `inject`, and after the latest `set_input_size` if that resampled it.
type Versions = tuple[TensorFingerprint, ...]
type InputSizes = tuple[list[int] | None, list[int] | None]  # Of the file and of the model, where known.

# The following are relative distances between tensors whose digests differ.
# The upper limit of the tolerance that `compute_drift_tolerance` derives for a backbone and its EMA.
_MAX_DRIFT_TOLERANCE = 1e-3
# Between two machines that resample a tensor in float32.
_RESAMPLING_TOLERANCE = 1e-5
# Between two half-precision results, neither of which is a cast of the other.
_HALF_PRECISION_TOLERANCE = 2**-5
# The least that different digests imply, even if the changes cancel in the projections.
_MIN_DISTANCE = 2**-24
# The absolute error of an element that is subnormal in float16, with a margin.
_FLOAT16_UNDERFLOW = 2**-22


@dataclass
class BackboneChecker:
    root: nn.Module
    backbone: nn.Module
    tensors: Mapping[str, Tensor]  # The model's base tensors that the file does not replace.
    baseline: Baseline
    modified_keys: Collection[str]  # Of the tensors that differ from `baseline`.
    resolver: KeyResolver

    def find_mismatch(self, fingerprint: BackboneFingerprint) -> str | None:
        saved = self._resolve_keys(fingerprint.tensors)
        # Whether a derived integer buffer is persistent may depend on the version of the model library.
        saved = {key: each for key, each in saved.items() if key in self.tensors or each[0].is_floating_point}
        input_sizes = fingerprint.input_size, get_library(self.backbone).get_input_size(self.backbone)
        return (
            self._find_key_mismatch(saved, self.tensors)
            or self._find_structure_mismatch(fingerprint, input_sizes)
            or self._find_value_mismatch(saved, input_sizes)
        )

    def _find_structure_mismatch(
        self, fingerprint: BackboneFingerprint, input_sizes: InputSizes
    ) -> str | None:
        library = get_library(self.backbone)
        ignored_attributes = () if _are_equal_sizes(input_sizes) else library.size_dependent_attributes
        expected = {
            self.resolver.resolve(path): layer
            for path, layer in fingerprint.structure.items()
            if path.partition(":")[2] not in ignored_attributes
        }
        return find_structure_mismatch(expected, describe_base_structure(self.root, self.backbone), library)

    def find_format_1_mismatch(self, samples: Mapping[str, Any]) -> str | None:
        saved = self._resolve_keys(samples)
        table_keys = [key for key in self.tensors if get_library(self.backbone).is_position_table(key)]
        if mismatch := self._find_key_mismatch(saved, [key for key in self.tensors if key not in table_keys]):
            return mismatch
        # Format 1 has no samples of position tables, so only a known modification can be detected.
        different_keys = [key for key in table_keys if key in self.modified_keys]
        different_keys += [key for key in saved if not format_1.matches_sample(saved[key], self.tensors[key])]
        return f"{different_keys[0]} differs" if different_keys else None

    def _resolve_keys[Entry](self, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        resolver = self.resolver
        return {resolver.resolve(key): entry for key, entry in entries.items() if not resolver.is_pruned(key)}

    def _find_key_mismatch(self, saved_keys: Collection[str], model_keys: Iterable[str]) -> str | None:
        for key in saved_keys:
            if key not in self.tensors:
                return f"the model has no {key}"
        for key in model_keys:
            is_weight = key.startswith("backbone.") and self.tensors[key].is_floating_point()
            if is_weight and key not in saved_keys and not self.resolver.is_in_head(key):
                return f"the model also has {key}"
        return None

    def _find_value_mismatch(self, saved: Mapping[str, Versions], input_sizes: InputSizes) -> str | None:
        actual = {key: self._get_versions(key) for key in saved}
        keys = [
            key for key in saved if not self._is_resampled_table(key, saved[key], actual[key], input_sizes)
        ]
        saved_precision, actual_precision = _find_half_precision(saved), _find_half_precision(actual)
        distances = [_measure_distance(saved[key], actual[key], saved_precision is not None) for key in keys]
        element_counts = [self.tensors[key].numel() for key in keys]
        drift_tolerance = compute_drift_tolerance(distances, element_counts, _MAX_DRIFT_TOLERANCE)
        half_precisions = {saved_precision, actual_precision} - {None}
        library, stem_weight = get_library(self.backbone), get_stem_layer(self.backbone).weight
        for key, distance in zip(keys, distances, strict=True):
            # The library may resample these tensors when it loads a checkpoint for another input.
            is_resampled = library.is_position_table(key) or self.tensors[key] is stem_weight
            if len(half_precisions) == 2 or (half_precisions and is_resampled):
                underflow = (
                    _FLOAT16_UNDERFLOW * math.sqrt(self.tensors[key].numel()) / (saved[key][0].norm or 1)
                )
                tolerance = _HALF_PRECISION_TOLERANCE + underflow
            else:
                tolerance = max(drift_tolerance, _RESAMPLING_TOLERANCE if is_resampled else 0.0)
            if distance > tolerance:
                return f"{key} differs"
        return None

    def _get_versions(self, key: str) -> Versions:
        if key in self.modified_keys:
            return (compute_fingerprint(self.tensors[key]),)
        return self.baseline.fingerprints[key]

    def _is_resampled_table(
        self, key: str, saved: Versions, actual: Versions, input_sizes: InputSizes
    ) -> bool:
        """Whether `key` is a position table for another grid, whose values cannot be compared."""
        is_table = get_library(self.backbone).is_position_table(key)
        if not is_table or key in self.modified_keys or _are_equal_sizes(input_sizes):
            return False
        if not {version.shape for version in saved} & {version.shape for version in actual}:
            return True
        # Images of equal area and different aspect ratios have different grids, but tables of one shape.
        first, second = input_sizes
        return first is not None and second is not None and math.prod(first) == math.prod(second)


def _are_equal_sizes(input_sizes: InputSizes) -> bool:
    return input_sizes[0] is not None and input_sizes[0] == input_sizes[1]


def _find_half_precision(fingerprints: Mapping[str, Versions]) -> int | None:
    """The index in `HALF_DTYPES` of the dtype that holds most of the elements exactly, if there is one."""
    originals = [versions[0] for versions in fingerprints.values() if versions[0].is_floating_point]
    total_count = sum(math.prod(each.shape) for each in originals)
    for index in range(len(HALF_DTYPES)):
        exact = [each for each in originals if each.cast_digests[index] == each.digest]
        if sum(math.prod(each.shape) for each in exact) > total_count / 2:
            return index
    return None


def _measure_distance(saved: Versions, actual: Versions, is_saved_in_half_precision: bool) -> float:
    """0 if a version of one is equal to, or a cast of, a version of the other. Else the relative distance."""
    distance = math.inf
    for first in saved:
        for second in (version for version in actual if version.shape == first.shape):
            if first.matches_digest(second.digest):
                return 0.0
            # Not for a float32 backbone, where a constant such as 1.0 equals the cast of a changed value.
            if is_saved_in_half_precision and second.matches_digest(first.digest):
                return 0.0
            distance = min(distance, max(measure_relative_distance(first, second), _MIN_DISTANCE))
    return distance
