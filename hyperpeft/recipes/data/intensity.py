"""Choose the range of values that maps a dataset's 16-bit, 32-bit or float images to 8 bits."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

_FLOAT_MAXIMUM, _UINT16_MAXIMUM = 1, 65535
_STANDARD_MAXIMA = (_FLOAT_MAXIMUM, 255, 1023, 4095, 16383, _UINT16_MAXIMUM)
_MIN_USED_FRACTION = 1 / 4  # Of a standard range, for that range to be chosen.
_OUTLIER_FACTOR = 8  # Values that widen a range by more than this factor are outliers.


class IntensityBounds(NamedTuple):
    low: float
    high: float
    is_float: bool
    has_bright_outliers: bool = False  # Whether values above `high` were excluded.

    @property
    def span(self) -> float:
        return self.high - self.low


def measure_intensity_bounds(values: np.ndarray) -> IntensityBounds:
    """The range of one image's values, without hot pixels and no-data fill values."""
    is_float = values.dtype.kind == "f"
    minimum, maximum = values.min(), values.max()
    bounds = IntensityBounds(float(minimum), float(maximum), is_float)
    interior = values[(values > minimum) & (values < maximum)]
    if not interior.size:
        return bounds
    low, high = np.quantile(interior, [0.001, 0.999], method="nearest").tolist()
    return _exclude_outliers(bounds, IntensityBounds(float(low), float(high), is_float))


def choose_intensity_range(bounds: Iterable[IntensityBounds | None]) -> list[float] | None:
    """One [low, high] for the images with these `bounds`, or None if all of them have 8 bits."""
    groups: dict[bool, list[IntensityBounds]] = {}
    for image_bounds in filter(None, bounds):
        groups.setdefault(image_bounds.is_float, []).append(image_bounds)
    if not groups:
        return None
    combined = {is_float: _combine_bounds(group) for is_float, group in groups.items()}
    spans = [entry.span for entry in combined.values()]
    if max(spans) > _OUTLIER_FACTOR * min(spans):
        raise ValueError(
            f"the float images have values {_format_bounds(combined[True])} and the integer images "
            f"{_format_bounds(combined[False])}, so no single scale fits. Convert them to one type."
        )
    low = min(entry.low for entry in combined.values())
    high = max(entry.high for entry in combined.values())
    for maximum in _STANDARD_MAXIMA:
        if low >= 0 and high <= maximum and high - low >= _MIN_USED_FRACTION * maximum:
            return [0.0, float(maximum)]
    if low < high and any(entry.has_bright_outliers for group in groups.values() for entry in group):
        high += high - low  # Sparse bright spots may be the signal, so keep them apart from the other values.
    return [low, high] if low < high else [low, low + max(1.0, abs(low))]


def validate_intensity_range(
    intensity_range: Sequence[float] | None, bounds: Iterable[IntensityBounds | None]
) -> None:
    """Raise ValueError if an adapter's `intensity_range` does not fit the images with these `bounds`."""
    measured = list(filter(None, bounds))
    for is_float in {entry.is_float for entry in measured}:
        combined = _combine_bounds([entry for entry in measured if entry.is_float == is_float])
        low, high = intensity_range or (0, _FLOAT_MAXIMUM if is_float else _UINT16_MAXIMUM)
        margin = (high - low) / _MIN_USED_FRACTION
        is_saturated = combined.low < low - margin or combined.high > high + margin
        if intensity_range:  # A dark image looks as it did in training, unless its floats are normalized.
            is_black = is_float and combined.low >= 0 and combined.high <= _FLOAT_MAXIMUM and high >= 255
        else:
            is_black = combined.high < high / 16
        if is_saturated or (is_black and combined.span > 0):
            trained_on = f"values from {low:g} to {high:g}" if intensity_range else "8-bit images"
            raise ValueError(
                f"the images have values {_format_bounds(combined)}, but the adapter was trained on "
                f"{trained_on}. Convert the images to that range."
            )


def scale_to_uint8(values: np.ndarray, intensity_range: Sequence[float] | None) -> np.ndarray:
    """Map `intensity_range` to 0..255 and clip. None stands for 0..1 (float) or 0..65535 (integer)."""
    if intensity_range:
        low, high = intensity_range
        fractions = (values.astype(np.float64).clip(low, high) - low) / (high - low)
        return (255 * fractions).round().astype(np.uint8)
    is_float = values.dtype.kind == "f"
    maximum = _FLOAT_MAXIMUM if is_float else _UINT16_MAXIMUM
    if values.min() < 0 or values.max() > maximum:
        raise ValueError(f"its values are outside 0 to {maximum}; rescale it to 8 or 16 bits")
    return ((255 * values).round() if is_float else values >> 8).astype(np.uint8)


def _combine_bounds(bounds: Sequence[IntensityBounds]) -> IntensityBounds:
    """The range of several images, without the few whose values would turn the others black."""
    lows, highs = sorted(entry.low for entry in bounds), sorted(entry.high for entry in bounds)
    trimmed_count, is_float = (len(bounds) + 5) // 10, bounds[0].is_float
    trimmed = IntensityBounds(lows[trimmed_count], highs[-1 - trimmed_count], is_float)
    return _exclude_outliers(IntensityBounds(lows[0], highs[-1], is_float), trimmed)


def _exclude_outliers(full: IntensityBounds, trimmed: IntensityBounds) -> IntensityBounds:
    if not 0 < _OUTLIER_FACTOR * trimmed.span < full.span:
        return full
    return trimmed._replace(has_bright_outliers=full.high > trimmed.high + trimmed.span)


def _format_bounds(bounds: IntensityBounds) -> str:
    return f"from {bounds.low:g} to {bounds.high:g}"
