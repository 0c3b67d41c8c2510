"""HyperAdapter (arXiv 2606.22383): a bottleneck on learned groups of patch tokens."""

from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from .._utils.dtypes import get_matmul_dtype, to_float32_or_wider
from .._utils.validation import validate_bool, validate_choice, validate_float, validate_integer
from .base import MAX_RANK
from .bottleneck import Bottleneck
from .routing import RoutingEncoder
from .update import PreparedWeights


class HyperAdapter(Bottleneck):
    """Adapt groups of patch tokens X [N, D] through K prototypes E [K, D] (equations 3 to 6).

        M = softmax_k(cos(x_i, e_k) / temperature)
        H = (M^T X) / (M^T 1)
        X + scale * M up(gelu(down(H)))

    Args:
        dim: Width D of the tokens.
        rank: Width r of the bottleneck.
        hyperedges: Number K of prototypes.
        temperature: Softmax temperature of the routing. Smaller values give a sharper distribution.
        prefix_tokens: Number of leading tokens (class, registers) that are not patches.
        cls_update: "none" leaves the prefix tokens unchanged; "mean" adds the mean hyperedge update.
        self_loop: Also give every token a hyperedge of its own, which adds `up(gelu(down(x_i)))`.
        scale: Initial value of the learned factor alpha.
        dropout: Dropout probability after the GELU.
        bias: Whether `down` and `up` have biases.
        noise: Standard deviation of the random factors that multiply the update in training.
    """

    def __init__(
        self,
        dim: int,
        *,
        rank: int = 8,
        hyperedges: int = 8,
        temperature: float = 0.1,
        prefix_tokens: int = 1,
        cls_update: str = "none",
        self_loop: bool = False,
        scale: float = 1.0,
        dropout: float = 0.0,
        bias: bool = True,
        noise: float = 0.0,
    ) -> None:
        super().__init__(dim, rank, scale, dropout, bias, noise)
        self.hyperedges = validate_integer("hyperedges", hyperedges, 1, MAX_RANK)
        self.temperature = validate_float("temperature", temperature)
        if temperature < 1e-6:
            raise ValueError(f"temperature must be at least 1e-6, got {temperature!r}")
        self.prefix_tokens = validate_integer("prefix_tokens", prefix_tokens, 0)
        self.cls_update = validate_choice("cls_update", cls_update, ("none", "mean"))
        self.self_loop = validate_bool("self_loop", self_loop)
        self.prototypes = nn.Parameter(nn.init.xavier_uniform_(torch.empty(self.hyperedges, self.dim)))

    def routing(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """x [B, tokens, D] -> M [B, patches, K]. Each row sums to 1, or is 0 for a padding token."""
        self._validate_inputs(x, mask)
        weights = self.prepare_weights(*self.get_parameter_tensors()).to(get_matmul_dtype(x))
        projections = to_float32_or_wider(x @ weights.down)
        log_routing, _, _ = self.create_encoder().compute_log_routing(projections, x, mask)
        return rearrange(log_routing[..., self.prefix_tokens :].exp(), "b k n -> b n k")

    def get_parameter_tensors(self) -> tuple[Tensor | None, ...]:
        return self.prototypes, *super().get_parameter_tensors()

    def prepare_weights(self, *tensors: Any) -> PreparedWeights:
        """The unit prototypes precede the columns of `down`, so that x is multiplied only once."""
        prototypes, *bottleneck_tensors = tensors
        down, down_bias, basis = super().prepare_weights(*bottleneck_tensors)
        down = torch.cat([nn.functional.normalize(prototypes, dim=-1).transpose(-1, -2), down], -1)
        if down_bias is not None:
            down_bias = nn.functional.pad(down_bias, (self.hyperedges, 0))
        return PreparedWeights(down, down_bias, basis)

    def create_encoder(self) -> RoutingEncoder:
        return RoutingEncoder(
            self.create_activation(),
            self.hyperedges,
            self.temperature,
            self.prefix_tokens,
            updates_prefix=self.cls_update == "mean",
            self_loop=self.self_loop,
        )

    def extra_repr(self) -> str:
        names = ("hyperedges", "temperature", "prefix_tokens", "cls_update", "self_loop")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
