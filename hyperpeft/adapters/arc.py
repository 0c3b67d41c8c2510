"""Adapter Re-Composing (arXiv 2310.06234): a linear adapter whose projection the layers share."""

from typing import Any

import torch
from torch import Tensor, nn

from .._utils.dtypes import to_float64
from .._utils.validation import validate_bool, validate_integer, validate_non_negative
from .base import MAX_RANK, Adapter, append_bias_code, create_dropout, describe_dropout
from .encoders import LinearEncoder
from .protocols import MergeFactors
from .sharing import ModuleReference
from .update import PreparedWeights

_BIAS_CODE = 1.0


class SharedProjection(nn.Module):
    """The down-projection P [D, r] and, unless symmetric, the up-projection U [D, r] of several adapters."""

    def __init__(self, projection: nn.Parameter, up: nn.Parameter | None) -> None:
        super().__init__()
        self.projection, self.up = projection, up
        self.dim, self.rank = projection.shape
        self.symmetric = up is None

    def forward(self) -> tuple[Tensor, Tensor | None]:
        return self.projection, self.up


class ARCAdapter(Adapter):
    """`x + dropout((x P) * c) P^T + b`, which is `x M + b` with `M = I + P diag(c) P^T`.

    Args:
        dim: Width D of the tokens.
        rank: Number r of columns of the projection P.
        dropout: Dropout probability of the r codes.
        bias: Whether the adapter has the bias b.
        share: Another ARCAdapter, whose projection this one uses. That adapter owns the parameter.
        symmetric: False learns a separate up-projection U instead of using P^T.
        bias_first: Compute `(x + b) M`, whose bias can be merged into a preceding norm.
        noise: Standard deviation of the random factors that multiply the update in training.
    """

    default_placement = "pre"

    projection: nn.Parameter
    up: nn.Parameter | None
    shared: ModuleReference[ARCAdapter | SharedProjection] | None

    def __init__(
        self,
        dim: int,
        *,
        rank: int = 50,
        dropout: float = 0.1,
        bias: bool = True,
        share: ARCAdapter | SharedProjection | None = None,
        symmetric: bool = True,
        bias_first: bool = False,
        noise: float = 0.0,
    ) -> None:
        super().__init__()
        self.dim = validate_integer("dim", dim, 1)
        self.rank = validate_integer("rank", rank, 1, MAX_RANK)
        self.symmetric = validate_bool("symmetric", symmetric)
        self.bias_first = validate_bool("bias_first", bias_first)
        if share is None:
            self.shared = None
            self.projection = self._create_matrix()
            self.register_parameter("up", None if symmetric else self._create_matrix())
        else:
            self.shared = ModuleReference(self._resolve_share(share))
        self.coefficients = nn.Parameter(torch.zeros(self.rank))
        self.bias = nn.Parameter(torch.zeros(self.dim)) if validate_bool("bias", bias) else None
        self.dropout = create_dropout(dropout)
        self.noise = validate_non_negative("noise", noise)

    def _create_matrix(self) -> nn.Parameter:
        return nn.Parameter(nn.init.xavier_uniform_(torch.empty(self.dim, self.rank)))

    def _resolve_share(self, share: object) -> ARCAdapter | SharedProjection:
        """Validate the argument `share`, and return the module that owns its projection."""
        if not isinstance(share, ARCAdapter | SharedProjection):
            raise TypeError(f"share must be another ARCAdapter, got {type(share).__name__}")
        actual, expected = (share.dim, share.rank, share.symmetric), (self.dim, self.rank, self.symmetric)
        if actual != expected:
            raise ValueError(
                f"cannot share a projection of (dim, rank, symmetric) = {actual} "
                f"with an adapter of {expected}: give both the same values"
            )
        return (share.get_shared_module() or share) if isinstance(share, ARCAdapter) else share

    def __getattr__(self, name: str) -> Any:
        if name in ("projection", "up") and self.shared is not None:
            return getattr(self.shared.target, name)
        return super().__getattr__(name)

    def get_shared_module(self) -> ARCAdapter | SharedProjection | None:
        return None if self.shared is None else self.shared.target

    def extract_shared_module(self) -> SharedProjection:
        shared_projection = SharedProjection(self.projection, self.up)
        del self.projection, self.up
        self.shared = ModuleReference(shared_projection)
        return shared_projection

    def get_parameter_tensors(self) -> tuple[Tensor | None, ...]:
        owner = self.get_shared_module()
        # Through forward, since accelerate loads offloaded parameters in a wrapper around it.
        projection, up = (
            owner.forward() if isinstance(owner, SharedProjection) else (self.projection, self.up)
        )
        return projection, up, self.coefficients, self.bias

    def get_preparation_options(self) -> tuple[object, ...]:
        return (self.bias_first,)

    def prepare_weights(self, *tensors: Any) -> PreparedWeights:
        down, up, coefficients, bias = tensors
        # c scales the basis instead of the codes, so that the codes are saved for backward only once.
        basis = (down if up is None else up).transpose(-1, -2) * coefficients.unsqueeze(-1)
        if bias is None:
            return PreparedWeights(down, None, basis)
        down_bias = (down * bias.unsqueeze(-1)).sum(-2) if self.bias_first else None
        return append_bias_code(PreparedWeights(down, down_bias, basis), bias, _BIAS_CODE, _BIAS_CODE)

    def create_encoder(self) -> LinearEncoder:
        return LinearEncoder(
            describe_dropout(self.dropout, self.rank, None if self.bias is None else _BIAS_CODE)
        )

    def compute_merge_factors(self) -> MergeFactors:
        down = to_float64(self.projection)
        up = down if self.up is None else to_float64(self.up)
        bias = None if self.bias is None else to_float64(self.bias)
        return MergeFactors(down * to_float64(self.coefficients), up, bias)

    def extra_repr(self) -> str:
        return f"{self.dim}, rank={self.rank}, symmetric={self.symmetric}, bias_first={self.bias_first}"
