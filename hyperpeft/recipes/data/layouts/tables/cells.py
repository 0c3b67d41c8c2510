"""Parse the cells of a table: numbers, indicators, class names and lists of class names."""

import ast
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

from ..class_directories import SPLIT_ALIASES

_MAX_MAGNITUDE = 1e15  # The squared errors of an epoch are summed in float32.
_NUMBER_TEMPLATE = (
    r"[+-]?(?:(?:[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[+-]?\d+)?"
)
_NUMBER_PATTERNS = {
    ".": re.compile(_NUMBER_TEMPLATE.format(mark=".", group=","), re.IGNORECASE),
    ",": re.compile(_NUMBER_TEMPLATE.format(mark=",", group="."), re.IGNORECASE),
}
_INDICATOR_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
# What pandas, R, databases and spreadsheets write for a missing value or a failed formula.
_MISSING_VALUE = re.compile(r"NA|(?i:nan|#?n/a|<na>|null)|#(DIV/0|NULL|NUM|REF|SPILL|VALUE)!|#NAME\?")
_ZERO_FRACTION = re.compile(r"(?<=\d)[.,]0{1,2}$")
_TABLE_SPLITS = SPLIT_ALIASES | {"dev": "val"}


def parse_number(cell: str, decimal_mark: str) -> float | None:
    """The value of `cell`, which may have thousands separators, or None if it is not a number."""
    text = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    if not _NUMBER_PATTERNS[decimal_mark].fullmatch(text):
        return None
    group_separator = "," if decimal_mark == "." else "."
    return float(re.sub(f"[{group_separator} ']", "", text).replace(",", "."))


def is_number(cell: str) -> bool:
    return any(parse_number(cell, mark) is not None for mark in _NUMBER_PATTERNS)


def detect_decimal_mark(cells: Sequence[str], delimiter: str) -> str | None:
    """The mark under which most `cells` are numbers, or None if both fit and give different values."""
    readings = {mark: [parse_number(cell, mark) for cell in cells] for mark in _NUMBER_PATTERNS}
    invalid_counts = {mark: values.count(None) for mark, values in readings.items()}
    if invalid_counts["."] != invalid_counts[","]:
        return min(invalid_counts, key=invalid_counts.__getitem__)
    # A spreadsheet writes semicolons where the comma is the decimal mark.
    usual_mark, other_mark = (",", ".") if delimiter == ";" else (".", ",")
    is_ambiguous = any(other_mark in cell and is_ambiguous_number(cell) for cell in cells)
    return None if is_ambiguous else usual_mark


def is_ambiguous_number(cell: str) -> bool:
    """Whether `cell` has a different value under each decimal mark, as 1,234 does."""
    first, second = (parse_number(cell, mark) for mark in _NUMBER_PATTERNS)
    return first is not None and second is not None and first != second


def parse_target(cell: str, decimal_mark: str) -> float:
    value = parse_number(cell, decimal_mark)
    if value is None:
        raise ValueError(f"expected a number such as 12{decimal_mark}5, found {cell[:60]!r}")
    if abs(value) > _MAX_MAGNITUDE:
        raise ValueError(f"{cell[:60]} exceeds {_MAX_MAGNITUDE:g} in magnitude; rescale the column")
    return value


@lru_cache  # A table with one column for each class repeats a few cells millions of times.
def _read_indicator(cell: str) -> float | None:
    return _INDICATOR_WORDS.get(cell.casefold(), parse_number(cell, "," if "," in cell else "."))


def is_indicator(cell: str) -> bool:
    return _read_indicator(cell) in (0, 1)


def parse_indicator(cell: str) -> bool:
    if not is_indicator(cell):
        raise ValueError(f"expected 0 or 1, true or false, or yes or no, found {cell[:60]!r}")
    return _read_indicator(cell) == 1


def remove_zero_fraction(cell: str) -> str:
    """3.0 -> 3: pandas and spreadsheets may write an integer that way."""
    shortened = _ZERO_FRACTION.sub("", cell)
    return shortened if shortened.removeprefix("-").isdecimal() else cell


def parse_split(cell: str) -> str | None:
    return _TABLE_SPLITS.get(cell.casefold())


def parse_class_name(cell: str) -> str:
    if not cell:
        raise ValueError("the label is empty")
    if _MISSING_VALUE.fullmatch(cell):
        raise ValueError(f"{cell!r} marks a missing value; if it is a class, rename it")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in cell):
        raise ValueError(f"the label {cell[:60]!r} contains a line break or another control character")
    return remove_zero_fraction(" ".join(unicodedata.normalize("NFC", cell).split()))


def is_list_literal(cell: str) -> bool:
    return cell.startswith("[") and cell.endswith("]")


def parse_class_names(cell: str, separator: str) -> list[str]:
    """The names in "a;b", or in a list as JSON, pandas or NumPy write it. An empty cell has none."""
    if is_list_literal(cell):
        items = _parse_list_literal(cell)
    else:
        items = cell.split(None if separator == " " else separator)
    return [parse_class_name(item.strip()) for item in items if item.strip()]


def _parse_list_literal(cell: str) -> list[str]:
    # NumPy omits the commas, so the items are matched one by one.
    item_pattern = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+"""
    if re.sub(item_pattern, "", cell[1:-1]).replace(",", "").strip():
        raise ValueError(f"expected a list of quoted names or of integers, found {cell[:60]!r}")
    try:
        return [str(ast.literal_eval(item)) for item in re.findall(item_pattern, cell)]
    except SyntaxError as error:
        raise ValueError(f"invalid list {cell[:60]!r}: {error.msg}") from None
