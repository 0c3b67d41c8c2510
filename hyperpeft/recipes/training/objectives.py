"""The loss of each task, and the metrics that a training step accumulates on its device."""

import math
from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from ..settings import Settings

PADDING_LABEL = -100  # The default `ignore_index` of cross-entropy: such a row has no loss and no gradient.


def pad_targets(targets: Tensor, padding_size: int) -> Tensor:
    """Append rows without a loss: `PADDING_LABEL` to labels [B], or NaN to values [B, K]."""
    value = math.nan if targets.is_floating_point() else PADDING_LABEL
    return torch.cat([targets, targets.new_full((padding_size, *targets.shape[1:]), value)])


class Objective(ABC):
    """No method reads a value from the device, or has a shape that depends on one."""

    score_name: str  # Of the score in `compute_metric_sums`.

    @abstractmethod
    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss to minimize, summed over the rows. `outputs` are float32 [B, K]."""

    @abstractmethod
    def compute_metric_sums(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """[loss, score, image count], summed over the rows. This loss is neither smoothed nor balanced."""

    def get_output_transform(self) -> tuple[Tensor, Tensor] | None:
        """The scale [K] and the shift [K] that convert the outputs to the targets' units, if they differ."""
        return None

    def get_consistency_factor(self, output_count: int) -> float:
        """Converts the consistency loss, a sum over the outputs, to the reduction of this loss."""
        return 1 / output_count


class SingleLabelObjective(Objective):
    """Cross-entropy. Balancing adds the log class frequencies to the logits (logit adjustment)."""

    score_name = "accuracy"

    def __init__(self, label_smoothing: float, class_frequencies: Tensor | None) -> None:
        self.label_smoothing, self.class_frequencies = label_smoothing, class_frequencies

    def get_consistency_factor(self, output_count: int) -> float:
        return 1.0

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        smoothing, frequencies = self.label_smoothing, self.class_frequencies
        if frequencies is None:
            return F.cross_entropy(outputs, targets, reduction="sum", label_smoothing=smoothing)
        log_probabilities = (outputs + frequencies.log()).log_softmax(1)
        label_loss = F.nll_loss(log_probabilities, targets, reduction="sum")
        # Uniform smoothing would make every class rarer than `smoothing` outscore the true one.
        smoothing_loss = -(log_probabilities @ frequencies * (targets != PADDING_LABEL)).sum()
        return (1 - smoothing) * label_loss + smoothing * smoothing_loss

    def compute_metric_sums(self, outputs: Tensor, targets: Tensor) -> Tensor:
        loss = F.cross_entropy(outputs, targets, reduction="sum")
        correct_count = (outputs.argmax(1) == targets).sum()
        return torch.stack([loss, 100 * correct_count, (targets != PADDING_LABEL).sum()])


class MultiLabelObjective(Objective):
    """Binary cross-entropy, averaged over the classes. Balancing adds each class's log-odds to its logit."""

    score_name = "accuracy"

    def __init__(self, label_smoothing: float, class_frequencies: Tensor | None) -> None:
        self.label_smoothing = label_smoothing
        self.logit_offsets = 0.0 if class_frequencies is None else class_frequencies.logit()
        self.smoothed_value = 0.5 if class_frequencies is None else class_frequencies

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        values, is_real = _remove_padding_values(targets)
        values = (1 - self.label_smoothing) * values + self.label_smoothing * self.smoothed_value
        losses = F.binary_cross_entropy_with_logits(outputs + self.logit_offsets, values, reduction="none")
        return (losses.mean(1) * is_real).sum()

    def compute_metric_sums(self, outputs: Tensor, targets: Tensor) -> Tensor:
        values, is_real = _remove_padding_values(targets)
        losses = F.binary_cross_entropy_with_logits(outputs, values, reduction="none").mean(1)
        is_correct = ((outputs >= 0) == values.bool()).all(1)
        return _sum_real_rows(losses, 100.0 * is_correct, is_real)


class RegressionObjective(Objective):
    """The mean squared error of standardized targets, so that one learning rate suits any unit."""

    score_name = "mae"

    def __init__(self, mean: Tensor, std: Tensor) -> None:
        self.mean, self.std = mean, std

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        values, is_real = _remove_padding_values((targets - self.mean) / self.std)
        return ((outputs - values).square().mean(1) * is_real).sum()

    def compute_metric_sums(self, outputs: Tensor, targets: Tensor) -> Tensor:
        values, is_real = _remove_padding_values(targets - self.mean)
        errors = outputs * self.std - values
        return _sum_real_rows(errors.square().mean(1), errors.abs().mean(1), is_real)

    def get_output_transform(self) -> tuple[Tensor, Tensor]:
        return self.std, self.mean


def _remove_padding_values(targets: Tensor) -> tuple[Tensor, Tensor]:
    """`targets` with zeros for NaN, and 1.0 for each row that is not padding."""
    return targets.nan_to_num(), targets[:, 0].isnan().logical_not().float()


def _sum_real_rows(losses: Tensor, scores: Tensor, is_real: Tensor) -> Tensor:
    return torch.stack([losses * is_real, scores * is_real, is_real]).sum(1)


def create_objective(
    settings: Settings, targets: Tensor, class_count: int, device: torch.device
) -> Objective:
    """The objective of `settings.task`, given the training `targets` from `create_targets`."""
    if settings.task == "regression":
        std, mean = torch.std_mean(targets.double(), dim=0, correction=0)
        return RegressionObjective(mean.float().to(device), std.float().where(std > 0, 1).to(device))
    is_multi_label = settings.task == "multi-label"
    frequencies = None
    if settings.balance:  # With add-one smoothing, no frequency is 0 or 1.
        counts = 1 + (targets.sum(0) if is_multi_label else targets.bincount(minlength=class_count))
        frequencies = (counts / (len(targets) + 2 if is_multi_label else counts.sum())).to(device)
    objective_class = MultiLabelObjective if is_multi_label else SingleLabelObjective
    return objective_class(settings.label_smoothing, frequencies)
