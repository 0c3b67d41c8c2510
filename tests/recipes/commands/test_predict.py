import codecs
import csv
import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from recipes.helpers import write_random_images

from hyperpeft import recipes
from hyperpeft.cli import main
from hyperpeft.recipes.inference.spreadsheet import escape_formula


def test_predict_labels_files_and_directories(trained, data):
    rows = recipes.predict(trained(), [data / "images/red/val0.png", data / "images/blue"], top_k=5)
    assert [row["labels"][0] for row in rows] == ["red"] + ["blue"] * 11
    assert rows[0]["path"] == str(data / "images/red/val0.png")
    assert sum(rows[0]["probabilities"]) == pytest.approx(1)
    with pytest.raises(FileNotFoundError, match="no image at"):
        recipes.predict(trained(), data / "gone.png")


@pytest.fixture
def photos(tables, tmp_path):
    """A directory whose second and third files are unreadable."""
    directory, source = tmp_path / "photos", tables["single-label"].parent / "images"
    directory.mkdir()
    shutil.copy(source / "048.png", directory / "a.png")
    (directory / "b.jpg").touch()
    (directory / "c.png").write_bytes((source / "048.png").read_bytes()[:200])
    shutil.copy(source / "049.png", directory / "d.png")
    return directory


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("output", ["", "rows.jsonl", "rows.csv"])
def test_unreadable_images_get_error_rows_and_a_failure_status(task_run, photos, tmp_path, capsys, output):
    flags = ["--output", tmp_path / output] if output else []
    assert main(list(map(str, ["predict", task_run("single-label"), photos, "--top-k=9", *flags]))) == 1
    captured = capsys.readouterr()
    assert "2 of 4 images are unreadable" in captured.err
    if output == "rows.csv":
        rows = read_rows(tmp_path / output)
        assert [row["label"] + row["label_2"] for row in rows] == ["otherred", "", "", "redother"]
    else:
        rows = list(
            map(json.loads, ((tmp_path / output).read_text() if output else captured.out).splitlines())
        )
        assert [row.get("labels") for row in rows] == [["other", "red"], None, None, ["red", "other"]]
    assert [row["path"] for row in rows] == list(map(str, sorted(photos.iterdir())))
    assert [bool(row.get("error")) for row in rows] == [False, True, True, False]


def test_function_raises_only_if_no_image_is_readable(task_run, photos):
    assert ["error" in row for row in recipes.predict(task_run("single-label"), photos)] == [
        False,
        True,
        True,
        False,
    ]
    with pytest.raises(ValueError, match=r"b\.jpg: cannot read"):
        recipes.predict(task_run("single-label"), photos / "b.jpg")


def test_embed_keeps_rows_and_paths_aligned(task_run, photos, tmp_path):
    run, output = task_run("single-label"), tmp_path / "features.npy"
    assert main(["embed", str(run), str(photos), f"--output={output}", "--normalize"]) == 1
    features, rows = np.load(output), read_rows(tmp_path / "features.index.csv")
    assert [bool(row["error"]) for row in rows] == [False, True, True, False]
    expected = recipes.Predictor(run).embed([rows[0]["path"], rows[3]["path"]], normalize=True)
    np.testing.assert_allclose(features[[0, 3]], expected.numpy(), atol=1e-6)
    assert not features[1:3].any()


@pytest.mark.parametrize(
    ("command", "output", "existing"),
    [("predict", "labels.csv", "labels.csv"), ("embed", "a.npy", "a.npy"), ("embed", "a.npy", "a.index.csv")],
)
def test_existing_file_is_replaced_only_with_overwrite(task_run, photos, tmp_path, command, output, existing):
    run_command = partial(getattr(recipes, command), task_run("single-label"), photos)
    (tmp_path / existing).write_text("mine")
    with pytest.raises(FileExistsError, match="--overwrite"):
        run_command(output=tmp_path / output)
    with pytest.raises(ValueError, match="must end in"):
        run_command(output=tmp_path / "rows.xlsx")
    assert (tmp_path / existing).read_text() == "mine"
    assert run_command(output=tmp_path / output, overwrite=True)["images"] == 4


def test_names_are_not_formulas_in_a_spreadsheet(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_random_images(tmp_path / "data", ["=1+1", '@é",x'], count=1)
    recipes.train("data", "run", **tiny | {"epochs": 1})
    Path("data/=1+1/0.png").copy("-2+3.png")
    recipes.predict("run", "-2+3.png", output="rows.csv", top_k=2)
    (row,) = read_rows(tmp_path / "rows.csv")
    assert (row["path"], {row["label"], row["label_2"]}) == ("'-2+3.png", {"'=1+1", "'@é\",x"})
    assert Path("rows.csv").read_bytes().startswith(codecs.BOM_UTF8)


@pytest.mark.parametrize(
    ("cell", "is_escaped"),
    [
        ("+1", True),
        (" =A1", True),
        ("\tx", True),
        ("\uff1dA1", True),
        ("-1", False),
        ("a=b", False),
        (-0.5, False),
    ],
)
def test_only_a_cell_that_could_start_a_formula_is_escaped(cell, is_escaped):
    assert escape_formula(cell) == (f"'{cell}" if is_escaped else cell)
