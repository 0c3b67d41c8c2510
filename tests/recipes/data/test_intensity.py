import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyperpeft.recipes.data import (
    validate_intensity_range,
)
from hyperpeft.recipes.data.intensity import choose_intensity_range, measure_intensity_bounds, scale_to_uint8


def create_ramp(low, high, dtype=np.uint16):
    return np.linspace(low, high, 4096).astype(dtype).reshape(64, 64)


def choose_range(*images):
    return choose_intensity_range(map(measure_intensity_bounds, images))


@pytest.mark.parametrize(
    ("low", "high", "dtype", "expected"),
    [
        (0, 250, np.uint16, [0, 255]),
        (0, 255, np.int32, [0, 255]),
        (20, 3900, np.uint16, [0, 4095]),
        (0, 65535, np.uint16, [0, 65535]),
        (0.1, 0.9, np.float32, [0, 1]),
        (0, 255, np.float32, [0, 255]),
        (29000, 31000, np.uint16, [29000, 31000]),
        (-1000, 3000, np.int32, [-1000, 3000]),
        (0, 10**6, np.int32, [0, 10**6]),
    ],
)
def test_range_fits_the_values(low, high, dtype, expected):
    assert choose_range(create_ramp(low, high, dtype)) == expected


@given(st.integers(-(10**6), 10**6), st.integers(255, 10**6))
def test_any_range_keeps_at_least_a_quarter_of_the_gray_levels(low, span):
    image = create_ramp(low, low + span, np.int32)
    assert len(np.unique(scale_to_uint8(image, choose_range(image)))) >= 64


def test_outliers_do_not_set_the_range():
    with_hot_pixel, with_fill = create_ramp(0, 1000), create_ramp(0, 1, np.float32)
    with_hot_pixel[0, 0], with_fill[:8] = 65535, -9999
    assert choose_range(with_hot_pixel) == [0, 1023]
    assert choose_range(with_fill) == [0, 1]
    assert choose_range(*[create_ramp(0, 1000)] * 9, create_ramp(0, 65535)) == [0, 1023]


def test_sparse_bright_spots_stay_brighter_than_the_background():
    image = create_ramp(400, 450)
    image[0, 0] = 60000
    pixels = scale_to_uint8(image, choose_range(image))
    assert pixels[0, 0] == 255
    assert 32 < pixels[1:].max() < 140


def test_constant_images_get_a_non_empty_range():
    assert choose_range(create_ramp(0, 0)) == [0, 1]


def test_float_and_integer_images_of_different_scales_are_rejected():
    with pytest.raises(ValueError, match="no single scale fits"):
        choose_range(create_ramp(0, 1, np.float32), create_ramp(0, 65535))


@pytest.mark.parametrize(
    ("intensity_range", "accepted", "rejected"),
    [
        (None, create_ramp(0, 60000), create_ramp(0, 4000)),
        ([0, 1023], create_ramp(0, 10), create_ramp(0, 60000)),
        ([0, 1023], create_ramp(0, 2000), create_ramp(0, 1, np.float32)),
    ],
)
def test_images_on_another_scale_than_the_adapters_are_rejected(intensity_range, accepted, rejected):
    validate_intensity_range(intensity_range, [measure_intensity_bounds(accepted)])
    with pytest.raises(ValueError, match="the adapter was trained on"):
        validate_intensity_range(intensity_range, [measure_intensity_bounds(rejected)])
