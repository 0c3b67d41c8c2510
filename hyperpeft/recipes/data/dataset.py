"""Load batches of preprocessed images, from a disk cache or with augmentation."""

import math
import random
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import BufferedRandom
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..random_state import preserve_random_state
from .decoding import open_image
from .inspection import map_images
from .pixels import PixelReader, validate_aspect_ratio
from .preprocessing import Preprocessing
from .samples import Sample

_MAX_SYSTEM_CACHE_BYTES = 2**30  # The system's temporary directory may be backed by memory.


class ImageDataset(Dataset[Tensor]):
    """The images of one split, all validated on construction. Use it as a context manager.

    Without augmentation, construction also writes the resized pixels to an unnamed file in `cache_directory`.
    The file is read without mmap, so memory does not grow with the dataset, and no kill can leave it behind.
    `process_count` processes share the free space of that directory.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        preprocessing: Preprocessing,
        augment: str = "none",
        cache_directory: Path | None = None,
        process_count: int = 1,
    ) -> None:
        self.samples, self.preprocessing = samples, preprocessing
        self.is_augmented = augment != "none"
        self.augment = preprocessing.create_transform(augment)
        self.read_unaugmented_pixels = PixelReader(preprocessing)
        self.bytes_per_image = math.prod(preprocessing.input_shape)
        max_cache_bytes = _MAX_SYSTEM_CACHE_BYTES
        if cache_directory:
            max_cache_bytes = shutil.disk_usage(cache_directory).free // (2 * process_count)
        self.cache: BufferedRandom | None = None
        if not self.is_augmented and len(samples) * self.bytes_per_image <= max_cache_bytes:
            self.cache = tempfile.TemporaryFile(dir=cache_directory)  # noqa: SIM115
        try:
            for pixel_bytes in map_images(self._read_cache_entry, samples):
                self._append_to_cache(pixel_bytes)
        except BaseException:
            self._close_cache()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close_cache()

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, key: tuple[int, list[int]]) -> Tensor:
        """(seed, indices) -> uint8 [B, C, H, W]."""
        seed, indices = key
        pixels = torch.empty(len(indices), *self.preprocessing.input_shape, dtype=torch.uint8)
        rows = zip(pixels.numpy(), indices, strict=True)
        if self.cache:
            for row, index in rows:
                self.cache.seek(index * self.bytes_per_image)
                self.cache.readinto(row)
            return pixels
        with preserve_random_state(include_accelerators=False):
            for row, index in rows:
                # One seed per image makes the result independent of the worker and the rank.
                random.seed(f"{seed}/{index}")
                np.random.seed(random.getrandbits(32))
                torch.default_generator.manual_seed(random.getrandbits(32))
                row[:] = self._read_pixels(self.samples[index].path)
        return pixels

    def iterate_pixels(
        self, batches: Sequence[Tensor], device: torch.device, seed: int = 0, workers: int = 0
    ) -> Iterator[Tensor]:
        """For each tensor of indices, yield uint8 [B, C, H, W] on `device`.

        A copy to a GPU is from pinned memory and asynchronous, so the host reads ahead of the device.
        """
        is_pinned = device.type == "cuda"
        workers = 0 if self.cache else workers
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=[(seed, indices.tolist()) for indices in batches],
            num_workers=workers,
            # The default start method would import torch and run the caller's script again in every epoch.
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            pin_memory=is_pinned,
            generator=torch.Generator(),
        )
        for pixels in loader:
            yield pixels.to(device, non_blocking=is_pinned)

    def _read_pixels(self, path: str) -> np.ndarray:
        if not self.is_augmented:
            return self.read_unaugmented_pixels(path)
        return np.asarray(self.augment(self._open_image(path)))

    def _open_image(self, path: str) -> Image.Image:
        return open_image(path, self.preprocessing.input_shape[0], self.preprocessing.intensity_range)

    def _read_cache_entry(self, path: str) -> bytes:
        """Validate the image at `path`, and return its resized pixels if there is a cache."""
        if self.cache:
            return self.read_unaugmented_pixels(path).tobytes()
        validate_aspect_ratio(self._open_image(path), self.preprocessing)
        return b""

    def _append_to_cache(self, pixel_bytes: bytes) -> None:
        try:
            if self.cache:
                self.cache.write(pixel_bytes)
                self.cache.flush()
        except OSError:  # A quota or a full disk. Decoding on every access gives the same pixels.
            self._close_cache()

    def _close_cache(self) -> None:
        if self.cache:
            with suppress(OSError):  # Closing repeats a failed flush.
                self.cache.close()
        self.cache = None
