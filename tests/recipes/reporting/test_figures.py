import json

import numpy as np
import pytest
from PIL import Image
from recipes.helpers import train_until_interrupted
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hyperpeft import recipes
from hyperpeft.recipes.commands import train as train_command
from hyperpeft.recipes.data import Preprocessing, Sample
from hyperpeft.recipes.reporting.curves import save_curves
from hyperpeft.recipes.reporting.error_sheet import plot_error_sheet, rank_errors
from hyperpeft.recipes.reporting.evaluation_figures import plot_confusion_matrix, plot_multi_label_confusion
from hyperpeft.recipes.settings import TASKS
from hyperpeft.recipes.training.evaluation import Outcomes


def create_outcomes(predictions, targets, confidences=None):
    zeros = np.zeros(len(targets))
    return Outcomes(np.array(predictions), np.array(targets), zeros, np.array(confidences or zeros))


def read_cells(figure):
    """The printed counts, by (row, column)."""
    return {text.get_position()[::-1]: int(text.get_text()) for text in figure.axes[0].texts}


def test_confusion_matrix_has_a_row_for_each_true_class_and_keeps_names_as_text():
    figure = plot_confusion_matrix(create_outcomes([0, 0, 0, 1], [0, 1, 1, 1]), ["$\\bad{$", "b\n"], "")
    figure.draw_without_rendering()
    assert read_cells(figure) == {(0, 0): 1, (1, 0): 2, (1, 1): 1}
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["$\\bad{$", "b\\n"]


def test_confusion_matrix_of_many_classes_keeps_the_confused_ones():
    labels = list(range(1000))
    figure = plot_confusion_matrix(create_outcomes([*labels[:-1], 500], labels), list(map(str, labels)), "")
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()][-3:] == [
        "500",
        "999",
        "(970 others)",
    ]
    assert (read_cells(figure)[29, 28], sum(read_cells(figure).values())) == (1, 1000)


def test_multi_label_columns_are_in_the_labeled_order():
    logits, indicators = (
        [[1, 1]] + [[-1, -1]] * 2 + [[1, 1]] * 3 + [[-1, -1]] * 4,
        [[1, 1]] * 3 + [[0, 0]] * 7,
    )
    cells = read_cells(plot_multi_label_confusion(create_outcomes(logits, indicators), ["a", "b"], ""))
    assert [cells[0, column] for column in range(4)] == [1, 2, 3, 4]


def test_errors_are_ranked_by_confidence_or_size():
    assert rank_errors(
        create_outcomes([[9, -9], [1, 1], [2, -5]], [[1, 0], [0, 1], [1, 1]]), "multi-label"
    ) == [2, 1]
    assert rank_errors(create_outcomes([[110, 0], [200, 2]], [[100, 0], [200, 1]]), "regression") == [1, 0]


def test_error_sheet_pairs_each_image_with_its_caption(data):
    samples = [Sample(str(data / f"images/{color}/val0.png"), 0) for color in ("red", "green", "blue")]
    outcomes = create_outcomes([1, 1, 0], [0, 1, 2], [0.6, 0.99, 0.9])
    preprocessing = Preprocessing([16, 16], [0.5] * 3, [0.5] * 3, 1.0, "squash")
    figure = plot_error_sheet(outcomes, samples, preprocessing, "single-label", ["red", "green", "blue"])
    assert [axes.get_xlabel().splitlines() for axes in figure.axes] == [
        ["true: blue", "predicted: red", "confidence: 90%", "blue/val0.png"],
        ["true: red", "predicted: green", "confidence: 60%", "red/val0.png"],
    ]
    assert [axes.images[0].get_array().mean((0, 1)).argmax() for axes in figure.axes] == [2, 0]


@pytest.mark.parametrize("task", TASKS)
def test_evaluate_writes_its_metrics_and_figures_once(task_run, tables, tmp_path, task):
    evaluation = recipes.evaluate(task_run(task), tables[task], output=tmp_path)
    assert json.loads((tmp_path / "metrics.json").read_text()) == evaluation
    for name in ("errors.png", "scatter.png" if task == "regression" else "confusion.png"):
        assert np.asarray(Image.open(tmp_path / name)).std() > 0
    with pytest.raises(FileExistsError, match="--overwrite"):
        recipes.evaluate(task_run(task), tables[task], output=tmp_path)


def test_curves_cover_the_epochs_before_an_interruption(data, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(train_command, "save_curves", save_curves)
    train_until_interrupted(data, tmp_path, **tiny, lr=0.02, tensorboard=True)
    train_until_interrupted(data, tmp_path, **tiny, overwrite=True)
    curves = recipes.train(data, tmp_path, **tiny, tensorboard=True)["curves"]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss/train")] == [
        (point["epoch"], pytest.approx(point["train_loss"])) for point in curves
    ]
    assert [event.step for event in events.Scalars("balanced_accuracy/val")] == [2]
    assert Image.open(tmp_path / "curves.png").format == "PNG"
