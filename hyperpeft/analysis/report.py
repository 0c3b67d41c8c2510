"""Save every figure that applies to the given models."""

import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from torch import Tensor, nn

from .attribution import get_class_token_attention
from .inspection import NotApplicableError, compute_patch_layout
from .plots import plot_daam, plot_entropy, plot_patch_grid, plot_routing, plot_usage, validate_pictures
from .routing import compute_routing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = logging.getLogger(__name__)
_MAX_NAME_LENGTH = 100
type _PlotFunction = Callable[[], Figure]


class _ImageArguments(TypedDict):
    """The keyword arguments that plot one image."""

    inputs: Tensor
    pictures: Tensor
    titles: list[str] | None


def save_figures(
    models: Mapping[str, nn.Module],
    inputs: Tensor,
    pictures: Tensor,
    folder: Path | str,
    titles: Sequence[str] | None = None,
    *,
    overwrite: bool = False,
) -> list[Path]:
    """Write PNG files into the directory `folder` and return their paths. Logs why a figure is skipped.

    For each model with HyperAdapters: `entropy-NAME` and `usage-NAME` over all the images, and for image I
    `routing-NAME-I` and `patches-NAME-I`. For all models with a class token, in one figure: `daam-I`.
    `inputs` [B, C, H, W] are passed to the models. `pictures` are the same images in 0..1, for display.
    """
    validate_pictures(inputs, pictures, titles, rows_per_image=1)
    images = [
        _ImageArguments(
            inputs=inputs[[index]], pictures=pictures[[index]], titles=[titles[index]] if titles else None
        )
        for index in range(len(inputs))
    ]
    file_labels = _create_file_labels(models)
    plots: dict[str, _PlotFunction] = {}
    daam_models = {}
    skip_reasons = []
    for name, model in models.items():
        try:
            for file_stem, plot in _iterate_routing_plots(model, file_labels[name], inputs, images):
                plots[file_stem] = plot
        except NotApplicableError as error:
            skip_reasons.append(f"{name}: {error}")
        try:
            get_class_token_attention(model)
            daam_models[name] = model
        except NotApplicableError as error:
            skip_reasons.append(f"{name}: {error}")
    if daam_models:
        for index, image in enumerate(images):
            plots[f"daam-{index}"] = partial(plot_daam, daam_models, **image)
    if not plots:
        heading = f"no figure applies to the models {list(models)}."
        raise NotApplicableError("\n".join([heading, *skip_reasons]))
    for reason in skip_reasons:
        logger.info("Skipped figures for %s", reason)
    return _write_plots(plots, Path(folder), overwrite)


def _create_file_labels(names: Collection[str]) -> dict[str, str]:
    """For each model name, a part of a file name that is unique on a case-insensitive file system."""
    labels = {name: re.sub(r"[^\w.-]+", "_", name)[-_MAX_NAME_LENGTH:] for name in names}
    if len({label.casefold() for label in labels.values()}) == len(labels):
        return labels
    return {name: f"{index}-{label}" for index, (name, label) in enumerate(labels.items())}


def _iterate_routing_plots(
    model: nn.Module, label: str, inputs: Tensor, images: list[_ImageArguments]
) -> Iterator[tuple[str, _PlotFunction]]:
    """Yield file stems and plot functions. Raises NotApplicableError at the first that does not apply."""
    routing = compute_routing(model, inputs)
    yield f"entropy-{label}", partial(plot_entropy, routing)
    yield f"usage-{label}", partial(plot_usage, routing)
    for index in range(len(images)):
        yield f"routing-{label}-{index}", partial(plot_routing, routing, index)
    for matrices in routing.values():
        compute_patch_layout(model, inputs, matrices.shape[1])  # Raises if the tokens form no known grid.
    for index, image in enumerate(images):
        yield f"patches-{label}-{index}", partial(plot_patch_grid, model, **image)


def _write_plots(plots: Mapping[str, _PlotFunction], directory: Path, overwrite: bool) -> list[Path]:
    paths = [directory / f"{file_stem}.png" for file_stem in plots]
    existing_paths = [path for path in paths if path.exists()]
    if existing_paths and not overwrite:
        raise FileExistsError(
            f"{existing_paths[0]} already exists. Choose another directory, or delete the existing figures."
        )
    directory.mkdir(parents=True, exist_ok=True)
    for path, plot in zip(paths, plots.values(), strict=True):
        plot().savefig(path, bbox_inches="tight")
    return paths
