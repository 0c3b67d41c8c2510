"""The plain bottleneck adapter."""

from .bottleneck import Bottleneck
from .encoders import Encoder


class TokenAdapter(Bottleneck):
    """`x + scale * up(gelu(down(x)))` on every token: a HyperAdapter without routing.

    Args:
        dim: Width D of the tokens.
        rank: Width r of the bottleneck.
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
        scale: float = 1.0,
        dropout: float = 0.0,
        bias: bool = True,
        noise: float = 0.0,
    ) -> None:
        super().__init__(dim, rank, scale, dropout, bias, noise)

    def create_encoder(self) -> Encoder:
        return self.create_activation()
