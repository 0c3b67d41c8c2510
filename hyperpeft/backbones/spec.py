"""Descriptions of a transformer block."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn


class InterceptionPoint(NamedTuple):
    """A tensor in a block's forward pass: the first argument or the result of one of its callables.

    Of a result that is a tuple, it is the first element.
    """

    path: str  # Relative to the block.
    is_output: bool
    # Whether the tensor holds square, zero-padded windows of `block.window_size`, stacked along the batch.
    is_windowed: bool = False


def before(path: str, is_windowed: bool = False) -> InterceptionPoint:
    return InterceptionPoint(path, False, is_windowed)


def after(path: str, is_windowed: bool = False) -> InterceptionPoint:
    return InterceptionPoint(path, True, is_windowed)


class Interceptor(NamedTuple):
    """Replaces the tensor at `point` with `transform(tensor)`."""

    point: InterceptionPoint
    transform: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class BranchSpec:
    """One residual branch, `x + drop_path(layer_scale(branch(norm(x))))`.

    Paths are relative to the block. In a path, `a|b` stands for the first of the two that exists.
    """

    site: str  # "attn", "mlp", or "attn+mlp" if one projection feeds both.
    norm: str  # The branch's norm, which determines the token width.
    input: InterceptionPoint  # The branch's input h.
    output: InterceptionPoint  # The branch's output, before layer scale.
    scaled_output: InterceptionPoint  # The output after layer scale, where a parallel update is added.
    input_layers: tuple[str, ...]  # The linear layers that read h. Only the first is required to exist.
    output_layers: tuple[str, ...]  # Likewise, those whose outputs sum to the branch's output. May be empty.
    pads_input: bool = False  # Whether h may be zero-padded before the input layers read it.
    changes_shape: Callable[[Any], bool] | None = None  # Whether a block's output differs from h in shape.


@dataclass(frozen=True)
class BlockInfo:
    """A supported block of one backbone."""

    index: int  # In forward order.
    path: str
    module: nn.Module
    branches: tuple[BranchSpec, ...]
    prefix_tokens: int  # The number of leading tokens that are not patches.
    # The index and name of the padding mask among forward's arguments.
    mask_argument: tuple[int, str] | None = None
    is_mask_optional: bool = (
        False  # Whether only the caller pads, as opposed to the model or its data loader.
    )
    # Whether the attention has only `q_bias` and `v_bias`, and needs no more.
    key_bias_is_redundant: bool = False


class AttentionLayers(NamedTuple):
    """The layers of a block whose inputs are the attention weights and the attention-weighted values."""

    weights_consumer: nn.Module  # Receives [B, heads, N, N].
    values_consumer: nn.Module  # Receives [B, N, D].


class ClassTokenAttention(NamedTuple):
    """The attention of a model that classifies its class token."""

    layers: list[AttentionLayers]
    prefix_tokens: int
    class_count: int
    # Boolean module attributes that must be False for the attention weights to be computed and kept.
    fused_attention_flags: tuple[str, ...]


class ClassTokenShortcut(Protocol):
    """For a model that classifies its class token, whose last block need not compute the other tokens."""

    def get_last_block(self, backbone: nn.Module) -> nn.Module | None:
        """The last block if only the class token of its output is read, by the model or a hook."""

    def forward(self, backbone: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        """The model's own forward pass, which calls the last block with `shortcut=self`."""

    def create_interceptors(
        self, token_count: int, mixing_points: list[InterceptionPoint]
    ) -> tuple[list[Interceptor], bool]:
        """Interceptors that restrict the last block's layers to the class token.

        `mixing_points` are the inputs of the adapters that update the class token from the patches.
        Also returns whether attention is needed only for the query of the class token.
        """
