"""VTAB-1k's layout: text files of `path label` lines in the dataset's root."""

from collections.abc import Sequence
from pathlib import Path

from ..samples import Dataset
from .list_files import find_list_files, read_text_lists

FILENAMES = {
    "train": ["train800.txt", "train.txt"],
    "val": ["val200.txt", "val.txt"],
    "train+val": ["train800val200.txt"],
    "test": ["test.txt"],
}
_OFFICIAL_SIZES = {"train800.txt": 800, "train800val200.txt": 1000}


def read_vtab_lists(root: Path, requested_splits: Sequence[str]) -> Dataset:
    files = find_list_files(root, FILENAMES, requested_splits)
    dataset = read_text_lists(root, files, base_directories=[root])
    # The benchmark samples its training images without regard to class, and tests on all classes.
    is_official = any(
        len(dataset.splits[split]) == _OFFICIAL_SIZES.get(file.name) for split, file in files.items()
    )
    return dataset._replace(allows_untrained_classes=is_official)
