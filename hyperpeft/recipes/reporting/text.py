"""Format names and metrics for a terminal, a figure or a model card."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..training.metrics import Metrics

_MAX_TABLE_ROWS = 30
_MAX_NAME_LENGTH = 30
_UNSCALED_METRICS = ("mae", "rmse", "r2", "loss")


def escape_control_characters(text: str) -> str:
    """Write line breaks, terminal escapes and undecodable bytes as Python escape sequences."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def shorten_name(name: str, max_length: int = _MAX_NAME_LENGTH) -> str:
    """Omit the middle of a long name, since similar names often differ only at the end."""
    name, kept_count = escape_control_characters(name), (max_length - 1) // 2
    return name if len(name) <= max_length else f"{name[:kept_count]}…{name[-kept_count:]}"


def format_metric(name: str, value: float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, int):
        return str(value)
    return f"{value:.4g}" if name in _UNSCALED_METRICS else f"{value:.1f}%"


def format_details(metrics: Metrics) -> str:
    """A table with a row for each class or target. Of many classes, it has those with the lowest F1."""
    entries: Sequence[Mapping[str, Any]] = [
        entry for entry in metrics["details"] if entry.get("f1", 0) is not None
    ]
    omitted_count = len(entries) - _MAX_TABLE_ROWS
    if omitted_count > 0:
        entries = sorted(entries, key=lambda entry: entry.get("f1", 0))[:_MAX_TABLE_ROWS]
    keys = [key for key in metrics["details"][0] if key != "name"]
    rows = [["", *keys]]
    rows += [
        [shorten_name(entry["name"]), *(format_metric(key, entry[key]) for key in keys)] for entry in entries
    ]
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [
        "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths, strict=True)])
        for name, *cells in rows
    ]
    return "\n".join([*lines, f"and {omitted_count} more"] if omitted_count > 0 else lines)


def describe_unpredicted_classes(metrics: Metrics) -> str | None:
    entries: Sequence[Mapping[str, Any]] = metrics["details"]
    names = [entry["name"] for entry in entries if entry.get("images") and not entry["predicted"]]
    if not names:
        return None
    return (
        f"{len(names)} class(es) with images are never predicted: {names[:5]}. Try training with --balance."
    )
