"""Each task, from a table through `train`, `evaluate`, `predict` and `export`."""

import csv
import json

import pytest
import timm
import torch
from PIL import Image
from recipes.helpers import train_until_interrupted
from safetensors import safe_open

import hyperpeft
from hyperpeft import recipes
from hyperpeft.cli import main
from hyperpeft.recipes.data import load_training_splits
from hyperpeft.recipes.settings import TASKS
from hyperpeft.recipes.training.metrics import SUMMARY_METRICS


@pytest.mark.parametrize(
    ("task", "metric", "minimum"),
    [
        ("single-label", "balanced_accuracy", 100),
        ("multi-label", "mean_average_precision", 100),
        ("regression", "r2", 0.9),
    ],
)
def test_task_is_learned_and_evaluate_reproduces_its_scores(task_run, tables, task, metric, minimum):
    result = json.loads((task_run(task) / "result.json").read_text())
    assert min(result[f"test_{metric}"], result[f"val_{metric}"]) >= minimum
    assert hyperpeft.adapter_info(task_run(task) / "adapter.safetensors")["metadata"]["task"] == task
    for split in ("val", "test"):
        evaluation = recipes.evaluate(task_run(task), tables[task], split=split)
        for name in (*SUMMARY_METRICS[task], "loss"):
            assert evaluation[name] == pytest.approx(result[f"{split}_{name}"], rel=1e-3)


def test_predictions_have_the_form_and_the_units_of_the_table(task_run, tables, tmp_path):
    image, rows = tables["regression"].parent / "images/051.png", {}  # Red and green are on.
    for task in TASKS:
        assert main(["predict", str(task_run(task)), str(image), f"--output={tmp_path / task}.csv"]) == 0
        (rows[task],) = csv.DictReader((tmp_path / f"{task}.csv").read_text().splitlines())
    assert list(rows["single-label"]) == ["path", "label", "probability", "error"]
    assert rows["single-label"]["label"] == "red"
    assert set(rows["multi-label"]["labels"].split("|")) == {"red", "green"}
    assert (
        float(rows["multi-label"]["probability_blue"]) < 0.5 < float(rows["multi-label"]["probability_red"])
    )
    assert float(rows["regression"]["predicted_level"]) == pytest.approx(5100, abs=25)
    assert float(rows["regression"]["predicted_offset"]) == pytest.approx(-0.01, abs=0.0025)


@pytest.mark.parametrize("task", ["multi-label", "regression"])
def test_export_needs_no_hyperpeft_to_give_the_predictions(task_run, tables, tmp_path, task):
    path, image = tmp_path / "model.safetensors", tables[task].parent / "images/051.png"
    recipes.export(task_run(task), path)
    with safe_open(path, "pt") as file:
        metadata = {key: json.loads(value) for key, value in file.metadata().items()}
    model = timm.create_model(**metadata["create_model"], checkpoint_path=path).eval()
    preprocessing = metadata["preprocessing"]
    transform = timm.data.create_transform((3, *preprocessing.pop("img_size")), **preprocessing)
    outputs = model(transform(Image.open(image))[None])[0].detach()
    (prediction,) = recipes.predict(task_run(task), image)
    expected = prediction["values" if task == "regression" else "class_probabilities"]
    assert (metadata["task"], metadata["classes"]) == (task, list(expected))
    actual = outputs if task == "regression" else outputs.sigmoid()
    torch.testing.assert_close(actual, torch.tensor(list(expected.values())), rtol=1e-4, atol=1e-6)


def test_evaluate_matches_reordered_and_missing_outputs_by_name(task_run, tables, tmp_path):
    def evaluate_table(task, content, **keywords):
        (tmp_path / "new.csv").write_text(content)
        images = tables[task].parent / "images"
        return recipes.evaluate(task_run(task), tmp_path / "new.csv", image_directory=images, **keywords)

    evaluation = evaluate_table("multi-label", "id,labels\n49,Red\n48,\n")
    assert [entry["images"] for entry in evaluation["per_class"]] == [0, 0, 1]
    assert evaluation["accuracy"] == 100
    with pytest.raises(ValueError, match="the adapter needs 3"):
        evaluate_table("multi-label", "id,red,green\n49,1,0\n")
    content = "id,offset,level\n49,0,5100\n50,-0.01,5000\n"
    assert evaluate_table("regression", content, label_column="offset+level")["r2"] > 0.8


@pytest.mark.parametrize("task", ["multi-label", "regression"])
def test_table_without_splits_is_held_out_and_recognized(tables, task_settings, tmp_path, task):
    settings = task_settings(task) | {"epochs": 1, "split_column": "none", "holdout": 0.2}
    result = recipes.train(tables[task], tmp_path, **settings)
    assert 10 <= result["images"]["test"] == result["images"]["val"] <= 12
    evaluation = recipes.evaluate(tmp_path, tables[task])
    assert (evaluation["images"], evaluation["loss"]) == (
        result["images"]["test"],
        pytest.approx(result["test_loss"]),
    )


def test_regression_resumes_to_the_same_result(task_run, tables, task_settings, outcome, tmp_path):
    train_until_interrupted(tables["regression"], tmp_path, **task_settings("regression"))
    recipes.train(tables["regression"], tmp_path, **task_settings("regression"))
    assert outcome(tmp_path) == outcome(task_run("regression"))


def test_table_and_class_directories_give_the_same_splits(dataset, tmp_path):
    root = dataset("flat")
    rows = [f"{path.relative_to(tmp_path)},{path.parent.name}" for path in root.rglob("*.png")]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label", *rows]))
    from_table, from_directories = (
        load_training_splits(data, recipes.Settings()) for data in (tmp_path / "labels.csv", root)
    )
    assert from_table.fingerprints == from_directories.fingerprints


def test_changed_target_is_another_run_but_an_explicit_default_is_not(tables, task_settings, tmp_path):
    table, task = tmp_path / "labels.csv", "regression"
    settings = task_settings(task) | {"epochs": 1, "image_directory": tables[task].parent / "images"}
    table.write_text(tables[task].read_text())
    result = recipes.train(table, tmp_path / "run", **settings)
    assert recipes.train(table, tmp_path / "run", **settings, image_column="ID") == result
    table.write_text(tables[task].read_text().replace("5100", "5101", 1))
    with pytest.raises(FileExistsError, match="data or weights changed"):
        recipes.train(table, tmp_path / "run", **settings)


def test_unreadable_image_is_reported_with_its_line_before_training(tiny, tmp_path):
    (tmp_path / "labels.csv").write_text("image,label\na.png,cat\nb.png,dog\n")
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    (tmp_path / "b.png").write_text("not an image")
    with pytest.raises(ValueError, match=r"labels.csv:3: cannot read .*b.png"):
        recipes.train(tmp_path / "labels.csv", tmp_path / "run", **tiny)
    assert not (tmp_path / "run").exists()
