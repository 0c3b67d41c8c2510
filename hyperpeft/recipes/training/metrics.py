"""Score a model's outcomes with scikit-learn. Rates are in percent, and an undefined value is None."""

import warnings
from collections.abc import Sequence
from statistics import fmean
from typing import NotRequired, TypedDict

import numpy as np

from .evaluation import Outcomes

# The metrics that summarize a split, in the order in which they are reported.
SUMMARY_METRICS = {
    "single-label": ("accuracy", "balanced_accuracy", "macro_f1"),
    "multi-label": ("mean_average_precision", "macro_f1", "accuracy"),
    "regression": ("mae", "rmse", "r2"),
}


class ClassMetrics(TypedDict):
    name: str
    images: int  # The number of images of this class.
    predicted: int  # The number of images for which it was predicted.
    precision: float | None  # 0 for a class that has images but was never predicted.
    recall: float | None
    f1: float | None
    average_precision: NotRequired[float | None]


class TargetMetrics(TypedDict):
    name: str
    mae: float
    rmse: float
    r2: float | None


class Metrics(TypedDict):
    summary: dict[str, float | None]  # "loss", and the task's `SUMMARY_METRICS`.
    details: list[ClassMetrics] | list[TargetMetrics]


def get_details_key(task: str) -> str:
    return "per_target" if task == "regression" else "per_class"


def compute_metrics(outcomes: Outcomes, task: str, names: Sequence[str]) -> Metrics:
    """`names` are those of the classes or targets. A mean over classes omits those without images."""
    compute = {
        "single-label": _compute_single_label_metrics,
        "multi-label": _compute_multi_label_metrics,
        "regression": _compute_regression_metrics,
    }[task]
    metrics = compute(outcomes.predictions, outcomes.targets, names)
    metrics["summary"]["loss"] = float(outcomes.losses.mean(dtype=np.float64))
    return metrics


def _compute_single_label_metrics(
    predictions: np.ndarray, labels: np.ndarray, names: Sequence[str]
) -> Metrics:
    classes = _compute_class_metrics(predictions, labels, names)
    present = [entry for entry in classes if entry["images"]]
    summary = {
        "accuracy": 100 * int((predictions == labels).sum()) / len(labels),
        "balanced_accuracy": _average([entry["recall"] for entry in present]),
        "macro_f1": _average([entry["f1"] for entry in present]),
    }
    return Metrics(summary=summary, details=classes)


def _compute_multi_label_metrics(logits: np.ndarray, indicators: np.ndarray, names: Sequence[str]) -> Metrics:
    from sklearn.metrics import average_precision_score

    is_predicted, is_true = logits >= 0, indicators > 0
    classes = _compute_class_metrics(is_predicted, is_true, names)
    for index, entry in enumerate(classes):
        entry["average_precision"] = (
            100 * float(average_precision_score(is_true[:, index], logits[:, index]))
            if entry["images"]
            else None
        )
    present = [entry for entry in classes if entry["images"]]
    summary = {
        "mean_average_precision": _average([entry["average_precision"] for entry in present]),
        "macro_f1": _average([entry["f1"] for entry in present]),
        "accuracy": 100 * int((is_predicted == is_true).all(1).sum()) / len(is_true),
    }
    return Metrics(summary=summary, details=classes)


def _compute_class_metrics(
    predictions: np.ndarray, targets: np.ndarray, names: Sequence[str]
) -> list[ClassMetrics]:
    """For labels [N], or for boolean indicators [N, K]."""
    # torchmetrics builds a K x K matrix for these counts: 80 GB for 100,000 classes.
    from sklearn.metrics import precision_recall_fscore_support

    if predictions.ndim == 1:
        predicted_counts = np.bincount(predictions, minlength=len(names))
    else:
        predicted_counts = predictions.sum(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")  # Usual in a small split.
        scores = precision_recall_fscore_support(
            targets, predictions, labels=range(len(names)), average=None, zero_division=0
        )
    return [
        ClassMetrics(
            name=name,
            images=int(image_count),
            predicted=int(predicted_count),
            precision=100 * float(precision) if image_count or predicted_count else None,
            recall=100 * float(recall) if image_count else None,
            f1=100 * float(f1) if image_count or predicted_count else None,
        )
        for name, predicted_count, precision, recall, f1, image_count in zip(
            names, predicted_counts, *scores, strict=True
        )
    ]


def _compute_regression_metrics(
    predictions: np.ndarray, targets: np.ndarray, names: Sequence[str]
) -> Metrics:
    from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error

    columns = zip(names, targets.T.astype(np.float64), predictions.T.astype(np.float64), strict=True)
    details = [
        TargetMetrics(
            name=name,
            mae=float(mean_absolute_error(expected, predicted)),
            rmse=float(root_mean_squared_error(expected, predicted)),
            r2=float(r2_score(expected, predicted)) if np.ptp(expected) else None,
        )
        for name, expected, predicted in columns
    ]
    summary = {
        "mae": _average([entry["mae"] for entry in details]),
        "rmse": _average([entry["rmse"] for entry in details]),
        "r2": _average([entry["r2"] for entry in details]),
    }
    return Metrics(summary=summary, details=details)


def _average(values: Sequence[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return fmean(defined) if defined else None
