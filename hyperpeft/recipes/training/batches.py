"""Supply the training batches on the model's device, without waiting for that device."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..data import ImageDataset
from .objectives import pad_targets

_MAX_FREE_MEMORY_FRACTION = 0.1  # The activations need the rest.
_UPLOAD_BATCH_SIZE = 64
PADDING_INDEX = -1  # As in `ConsistencyLoss`.


class Batch(NamedTuple):
    inputs: Tensor  # [B, C, H, W], normalized.
    targets: Tensor
    indices: Tensor  # [B], into the training images.


def pad_indices(indices: Tensor, padding_size: int) -> Tensor:
    return functional.pad(indices, (0, padding_size), value=PADDING_INDEX)


def get_max_resident_bytes(device: torch.device) -> int:
    """The size of the largest dataset to keep on `device`. A CPU and MPS would use the host's memory."""
    if device.type != "cuda":
        return 0
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return int(_MAX_FREE_MEMORY_FRACTION * free_bytes)


class BatchLoader:
    """Keeps the uint8 pixels on the device if they are not augmented and fit, and otherwise streams them."""

    def __init__(self, images: ImageDataset, targets: Tensor, device: torch.device, workers: int) -> None:
        self.images, self.targets, self.device, self.workers = images, targets, device, workers
        self.normalize = images.preprocessing.create_normalizer(device)
        fits_on_device = len(images) * images.bytes_per_image <= get_max_resident_bytes(device)
        self.resident_pixels = self._upload_pixels() if fits_on_device and not images.is_augmented else None

    def _upload_pixels(self) -> Tensor:
        shape = len(self.images), *self.images.preprocessing.input_shape
        pixels = torch.empty(shape, dtype=torch.uint8, device=self.device)
        index_batches = torch.arange(len(self.images)).split(_UPLOAD_BATCH_SIZE)
        sources = self.images.iterate_pixels(index_batches, self.device, workers=self.workers)
        for target, source in zip(pixels.split(_UPLOAD_BATCH_SIZE), sources, strict=True):
            target.copy_(source)
        return pixels

    def iterate_batches(
        self, index_batches: Sequence[Tensor], seed: int, min_batch_size: int = 0
    ) -> Iterator[Batch]:
        """Yield a batch for each tensor of indices.

        A batch that is not empty is extended to `min_batch_size` rows, with copies of image 0 that have
        no loss.
        """
        padded_batches, target_batches = [], []
        for indices in index_batches:
            targets = self.targets[indices]
            if 0 < len(indices) < min_batch_size:
                padding_size = min_batch_size - len(indices)
                indices = pad_indices(indices, padding_size)
                targets = pad_targets(targets, padding_size)
            padded_batches.append(indices)
            target_batches.append(targets)

        device_batches = self._upload(padded_batches)
        if (resident_pixels := self.resident_pixels) is None:
            image_batches = [indices.clamp(min=0) for indices in padded_batches]
            pixel_batches = self.images.iterate_pixels(image_batches, self.device, seed, self.workers)
        else:
            pixel_batches = (resident_pixels.index_select(0, rows.clamp(min=0)) for rows in device_batches)
        for pixels, *batch in zip(pixel_batches, self._upload(target_batches), device_batches, strict=True):
            yield Batch(self.normalize(pixels), *batch)

    def _upload(self, batches: list[Tensor]) -> tuple[Tensor, ...]:
        """One transfer for the epoch, since a copy from pageable memory waits for the device."""
        return torch.cat(batches).to(self.device).split([len(batch) for batch in batches])
