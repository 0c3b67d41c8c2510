"""Run a model on labeled images, and collect its outputs from all processes."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data import ImageDataset
from .devices import get_model_device
from .distributed import gather_shards, show_progress


class Outcomes(NamedTuple):
    """One row for each image. A single-label task keeps no logits, since it may have 100,000 classes."""

    predictions: np.ndarray  # Labels [N] (single-label), logits [N, K] (multi-label) or values [N, K].
    targets: np.ndarray  # Labels [N], indicators [N, K] or values [N, K].
    losses: np.ndarray  # Cross-entropy, mean binary cross-entropy or mean squared error.
    confidences: np.ndarray  # For a single-label task, the probability of the predicted class. Otherwise 0.


@torch.no_grad()
def compute_outcomes(
    model: nn.Module,
    images: ImageDataset,
    targets: Tensor,
    task: str,
    batch_size: int,
    output_transform: tuple[Tensor, Tensor] | None = None,
) -> Outcomes:
    """Under torchrun, `images` and `targets` are this process's shard, and every process must call this.

    The model always runs in float32, so that all commands agree. `output_transform` is (scale, shift).
    """
    model.eval()
    device = get_model_device(model)
    predictions, losses, confidences = torch.empty_like(targets), *torch.zeros(2, len(targets))
    index_batches = torch.arange(len(images)).split(batch_size) if len(images) else ()
    normalize = images.preprocessing.create_normalizer(device)
    batches = zip(index_batches, images.iterate_pixels(index_batches, device), strict=True)
    for indices, pixels in show_progress(batches, "evaluating", len(index_batches)):
        outputs = model(normalize(pixels))
        if output_transform is not None:
            outputs = outputs * output_transform[0] + output_transform[1]
        outputs, batch_targets = outputs.cpu(), targets[indices]
        if task == "single-label":
            predictions[indices], confidences[indices] = outputs.argmax(1), outputs.softmax(1).amax(1)
            losses[indices] = F.cross_entropy(outputs, batch_targets, reduction="none")
        else:
            compute_loss = F.mse_loss if task == "regression" else F.binary_cross_entropy_with_logits
            predictions[indices] = outputs
            losses[indices] = compute_loss(outputs, batch_targets, reduction="none").mean(1)
    outcomes = Outcomes(
        *(gather_shards(each.numpy()) for each in (predictions, targets, losses, confidences))
    )
    if not math.isfinite(loss := outcomes.losses.mean(dtype=np.float64)):
        raise FloatingPointError(f"the loss is {loss}")
    return outcomes
