"""Read the header and the rows of a CSV, TSV or JSON Lines file."""

import csv
import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ....errors import raise_data_errors
from ..list_files import read_text

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
_DELIMITERS = "\t;,|"  # By precedence: a table with semicolons may also have a decimal comma in every row.
_PROBED_ROW_COUNT = 100  # The rows that decide the delimiter and the header.
_MAX_LISTED_COLUMNS = 40


class Row(NamedTuple):
    line_number: int
    cells: list[str]  # Without surrounding whitespace.


@dataclass(frozen=True)
class Table:
    path: Path
    delimiter: str  # Empty for JSON Lines.
    header: Row
    rows: list[Row]  # Not empty, and each with one cell per column of the header.
    title_rows: list[Row]  # The rows above the header.

    @property
    def column_names(self) -> list[str]:
        return self.header.cells

    def get_values(self, column: int) -> list[str]:
        """The cells of `column` that are not empty."""
        return [row.cells[column] for row in self.rows if row.cells[column]]

    def format_origin(self, row: Row) -> str:
        return f"{self.path}:{row.line_number}: "

    def create_column_error(self, problem: str, remedy: str) -> ValueError:
        names = [repr(name[:60]) for name in self.column_names if name]
        if len(names) > _MAX_LISTED_COLUMNS:
            names[_MAX_LISTED_COLUMNS:] = [f"and {len(names) - _MAX_LISTED_COLUMNS} more"]
        return ValueError(
            f"{self.path}: {problem}. Its columns, in line {self.header.line_number}, are "
            f"{', '.join(names)}. {remedy}."
        )


def normalize_column_name(name: str) -> str:
    """The form in which "File name", "file_name" and "filename" are equal."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())


def read_table(path: Path, expected_names: Collection[str]) -> Table:
    """The header is the row with the most `expected_names`, which are normalized column names."""
    if path.suffix.lower() not in (*TABLE_SUFFIXES, ".txt"):
        raise ValueError(
            f"{path} is neither a directory nor a {', '.join(TABLE_SUFFIXES)} file. Save a spreadsheet as "
            "CSV UTF-8, and extract an archive."
        )
    text = read_text(path)
    if path.suffix.lower() == ".jsonl":
        delimiter, rows, header_index = "", _parse_json_lines(path, text), 0
    else:
        delimiter = max(_DELIMITERS, key=lambda candidate: _count_aligned_rows(path, text, candidate))
        rows = list(_parse_delimited_text(path, text, delimiter))
        header_index = _find_header_index(rows, expected_names)
    if len(rows) < header_index + 2:
        raise ValueError(f"{path} has no data rows. It needs a header row, and one row for each image.")

    header, data_rows = rows[header_index], rows[header_index + 1 :]
    column_count = max(index for index, name in enumerate(header.cells, start=1) if name)
    del header.cells[column_count:]
    table = Table(path, delimiter, header, data_rows, rows[:header_index])
    if column_count < 2:
        raise table.create_column_error(
            "it needs a column of images and a column of labels",
            "Separate the columns with commas, semicolons or tabs",
        )
    errors = []
    for row in data_rows:
        if any(row.cells[column_count:]):
            errors.append(
                f"{table.format_origin(row)}the row has more cells than the {column_count} columns of the "
                f"header in line {header.line_number}; quote any cell that contains {delimiter!r}"
            )
        row.cells[:] = row.cells[:column_count] + [""] * (column_count - len(row.cells))
    raise_data_errors(errors)
    return table


def _parse_delimited_text(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    """Yield the rows that are not empty. A quoted cell may span lines."""
    # Without `strict`, an unclosed quote would silently absorb the following rows.
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = 1
    try:
        for cells in reader:
            stripped_cells = [cell.strip() for cell in cells]
            if any(stripped_cells):
                yield Row(line_number, stripped_cells)
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}:{line_number}: invalid CSV: {error}. Check the row's quotes.") from None


def _count_aligned_rows(path: Path, text: str, delimiter: str) -> int:
    """The number of leading rows that `delimiter` divides into the same number of cells, at least two.

    `csv.Sniffer` is misled by title rows and by decimal commas.
    """
    row_counts: Counter[int] = Counter()
    with suppress(ValueError):
        for row in islice(_parse_delimited_text(path, text, delimiter), _PROBED_ROW_COUNT):
            row_counts[len(row.cells)] += 1
    return max((count for width, count in row_counts.items() if width > 1), default=0)


def _find_header_index(rows: list[Row], expected_names: Collection[str]) -> int:
    def score_row(index: int) -> tuple[bool, int]:
        names = {normalize_column_name(cell) for cell in rows[index].cells if cell}
        return len(names) > 1, sum(name in expected_names for name in names) if len(names) > 1 else 0

    return max(range(min(len(rows), _PROBED_ROW_COUNT)), key=score_row, default=0)


def _parse_json_lines(path: Path, text: str) -> list[Row]:
    """A header with the keys of all objects, followed by one row for each object."""
    records = {}
    for line_number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (RecursionError, ValueError) as error:
            raise ValueError(f"{path}:{line_number}: invalid JSON: {error}") from None
        if not isinstance(record, dict) or not any(record):
            raise ValueError(f"{path}:{line_number}: expected a JSON object of column names and values")
        records[line_number] = record
    names = list(dict.fromkeys(name for record in records.values() for name in record if name))
    rows = [
        Row(line_number, [_format_json_cell(record.get(name)) for name in names])
        for line_number, record in records.items()
    ]
    return [Row(1, names), *rows]


def _format_json_cell(value: object) -> str:
    if value is None:
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
