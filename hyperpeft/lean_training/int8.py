"""int8 matrix multiplication with frozen weights. A quantized copy of each weight is cached on first use."""

import math
import platform
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .._utils.torch_internals import get_tensor_version, has_avx2, prepack_int8_weight, run_int8_linear
from .quantization import ROW_METADATA_BYTES, get_row_metadata, quantize_rows

_MIN_FEATURES = 64  # In a narrower layer, quantization takes longer than the int8 kernel saves.
_CHUNK_ELEMENTS = 5 * 2**20  # A chunk stays in the cache between quantization, multiplication and rescaling.
_MIN_CHUNK_ROWS = 1024
_SCALE_EPSILON = 1e-8 / 255  # The CPU kernel of quantize_rows divides by the stored scale plus this value.
_SMALL_GRADIENT_FACTOR = 2.0**40


class QuantizedWeight(NamedTuple):
    """A weight [N, K], approximated by `scales[:, None] * codes + row_means[:, None]`."""

    version: int  # The weight's version counter at the time of quantization.
    # The weight's first row and column. Writes through `.data` or by a fused optimizer leave `version` as is.
    fingerprint: Tensor
    codes: Tensor  # In oneDNN's layout, with zero columns that cancel the metadata bytes of an input row.
    scales: Tensor
    zero_points: Tensor
    row_means: Tensor


type _ViewKey = tuple[int, torch.Size, tuple[int, ...], bool]  # Storage offset, shape, strides, transpose.

# Keyed weakly by storage instead of stored on the model, so copies, pickles and state dicts never contain
# an entry, and an entry is freed with its weight.
_WEIGHT_CACHE: WeakKeyDictionary[torch.UntypedStorage, dict[_ViewKey, QuantizedWeight]] = WeakKeyDictionary()


def get_int8_unsupported_reason(device: torch.device) -> str | None:
    """Why `device` has no fast int8 matrix multiplication, or None if it has one."""
    if device.type != "cpu":
        return f"no int8 kernel is enabled on {device.type}"
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    if not (is_x86 and torch.backends.mkldnn.is_available() and has_avx2()):
        return "this CPU has no fast int8 kernel, which needs oneDNN on x86 with AVX2"
    return None


def supports_int8(weight: Tensor, bias: Tensor | None) -> bool:
    """Whether a linear layer with this `weight` and `bias` can multiply in int8."""
    is_frozen = not weight.requires_grad and (bias is None or not bias.requires_grad)
    is_cpu_parameter = isinstance(weight, nn.Parameter) and weight.is_cpu
    return (
        is_frozen
        and is_cpu_parameter
        and weight.dtype != torch.float64
        and min(weight.shape) >= _MIN_FEATURES
    )


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """weight [N, K] -> int8 codes [N, K], scales [N] and row means [N].

    Each row of codes sums to 0, so a constant that is added to an input row cancels. That removes both the
    row's offset and the common rounding error of the many zeros in the output of a GELU.
    The sum of two adjacent codes is at most 128 in magnitude, because AVX2 adds their products in 16 bits.
    """
    row_means = weight.mean(1)
    centered = weight - row_means[:, None]
    max_element = centered.abs().amax(1)
    max_adjacent_sum = (centered[:, 1:] + centered[:, :-1]).abs_().amax(1)
    scales = torch.maximum(max_element, max_adjacent_sum).clamp_min(1e-30) / 126
    codes = _round_to_zero_sum(centered.div_(scales[:, None]))
    return codes.to(torch.int8), scales, row_means


def _round_to_zero_sum(values: Tensor) -> Tensor:
    """Round `values` [N, K], whose rows sum to 0, to integers whose rows sum to 0. Overwrites `values`."""
    codes = values.round()
    excess = codes.sum(1, keepdim=True).nan_to_num_()
    # Adjust by 1 the abs(excess) codes of each row that were rounded furthest in the direction of `excess`.
    adjustment = -excess.sign()
    rounding_errors = values.sub_(codes).mul_(adjustment)
    max_count = min(int(excess.abs().max()), values.shape[1])
    candidates = rounding_errors.topk(max_count).indices
    is_adjusted = torch.arange(max_count) < excess.abs()
    return codes.scatter_add_(1, candidates, adjustment * is_adjusted)


def _get_quantized_weight(weight: Tensor, transpose: bool) -> QuantizedWeight:
    """The cached quantization of `weight` or of its transpose. It is recomputed if `weight` has changed."""
    entries = _WEIGHT_CACHE.setdefault(weight.untyped_storage(), {})
    key = int(weight.storage_offset()), weight.shape, weight.stride(), transpose
    version = get_tensor_version(weight)
    fingerprint = torch.cat([weight[0], weight[:, 0]])
    cached = entries.get(key)
    if cached is not None and cached.version == version and cached.fingerprint.equal(fingerprint):
        return cached
    matrix = weight.t() if transpose else weight
    codes, scales, row_means = quantize_weight(matrix.detach().float().contiguous())
    prepacked_codes = prepack_int8_weight(nn.functional.pad(codes, (0, ROW_METADATA_BYTES)))
    zero_points = torch.zeros_like(scales, dtype=torch.long)
    entries[key] = QuantizedWeight(version, fingerprint, prepacked_codes, scales, zero_points, row_means)
    return entries[key]


def clear_weight_cache(module: nn.Module) -> None:
    """Free the quantized copies of the parameters of `module`."""
    for parameter in module.parameters():
        _WEIGHT_CACHE.pop(parameter.untyped_storage(), None)


def compute_int8_linear(x: Tensor, weight: Tensor, bias: Tensor | None, transpose: bool) -> Tensor:
    """`x @ weight^T + bias` in float32. With `transpose`, `x @ weight`: the backward pass of a gradient x."""
    if torch.compiler.is_compiling():
        return _int8_linear_operator(x, weight, bias, transpose)
    return _multiply_in_chunks(x, weight, bias, transpose)


def _multiply_in_chunks(x: Tensor, weight: Tensor, bias: Tensor | None, transpose: bool) -> Tensor:
    quantized_weight = _get_quantized_weight(weight, transpose)
    rows = x.reshape(-1, x.shape[-1])
    rows_per_chunk = max(_CHUNK_ELEMENTS // max(weight.shape), _MIN_CHUNK_ROWS)
    chunk_count = math.ceil(rows.shape[0] / rows_per_chunk)
    if chunk_count == 1:
        output = _multiply_rows(rows, quantized_weight, bias, is_gradient=transpose)
    else:
        output = rows.new_empty(rows.shape[0], quantized_weight.scales.shape[0], dtype=torch.float32)
        for chunk, output_chunk in zip(rows.chunk(chunk_count), output.chunk(chunk_count), strict=True):
            _multiply_rows(chunk, quantized_weight, bias, is_gradient=transpose, out=output_chunk)
    return output.view(*x.shape[:-1], -1)


def _multiply_rows(
    rows: Tensor, weight: QuantizedWeight, bias: Tensor | None, is_gradient: bool, out: Tensor | None = None
) -> Tensor:
    """rows [M, K] -> float32 [M, N]. The offsets of the quantized rows cancel, as `quantize_weight` shows."""
    rows = rows.float()
    quantized_rows = quantize_rows(rows)
    row_sums = rows.sum(-1, keepdim=True)
    row_scales = _get_row_scales(quantized_rows)
    if is_gradient and row_scales.median().item() < 2 * _SCALE_EPSILON:
        # The epsilon dominates the scale, so the codes would use only a small part of their range.
        quantized_rows = quantize_rows(rows * _SMALL_GRADIENT_FACTOR)
        row_scales = _get_row_scales(quantized_rows) / _SMALL_GRADIENT_FACTOR
    unscaled = run_int8_linear(quantized_rows, weight.codes, weight.scales, weight.zero_points)
    if out is None:
        out = unscaled
    if bias is None:
        torch.mul(unscaled, row_scales, out=out)
    else:
        torch.addcmul(bias, unscaled, row_scales, out=out)
    return out.addcmul_(row_sums, weight.row_means)


def _get_row_scales(quantized_rows: Tensor) -> Tensor:
    return get_row_metadata(quantized_rows)[:, :1] + _SCALE_EPSILON


# A custom operator, because a compiled graph cannot contain a tensor in oneDNN's layout.
_int8_linear_operator = torch.library.custom_op(
    "hyperpeft::int8_linear", _multiply_in_chunks, mutates_args=()
)


@_int8_linear_operator.register_fake
def _allocate_output(x: Tensor, weight: Tensor, bias: Tensor | None, transpose: bool) -> Tensor:
    output_features = weight.shape[1] if transpose else weight.shape[0]
    return x.new_empty(*x.shape[:-1], output_features, dtype=torch.float32)
