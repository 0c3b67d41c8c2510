"""A contact sheet of the images on which a model is most confidently wrong."""

import math
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np
from matplotlib.figure import Figure

from ..data import PixelReader, Preprocessing, Sample
from ..training.evaluation import Outcomes
from .text import shorten_name

_MAX_IMAGES = 24
_COLUMN_COUNT = 6
_MAX_NAME_LENGTH = 20
_COLUMN_INCHES, _ROW_INCHES, _IMAGE_INCHES, _TITLE_INCHES = 2.2, 2.8, 2.0, 0.5


def rank_errors(outcomes: Outcomes, task: str) -> list[int]:
    """The indices of the wrongly predicted images, with the most confident or largest error first."""
    if task == "single-label":
        severities = np.where(outcomes.predictions != outcomes.targets, outcomes.confidences, -1)
    else:
        severities = _compute_error_sizes(outcomes, task).max(1)
    return [int(index) for index in np.argsort(-severities, kind="stable") if severities[index] >= 0]


def _compute_error_sizes(outcomes: Outcomes, task: str) -> np.ndarray:
    """[N, K]: the absolute error in standard deviations, or the magnitude of a wrong logit and else -1."""
    if task == "regression":
        std = outcomes.targets.std(0)
        return abs(outcomes.predictions - outcomes.targets) / np.where(std > 0, std, 1)
    return np.where((outcomes.predictions >= 0) != (outcomes.targets > 0), abs(outcomes.predictions), -1)


def plot_error_sheet(
    outcomes: Outcomes,
    samples: Sequence[Sample],
    preprocessing: Preprocessing,
    task: str,
    names: Sequence[str],
) -> Figure:
    """Each image is shown as the model received it. With several outputs, the caption has the worst one."""
    errors = rank_errors(outcomes, task)
    shown = errors[:_MAX_IMAGES]
    row_count = math.ceil(len(shown) / _COLUMN_COUNT)
    height = _TITLE_INCHES + _ROW_INCHES * row_count
    figure = Figure((_COLUMN_INCHES * _COLUMN_COUNT, height))
    # Constrained layout lets the captions of fixed-aspect panels overlap, so the margins are explicit.
    caption_inches = _ROW_INCHES - _IMAGE_INCHES
    figure.subplots_adjust(
        0.01, caption_inches / height if shown else 0, 0.99, 1 - _TITLE_INCHES / height if shown else 1
    )
    figure.subplots_adjust(wspace=0.05, hspace=caption_inches / _IMAGE_INCHES)
    if task == "regression":
        title = f"The {len(shown)} largest errors in {len(samples)} images"
    elif errors:
        title = f"The {len(shown)} most confident of {len(errors)} errors in {len(samples)} images"
    else:
        title = f"No errors in {len(samples)} images"
    figure.suptitle(title, y=1 - 0.15 / height)
    read_pixels = PixelReader(preprocessing)
    worst_outputs = None if task == "single-label" else _compute_error_sizes(outcomes, task).argmax(1)
    for position, index in enumerate(shown, start=1):
        axes, path = figure.add_subplot(row_count, _COLUMN_COUNT, position), samples[index].path
        axes.imshow(read_pixels(path).transpose(1, 2, 0), cmap="gray", vmin=0, vmax=255)
        axes.set(xticks=[], yticks=[])
        if worst_outputs is None:
            caption = _describe_wrong_label(outcomes, index, names)
        else:
            caption = _describe_wrong_output(outcomes, index, worst_outputs[index], task, names)
        short_path = shorten_name("/".join(PurePath(path).parts[-2:]))
        axes.set_xlabel(f"{caption}\n{short_path}", fontsize=8, parse_math=False)
    return figure


def _describe_wrong_label(outcomes: Outcomes, index: int, names: Sequence[str]) -> str:
    true_name, predicted_name = (
        shorten_name(names[labels[index]], _MAX_NAME_LENGTH)
        for labels in (outcomes.targets, outcomes.predictions)
    )
    return f"true: {true_name}\npredicted: {predicted_name}\nconfidence: {outcomes.confidences[index]:.0%}"


def _describe_wrong_output(
    outcomes: Outcomes, index: int, output: int, task: str, names: Sequence[str]
) -> str:
    name = shorten_name(names[output], _MAX_NAME_LENGTH)
    expected, predicted = outcomes.targets[index, output], outcomes.predictions[index, output]
    if task == "regression":
        return f"{name}\ntrue {expected:.4g}, predicted {predicted:.4g}"
    probability = (1 + math.tanh(predicted / 2)) / 2  # The sigmoid, without overflow.
    return f"{name}\n{'present' if expected else 'absent'}, predicted {probability:.1%}"
