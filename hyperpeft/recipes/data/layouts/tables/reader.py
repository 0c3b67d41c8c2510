"""Combine the records of a dataset's tables into classes and splits."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

from ....errors import raise_data_errors
from ....settings import TABLE_SETTINGS, Settings
from ...discovery import list_subdirectories, normalize_unicode
from ...samples import Dataset, Sample, TableColumns
from ..class_directories import SPLIT_ALIASES
from .columns import LABEL_NAMES
from .records import Record, open_table, read_records
from .rows import normalize_column_name

_METADATA_FILENAMES = ("metadata.csv", "metadata.jsonl")


def find_metadata_tables(root: Path, settings: Settings, preferred: TableColumns | None) -> dict[str, Path]:
    """The metadata file of `root` as the split "all", or those of its split directories."""
    directories = {"all": root}
    if not _find_metadata_file(root):
        children = list_subdirectories(root)
        directories = {split: path for path in children if (split := SPLIT_ALIASES.get(path.name.lower()))}
    tables = {split: path for split, each in directories.items() if (path := _find_metadata_file(each))}
    if not tables:
        return {}
    path = tables.get("train") or next(iter(tables.values()))
    is_requested = settings.task not in (None, "single-label") or any(
        getattr(settings, name) for name in TABLE_SETTINGS
    )
    has_class_directories = len(list_subdirectories(path.parent)) > 1
    if has_class_directories and not is_requested and not _has_label_column(path, settings, preferred):
        return {}  # The file holds captions or other metadata of the images in class directories.
    return tables


def _find_metadata_file(directory: Path) -> Path | None:
    return next((directory / name for name in _METADATA_FILENAMES if (directory / name).is_file()), None)


def _has_label_column(path: Path, settings: Settings, preferred: TableColumns | None) -> bool:
    names = set(map(normalize_column_name, open_table(path, settings, preferred).column_names))
    label_names = LABEL_NAMES | set(map(normalize_column_name, preferred.labels if preferred else ()))
    return "filename" in names and not names.isdisjoint(label_names)


def read_tables(
    tables: Mapping[str, Path],
    requested_splits: Sequence[str],
    settings: Settings,
    preferred: TableColumns | None,
) -> Dataset:
    """Read the table of each split. The table of the split "all" may have a split column."""
    task = settings.task or "single-label"
    records: list[Record] = []
    columns, descriptions = None, []
    for split in ("all", *requested_splits):
        if split not in tables:
            continue
        path = tables[split]
        new_records, new_columns, directory = read_records(
            path, split, requested_splits, settings, columns or preferred
        )
        if columns and _normalize_names(new_columns.labels) != _normalize_names(columns.labels):
            raise ValueError(
                f"{path} has the label columns {new_columns.labels}, but another split has {columns.labels}. "
                "Give the splits the same columns."
            )
        records, columns = records + new_records, columns or new_columns
        descriptions.append(f"{path}: {new_columns.describe()}; images in {directory}")
    if columns is None:
        return Dataset([], {}, task=task)

    records = _merge_repeated_images(records, task)
    if task == "regression":
        classes = columns.labels
    else:
        classes = sorted(columns.labels) if len(columns.labels) > 1 else _collect_classes(records)
    records_by_split = defaultdict(list)
    for record in records:
        records_by_split[record.split].append(record)
    splits = {split: _create_samples(members, classes, task) for split, members in records_by_split.items()}
    return Dataset(classes, splits, task=task, columns=columns, description="\n".join(descriptions))


def _normalize_names(names: Sequence[str]) -> list[str]:
    return list(map(normalize_column_name, names))


def _merge_repeated_images(records: Sequence[Record], task: str) -> list[Record]:
    """One record for each image of a split. A multi-label table may list an image once per label."""
    merged: dict[tuple[str, str], Record] = {}
    errors = []
    for record in records:
        first = merged.setdefault((record.split, record.path), record)
        if first.labels == record.labels:
            continue
        if task == "multi-label":
            names = cast(tuple[str, ...], first.labels + record.labels)
            merged[record.split, record.path] = first._replace(labels=names)
        else:
            advice = "; pass --task multi-label to keep both" if task == "single-label" else ""
            errors.append(
                f"{record.origin}{record.path} has {list(record.labels)}, but {list(first.labels)} in "
                f"{first.origin.removesuffix(': ')}{advice}"
            )
    raise_data_errors(errors)
    return list(merged.values())


def _collect_classes(records: Sequence[Record]) -> list[str]:
    """The sorted class names. Cat beside cat may be a typing error or, like A and a, two classes."""
    counts = Counter(str(name) for record in records for name in record.labels)
    usual_spellings: dict[str, str] = {}
    replacements = {}
    for name, _ in counts.most_common():
        key = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if usual_spellings.setdefault(key, name) != name:
            replacements[name] = usual_spellings[key]
    raise_data_errors(
        [
            f"{record.origin}the label {name!r} differs from {replacements[name]!r} only in case, character "
            "width or a final period; use one spelling, or rename one of the two classes"
            for record in records
            for name in map(str, record.labels)
            if name in replacements
        ]
    )
    if all(name.removeprefix("-").isdecimal() and len(name) < 20 for name in counts):
        return sorted(counts, key=lambda name: (int(name), name))
    return sorted(counts)


def _create_samples(records: Sequence[Record], classes: Sequence[str], task: str) -> list[Sample]:
    """The samples of one split, sorted so that the order of the rows does not affect a run."""
    if task == "regression":
        samples = [Sample(each.path, 0, each.origin, tuple(map(float, each.labels))) for each in records]
    else:
        indices = {normalize_unicode(name): index for index, name in enumerate(classes)}
        similar_indices = {normalize_column_name(name): index for index, name in enumerate(classes)}

        def get_index(name: str) -> int:  # Another split's header may spell a column name differently.
            name = normalize_unicode(name)
            return indices[name] if name in indices else similar_indices[normalize_column_name(name)]

        label_sets = [sorted({get_index(str(name)) for name in record.labels}) for record in records]
        counts = Counter(label for labels in label_sets for label in labels)
        samples = [
            Sample(
                record.path,
                min(labels, key=counts.__getitem__, default=-1),
                record.origin,
                tuple(labels) if task == "multi-label" else (),
            )
            for record, labels in zip(records, label_sets, strict=True)
        ]
    return sorted(samples, key=lambda sample: (sample.label, normalize_unicode(sample.path)))
