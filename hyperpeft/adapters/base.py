"""The base class of the built-in adapters: a low-rank update."""

from typing import Any

import torch
from torch import Tensor, nn

from .._utils.validation import validate_float
from .encoders import CodeDropout, Encoder
from .update import PreparedWeights, add_update

MAX_RANK = 4096


class Adapter(nn.Module):
    """An update of the form `encode(x @ down + down_bias) @ basis`."""

    dim: int
    prefix_tokens = 0
    noise = 0.0

    def get_parameter_tensors(self) -> tuple[Tensor | None, ...]:
        """The arguments of `prepare_weights`."""
        raise NotImplementedError

    def prepare_weights(self, *tensors: Any) -> PreparedWeights:
        """Combine this adapter's parameters, or the stacked parameters of adapters with equal options."""
        raise NotImplementedError

    def get_preparation_options(self) -> tuple[object, ...]:
        """The attributes that `prepare_weights` reads."""
        return ()

    def create_encoder(self) -> Encoder:
        raise NotImplementedError

    def get_noise_std(self) -> float:
        return self.noise if self.training else 0.0

    def delta(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """The update, with the shape of `x`. It is zero where `mask` [B, N] is False."""
        return self._add_update(x, None, mask).to(x.dtype)

    def forward(self, x: Tensor, mask: Tensor | None = None, base: Tensor | None = None) -> Tensor:
        """`x + delta(x)`, or `base + delta(x)` if a branch's output is given as `base`."""
        base = x if base is None else base
        if type(self).delta is Adapter.delta:
            return self._add_update(x, base, mask)
        update = self.delta(x) if mask is None else self.delta(x, mask)
        return base + update.to(base.dtype)

    def _add_update(self, x: Tensor, base: Tensor | None, mask: Tensor | None) -> Tensor:
        self._validate_inputs(x, mask)
        weights = self.prepare_weights(*self.get_parameter_tensors())
        return add_update(x, base, mask, weights, self.create_encoder(), noise_std=self.get_noise_std())

    def _validate_inputs(self, x: Tensor, mask: Tensor | None) -> None:
        if not isinstance(x, Tensor) or torch.jit.is_tracing():  # Under a tracer, sizes are not integers.
            return
        if x.ndim != 3 or x.shape[-1] != self.dim:
            raise ValueError(f"{type(self).__name__} takes [batch, tokens, {self.dim}], got {list(x.shape)}")
        if x.shape[1] < self.prefix_tokens:
            raise ValueError(f"x has {x.shape[1]} tokens, fewer than prefix_tokens={self.prefix_tokens}")
        if mask is not None and (mask.dtype != torch.bool or mask.shape != x.shape[:2]):
            raise ValueError(
                f"mask must be a bool tensor of shape {list(x.shape[:2])} that is False at padding tokens, "
                f"got {mask.dtype} {list(mask.shape)}"
            )


def append_bias_code(
    weights: PreparedWeights, output_bias: Tensor, projection: float, code: float
) -> PreparedWeights:
    """Add a constant `projection`, and a row of `basis` that maps its `code` to `output_bias`."""
    down, down_bias, basis = weights
    if down_bias is None:
        down_bias = torch.zeros_like(down[..., 0, :])
    return PreparedWeights(
        nn.functional.pad(down, (0, 1)),
        nn.functional.pad(down_bias, (0, 1), value=projection),
        torch.cat([basis, (output_bias / code).unsqueeze(-2)], -2),
    )


def create_dropout(rate: float) -> nn.Dropout:
    if not 0 <= validate_float("dropout", rate) < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, got {rate!r}")
    return nn.Dropout(float(rate))


def describe_dropout(dropout: nn.Dropout, rank: int, bias_code: float | None) -> CodeDropout:
    return CodeDropout(dropout.p if dropout.training else 0.0, rank, bias_code)
