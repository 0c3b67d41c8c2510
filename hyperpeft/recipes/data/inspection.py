"""Decode images before a run, to find the unreadable ones, the identical ones and their range of values."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from ..errors import raise_data_errors
from .decoding import convert_to_8_bits, decode_image
from .intensity import IntensityBounds, measure_intensity_bounds
from .samples import Sample

_CHUNK_SIZE = 64  # Limits how many decoded images are in memory at once.

type ImageSummaries = dict[str, ImageSummary]  # By path.


class ImageSummary(NamedTuple):
    file_hash: bytes
    pixel_hash: bytes  # Independent of the file's format, metadata and compression level.
    intensity_bounds: IntensityBounds | None  # None for an 8-bit image.


def map_images[Result](function: Callable[[str], Result], samples: Sequence[Sample]) -> Iterator[Result]:
    """Yield `function(sample.path)` in order, using threads. All failures raise one ValueError at the end."""

    def apply(sample: Sample) -> Result | Exception:
        try:
            return function(sample.path)
        except Exception as error:  # Pillow's decoders raise many exception types.
            return error

    errors = []
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in tqdm(range(0, len(samples), _CHUNK_SIZE), "reading images", leave=False, disable=None):
            chunk = samples[start : start + _CHUNK_SIZE]
            for sample, result in zip(chunk, pool.map(apply, chunk), strict=True):
                if isinstance(result, Exception):
                    errors.append(f"{sample.origin}cannot read {sample.path}: {result}")
                elif not errors:
                    yield result
    raise_data_errors(errors)


def inspect_images(samples: Sequence[Sample]) -> ImageSummaries:
    summaries = list(map_images(_inspect_file, samples))
    return {sample.path: summary for sample, summary in zip(samples, summaries, strict=True)}


def _inspect_file(path: str) -> ImageSummary:
    with open(path, "rb") as file:
        file_hash = hashlib.file_digest(file, "sha256").digest()
    return _inspect_pixels(path, file_hash)


@lru_cache(maxsize=2**16)  # A benchmark loads the same dataset for every seed and setting.
def _inspect_pixels(path: str, file_hash: bytes) -> ImageSummary:
    decoded = decode_image(path)
    if decoded.high_depth_values is None:
        pixels, bounds = np.asarray(convert_to_8_bits(decoded)), None
    else:
        pixels = decoded.high_depth_values.astype("<f8")
        bounds = measure_intensity_bounds(decoded.high_depth_values)
    # Adapter files store these hashes, so the hashed bytes are part of their format.
    digest = hashlib.sha256(str(pixels.shape).encode())
    digest.update(pixels.tobytes())
    return ImageSummary(file_hash, digest.digest(), bounds)
