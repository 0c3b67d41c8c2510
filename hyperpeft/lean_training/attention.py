"""The backward pass of scaled dot-product attention, from a quantized query, key and value."""

import itertools

import torch
from torch import Tensor

from .._utils.torch_internals import safe_softmax, softmax_backward
from .quantization import ROW_METADATA_BYTES, dequantize_rows

# The number of attention weights that one chunk materializes. On a CPU, a chunk fits in the cache.
_CPU_CHUNK_ELEMENTS = 2**19
_ACCELERATOR_CHUNK_ELEMENTS = 2**26


# A custom operator, so that torch.compile does not unroll the loop over the chunks.
@torch.library.custom_op("hyperpeft::attention_gradients", mutates_args=())
def compute_attention_gradients(
    grad_output: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `softmax(scale * query key^T + mask) value` with respect to query, key and value.

    `grad_output` is [B, heads, N, d]. `query`, `key` and `value` are quantized rows [B, heads, N, d + 8].
    """
    batch_size, head_count, query_count = query.shape[:3]
    if scale is None:
        scale = (query.shape[-1] - ROW_METADATA_BYTES) ** -0.5
    if mask is not None:
        mask = mask.expand(batch_size, head_count, query_count, -1)
    dtype = grad_output.dtype
    grad_query, grad_key, grad_value = _allocate_gradients(grad_output, query, key, value)
    with torch.autocast(query.device.type, enabled=False):
        for chunk in _list_chunks(query, key):
            scaled_query = dequantize_rows(query[chunk]).mul_(scale)
            chunk_key = dequantize_rows(key[chunk])
            chunk_value = dequantize_rows(value[chunk]).to(dtype)
            chunk_mask = None if mask is None else mask[chunk]
            weights = _compute_attention_weights(scaled_query @ chunk_key.mT, chunk_mask).to(dtype)
            torch.matmul(weights.mT, grad_output[chunk], out=grad_value[chunk])
            grad_weights = grad_output[chunk] @ chunk_value.mT
            grad_scores = softmax_backward(grad_weights, weights, -1, dtype)
            torch.matmul(grad_scores, chunk_key.mul_(scale).to(dtype), out=grad_query[chunk])
            torch.matmul(grad_scores.mT, scaled_query.to(dtype), out=grad_key[chunk])
    return grad_query, grad_key, grad_value


def _list_chunks(query: Tensor, key: Tensor) -> list[tuple[slice, slice]]:
    """(batch slice, head slice) for each chunk. A chunk has at least one head of one image."""
    batch_size, head_count, query_count = query.shape[:3]
    chunk_elements = _CPU_CHUNK_ELEMENTS if query.is_cpu else _ACCELERATOR_CHUNK_ELEMENTS
    heads_per_chunk = max(chunk_elements // (query_count * key.shape[2]), 1)
    images_per_chunk = max(heads_per_chunk // head_count, 1)
    batch_slices = [slice(i, i + images_per_chunk) for i in range(0, batch_size, images_per_chunk)]
    head_slices = [slice(i, i + heads_per_chunk) for i in range(0, head_count, heads_per_chunk)]
    return list(itertools.product(batch_slices, head_slices))


def _compute_attention_weights(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Apply `mask` to `scores` in place, and take the softmax. A fully masked row gives zeros."""
    if mask is None:
        return scores.softmax(-1)
    if mask.dtype == torch.bool:
        return safe_softmax(scores.masked_fill_(~mask, -torch.inf), -1)
    return safe_softmax(scores.add_(mask), -1)


def _allocate_gradients(
    grad_output: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: object
) -> tuple[Tensor, ...]:
    """Uninitialized tensors with the shapes of the dequantized `query`, `key` and `value`."""
    return tuple(
        grad_output.new_empty(*quantized.shape[:-1], quantized.shape[-1] - ROW_METADATA_BYTES)
        for quantized in (query, key, value)
    )


compute_attention_gradients.register_fake(_allocate_gradients)
