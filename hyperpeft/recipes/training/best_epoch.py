"""Select the epoch whose weights a run saves."""

import math
from collections.abc import Mapping, Sequence

from ..settings import Settings

type CurvePoint = dict[str, float]  # One epoch's entry in "curves" of result.json.


def get_selection_metric(settings: Settings) -> str:
    """The key in a `CurvePoint` that `keep_best` maximizes."""
    if settings.task == "regression":
        return "val_r2"  # Unlike MAE, it weights targets of different units equally.
    if settings.task == "multi-label":
        return "val_mean_average_precision"
    return "val_balanced_accuracy" if settings.balance else "val_accuracy"


def select_epoch(curves: Sequence[CurvePoint], settings: Settings) -> CurvePoint:
    """The last point or, with `keep_best`, the one with the best metric and then the lowest loss."""
    if not settings.keep_best:
        return curves[-1]
    metric = get_selection_metric(settings)

    def get_rank(point: Mapping[str, float]) -> tuple[float, float]:
        return point.get(metric, -math.inf), -point.get("val_loss", math.inf)

    return max(curves, key=get_rank)
