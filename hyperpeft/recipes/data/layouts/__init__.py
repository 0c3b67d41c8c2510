"""One reader for each dataset layout."""

import re
from collections.abc import Sequence
from pathlib import Path

from ...settings import TABLE_SETTINGS, Settings
from ..samples import Dataset, TableColumns
from . import class_directories, noah, tables, vpt, vtab
from .class_directories import SPLIT_ALIASES, normalize_class_name

__all__ = ["SPLIT_ALIASES", "detect_list_protocol", "normalize_class_name", "read_dataset"]

_LIST_FILENAMES = {"fewshot": noah.FILENAMES, "fgvc": vpt.FILENAMES, "vtab": vtab.FILENAMES}
_IMAGE_DIRECTORY_NAME = re.compile(rf"({'|'.join(SPLIT_ALIASES)})?[ _-]?(images|imgs?|photos)", re.IGNORECASE)


def detect_list_protocol(root: Path) -> str | None:
    """The protocol whose list files `root` contains, or None for a table or class directories."""
    if not root.exists():
        raise FileNotFoundError(f"{root} does not exist. Pass a table, or the directory of a dataset.")
    for protocol, filenames in _LIST_FILENAMES.items():
        if any((root / name).is_file() for names in filenames.values() for name in names):
            return protocol
    return None


def read_dataset(
    root: Path, requested_splits: Sequence[str], settings: Settings, preferred: TableColumns | None = None
) -> Dataset:
    """Read those of `requested_splits` that exist, without opening any image of another split.

    A table is read with the `preferred` columns if it has them.
    """
    protocol = detect_list_protocol(root)
    if not root.is_dir():
        return tables.read_tables({"all": root}, requested_splits, settings, preferred)
    if protocol is None and (paths := tables.find_metadata_tables(root, settings, preferred)):
        return tables.read_tables(paths, requested_splits, settings, preferred)

    if settings.task not in (None, "single-label"):
        raise ValueError(
            f"a {settings.task} task needs a table, but {root} is a directory. {_suggest_table(root)}"
        )
    for name in TABLE_SETTINGS:
        if getattr(settings, name) is not None:
            raise ValueError(f"{name} applies to a table, but {root} is a directory. {_suggest_table(root)}")
    match protocol:
        case "fewshot":
            return noah.read_noah_lists(root, requested_splits, settings.shots, settings.seed)
        case "fgvc":
            return vpt.read_vpt_lists(root, requested_splits)
        case "vtab":
            return vtab.read_vtab_lists(root, requested_splits)
    try:
        dataset = class_directories.read_class_directories(root, requested_splits)
    except ValueError as error:
        if not _list_tables(root):
            raise
        raise ValueError(f"{error} {_suggest_table(root)}") from None
    if "all" in dataset.splits and (directory_name := _find_table_image_directory(root, dataset.classes)):
        raise ValueError(
            f"{root / directory_name} looks like a table's images, not a class. {_suggest_table(root)}"
        )
    return dataset


def _find_table_image_directory(root: Path, directory_names: Sequence[str]) -> str | None:
    """Kaggle puts train/ or train_images/ beside train.csv, and may add other directories of images."""
    table_stems = {path.stem.lower() for path in _list_tables(root)}
    for name in directory_names if table_stems else ():
        if _IMAGE_DIRECTORY_NAME.fullmatch(name) or name.lower() in table_stems & SPLIT_ALIASES.keys():
            return name
    return None


def _list_tables(root: Path) -> list[Path]:
    return sorted(path for path in root.iterdir() if path.suffix.lower() in tables.TABLE_SUFFIXES)


def _suggest_table(root: Path) -> str:
    paths = ", ".join(map(str, _list_tables(root)[:5]))
    return "To use a table, pass its path" + (f": {paths}" if paths else ".")
