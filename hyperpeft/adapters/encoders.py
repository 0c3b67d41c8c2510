"""The step between an adapter's two matrix multiplications, with its hand-written gradient.

An adapter computes `projections = x @ down + down_bias`, then `codes = encoder.encode(projections)`, then
`codes @ basis`. If it has an output bias, the code after the first `rank` is a constant, and its row of
`basis` holds that bias. The bias then costs no pass over the tokens. Any further codes are zero padding.
"""

import math
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from .._utils.torch_internals import dropout_backward, gelu_backward
from .._utils.tracing import is_eager

type SavedTensors = tuple[Tensor | None, ...]
type DropoutMasks = tuple[Tensor | None, Tensor | None]

# The projection is exact in half precision, and its GELU rounds by less than 0.1%. A larger code would make
# the gradient of its row of `basis` overflow in float16 before the other rows do.
GELU_BIAS_PROJECTION = 1.25
GELU_BIAS_CODE = GELU_BIAS_PROJECTION * (1 + math.erf(GELU_BIAS_PROJECTION / math.sqrt(2))) / 2
NO_DROPOUT_MASKS = None, None


class Encoding(NamedTuple):
    codes: Tensor  # [B * N, R]
    dropout_masks: DropoutMasks
    saved: SavedTensors  # What `compute_gradients` needs in addition.


class Encoder(Protocol):
    @property
    def has_quantizable_codes(self) -> bool:
        """Whether the codes have one magnitude, so that 8 bits for each row represent them well."""

    @property
    def has_cheap_autograd(self) -> bool:
        """Whether autograd's backward pass for `encode` has no more operators than `compute_gradients`."""

    def encode(self, projections: Tensor, x: Tensor, mask: Tensor | None, masks: DropoutMasks) -> Encoding:
        """projections [B * N, C] of x [B, N, D] -> codes. Draws each dropout mask that is None."""

    def compute_gradients(
        self, grad_codes: Tensor, mask: Tensor | None, masks: DropoutMasks, saved: SavedTensors
    ) -> tuple[Tensor, Tensor | None]:
        """The gradient of the projections, and any f [B * N, 1] such that x also gets `-f * x`."""


class CodeDropout(NamedTuple):
    """Dropout that preserves the constant code."""

    probability: float
    rank: int
    bias_code: float | None

    def apply(self, codes: Tensor, keep_mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if not self.probability:
            return codes, None
        if keep_mask is None:
            dropped, keep_mask = torch.native_dropout(codes, self.probability, True)
        else:
            dropped = codes * keep_mask / (1 - self.probability)
        if self.bias_code is not None and is_eager(codes):
            # Hidden from autograd, whose backward pass would have three more operators. See below.
            dropped.detach()[..., self.rank :].fill_(self.bias_code)
        elif self.bias_code is not None:
            padding = (0, codes.shape[-1] - self.rank)
            dropped = functional.pad(dropped[..., : self.rank], padding, value=self.bias_code)
        return dropped, keep_mask

    def compute_gradient(self, grad_output: Tensor, keep_mask: Tensor | None) -> Tensor:
        # The constant code gets a gradient too, which has no effect, since its column of `down` is zero.
        if keep_mask is None:
            return grad_output
        return dropout_backward(grad_output, keep_mask, 1 / (1 - self.probability))


class LinearEncoder(NamedTuple):
    """`dropout(projections)`."""

    dropout: CodeDropout
    has_quantizable_codes: bool = True
    has_cheap_autograd: bool = True

    def encode(self, projections: Tensor, x: Tensor, mask: Tensor | None, masks: DropoutMasks) -> Encoding:
        codes, keep_mask = self.dropout.apply(projections, masks[0])
        return Encoding(codes, (keep_mask, None), ())

    def compute_gradients(
        self, grad_codes: Tensor, mask: Tensor | None, masks: DropoutMasks, saved: SavedTensors
    ) -> tuple[Tensor, Tensor | None]:
        return self.dropout.compute_gradient(grad_codes, masks[0]), None


class GeluEncoder(NamedTuple):
    """`dropout(gelu(projections))`."""

    dropout: CodeDropout
    has_quantizable_codes: bool = False
    has_cheap_autograd: bool = True

    def encode(self, projections: Tensor, x: Tensor, mask: Tensor | None, masks: DropoutMasks) -> Encoding:
        codes, keep_mask = self.apply(projections, masks[0])
        return Encoding(codes, (keep_mask, None), (projections,))

    def compute_gradients(
        self, grad_codes: Tensor, mask: Tensor | None, masks: DropoutMasks, saved: SavedTensors
    ) -> tuple[Tensor, Tensor | None]:
        return self.compute_gradient(grad_codes, saved[0], masks[0]), None

    def apply(self, inputs: Tensor, keep_mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if not _prefers_transposed_gelu(inputs):
            return self.dropout.apply(functional.gelu(inputs), keep_mask)
        return self.dropout.apply(functional.gelu(inputs.mT).mT, keep_mask)

    def compute_gradient(self, grad_output: Tensor, inputs: Any, keep_mask: Tensor | None) -> Tensor:
        grad_output = self.dropout.compute_gradient(grad_output, keep_mask)
        if not _prefers_transposed_gelu(inputs):
            return gelu_backward(grad_output, inputs)
        return gelu_backward(grad_output.mT, inputs.mT).mT


def _prefers_transposed_gelu(inputs: Tensor) -> bool:
    """On a CPU, a contiguous tensor goes to oneDNN, whose setup takes longer than a GELU of a few codes."""
    return is_eager(inputs) and inputs.is_cpu and inputs.is_contiguous()
