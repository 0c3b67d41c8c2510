"""Choose the image, label and split columns of a table."""

from collections.abc import Callable, Sequence

from .cells import is_indicator, is_number, parse_split
from .image_files import ImageDirectorySearch, ImageLocator, ImageReference
from .rows import Row, Table, normalize_column_name

# Normalized column names.
IMAGE_NAMES = {
    stem + ending
    for stem in ("", "file", "image", "img", "photo", "picture")
    for ending in ("", "s", "file", "filename", "id", "name", "names", "path", "paths")
} - {"", "s", "id", "name", "names"}
ID_NAMES = {"id", "idcode", "index", "name", "unnamed:0"}
CLASS_NAMES = {"categories", "classes", "labels"} | {
    stem + ending for stem in ("category", "class", "label") for ending in ("", "id", "name")
}
LABEL_NAMES = CLASS_NAMES | {"tag", "tags", "target", "targets"}
SPLIT_NAMES = {"split", "partition", "subset", "set", "dataset"}
_PROBED_ROW_COUNT = 20


def find_named_column(table: Table, name: str) -> int | None:
    """The column called `name`. Case, spaces and underscores matter only if they tell two columns apart."""
    names = table.column_names
    matches = [index for index, other in enumerate(names) if other == name]
    matches = matches or _find_columns(table, {normalize_column_name(name)})
    if len(matches) > 1:
        raise table.create_column_error(f"{len(matches)} columns are named {name!r}", "Rename all but one")
    return matches[0] if matches else None


def require_column(table: Table, name: str, flag: str) -> int:
    column = find_named_column(table, name)
    if column is None:
        raise table.create_column_error(f"there is no column {name!r}", f"Pass one of them as {flag}")
    return column


def choose_split_column(table: Table, requested_name: str | None, label_names: Sequence[str]) -> int | None:
    """The column called "split", or the one whose values name splits. "none" requests no column."""
    if requested_name == "none":
        return None
    if requested_name is not None:
        return require_column(table, requested_name, "--split-column")
    excluded = _find_columns(table, LABEL_NAMES | set(map(normalize_column_name, label_names)))
    candidates = _find_columns(table, {"split"}) or [
        column
        for column in _list_used_columns(table)
        if column not in excluded and _has_split_values(table, column)
    ]
    if len(candidates) > 1:
        raise table.create_column_error(
            f"{_format_names(table, candidates)} could each be the split column", "Choose with --split-column"
        )
    return candidates[0] if candidates else None


def _has_split_values(table: Table, column: int) -> bool:
    splits = list(map(parse_split, table.get_values(column)))
    if normalize_column_name(table.column_names[column]) in SPLIT_NAMES:
        return any(splits)
    # Two splits tell it from the labels "train" and "car"; a misspelled cell is then reported with its line.
    return len(set(splits) - {None}) > 1 and splits.count(None) < len(splits) / 2


def create_reference(row: Row, image_column: int, split_column: int | None) -> ImageReference:
    return ImageReference(row.cells[image_column], "" if split_column is None else row.cells[split_column])


def choose_image_column(
    table: Table, requested_name: str | None, split_column: int | None, image_directory: str | None
) -> tuple[int, ImageLocator]:
    """The column whose cells name image files, and the locator that finds those files."""
    if requested_name is not None:
        groups = [[require_column(table, requested_name, "--image-column")]]
    else:
        # The labels 0 and 1 would match 0.jpg and 1.jpg, so a column of another name needs distinct values.
        distinct_columns = [
            column
            for column in _list_used_columns(table)
            if len(set(table.get_values(column))) > len(table.rows) / 2
        ]
        groups = [_find_columns(table, IMAGE_NAMES), _find_columns(table, ID_NAMES), distinct_columns]
    search = ImageDirectorySearch(table.path, image_directory)
    probed_rows = table.rows[:: max(1, len(table.rows) // _PROBED_ROW_COUNT)]
    for columns in groups:
        # By the files that they select, since an id and a path may name the same ones.
        choices: dict[tuple[str, ...], tuple[int, ImageLocator]] = {}
        for column in columns:
            references = [create_reference(row, column, split_column) for row in probed_rows]
            for locator in search.find_locators(references):
                files = tuple(path for reference in references for path in locator.find_matches(reference))
                choices.setdefault(files, (column, locator))
        if choices:
            return _require_single_choice(table, list(choices.values()))

    problem = "no column names image files"
    if likely_columns := groups[0] if requested_name else groups[0] or groups[1]:
        name, example = table.column_names[likely_columns[0]], table.rows[0].cells[likely_columns[0]]
        problem = f"the cells of {name!r}, such as {example[:200]!r}, name no image files"
    raise table.create_column_error(
        f"{problem} in {search.root_locator.directory}", "Set --image-directory or --image-column"
    )


def _require_single_choice(table: Table, choices: list[tuple[int, ImageLocator]]) -> tuple[int, ImageLocator]:
    columns = sorted({column for column, _ in choices})
    if len(columns) > 1:
        raise table.create_column_error(
            f"{_format_names(table, columns)} could each be the image column", "Choose with --image-column"
        )
    if len(choices) > 1:
        raise ValueError(
            f"{table.path}: both {choices[0][1].directory} and {choices[1][1].directory} contain images of "
            f"the column {table.column_names[columns[0]]!r}. Choose with --image-directory."
        )
    return choices[0]


def choose_label_columns(
    table: Table, requested_names: Sequence[str], task: str | None, excluded: Sequence[int | None]
) -> list[int]:
    """One column of class names, or one column for each class or regression target."""
    if requested_names:
        columns = [column for name in requested_names for column in _require_columns(table, name)]
        if len(set(columns)) < len(columns) or set(columns) & set(excluded):
            raise table.create_column_error(
                "a column is selected twice", "Pass distinct columns for images, labels and splits"
            )
        return columns

    identifiers = _find_columns(table, IMAGE_NAMES | (ID_NAMES - {"name"}))
    candidates = [column for column in _list_used_columns(table) if column not in (*excluded, *identifiers)]
    if task == "regression":
        candidates = _filter_by_majority(table, candidates, is_number) or candidates
    labeled = _find_columns(table, LABEL_NAMES)
    if named := [column for column in labeled if column in candidates]:
        candidates = named
    elif task != "regression":
        indicators = _filter_by_majority(table, candidates, is_indicator)
        # Beside a column of another kind, two 0/1 columns may be metadata, unless the task needs several.
        if len(indicators) > 1 and (task == "multi-label" or indicators == candidates):
            return indicators
    if empty := [column for column in labeled if not named and not table.get_values(column)]:
        raise table.create_column_error(
            f"the column {_format_names(table, empty)} is empty", "Fill it, or pass another as --label-column"
        )
    if len(candidates) == 1:
        return candidates
    problem = f"{_format_names(table, candidates)} could each be the label column"
    raise table.create_column_error(
        problem if candidates else "no column is left for the labels", "Choose with --label-column"
    )


def _require_columns(table: Table, text: str) -> list[int]:
    """The column called `text`, or else those whose names it joins with commas or plus signs."""
    if (column := find_named_column(table, text)) is not None:
        return [column]
    names = text.split("," if "," in text else "+")
    return [require_column(table, name, "--label-column") for name in names]


def _find_columns(table: Table, normalized_names: set[str]) -> list[int]:
    names = enumerate(table.column_names)
    return [column for column, name in names if name and normalize_column_name(name) in normalized_names]


def _list_used_columns(table: Table) -> list[int]:
    """The columns with a name and a value. pandas writes its index without a name."""
    names = enumerate(table.column_names)
    return [column for column, name in names if name and any(row.cells[column] for row in table.rows)]


def _filter_by_majority(table: Table, columns: list[int], predicate: Callable[[str], bool]) -> list[int]:
    """A majority suffices, so that an invalid cell is reported instead of excluding its column."""

    def has_majority(column: int) -> bool:
        values = table.get_values(column)[:1000]
        return sum(map(predicate, values)) > len(values) / 2

    return list(filter(has_majority, columns))


def _format_names(table: Table, columns: Sequence[int]) -> str:
    names = [repr(table.column_names[column][:60]) for column in columns[:5]]
    return ", ".join(names) + (", ..." if len(columns) > len(names) else "")
