"""Plot predictions against targets: a confusion matrix for classes, and a scatter plot for regression."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import confusion_matrix, multilabel_confusion_matrix

from ..training.evaluation import Outcomes
from .text import shorten_name

_MAX_CLASSES = 30
_MAX_TARGETS = 12
_SCATTER_COLUMN_COUNT = 3


def plot_confusion_matrix(outcomes: Outcomes, names: Sequence[str], title: str) -> Figure:
    """True classes by predicted classes. Of many classes, those in the most errors are shown separately."""
    labels, predictions = outcomes.targets, outcomes.predictions
    is_error = labels != predictions
    error_counts = np.bincount(
        np.concatenate([labels[is_error], predictions[is_error]]), minlength=len(names)
    )
    shown = _select_classes(error_counts)
    tick_labels = [shorten_name(names[label]) for label in shown]
    if len(shown) < len(names):
        tick_labels.append(f"({len(names) - len(shown)} others)")
        title += f"\nThe {len(shown)} classes in the most errors"
    positions = np.full(len(names), len(shown))
    positions[shown] = range(len(shown))
    counts = confusion_matrix(positions[labels], positions[predictions], labels=range(len(tick_labels)))
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    figure = _plot_counts(counts, shares, tick_labels, tick_labels, title, "Share of the true class (%)")
    figure.axes[0].set(xlabel="Predicted class", ylabel="True class")
    return figure


def plot_multi_label_confusion(outcomes: Outcomes, names: Sequence[str], title: str) -> Figure:
    """Each class's binary confusion matrix, as one row."""
    matrices = multilabel_confusion_matrix(outcomes.targets > 0, outcomes.predictions >= 0)[:, ::-1, ::-1]
    shown = _select_classes(matrices[:, 0, 1] + matrices[:, 1, 0])
    if len(shown) < len(names):
        title += f"\nThe {len(shown)} of {len(names)} classes with the most errors"
    counts = matrices[shown]
    shares = counts / counts.sum(2, keepdims=True).clip(min=1)
    return _plot_counts(
        counts.reshape(-1, 4),
        shares.reshape(-1, 4),
        [shorten_name(names[label]) for label in shown],
        ["true positive", "false negative", "false positive", "true negative"],
        title,
        "Share of the positives or negatives (%)",
    )


def _select_classes(error_counts: np.ndarray) -> np.ndarray:
    return np.sort(np.argsort(-error_counts, kind="stable")[:_MAX_CLASSES])


def _plot_counts(
    counts: np.ndarray,
    shares: np.ndarray,
    row_labels: Sequence[str],
    column_labels: Sequence[str],
    title: str,
    color_label: str,
) -> Figure:
    cell_width = max(0.4, 0.1 * len(str(counts.max())))
    size = 3.5 + max(3.5, cell_width * len(column_labels)), 2.5 + max(2.5, 0.35 * len(row_labels))
    figure = Figure(size, layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(100 * shares, cmap="Blues", vmin=0, vmax=100, aspect="auto")
    for row, column in zip(*counts.nonzero(), strict=True):
        color = "white" if shares[row, column] > 0.55 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=color, fontsize=9)
    axes.set_yticks(range(len(row_labels)), row_labels, parse_math=False)
    axes.set_xticks(
        range(len(column_labels)),
        column_labels,
        parse_math=False,
        rotation=45,
        ha="right",
        rotation_mode="anchor",
    )
    figure.suptitle(title, fontsize=11)
    figure.colorbar(image, label=color_label, aspect=30)
    return figure


def plot_regression(outcomes: Outcomes, names: Sequence[str], title: str) -> Figure:
    panel_count = min(len(names), _MAX_TARGETS)
    column_count = min(panel_count, _SCATTER_COLUMN_COUNT)
    row_count = math.ceil(panel_count / column_count)
    figure = Figure((1.5 + 4 * column_count, 1 + 4 * row_count), layout="constrained")
    if panel_count < len(names):
        title += f"\nThe first {panel_count} of {len(names)} targets"
    figure.suptitle(title, fontsize=11)
    for index in range(panel_count):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        expected, predicted = outcomes.targets[:, index], outcomes.predictions[:, index]
        axes.scatter(expected, predicted, s=12, alpha=0.5, linewidths=0)
        axes.axline((expected[0], expected[0]), slope=1, color="gray", linewidth=1)
        axes.set_title(shorten_name(names[index]), parse_math=False)
        axes.set(xlabel="True value", ylabel="Predicted value")
        axes.grid(alpha=0.3)
    return figure


COMPARISON_PLOTS = {
    "single-label": plot_confusion_matrix,
    "multi-label": plot_multi_label_confusion,
    "regression": plot_regression,
}
