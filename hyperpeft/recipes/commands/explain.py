"""The `explain` command: draw routing and attribution figures for trained adapters."""

from collections.abc import Sequence
from pathlib import Path

from ..data import ImageDataset, Sample
from ..dependencies import require_packages
from ..files import PathLike, check_output_available
from ..inference.inputs import find_image_paths, to_path_list, validate_bit_depth
from ..training.trained_model import load_trained_model

_MAX_IMAGES = 16


def explain(
    adapters: PathLike | Sequence[PathLike],
    images: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    overwrite: bool = False,
    backbone: str | None = None,
) -> list[Path]:
    """Write the figures to the directory `output`, with the adapters side by side, and return their paths."""
    require_packages("matplotlib")
    from hyperpeft.analysis import save_figures

    check_output_available(Path(output), overwrite)
    samples, sources = [Sample(path, 0) for path in find_image_paths(images)], to_path_list(adapters)
    if not sources:
        raise ValueError("adapters is empty. Pass at least one adapter.")
    if not 1 <= len(samples) <= _MAX_IMAGES:
        raise ValueError(f"got {len(samples)} images; a figure needs 1 to {_MAX_IMAGES}.")
    trained_models = [load_trained_model(source, backbone) for source in sources]
    preprocessing = trained_models[0].preprocessing
    for source, trained in zip(sources, trained_models, strict=True):
        if trained.preprocessing != preprocessing:
            raise ValueError(
                f"{sources[0]} and {source} have different preprocessing: {preprocessing} and "
                f"{trained.preprocessing}. Explain them separately."
            )
        validate_bit_depth(samples, trained)
    with ImageDataset(samples, preprocessing) as dataset:
        pixels = dataset[0, list(range(len(samples)))]
    models = dict(
        zip(_get_display_names(sources), (trained.model for trained in trained_models), strict=True)
    )
    titles = [Path(sample.path).name for sample in samples]
    rgb_images = pixels.expand(-1, 3, -1, -1) / 255
    inputs = preprocessing.normalize(pixels)
    return save_figures(models, inputs, rgb_images, Path(output), titles, overwrite=overwrite)


def _get_display_names(sources: Sequence[PathLike]) -> list[str]:
    """A distinct name for each adapter: its run directory's, or its file's."""
    paths = [Path(source) for source in sources]
    names = [path.resolve().parent.name if path.stem == "adapter" else path.resolve().stem for path in paths]
    if len(set(names)) < len(names):
        return [f"{position} {name}" for position, name in enumerate(names, start=1)]
    return names
