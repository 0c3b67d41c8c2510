"""Row-wise 8-bit quantization of the activations that are saved for backward.

A row of D values is stored as D uint8 codes, followed by its float32 scale and float32 offset (8 bytes).
It dequantizes to `offset + scale * codes`. This is the layout of torch's 8-bit embedding tables.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._utils.torch_internals import dequantize_rows_on_cpu, quantize_rows_on_cpu

ROW_METADATA_BYTES = 8
_MIN_ROW_LENGTH = 48


def quantize_rows(x: Tensor) -> Tensor:
    """x [..., D] -> uint8 [..., D + 8]. The error is at most 1/510 of the row's range, plus 1e-8."""
    x = x.detach().float()
    if _can_use_cpu_kernel(x):
        return quantize_rows_on_cpu(x.contiguous())
    return quantize_rows_portably(x)


def dequantize_rows(quantized: Tensor) -> Tensor:
    """uint8 [..., D + 8] -> a new float32 tensor [..., D]."""
    if _can_use_cpu_kernel(quantized):
        return dequantize_rows_on_cpu(quantized)
    return dequantize_rows_portably(quantized)


def _can_use_cpu_kernel(x: Tensor) -> bool:
    # The kernels need a single pass over the data. Under torch.compile, the portable operators are fused.
    return x.is_cpu and not torch.compiler.is_compiling()


def quantize_rows_portably(x: Tensor) -> Tensor:
    """`quantize_rows` for a float32 `x`, in operators that every device and compiler supports."""
    offset = x.amin(-1, keepdim=True)
    scale = (x.amax(-1, keepdim=True) - offset) / 255
    codes = ((x - offset) / scale.clamp_min(1e-37) + 0.5).to(torch.uint8)
    # Stack in two dimensions: with four, inductor may choose a layout that cannot be viewed as bytes.
    metadata = torch.stack([scale.flatten(), offset.flatten()], 1).view(torch.uint8)
    return torch.cat([codes, metadata.view(*x.shape[:-1], ROW_METADATA_BYTES)], -1)


def dequantize_rows_portably(quantized: Tensor) -> Tensor:
    """`dequantize_rows`, in operators that every device and compiler supports."""
    scale, offset = get_row_metadata(quantized).split(1, -1)
    return torch.addcmul(offset, quantized[..., :-ROW_METADATA_BYTES], scale)


def get_row_metadata(quantized: Tensor) -> Tensor:
    """uint8 [..., D + 8] -> float32 [..., 2]: the scale and the offset of each row."""
    metadata = quantized[..., -ROW_METADATA_BYTES:]
    return metadata.clone(memory_format=torch.contiguous_format).view(torch.float32)


class SavedActivation(NamedTuple):
    """The tensors from which backward reconstructs one activation.

    The output of a norm is represented by the norm's quantized input, statistics and affine parameters.
    The norm saves that input anyway, so a layer that consumes the output needs no additional memory.
    """

    data: Tensor | None = None  # Quantized rows if uint8, otherwise the exact values.
    mean: Tensor | None = None
    rstd: Tensor | None = None  # Reciprocal of the standard deviation, or of the root mean square.
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None

    @classmethod
    def from_tensor(cls, x: Tensor) -> Self:
        """Quantize `x`. Short rows, as in one attention head, are joined to amortize their metadata."""
        has_short_rows = x.ndim > 3 and x.shape[-1] < _MIN_ROW_LENGTH
        return cls(quantize_rows(x.flatten(-2) if has_short_rows else x))

    def reconstruct(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """Dequantize `data`, and apply the norm if there is one."""
        assert self.data is not None
        x = dequantize_rows(self.data) if self.data.dtype == torch.uint8 else self.data
        if self.mean is not None:
            x = x.sub_(self.mean)
        if self.rstd is not None:
            x = x.mul_(self.rstd)
        if self.norm_weight is not None:
            x = x.mul_(self.norm_weight)
        if self.norm_bias is not None:
            x = x.add_(self.norm_bias)
        return x.reshape(shape).to(dtype)
