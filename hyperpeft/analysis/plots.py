"""Plot routing and attribution. Each function returns a matplotlib Figure that pyplot does not manage."""

# The public signatures must be inspectable, although `Figure` is imported only for type checking.
from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from .attribution import Target, compute_attribution
from .figure_layout import (
    OVERLAY_ALPHA,
    add_colorbar,
    create_attribution_color_scale,
    create_figure,
    create_hyperedge_color_scale,
    create_image_grid,
    draw_overlay,
    wrap_label,
)
from .inspection import compute_patch_layout, validate_images
from .routing import Site, hyperedge_usage, patch_routing, routing_entropy

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_ROW_COUNT = 32
_DEFAULT_BLOCK_COUNT = 6
type Blocks = Sequence[int] | None


def plot_entropy(routing: Mapping[Site, Tensor]) -> Figure:
    """Mean routing entropy against block index: a line per site, and a band over the middle 80% of images."""
    figure, ((axes,),) = create_figure(1, 1, 6.0, 3.2)
    entropy = routing_entropy(routing)
    for site in _get_site_names(entropy):
        blocks = [block for block, name in entropy if name == site]
        values = torch.stack([entropy[block, site] for block in blocks])
        (line,) = axes.plot(blocks, values.mean(1), "o-", markersize=4, label=site)
        lower, upper = values.quantile(torch.tensor([0.1, 0.9]), dim=1)
        axes.fill_between(blocks, lower, upper, color=line.get_color(), alpha=0.2, linewidth=0)
    hyperedge_count = _count_hyperedges(routing)
    label = f"uniform, log {hyperedge_count}"
    axes.axhline(math.log(hyperedge_count), color="gray", linestyle="--", label=label)
    axes.set(xlabel="block", ylabel="routing entropy (nats)", ylim=(0, None))
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.legend(frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    return figure


def plot_usage(routing: Mapping[Site, Tensor]) -> Figure:
    """Each hyperedge's fraction of the routing weight: a stacked bar per block, and a panel per site."""
    usage = hyperedge_usage(routing)
    sites = _get_site_names(usage)
    figure, (panels,) = create_figure(1, len(sites), 4.0, 3.0)
    for axes, site in zip(panels, sites, strict=True):
        blocks = [block for block, name in usage if name == site]
        fractions = torch.stack([usage[block, site] for block in blocks], 1)  # [hyperedges, blocks]
        bottoms = fractions.cumsum(0) - fractions
        color_scale = create_hyperedge_color_scale(len(fractions))
        colors = color_scale.to_rgba(torch.arange(len(fractions)).numpy())
        for heights, bottom, color in zip(fractions, bottoms, colors, strict=True):
            axes.bar(blocks, heights, bottom=bottom, color=color, edgecolor="white", linewidth=0.4)
        axes.set(title=site, xlabel="block", ylim=(0, 1))
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    panels[0].set_ylabel("share of routing weight")
    add_colorbar(figure, color_scale, "hyperedge", integer_ticks=True)
    return figure


def plot_routing(routing: Mapping[Site, Tensor], image: int = 0, *, blocks: Blocks = None) -> Figure:
    """One image's patch-by-hyperedge matrices as heat maps: a row per site, and a column per block."""
    sites = _get_site_names(routing)
    selected_blocks = _select_blocks((block for block, _ in routing), blocks)
    figure, rows = create_figure(len(sites), len(selected_blocks), 1.6, 2.4)
    for row, site in zip(rows, sites, strict=True):
        row[0].set_ylabel(f"{site}: patch")
        for axes, block in zip(row, selected_blocks, strict=True):
            axes.set_title(f"block {block}", fontsize=10)
            matrices = routing.get((block, site))
            if matrices is None:  # This block has no adapter at this site.
                axes.set_axis_off()
                continue
            if not -len(matrices) <= image < len(matrices):
                raise ValueError(f"image must index the {len(matrices)} recorded images, got {image}")
            matrix = matrices[image].numpy()
            heat_map = axes.imshow(matrix, vmin=0, vmax=1, aspect="auto", interpolation="nearest")
            axes.locator_params(integer=True, nbins=4)
            axes.tick_params(labelsize=8)
    figure.supxlabel("hyperedge", fontsize=10)
    figure.colorbar(heat_map, ax=figure.axes, label="routing weight", aspect=30, pad=0.02)
    return figure


def plot_patch_grid(
    model: nn.Module,
    inputs: Tensor,
    pictures: Tensor,
    *,
    blocks: Blocks = None,
    site: str | None = None,
    titles: Sequence[str] | None = None,
) -> Figure:
    """Color each patch by its highest-weight hyperedge: a row per image and site, and a column per block.

    `inputs` [B, C, H, W] are passed to the model. `pictures` are the same images in 0..1, for display.
    """
    validate_pictures(inputs, pictures, titles, rows_per_image=1 if site else 2)
    grids = patch_routing(model, inputs)
    available_sites = _get_site_names(grids)
    if site is not None and site not in available_sites:
        raise ValueError(f"site {site!r} has no HyperAdapter. Choose from {available_sites}.")
    sites = available_sites if site is None else [site]
    selected_blocks = _select_blocks((block for block, name in grids if name in sites), blocks)
    figure, rows = create_image_grid(pictures, titles, len(sites), selected_blocks)
    color_scale = create_hyperedge_color_scale(_count_hyperedges(grids))
    for row_index, row in enumerate(rows):
        image_index, site_index = divmod(row_index, len(sites))
        site_name = sites[site_index]
        row[0].set_ylabel(site_name, fontsize=10)
        for axes, block in zip(row, selected_blocks, strict=True):
            if (block, site_name) in grids:
                hyperedge_indices = grids[block, site_name][image_index].argmax(-1)
                layout = compute_patch_layout(model, inputs, hyperedge_indices.numel())
                draw_overlay(axes, hyperedge_indices, layout, color_scale, "nearest")
    add_colorbar(figure, color_scale, "hyperedge", integer_ticks=True)
    return figure


def plot_daam(
    models: Mapping[str, nn.Module],
    inputs: Tensor,
    pictures: Tensor,
    target: Target = None,
    *,
    blocks: Blocks = None,
    titles: Sequence[str] | None = None,
) -> Figure:
    """DAAM accumulated up to each block: a row per image and model, divided by its last block's maximum."""
    validate_pictures(inputs, pictures, titles, rows_per_image=len(models))
    if not models:
        raise ValueError("models is empty. Pass {name: model} for each model to compare.")
    names = list(models)
    attributions = [compute_attribution(model, inputs, target) for model in models.values()]
    max_block_count = max(attribution.block_maps.shape[1] for attribution in attributions)
    selected_blocks = _select_blocks(range(max_block_count), blocks)
    figure, rows = create_image_grid(pictures, titles, len(models), selected_blocks)
    color_scale = create_attribution_color_scale()
    for row_index, row in enumerate(rows):
        image_index, model_index = divmod(row_index, len(models))
        name, (block_maps, classes) = names[model_index], attributions[model_index]
        label = f"{wrap_label(name, 14)}\nclass {classes[image_index]}"
        row[0].set_ylabel(label, fontsize=10, parse_math=False)
        accumulated_maps = block_maps[image_index].cumsum(0)
        accumulated_maps = accumulated_maps / accumulated_maps.max().clamp_min(torch.finfo().tiny)
        layout = compute_patch_layout(models[name], inputs, accumulated_maps[0].numel())
        for axes, block in zip(row, selected_blocks, strict=True):
            if block < len(accumulated_maps):
                draw_overlay(axes, accumulated_maps[block], layout, color_scale, "bilinear")
    add_colorbar(figure, color_scale, "accumulated attribution", integer_ticks=False, alpha=OVERLAY_ALPHA)
    return figure


def validate_pictures(
    inputs: Tensor, pictures: Tensor, titles: Sequence[str] | None, rows_per_image: int
) -> None:
    """Raise if `pictures` or `titles` do not match `inputs`, or if the figure would have too many rows."""
    validate_images(inputs)
    validate_images(pictures, "pictures")
    image_count = len(inputs)
    expected_shape = [image_count, 3, *inputs.shape[2:]]
    if list(pictures.shape) != expected_shape:
        raise ValueError(
            f"pictures must have shape {expected_shape} to match inputs, got {list(pictures.shape)}"
        )
    if pictures.min() < -0.01 or pictures.max() > 1.01:  # Inverting a normalization leaves rounding errors.
        raise ValueError("pictures has values outside 0..1. Pass the images before normalization.")
    if titles is not None and (isinstance(titles, str) or len(titles) != image_count):
        raise ValueError(f"titles must be a list with one for each of {image_count} images, got {titles!r}")
    if image_count * rows_per_image > _MAX_ROW_COUNT:
        raise ValueError(
            f"inputs has {image_count} images, but a figure has at most {_MAX_ROW_COUNT} rows. "
            f"Pass at most {_MAX_ROW_COUNT // rows_per_image} images."
        )


def _get_site_names(sites: Iterable[Site]) -> list[str]:
    return sorted({name for _, name in sites})


def _count_hyperedges(routing: Mapping[Site, Tensor]) -> int:
    return next(iter(routing.values())).shape[-1]


def _select_blocks(available: Iterable[int], requested: Blocks) -> list[int]:
    """The `requested` blocks, or by default evenly spaced ones from the first to the last."""
    available_blocks = sorted(set(available))
    if requested is None:
        last_index, interval_count = len(available_blocks) - 1, _DEFAULT_BLOCK_COUNT - 1
        indices = {round(step * last_index / interval_count) for step in range(_DEFAULT_BLOCK_COUNT)}
        return [available_blocks[index] for index in sorted(indices)]
    if not requested or not set(requested) <= set(available_blocks):
        raise ValueError(f"blocks must be one or more of {available_blocks}, got {list(requested)}")
    return list(requested)
