"""NOAH's few-shot layout: text files of `path label` lines in annotations/."""

from collections.abc import Sequence
from pathlib import Path

from ..samples import Dataset
from .list_files import find_list_files, get_image_directories, read_text_lists

FILENAMES = {split: [f"annotations/{split}_meta.list"] for split in ("train", "val", "test")}
_MAX_PUBLISHED_SHOTS = 16


def read_noah_lists(root: Path, requested_splits: Sequence[str], shots: int | None, seed: int) -> Dataset:
    """Train on the published draw for `shots` and `seed`, else on the full list, else on a larger draw."""
    full_list = FILENAMES["train"][0]
    shot_counts = range(shots, _MAX_PUBLISHED_SHOTS + 1) if shots else ()
    draws = [f"{full_list}.num_shot_{count}.seed_{seed}" for count in shot_counts]
    filenames = FILENAMES | {"train": [*draws[:1], full_list, *draws[1:]]}
    return read_text_lists(
        root, find_list_files(root, filenames, requested_splits), get_image_directories(root)
    )
