"""Summaries of a tensor to which every element contributes. docs/file-format.md defines the stored ones."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from .._utils.tensors import gather_full_tensor

HALF_DTYPES = (torch.bfloat16, torch.float16)
PROJECTION_COUNT = 4
_ROW_LENGTH = 256
_CHUNK_LENGTH = 1024 * _ROW_LENGTH  # 1 MiB in float32, so that all passes over a chunk run in the cache.
_MAX_ELEMENTWISE_LENGTH = 2**14  # Up to this size, `bit_sums` has one entry for each element.
# An EMA's rounding error differs between tensors by far less than this factor.
_DRIFT_SPREAD = 32


@dataclass(frozen=True)
class TensorFingerprint:
    shape: tuple[int, ...]
    digest: str  # Empty for a meta tensor.
    cast_digests: tuple[str, ...] = ()  # The digests after a cast to each of `HALF_DTYPES`.
    # The L2 norm and a few pseudo-random projections. Absent unless the tensor is floating-point and finite.
    norm: float | None = None
    projections: tuple[float, ...] = ()
    # In memory only: see `measure_ulp_drift`.
    bit_sums: NDArray[np.int32] | None = field(default=None, compare=False, repr=False)

    @property
    def is_floating_point(self) -> bool:
        return bool(self.cast_digests)

    def matches_digest(self, digest: str) -> bool:
        """Whether `digest` belongs to this tensor, or to its cast to half precision."""
        return bool(digest) and (digest == self.digest or digest in self.cast_digests)


def compute_digest(tensor: Tensor) -> str:
    """A hash of the values, which is independent of the device, and of the dtype if it holds them exactly."""
    if tensor.is_meta:
        return ""
    hasher = xxhash.xxh3_64()
    for chunk in _iterate_chunks(tensor):
        hasher.update(chunk.numpy().data)
    return hasher.hexdigest()


def compute_fingerprint(tensor: Tensor) -> TensorFingerprint:
    if tensor.is_meta or not tensor.is_floating_point() or tensor.numel() == 0:
        return TensorFingerprint(tuple(tensor.shape), compute_digest(tensor))
    hasher, cast_hashers = xxhash.xxh3_64(), [xxhash.xxh3_64() for _ in HALF_DTYPES]
    squared_norm, row_projections, bit_sums = 0.0, [], []
    for chunk in _iterate_chunks(tensor):
        values = chunk.numpy()
        hasher.update(values.data)
        for cast_hasher, dtype in zip(cast_hashers, HALF_DTYPES, strict=True):
            cast_hasher.update(chunk.to(dtype).float().add_(0.0).numpy().data)
        # Not `@`: NumPy's BLAS threads would compete with torch's, which is ten times slower on few cores.
        with np.errstate(all="ignore"):
            matrix = _split_rows(values)
            squared_norm += float(np.einsum("rc,rc->r", matrix, matrix).sum(dtype=np.float64))
            row_projections.append(np.einsum("rc,pc->rp", matrix, _get_column_weights()))
        bit_sums.append(_sum_bits(values, tensor.numel()))
    norm, projections = None, ()
    if math.isfinite(squared_norm):
        rows = np.concatenate(row_projections).astype(np.float64)
        norm = math.sqrt(squared_norm)
        projections = tuple((rows * _generate_weights(b"rows", len(rows))).sum(0).tolist())
    cast_digests = tuple(cast_hasher.hexdigest() for cast_hasher in cast_hashers)
    return TensorFingerprint(
        tuple(tensor.shape), hasher.hexdigest(), cast_digests, norm, projections, np.concatenate(bit_sums)
    )


def measure_ulp_drift(tensor: Tensor, fingerprint: TensorFingerprint) -> float:
    """Estimate how far the elements have moved since `fingerprint`, in float32 units in the last place.

    The difference of two bit patterns is that distance. An EMA's rounding moves each element by a bounded
    number of units, whereas training moves the elements near zero by millions.
    """
    if fingerprint.bit_sums is None or tensor.is_meta or tuple(tensor.shape) != fingerprint.shape:
        return math.inf
    if not tensor.is_floating_point():
        return math.inf
    bit_sums = np.concatenate([_sum_bits(chunk.numpy(), tensor.numel()) for chunk in _iterate_chunks(tensor)])
    largest_difference = float(np.abs((bit_sums - fingerprint.bit_sums).astype(np.int64)).max())
    return largest_difference / (1 if tensor.numel() <= _MAX_ELEMENTWISE_LENGTH else math.sqrt(_ROW_LENGTH))


def measure_relative_distance(first: TensorFingerprint, second: TensorFingerprint) -> float:
    """Estimate `|first - second| / |first|` from the projections."""
    if first.shape != second.shape or not first.norm or second.norm is None:
        return math.inf
    pairs = zip((first.norm, *first.projections), (second.norm, *second.projections), strict=True)
    return max(abs(left - right) for left, right in pairs) / first.norm


def compute_drift_tolerance(distances: Sequence[float], element_counts: Sequence[int], limit: float) -> float:
    """The distance up to which a tensor's difference counts as the rounding error of an EMA.

    An EMA perturbs every frozen tensor by a similar amount, so the tolerance follows the median distance
    over all elements. It is 0 if most tensors are unchanged, or if most are further away than `limit`.
    """
    remaining_count = sum(element_counts) / 2
    for distance, element_count in sorted(zip(distances, element_counts, strict=True)):
        remaining_count -= element_count
        if remaining_count <= 0:
            return min(_DRIFT_SPREAD * distance, limit) if distance <= limit else 0.0
    return 0.0


def _iterate_chunks(tensor: Tensor) -> Iterator[Tensor]:
    """The elements in row-major order on the CPU, as float32 or int64. The chunks share one buffer."""
    values = gather_full_tensor(tensor)
    values = values.to_dense() if values.layout != torch.strided else values
    values = torch.view_as_real(values) if values.is_complex() else values
    dtype = torch.float32 if values.is_floating_point() else torch.int64
    buffer = torch.empty(min(values.numel(), _CHUNK_LENGTH), dtype=dtype, device="cpu")
    for chunk in values.reshape(-1).split(_CHUNK_LENGTH):
        # Adding 0 turns -0.0 into 0.0, as an EMA's update does.
        yield buffer[: len(chunk)].copy_(chunk).add_(0)


def _split_rows[Scalar: np.generic](values: NDArray[Scalar]) -> NDArray[Scalar]:
    if padding := -len(values) % _ROW_LENGTH:
        values = np.concatenate([values, np.zeros(padding, values.dtype)])
    return values.reshape(-1, _ROW_LENGTH)


def _sum_bits(values: NDArray[np.float32], element_count: int) -> NDArray[np.int32]:
    """The bit patterns of a small tensor. For a large one, their sums by row, with pseudo-random signs."""
    bits = values.view(np.int32)
    if element_count <= _MAX_ELEMENTWISE_LENGTH:
        return bits.copy()
    return np.einsum("rc,c->r", _split_rows(bits), _get_column_signs())  # Modulo 2^32.


def _generate_weights(seed: bytes, row_count: int) -> NDArray[np.float32]:
    """[row_count, PROJECTION_COUNT] values of magnitude 0.5 to 1.5, the same in every library version."""
    stream = hashlib.shake_128(seed).digest(2 * row_count * PROJECTION_COUNT)
    uniform = (np.frombuffer(stream, "<i2").astype(np.float32) + 0.5) / 2**15
    return (uniform + np.sign(uniform) / 2).reshape(row_count, PROJECTION_COUNT)


@cache
def _get_column_weights() -> NDArray[np.float32]:
    return _generate_weights(b"columns", _ROW_LENGTH).T.copy()


@cache
def _get_column_signs() -> NDArray[np.int32]:
    return np.sign(_get_column_weights()[0]).astype(np.int32)
