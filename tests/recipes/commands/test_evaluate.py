import json
import shutil

import pytest
from PIL import Image
from recipes.helpers import (
    write_random_images,
)

import hyperpeft
from hyperpeft import recipes
from hyperpeft.recipes import Settings
from hyperpeft.recipes.data import (
    load_training_splits,
)
from hyperpeft.recipes.training.trained_model import load_trained_model


def rewrite_metadata(directory, image_hashes=None):
    """Replace the image hashes of a run's adapter file, or remove them as in a file of 0.4.0."""
    trained = load_trained_model(directory)
    metadata = {key: value for key, value in trained.info["metadata"].items() if key != "image_hashes"}
    if image_hashes is not None:
        metadata["image_hashes"] = image_hashes
    hyperpeft.save_adapter(trained.model, directory / "adapter.safetensors", metadata=metadata)


def get_counts(evaluation):
    return evaluation["split"], evaluation["images"], evaluation["overlap"]


def test_adapter_file_alone_reproduces_the_test_score(trained, data, tiny, tmp_path):
    result = json.loads((trained() / "result.json").read_text())
    adapter = shutil.copy(trained() / "adapter.safetensors", tmp_path)
    assert recipes.evaluate(adapter, data, backbone=tiny["checkpoint"]) == {
        "split": "test",
        "task": "single-label",
        **{
            name: result[f"test_{name}"]
            for name in ("accuracy", "balanced_accuracy", "macro_f1", "per_class")
        },
        "loss": pytest.approx(result["test_loss"], rel=1e-4),
        "images": 9,
        "overlap": 0,
    }


def test_classes_are_matched_by_name(trained, dataset):
    root = dataset("splits") / "test"
    shutil.rmtree(root / "blue")
    (root / "red").rename(root / "Red")
    evaluation = recipes.evaluate(trained(), root)
    assert (*get_counts(evaluation), evaluation["accuracy"]) == ("all", 6, 0, 100)
    (root / "Red").rename(root / "pink")
    with pytest.raises(ValueError, match=r"classes \['pink'\] that the adapter lacks"):
        recipes.evaluate(trained(), root)


@pytest.mark.parametrize("settings", [{}, {"shots": 2}, {"with_val": True}], ids=str)
def test_held_out_test_images_are_recognized_after_any_change(dataset, tiny, tmp_path, settings):
    root = dataset("flat")
    result = recipes.train(root, tmp_path / "run", **tiny, **settings, holdout=0.2)
    for path in list(root.rglob("*.png")):
        Image.open(path).save(path.with_name(f"{path.stem[::-1]}.bmp"))
        path.unlink()
    write_random_images(root, ["red"])
    for split in (None, "test"):
        evaluation = recipes.evaluate(tmp_path / "run", root, split=split)
        assert get_counts(evaluation) == ("test", 6, 0)
        assert evaluation["loss"] == pytest.approx(result["test_loss"], rel=1e-4)
    training_count = result["images"]["train"]
    assert get_counts(recipes.evaluate(tmp_path / "run", root, split="train")) == ("train", training_count, 0)
    assert get_counts(recipes.evaluate(tmp_path / "run", root, split="all")) == (
        "all",
        37 - training_count,
        training_count,
    )


def test_validation_only_run_is_evaluated_on_its_unused_test_images(dataset, tiny, tmp_path):
    root = dataset("flat")
    recipes.train(root, tmp_path / "run", **tiny, validation_only=True)
    expected = recipes.train(root, tmp_path / "tested", **tiny)["test_loss"]
    assert recipes.evaluate(tmp_path / "run", root)["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("layout", ["splits", "vtab"])
def test_seen_images_are_excluded_from_a_given_split(trained, dataset, layout):
    root = dataset(layout)
    for source, target in [("train0", "test0"), ("val0", "test1"), ("train1", "val1")]:
        shutil.copy(next(root.rglob(f"red/{source}.png")), next(root.rglob(f"red/{target}.png")))
    assert get_counts(recipes.evaluate(trained(), root)) == ("test", 7, 2)
    assert get_counts(recipes.evaluate(trained(), root, split="val")) == ("val", 5, 1)


def test_training_images_are_excluded_from_another_directory(trained, dataset):
    assert get_counts(recipes.evaluate(trained(), dataset("flat"))) == ("all", 15, 18)
    with pytest.raises(ValueError, match="has no splits"):
        recipes.evaluate(trained(), dataset("flat"), split="test")
    with pytest.raises(ValueError, match="none is left to score"):
        recipes.evaluate(trained(), dataset("splits") / "train")


def test_validation_split_of_a_with_val_run_is_not_scored(data, tiny, tmp_path):
    recipes.train(data, tmp_path, **tiny, with_val=True)
    with pytest.raises(ValueError, match="none is left to score"):
        recipes.evaluate(tmp_path, data, split="val")


@pytest.mark.parametrize("settings", [{}, {"shots": 2}, {"with_val": True}], ids=str)
@pytest.mark.parametrize("layout", ["flat", "vtab"])
def test_file_without_hashes_reproduces_its_test_score(dataset, tiny, tmp_path, layout, settings):
    root = dataset(layout)
    result = recipes.train(root, tmp_path / "run", **tiny, **settings)
    rewrite_metadata(tmp_path / "run")
    evaluation = recipes.evaluate(tmp_path / "run", root.rename(tmp_path / "moved"))
    assert get_counts(evaluation) == ("test", result["images"]["test"], 0)
    assert evaluation["loss"] == pytest.approx(result["test_loss"], rel=1e-4)


def test_file_without_hashes_is_checked_against_its_original_dataset(dataset, tiny, tmp_path):
    root, run = dataset("flat"), tmp_path / "run"
    recipes.train(root, run, **tiny)
    rewrite_metadata(run)
    new_images = write_random_images(tmp_path / "new", ["red", "blue"])
    shutil.copy(load_training_splits(root, Settings()).splits["train"][0].path, new_images / "blue")
    assert get_counts(recipes.evaluate(run, new_images)) == ("all", 8, 1)

    write_random_images(root, ["red", "green", "blue"], count=9)
    with pytest.raises(ValueError, match="has changed since"):
        recipes.evaluate(run, root)
    assert recipes.evaluate(run, new_images)["overlap"] is None


@pytest.mark.parametrize("image_hashes", [[], {}, {"train": "?"}, {"train": "AAAA"}, {"train": 1}], ids=str)
def test_invalid_image_hashes_are_rejected(trained, data, tmp_path, image_hashes):
    run = shutil.copytree(trained(), tmp_path / "run")
    rewrite_metadata(run, image_hashes)
    with pytest.raises(ValueError, match="invalid record of its training images"):
        recipes.evaluate(run, data)
