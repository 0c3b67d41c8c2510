"""The metrics, against values worked out from their definitions."""

import numpy as np
import pytest

from hyperpeft.recipes.reporting.text import describe_unpredicted_classes
from hyperpeft.recipes.training.evaluation import Outcomes
from hyperpeft.recipes.training.metrics import compute_metrics


def score(task, predictions, targets, names):
    zeros = np.zeros(len(targets))
    return compute_metrics(Outcomes(np.array(predictions), np.array(targets), zeros, zeros), task, names)


def test_class_that_is_never_predicted_is_exposed():
    metrics = score("single-label", [0, 0, 0, 0], [0, 0, 0, 1], ["common", "rare", "absent"])
    assert metrics["summary"] == pytest.approx(
        {"accuracy": 75, "balanced_accuracy": 50, "macro_f1": 300 / 7, "loss": 0}
    )
    assert [list(entry.values()) for entry in metrics["details"]] == [
        ["common", 3, 4, 75, 100, pytest.approx(600 / 7)],
        ["rare", 1, 0, 0, 0, 0],
        ["absent", 0, 0, None, None, None],
    ]
    assert "never predicted: ['rare']" in describe_unpredicted_classes(metrics)


def test_class_count_at_the_limit_needs_no_square_matrix():
    metrics = score("single-label", [0, 99_999], [0, 5], list(map(str, range(100_000))))
    assert metrics["summary"]["balanced_accuracy"] == 50


def test_average_precision_ranks_logits_whose_sigmoids_are_equal():
    logits, indicators = [[90.0, -1, -1], [80, 1, -1], [70, -2, -1]], [[1, 0, 0], [0, 1, 0], [1, 0, 0]]
    metrics = score("multi-label", logits, indicators, list("abc"))
    assert [entry["average_precision"] for entry in metrics["details"]] == [pytest.approx(250 / 3), 100, None]
    expected = {"mean_average_precision": 275 / 3, "macro_f1": 90, "accuracy": 200 / 3, "loss": 0}
    assert metrics["summary"] == pytest.approx(expected)


def test_regression_metrics_omit_the_r2_of_a_constant_target():
    metrics = score("regression", [[1.0, 5], [3, 5], [2, 5]], [[1.0, 4], [2, 4], [3, 4]], ["x", "constant"])
    assert metrics["details"] == [
        {"name": "x", "mae": pytest.approx(2 / 3), "rmse": pytest.approx((2 / 3) ** 0.5), "r2": 0},
        {"name": "constant", "mae": 1, "rmse": 1, "r2": None},
    ]
    assert (metrics["summary"]["mae"], metrics["summary"]["r2"]) == (pytest.approx(5 / 6), 0)
