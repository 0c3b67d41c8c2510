"""The image arguments of the commands that apply a trained adapter."""

from collections.abc import Sequence
from pathlib import Path

from ..data import Sample, find_images, inspect_images, validate_intensity_range
from ..files import PathLike
from ..training.trained_model import TrainedModel


def to_path_list(paths: PathLike | Sequence[PathLike]) -> Sequence[PathLike]:
    return paths if isinstance(paths, Sequence) and not isinstance(paths, str) else [paths]


def find_image_paths(images: PathLike | Sequence[PathLike]) -> list[str]:
    """The files in `images`, and the images in and below its directories."""
    image_paths = []
    for path in map(Path, to_path_list(images)):
        new_paths = find_images(path) if path.is_dir() else [str(path)]
        if not new_paths or not path.exists():
            raise FileNotFoundError(f"there is no image at {path}. Pass image files, or directories of them.")
        image_paths += new_paths
    return image_paths


def validate_bit_depth(samples: Sequence[Sample], trained: TrainedModel) -> None:
    """Raise ValueError if the adapter's preprocessing would turn high-depth `samples` black or white."""
    if trained.has_known_bit_depth:
        bounds = [summary.intensity_bounds for summary in inspect_images(samples).values()]
        validate_intensity_range(trained.preprocessing.intensity_range, bounds)
