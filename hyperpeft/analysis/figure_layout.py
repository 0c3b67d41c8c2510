"""Create figures, grids of images and color scales. matplotlib is imported on first use, and pyplot never."""

import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from torch import Tensor

from .inspection import PatchLayout

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable
    from matplotlib.figure import Figure

OVERLAY_ALPHA = 0.65


def create_figure(
    row_count: int, column_count: int, panel_width: float, panel_height: float
) -> tuple[Figure, list[list[Axes]]]:
    """A figure and its panels, row by row. Sizes are in inches."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError('plots need matplotlib: run pip install ".[analysis]" in your clone') from error
    size = (column_count * panel_width + 0.9, row_count * panel_height + 0.4)
    figure = Figure(size, dpi=120, layout="compressed")
    return figure, figure.subplots(row_count, column_count, squeeze=False).tolist()


def create_image_grid(
    pictures: Tensor, titles: Sequence[str] | None, rows_per_image: int, blocks: list[int]
) -> tuple[Figure, list[list[Axes]]]:
    """A figure whose rows have a picture and a grayscale copy per block. Returns the panels of the copies."""
    aspect = math.sqrt(pictures.shape[3] / pictures.shape[2])
    figure, rows = create_figure(len(pictures) * rows_per_image, len(blocks) + 1, 1.4 * aspect, 1.4 / aspect)
    for row_index, (picture_axes, *block_axes) in enumerate(rows):
        image_index = row_index // rows_per_image
        picture = pictures[image_index].detach().float().cpu().clamp(0, 1).permute(1, 2, 0)
        picture_axes.set_axis_off()
        if row_index % rows_per_image == 0:
            picture_axes.imshow(picture.numpy())
            title = wrap_label(titles[image_index], 18) if titles else ""
            picture_axes.set_title(title, fontsize=10, parse_math=False)
        for axes, block in zip(block_axes, blocks, strict=True):
            axes.imshow(picture.mean(-1).numpy(), cmap="gray", vmin=0, vmax=1)
            axes.set(xticks=[], yticks=[], frame_on=False, autoscale_on=False)
            axes.set_title(f"block {block}" if row_index == 0 else "", fontsize=10)
    return figure, [row[1:] for row in rows]


def draw_overlay(
    axes: Axes,
    grid: Tensor,
    layout: PatchLayout,
    color_scale: ScalarMappable,
    interpolation: Literal["nearest", "bilinear"],
) -> None:
    """Draw each value of `grid` over its patch. A padded grid extends past the image's edges."""
    vmin, vmax = color_scale.get_clim()
    (row_count, column_count), (patch_height, patch_width) = layout
    extent = (-0.5, column_count * patch_width - 0.5, row_count * patch_height - 0.5, -0.5)
    axes.imshow(
        grid.numpy(),
        extent=extent,
        alpha=OVERLAY_ALPHA,
        cmap=color_scale.get_cmap(),
        vmin=vmin,
        vmax=vmax,
        interpolation=interpolation,
    )


def create_hyperedge_color_scale(hyperedge_count: int) -> ScalarMappable:
    """A distinct color for each hyperedge index."""
    from matplotlib import cm, colormaps, colors

    palette = colormaps["tab10"] if hyperedge_count <= 10 else colormaps["turbo"].resampled(hyperedge_count)
    colormap = colors.ListedColormap(palette(range(hyperedge_count)))
    return cm.ScalarMappable(colors.Normalize(-0.5, hyperedge_count - 0.5), colormap)


def create_attribution_color_scale() -> ScalarMappable:
    from matplotlib import cm, colors

    return cm.ScalarMappable(colors.Normalize(0, 1), "inferno")


def add_colorbar(
    figure: Figure,
    color_scale: ScalarMappable,
    label: str,
    *,
    integer_ticks: bool,
    alpha: float | None = None,
) -> None:
    colorbar = figure.colorbar(color_scale, ax=figure.axes, label=label, aspect=30, pad=0.02, alpha=alpha)
    colorbar.ax.locator_params(axis="y", integer=integer_ticks)


def wrap_label(text: str, width: int) -> str:
    return textwrap.fill(text, width, max_lines=3, placeholder="…")
