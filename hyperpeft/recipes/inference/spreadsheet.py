"""Write CSV files in which a spreadsheet runs no name as a formula."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hyperpeft._utils.atomic_write import write_atomically

# The characters that start a formula, also in their full-width forms. A negative integer is no formula.
_FORMULA_START = re.compile(r"[\t\r\n]|\s*(?!-[0-9]+\Z)[=+\-@\uff1d\uff0b\uff0d\uff20]")

type Cell = str | float | None


def escape_formula(cell: Cell) -> Cell:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_START.match(cell) else cell


@contextmanager
def open_csv_writer(path: Path, names: Iterable[str]) -> Iterator[Callable[[Sequence[Cell]], None]]:
    """Yield the function that writes a row. `names` are the file and class names that the rows contain."""
    # Excel reads UTF-8 only after a byte-order mark, which is omitted otherwise because scripts misread it.
    encoding = "utf-8" if all(name.isascii() for name in names) else "utf-8-sig"
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file, quoting=csv.QUOTE_STRINGS)
        yield lambda cells: writer.writerow(map(escape_formula, cells))
