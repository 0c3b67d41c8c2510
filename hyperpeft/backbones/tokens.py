"""Convert between a block's token layout and the [batch, tokens, dim] layout of whole images."""

from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn


class WindowLayout(NamedTuple):
    """The side of a square window, and the size of the token grid that the windows cover."""

    size: int
    height: int
    width: int


def get_window_layout(block: nn.Module, block_input: Tensor) -> WindowLayout | None:
    """The layout at the block's windowed interception points, or None if its attention is global."""
    size: int = block.window_size  # type: ignore[assignment]
    return WindowLayout(size, block_input.shape[1], block_input.shape[2]) if size else None


def merge_windows(windows: Tensor, layout: WindowLayout) -> Tensor:
    """[B * windows, size, size, D] or [B * windows, size * size, D] -> [B, height * width, D]."""
    size, height, width = layout
    row_count, column_count = (height + size - 1) // size, (width + size - 1) // size
    windows = windows.reshape(-1, row_count, column_count, size, size, windows.shape[-1])
    return rearrange(windows, "b r c i j d -> b (r i) (c j) d")[:, :height, :width].flatten(1, 2)


def split_windows(tokens: Tensor, layout: WindowLayout) -> Tensor:
    """[B, height * width, D] -> [B * windows, size, size, D], padded with zeros."""
    size, height, width = layout
    grid = tokens.unflatten(1, (height, width))
    grid = nn.functional.pad(grid, (0, 0, 0, -width % size, 0, -height % size))
    return rearrange(grid, "b (r i) (c j) d -> (b r c) i j d", i=size, j=size)


def compute_token_mask(attention_mask: Tensor | None, tokens: Tensor) -> Tensor:
    """attention_mask [B, heads, queries, N] -> bool [B, N], False at the tokens that no query attends to.

    The batch axis may be 1, and the two middle axes may be absent.
    """
    return _reduce_attention_mask(attention_mask, tokens)


@torch.fx.wrap  # Under torch.fx, the mask's dtype and whether it is None are known only at run time.
def _reduce_attention_mask(attention_mask: Tensor | None, tokens: Tensor) -> Tensor:
    if not isinstance(attention_mask, Tensor):
        return torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
    is_attended = attention_mask > -1e4 if attention_mask.is_floating_point() else attention_mask.bool()
    if is_attended.ndim == 4:
        is_attended = is_attended.any(-2).any(-2)
    return is_attended.expand(tokens.shape[0], -1)
