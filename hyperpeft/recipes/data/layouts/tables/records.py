"""Read one table into validated records: an image file with its labels and its split."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ....errors import raise_data_errors
from ....settings import Settings
from ...samples import TableColumns
from . import columns
from .cells import parse_split
from .image_files import ImageLocator, ImageReference
from .labels import Labels, create_label_parser, detect_label_separator, validate_implicit_task
from .rows import Row, Table, normalize_column_name, read_table


class Record(NamedTuple):
    path: str
    labels: Labels
    split: str
    origin: str


def open_table(path: Path, settings: Settings, preferred: TableColumns | None) -> Table:
    names = [settings.image_column, settings.split_column, *(settings.label_column or ())]
    if preferred:
        names += [preferred.image, *preferred.labels]
    usual_names = columns.IMAGE_NAMES | columns.ID_NAMES | columns.LABEL_NAMES | columns.SPLIT_NAMES
    return read_table(path, usual_names | {normalize_column_name(name) for name in names if name})


def read_records(
    path: Path,
    split: str,
    requested_splits: Sequence[str],
    settings: Settings,
    preferred: TableColumns | None,
) -> tuple[list[Record], TableColumns, Path]:
    """The records of `requested_splits`, the columns that they came from, and the images' directory.

    `split` is the split of every row, or "all" if the table decides. The `preferred` columns apply where
    the table has them and `settings` names no other.
    """
    table = open_table(path, settings, preferred)
    if preferred:
        settings = _apply_preferred_columns(table, settings, preferred)
    task, label_names = settings.task or "single-label", settings.label_column or []
    split_column = None
    if split == "all":
        split_column = columns.choose_split_column(table, settings.split_column, label_names)
    image_column, locator = columns.choose_image_column(
        table, settings.image_column, split_column, settings.image_directory
    )
    _reject_missing_header(table, image_column, locator)
    label_columns = columns.choose_label_columns(
        table, label_names, settings.task, excluded=[image_column, split_column]
    )
    if settings.task is None:
        validate_implicit_task(table, label_columns)
    separator = settings.label_separator
    if task == "multi-label" and len(label_columns) == 1 and not separator:
        separator = detect_label_separator(
            table, label_columns[0], preferred.separator if preferred else None
        )
    parse_labels = create_label_parser(table, label_columns, task, separator or " ")

    if split_column is not None:
        row_splits = [parse_split(row.cells[split_column]) for row in table.rows]
    elif split == "all" and settings.split_column is None:
        row_splits = _read_splits_from_paths(table.rows, image_column)
    else:
        row_splits = [split] * len(table.rows)
    records, errors = [], []
    for row, row_split in zip(table.rows, row_splits, strict=True):
        reference, origin = (
            columns.create_reference(row, image_column, split_column),
            table.format_origin(row),
        )
        try:
            if row_split is None:
                raise ValueError(
                    f"expected the split train, val or test, found {reference.split_name[:60]!r}; "
                    "--split-column none ignores the column"
                )
            if row_split in ("all", *requested_splits):
                records.append(Record(locator.locate(reference), parse_labels(row), row_split, origin))
        except ValueError as error:
            errors.append(f"{origin}{error}")
    raise_data_errors(errors)

    names = table.column_names
    chosen = TableColumns(
        image=names[image_column],
        labels=[names[column] for column in label_columns],
        split=settings.split_column if split_column is None else names[split_column],
        separator=separator,
    )
    if len(set(chosen.labels)) < len(chosen.labels):
        raise table.create_column_error("two label columns have the same name", "Rename one of them")
    return records, chosen, locator.directory


def _apply_preferred_columns(table: Table, settings: Settings, preferred: TableColumns) -> Settings:
    def has_column(name: str | None) -> bool:
        return bool(name and columns.find_named_column(table, name) is not None)

    changes: dict[str, object] = {}
    if settings.image_column is None and has_column(preferred.image):
        changes["image_column"] = preferred.image
    if settings.label_column is None and all(map(has_column, preferred.labels)):
        changes["label_column"] = preferred.labels
    if settings.split_column is None and (preferred.split == "none" or has_column(preferred.split)):
        changes["split_column"] = preferred.split
    return replace(settings, **changes)  # type: ignore[arg-type]


def _reject_missing_header(table: Table, image_column: int, locator: ImageLocator) -> None:
    """A data row that was taken for the header or a title would be omitted silently."""
    for row in (*table.title_rows, table.header):
        name = row.cells[image_column] if image_column < len(row.cells) else ""
        is_column_name = normalize_column_name(name) in columns.IMAGE_NAMES | columns.ID_NAMES
        if name and not is_column_name and locator.find_matches(ImageReference(name)):
            raise ValueError(
                f"{table.format_origin(row)}{name!r} is an image, where a column name is expected. Add a "
                "header row above it, such as: image,label"
            )


def _read_splits_from_paths(rows: Sequence[Row], image_column: int) -> list[str | None]:
    """The splits that paths such as train/1.jpg and test/2.jpg give, as in Hugging Face's layout."""
    splits = []
    for row in rows:
        directories = row.cells[image_column].replace("\\", "/").split("/")[:-1]
        splits.append(next(filter(None, map(parse_split, directories)), None))
    has_splits = all(splits) and "train" in splits and len(set(splits)) > 1
    return splits if has_splits else ["all"] * len(rows)
