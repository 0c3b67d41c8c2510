"""The resizing, cropping and normalization between a decoded image and a model input."""

from collections.abc import Callable
from dataclasses import asdict, dataclass

import numpy as np
import torch
from PIL import Image
from timm.data import create_transform, str_to_interp_mode
from torch import Tensor

from ..parsing import make_range_parser, parse_image_size


@dataclass
class Preprocessing:
    """Stored in adapter files. All fields but `intensity_range` are named as in timm's create_transform."""

    img_size: list[int]
    mean: list[float]  # One value per input channel, like `std`.
    std: list[float]
    crop_pct: float
    crop_mode: str
    interpolation: str = "bicubic"
    intensity_range: list[float] | None = None  # The values of a high-depth image that become 0 and 255.

    def __post_init__(self) -> None:
        self.img_size = parse_image_size(self.img_size)
        self.crop_pct = make_range_parser(float, 0.5, 1)(self.crop_pct)
        if len(self.mean) not in (1, 3) or len(self.std) != len(self.mean):
            raise ValueError(
                f"mean and std need one value per input channel, 1 or 3, got {self.mean} and {self.std}"
            )
        self.mean = [make_range_parser(float, 0, 1)(value) for value in self.mean]
        self.std = [make_range_parser(float, 1e-3, 1)(value) for value in self.std]
        str_to_interp_mode(self.interpolation)  # Raises KeyError for an unknown name.
        if self.intensity_range is not None:
            low, high = (make_range_parser(float, -1e40, 1e40)(value) for value in self.intensity_range)
            if low >= high:
                raise ValueError(f"intensity_range must be [low, high] with low < high, got {[low, high]}")
            self.intensity_range = [low, high]

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """(channels, height, width) of one model input."""
        return len(self.mean), self.img_size[0], self.img_size[1]

    def to_dict(self) -> dict[str, object]:
        """The stored form. It omits an unset `intensity_range`, which timm does not accept."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def create_transform(self, augment: str = "none") -> Callable[[Image.Image], np.ndarray | Tensor]:
        """PIL image -> uint8 [C, H, W]. `normalize` is applied later, to the batch on its device."""
        return create_transform(
            self.input_shape,
            is_training=augment != "none",
            auto_augment="rand-m9-mstd0.5-inc1" if augment == "randaugment" else None,
            color_jitter=0.0,
            interpolation=self.interpolation,
            mean=tuple(self.mean),
            crop_pct=self.crop_pct,
            crop_mode=self.crop_mode,
            use_prefetcher=True,
        )

    def create_normalizer(self, device: torch.device) -> Callable[[Tensor], Tensor]:
        """`normalize`, with its constants already on `device`."""
        mean, std = 255 * torch.tensor([self.mean, self.std], device=device).view(2, -1, 1, 1)
        return lambda pixels: pixels.float().sub_(mean).div_(std)

    def normalize(self, pixels: Tensor) -> Tensor:
        """uint8 [B, C, H, W] -> float32 (pixels / 255 - mean) / std."""
        return self.create_normalizer(pixels.device)(pixels)
