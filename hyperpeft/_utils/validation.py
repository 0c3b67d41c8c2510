"""Validate scalar arguments. Each function returns the value as its built-in type."""

import math
from numbers import Integral, Real

_MAX_FLOAT_MAGNITUDE = 1e30


def validate_integer(name: str, value: object, minimum: int, maximum: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not minimum <= int(value) <= maximum:
        limits = f"at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise ValueError(f"{name} must be {limits}, got {value!r}")
    return int(value)


def validate_float(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    # Compare before converting: float() raises OverflowError for a large integer.
    if not abs(value) < _MAX_FLOAT_MAGNITUDE:  # type: ignore[operator]
        raise ValueError(f"{name} must be finite and below 1e30 in magnitude, got {value!r:.40}")
    return float(value)


def validate_non_negative(name: str, value: object) -> float:
    number = validate_float(name, value)
    if number < 0:
        raise ValueError(f"{name} must be at least 0, got {value!r}")
    return number


def validate_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def validate_choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"unknown {name} {value!r}: choose from {', '.join(map(repr, choices))}")
    return value
