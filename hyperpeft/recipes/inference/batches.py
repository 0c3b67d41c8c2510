"""Decode images in threads, ahead of the model, and keep each failure beside its image."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..data import PixelReader
from ..errors import summarize_error
from ..files import PathLike
from ..training.trained_model import TrainedModel
from .inputs import find_image_paths

_MAX_THREADS = 16
_PREFETCHED_BATCH_COUNT = 2

type ImageInput = PathLike | Image.Image | Tensor
type ImageSource = str | Image.Image


class ImageStatus(NamedTuple):
    path: str | None  # None for an image in memory.
    error: str | None


class Batch(NamedTuple):
    statuses: list[ImageStatus]
    pixels: Tensor | None  # uint8 [B, C, H, W] of the readable images, or None if there is none.


def iterate_sources(images: ImageInput | Iterable[ImageInput]) -> Iterator[ImageSource]:
    """Expand directories and batches. An iterator is consumed only as fast as the model runs."""
    is_single_input = isinstance(images, str | os.PathLike | Image.Image | Tensor | np.ndarray)
    for image in images if isinstance(images, Iterable) and not is_single_input else [images]:
        if isinstance(image, str | os.PathLike):
            yield from find_image_paths(image) if os.path.isdir(image) else [os.fspath(image)]
        elif isinstance(image, Image.Image):
            yield image
        elif isinstance(image, Tensor):
            yield from map(_convert_tensor, image if image.ndim == 4 else [image])
        else:
            raise TypeError(f"images must be paths, PIL images or tensors, got {type(image).__name__}")


def _convert_tensor(image: Tensor) -> Image.Image:
    if image.ndim != 3 or len(image) not in (1, 3) or not image.numel():
        raise ValueError(
            f"an image tensor must be [C, H, W] or [B, C, H, W] with 1 or 3 channels, got {list(image.shape)}"
        )
    pixels = image.detach().cpu()
    if pixels.is_floating_point():
        pixels = (255 * pixels.float()).round()
        if not 0 <= pixels.min() <= pixels.max() <= 255:
            raise ValueError(
                f"a float image tensor must be from 0 to 1, got {image.min():g} to {image.max():g}. "
                "Pass it without normalization, or call predictor.model on a preprocessed batch."
            )
    elif pixels.dtype != torch.uint8:
        raise TypeError(f"an image tensor must be uint8 or floating-point, got {image.dtype}")
    return Image.fromarray(pixels.byte().expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy())


def iterate_batches(
    sources: Iterable[ImageSource], trained: TrainedModel, batch_size: int
) -> Iterator[Batch]:
    read_pixels = PixelReader(trained.preprocessing, validates_intensity=trained.has_known_bit_depth)

    def read_source(source: ImageSource) -> tuple[ImageStatus, np.ndarray | None]:
        path = source if isinstance(source, str) else None
        try:
            return ImageStatus(path, None), read_pixels(source)
        except Exception as error:  # Pillow's decoders raise many exception types.
            return ImageStatus(path, f"cannot read the image: {summarize_error(error)}"), None

    # Pillow releases the GIL while it decodes and resizes.
    pool = ThreadPoolExecutor(min(_MAX_THREADS, os.process_cpu_count() or 1))
    try:
        results = pool.map(read_source, sources, buffersize=_PREFETCHED_BATCH_COUNT * batch_size)
        for batch_results in batched(results, batch_size, strict=False):
            arrays = [pixels for _, pixels in batch_results if pixels is not None]
            stacked_pixels = torch.from_numpy(np.stack(arrays)) if arrays else None
            yield Batch([status for status, _ in batch_results], stacked_pixels)
    finally:
        pool.shutdown(cancel_futures=True)
