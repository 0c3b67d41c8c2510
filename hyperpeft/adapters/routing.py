"""The HyperAdapter's encoder: route patches to hyperedges, pool them, and distribute the hyperedges' codes.

Routing tensors are [B, K, N], since a softmax over a short last axis is not vectorized. The products are
`bmm` instead of einsum, whose reshaping costs more than the arithmetic on a small batch.
"""

import math
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from .._utils.dtypes import disable_autocast, to_float32_or_wider
from .._utils.torch_internals import log_softmax_backward, softmax_backward
from .encoders import DropoutMasks, Encoding, GeluEncoder, SavedTensors

# Stands for log(0). With -inf, a softmax over an image that consists of padding would be NaN.
_LOG_ZERO = -1e30
_MIN_NORM = 1e-6


class RoutingEncoder(NamedTuple):
    """The first K projections of a token are its dot products with the unit prototypes.

    The others are those of `down`. It is affine and the pooling weights sum to 1, so it can precede pooling.
    """

    activation: GeluEncoder
    hyperedge_count: int
    temperature: float
    prefix_tokens: int
    updates_prefix: bool
    self_loop: bool
    has_quantizable_codes: bool = False
    has_cheap_autograd: bool = False

    def compute_log_routing(
        self, projections: Tensor, x: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """log M [B, K, N], which is `_LOG_ZERO` outside the patches; the cosines; and the norms [B, 1, N]."""
        norms = torch.linalg.vector_norm(x, dim=-1, dtype=projections.dtype).unsqueeze(1)
        # The cosine of a zero token is undefined. An infinite norm gives uniform routing and no gradient.
        if torch.jit.is_tracing():  # The TorchScript ONNX exporter has no `threshold`.
            norms = norms.masked_fill(norms <= _MIN_NORM, math.inf)
        else:
            norms = functional.threshold(norms, _MIN_NORM, math.inf)
        cosines = projections[..., : self.hyperedge_count].transpose(1, 2) / norms
        log_routing = (cosines / self.temperature).log_softmax(1)
        return self._fill_outside_patches(log_routing, mask, _LOG_ZERO), cosines, norms

    def encode(self, projections: Tensor, x: Tensor, mask: Tensor | None, masks: DropoutMasks) -> Encoding:
        with disable_autocast(x):
            projections = to_float32_or_wider(projections).view(x.shape[0], x.shape[1], projections.shape[1])
            log_routing, cosines, norms = self.compute_log_routing(projections, x, mask)
            tokens = projections[..., self.hyperedge_count :]
            # M / (M^T 1) as a softmax over the patches, which is accurate even if M^T 1 underflows.
            # Equation 7 omits this normalizer of equation 4; we follow equation 4.
            pooling = log_routing.softmax(-1)
            hyperedges = torch.bmm(pooling, tokens)  # [B, K, R]
            hyperedge_codes, hyperedge_mask = self.activation.apply(hyperedges, masks[0])
            routing = log_routing.exp()
            if self.updates_prefix:
                routing = self._fill_outside_patches(routing, None, 1 / self.hyperedge_count)
            token_mask = None
            if self.self_loop:
                token_codes, token_mask = self.activation.apply(tokens, masks[1])
                codes = torch.baddbmm(token_codes, routing.transpose(1, 2), hyperedge_codes)
            else:
                codes = torch.bmm(routing.transpose(1, 2), hyperedge_codes)
        saved = tokens, norms, cosines, log_routing, routing, pooling, hyperedges, hyperedge_codes
        return Encoding(codes.flatten(0, 1), (hyperedge_mask, token_mask), saved)

    def compute_gradients(
        self, grad_codes: Tensor, mask: Tensor | None, masks: DropoutMasks, saved: SavedTensors
    ) -> tuple[Tensor, Tensor | None]:
        tensors = cast(tuple[Tensor, ...], saved)
        tokens, norms, cosines, log_routing, routing, pooling, hyperedges, hyperedge_codes = tensors
        grad_codes = grad_codes.to(tokens.dtype).view_as(tokens)
        grad_hyperedges = self.activation.compute_gradient(
            torch.bmm(routing, grad_codes), hyperedges, masks[0]
        )
        if self.self_loop:
            grad_tokens = self.activation.compute_gradient(grad_codes, tokens, masks[1])
            grad_tokens = torch.baddbmm(grad_tokens, pooling.transpose(1, 2), grad_hyperedges)
        else:
            grad_tokens = torch.bmm(pooling.transpose(1, 2), grad_hyperedges)
        # log M has two consumers: the softmax that gives `pooling`, and the exponential that gives `routing`.
        # Both gradients already include the factor 1 / temperature, which then needs no operator of its own.
        factor = 1 / self.temperature
        grad_pooling = torch.baddbmm(pooling, grad_hyperedges, tokens.transpose(1, 2), beta=0, alpha=factor)
        grad_routing = torch.bmm(hyperedge_codes, grad_codes.transpose(1, 2))
        gradient = softmax_backward(grad_pooling, pooling, -1, pooling.dtype)
        gradient = gradient.addcmul_(grad_routing, routing, value=factor)
        if self.updates_prefix or mask is not None:  # Otherwise it is already 0 there.
            gradient = self._fill_outside_patches(gradient, mask, 0.0)
        # cosines = dot_products / norms
        grad_dot_products = log_softmax_backward(gradient, log_routing, 1, gradient.dtype).div_(norms)
        radial_factor = (grad_dot_products * cosines).sum(1, keepdim=True).div_(norms)
        grad_projections = torch.cat([grad_dot_products.transpose(1, 2), grad_tokens], -1)
        return grad_projections.flatten(0, 1), radial_factor.reshape(-1, 1)

    def _fill_outside_patches(self, values: Tensor, mask: Tensor | None, fill_value: float) -> Tensor:
        """Replace `values` [B, K, N] at the prefix tokens and at padding."""
        if self.prefix_tokens:
            values = functional.pad(
                values[..., self.prefix_tokens :], (self.prefix_tokens, 0), value=fill_value
            )
        return values if mask is None else values.masked_fill(~mask.unsqueeze(1), fill_value)
