"""Read one image as the uint8 pixels that a model receives outside augmented training."""

import math

import numpy as np
from PIL import Image

from .decoding import convert_to_8_bits, decode_image, decode_open_image
from .intensity import measure_intensity_bounds, validate_intensity_range
from .preprocessing import Preprocessing

_MAX_ASPECT_RATIO = 100  # Resizing the shorter side of a narrower image would exhaust memory.
_MIN_OVERSAMPLING = 2  # Of a JPEG that is decoded at a reduced scale, relative to the size it is resized to.


class PixelReader:
    """Maps a path or a PIL image to uint8 [C, H, W]. Several threads may share it.

    With `validates_intensity`, it raises ValueError for a high-depth image that would turn black or white.
    """

    def __init__(self, preprocessing: Preprocessing, validates_intensity: bool = False) -> None:
        self.preprocessing, self.validates_intensity = preprocessing, validates_intensity
        self.transform = preprocessing.create_transform()
        self.min_side = math.ceil(_MIN_OVERSAMPLING * max(preprocessing.img_size) / preprocessing.crop_pct)

    def __call__(self, source: str | Image.Image) -> np.ndarray:
        decoded = (
            decode_image(source, self.min_side) if isinstance(source, str) else decode_open_image(source)
        )
        intensity_range = self.preprocessing.intensity_range
        if self.validates_intensity and decoded.high_depth_values is not None:
            validate_intensity_range(intensity_range, [measure_intensity_bounds(decoded.high_depth_values)])
        image = convert_to_8_bits(decoded, self.preprocessing.input_shape[0], intensity_range)
        validate_aspect_ratio(image, self.preprocessing)
        return np.asarray(self.transform(image))


def validate_aspect_ratio(image: Image.Image, preprocessing: Preprocessing) -> None:
    if preprocessing.crop_mode != "squash" and max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
        raise ValueError(
            f"it is {image.width} x {image.height}; cropping needs an aspect ratio of at most "
            f"{_MAX_ASPECT_RATIO}"
        )
