"""Parsers for settings. Each takes a flag's text or a Python value, and returns a JSON-compatible value."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress

MAX_IMAGE_SIDE = 1024
_MAX_BLOCK_INDEX = 1000


def make_range_parser[Number: (int, float)](
    number_type: type[Number], minimum: float, maximum: float
) -> Callable[[object], Number]:
    """A parser for an `int` or a `float` from `minimum` to `maximum`, inclusive."""

    def parse_number(value: object) -> Number:
        with suppress(ValueError):
            number = number_type(str(value))  # Through str, so that True and 1.5 are not integers.
            if minimum <= number <= maximum:
                return number
        description = "an integer" if number_type is int else "a number"
        raise ValueError(f"it must be {description} between {minimum} and {maximum}")

    return parse_number


def parse_bool(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("it must be true or false")
    return value


def parse_list(value: object) -> list[str]:
    """Text such as "a+b" or "a,b", or an iterable, as a list of strings."""
    if isinstance(value, str):
        return re.split("[+,]", value)
    if not isinstance(value, Iterable):
        raise TypeError("it must be a list, or values joined with +")
    return [str(item) for item in value]


def parse_column_names(value: object) -> list[str]:
    """One name or several. A name is not split here, since it may contain any separator."""
    names = [value] if isinstance(value, str) else parse_list(value)
    if not names:
        raise ValueError("it must name at least one column")
    return names


def parse_separator(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("it must be one or more characters")
    return value


def parse_image_size(value: object) -> list[int]:
    """224, "224x160" or a pair, as [height, width]."""
    sides = value if isinstance(value, list | tuple) else str(value).split("x")
    if len(sides) not in (1, 2):
        raise ValueError("it must be one integer, or HEIGHTxWIDTH")
    parse_side = make_range_parser(int, 8, MAX_IMAGE_SIDE)
    return [parse_side(sides[0]), parse_side(sides[-1])]


def parse_block_indices(value: object) -> list[int]:
    """A range such as "6:12", a list such as "0+2", one index or an iterable, as a list of indices."""
    parse_index = make_range_parser(int, -_MAX_BLOCK_INDEX, _MAX_BLOCK_INDEX)
    if isinstance(value, str) and ":" in value:
        return list(range(*map(parse_index, value.split(":"))))
    return [parse_index(item) for item in parse_list(str(value) if isinstance(value, int) else value)]
