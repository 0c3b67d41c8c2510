"""Convert the label cells of a table's rows to class names or to regression targets."""

from collections.abc import Callable, Sequence
from functools import cache

from . import cells
from .columns import CLASS_NAMES
from .rows import Row, Table, normalize_column_name

_SEPARATORS = ";|,"
_MAX_IMPLICIT_NUMERIC_CLASSES = 20  # More distinct integers than this may be a quantity, such as an age.

type Labels = tuple[str, ...] | tuple[float, ...]  # A row's class names, or its regression targets.
type LabelParser = Callable[[Row], Labels]  # Raises ValueError for an invalid row.


def create_label_parser(table: Table, columns: Sequence[int], task: str, separator: str) -> LabelParser:
    if task == "regression":
        marks = {column: _require_decimal_mark(table, column) for column in columns}
        return lambda row: tuple(
            _parse_cell(table, row, column, cells.parse_target, mark) for column, mark in marks.items()
        )
    if len(columns) > 1:
        return lambda row: _parse_indicators(table, row, columns, task)
    if task == "multi-label":
        values = table.get_values(columns[0])
        if len(values) == len(table.rows) and all(map(cells.is_indicator, values)):
            raise table.create_column_error(
                f"{table.column_names[columns[0]]!r} is the only label column, and has only two values",
                "Pass --task single-label, or --label-column for each class",
            )
        parse_names = cache(cells.parse_class_names)
        return lambda row: tuple(_parse_cell(table, row, columns[0], parse_names, separator))
    parse_name = cache(cells.parse_class_name)
    return lambda row: (_parse_cell(table, row, columns[0], parse_name),)


def _parse_cell[Value](
    table: Table, row: Row, column: int, parse: Callable[..., Value], *arguments: str
) -> Value:
    try:
        return parse(row.cells[column], *arguments)
    except ValueError as error:
        raise ValueError(f"column {table.column_names[column]!r}: {error}") from None


def _parse_indicators(table: Table, row: Row, columns: Sequence[int], task: str) -> tuple[str, ...]:
    names = tuple(
        table.column_names[column]
        for column in columns
        if _parse_cell(table, row, column, cells.parse_indicator)
    )
    if task == "single-label" and len(names) != 1:
        raise ValueError(
            f"{len(names)} label columns are set, not one; pass --task multi-label to allow that"
        )
    return names


def _require_decimal_mark(table: Table, column: int) -> str:
    if mark := cells.detect_decimal_mark(table.get_values(column), table.delimiter):
        return mark
    row = next(row for row in table.rows if cells.is_ambiguous_number(row.cells[column]))
    raise ValueError(
        f"{table.format_origin(row)}{row.cells[column]!r} in column {table.column_names[column]!r} may have "
        "a decimal mark or a thousands separator, and no other cell decides. Save the column without "
        "thousands separators, and with more or fewer than three decimals."
    )


def detect_label_separator(table: Table, column: int, preferred: str | None) -> str:
    """The character between the class names of a cell: a space if the column has none of `_SEPARATORS`."""
    text = "".join(cell for cell in set(table.get_values(column)) if not cells.is_list_literal(cell))
    present = [separator for separator in _SEPARATORS if separator in text]
    if preferred and (not present or (preferred != " " and preferred in text)):
        return preferred
    if len(present) > 1:
        raise ValueError(
            f"{table.path}: the column {table.column_names[column]!r} contains both {present[0]!r} and "
            f"{present[1]!r}. Pass the one that separates its labels as --label-separator."
        )
    return present[0] if present else " "


def validate_implicit_task(table: Table, columns: Sequence[int]) -> None:
    """Without --task, raise ValueError if the labels look like those of another task than single-label."""
    if len(columns) > 1:
        if all(all(map(cells.is_indicator, table.get_values(column)[:1])) for column in columns):
            return  # One-hot rows. Any other row is reported with its line.
        raise ValueError(f"{table.path}: several label columns need --task regression or --task multi-label.")
    name = table.column_names[columns[0]]
    values = set(table.get_values(columns[0]))
    numbers = {cells.remove_zero_fraction(value) for value in values if cells.is_number(value)}
    has_many_numbers = (
        len(numbers) > _MAX_IMPLICIT_NUMERIC_CLASSES and normalize_column_name(name) not in CLASS_NAMES
    )
    for row in table.rows:
        cell = cells.remove_zero_fraction(row.cells[columns[0]])
        is_fraction = cell in numbers and not cell.removeprefix("-").isdecimal()
        if len(numbers) > len(values) / 2 and (is_fraction or has_many_numbers):
            description, likely_task = "a quantity", "regression"
        elif _is_label_list(cell, values, name):
            description, likely_task = "a list of labels", "multi-label"
        else:
            continue
        raise ValueError(
            f"{table.format_origin(row)}{cell[:60]!r} in column {name!r} looks like {description}. Pass "
            f"--task {likely_task}, or --task single-label if each distinct value is a class."
        )


def _is_label_list(cell: str, values: set[str], column_name: str) -> bool:
    if cells.is_list_literal(cell) or ";" in cell or "|" in cell:
        return True
    parts = cell.replace(",", " ").split()
    # "sea lion" is one class, unless "sea" and "lion" are classes too.
    return len(parts) > 1 and (values.issuperset(parts) or normalize_column_name(column_name) == "tags")
