"""The bottleneck that HyperAdapter and TokenAdapter have in common."""

from typing import Any

import torch
from torch import Tensor, nn

from .._utils.validation import validate_bool, validate_float, validate_integer, validate_non_negative
from .base import MAX_RANK, Adapter, append_bias_code, create_dropout, describe_dropout
from .encoders import GELU_BIAS_CODE, GELU_BIAS_PROJECTION, GeluEncoder
from .update import PreparedWeights


class BottleneckLinear(nn.Linear):
    """A linear layer whose parameters the adapter reads, to fuse them into other matrix multiplications."""

    def forward(self, input: Tensor | None = None) -> Any:
        """The layer's output or, without `input`, its weight and bias."""
        return (self.weight, self.bias) if input is None else super().forward(input)

    def get_weight_and_bias(self) -> tuple[Tensor, Tensor | None]:
        # Through forward, since accelerate loads offloaded parameters in a wrapper around it.
        return self.forward()


class Bottleneck(Adapter):
    """The parameters of `scale * up(gelu(down(.)))`. `up` is initialized to zero, so the update is too."""

    def __init__(self, dim: int, rank: int, scale: float, dropout: float, bias: bool, noise: float) -> None:
        super().__init__()
        self.dim = validate_integer("dim", dim, 1)
        self.rank = rank = validate_integer("rank", rank, 1, MAX_RANK)
        self.down = BottleneckLinear(self.dim, rank, bias=validate_bool("bias", bias))
        self.up = BottleneckLinear(rank, self.dim, bias=bias)
        self.bias_code = GELU_BIAS_CODE if bias else None
        # The shape is [1] because FSDP2 rejects 0-dimensional parameters.
        self.scale = nn.Parameter(torch.tensor([validate_float("scale", scale)]))
        self.dropout = create_dropout(dropout)
        self.noise = validate_non_negative("noise", noise)
        nn.init.xavier_uniform_(self.down.weight)
        for tensor in (self.down.bias, *self.up.parameters()):
            if tensor is not None:
                nn.init.zeros_(tensor)

    def get_parameter_tensors(self) -> tuple[Tensor | None, ...]:
        return *self.down.get_weight_and_bias(), *self.up.get_weight_and_bias(), self.scale

    def prepare_weights(self, *tensors: Any) -> PreparedWeights:
        down, down_bias, up, up_bias, scale = tensors
        weights = PreparedWeights(down.transpose(-1, -2), down_bias, up.transpose(-1, -2))
        if up_bias is not None:
            weights = append_bias_code(weights, up_bias, GELU_BIAS_PROJECTION, GELU_BIAS_CODE)
        return PreparedWeights(weights.down, weights.down_bias, weights.basis * scale.unsqueeze(-1))

    def create_activation(self) -> GeluEncoder:
        return GeluEncoder(describe_dropout(self.dropout, self.rank, self.bias_code))
