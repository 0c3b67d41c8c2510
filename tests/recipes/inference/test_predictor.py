import itertools
import threading

import numpy as np
import pytest
import torch
from PIL import Image

from hyperpeft import recipes
from hyperpeft.recipes.data import PixelReader, Preprocessing
from hyperpeft.recipes.data.decoding import decode_image


@pytest.fixture
def predictor(task_run):
    return recipes.Predictor(task_run("multi-label"), device="cpu")


@pytest.fixture
def paths(tables):
    return sorted((tables["multi-label"].parent / "images").iterdir())[:8]


def test_paths_pil_images_and_tensors_give_the_same_results(predictor, paths):
    images = [Image.open(path) for path in paths]
    pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
    expected_features, expected = predictor.embed(paths), predictor.predict(paths)
    assert [row["path"] for row in expected] == list(map(str, paths))
    for inputs in (images, pixels, pixels / 255, [paths[0], images[1], pixels[2], pixels[3:]]):
        assert predictor.embed(inputs).equal(expected_features)
        assert [row["probabilities"] for row in predictor.predict(inputs)] == [
            row["probabilities"] for row in expected
        ]
    assert predictor.predict(images[0])[0]["path"] is None


def test_embeddings_are_the_input_of_the_classifier(predictor, paths):
    features = predictor.embed(paths, batch_size=3)
    expected = torch.tensor([list(row["class_probabilities"].values()) for row in predictor.predict(paths)])
    torch.testing.assert_close(predictor.model.head(features).sigmoid(), expected)
    torch.testing.assert_close(
        predictor.embed(paths, normalize=True), features / features.norm(dim=1, keepdim=True)
    )
    assert predictor.embed([]).shape == (0, features.shape[1])


def test_exif_orientation_is_applied_without_modifying_the_image(predictor, tmp_path):
    exif, pixels = Image.Exif(), np.random.default_rng(0).integers(0, 256, (8, 16, 3), dtype=np.uint8)
    exif[274] = 6
    Image.fromarray(pixels).save(tmp_path / "rotated.png", exif=exif)
    image = Image.open(tmp_path / "rotated.png")
    assert predictor.embed([image, image]).equal(predictor.embed([tmp_path / "rotated.png"] * 2))
    assert image.size == (16, 8)


def test_threshold_and_top_k_limit_the_labels(predictor, paths):
    def count_labels(**options):
        return [len(row["labels"]) for row in predictor.predict(paths, **options)]

    assert count_labels() == [index.bit_count() for index in range(8)]
    assert count_labels(threshold=0) == [3] * 8
    assert count_labels(top_k=1) == [0] + [1] * 7


@pytest.mark.parametrize(
    ("task", "images", "options", "message"),
    [
        ("single-label", torch.full((3, 8, 8), -1.0), {}, "without normalization"),
        ("single-label", torch.zeros(8, 8, 3), {}, r"\[C, H, W\]"),
        ("single-label", torch.zeros(3, 8, 8, dtype=torch.long), {}, "uint8"),
        ("single-label", np.zeros((8, 8, 3)), {}, "got ndarray"),
        ("single-label", [], {"threshold": 0.3}, "only to a multi-label"),
        ("single-label", [], {"batch_size": 0}, "batch_size"),
        ("multi-label", [], {"threshold": 30}, "from 0 to 1"),
        ("regression", [], {"top_k": 2}, "top_k does not apply"),
    ],
)
def test_invalid_input_is_rejected(task_run, task, images, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        recipes.Predictor(task_run(task)).predict(images, **options)


def test_unreadable_image_has_an_error_and_no_embedding(predictor, paths, tmp_path):
    images = [paths[1], tmp_path / "gone.png", paths[2]]
    rows = predictor.predict(images, batch_size=1)
    assert [row.get("labels") for row in rows] == [["red"], None, ["green"]]
    assert "gone.png" in rows[1]["error"]
    with pytest.raises(ValueError, match=r"gone\.png"):
        predictor.embed(images)


def test_decoding_runs_during_the_forward_pass_and_only_a_bounded_distance_ahead(
    predictor, paths, monkeypatch
):
    read_counter, source_counter, second_batch_read = itertools.count(1), itertools.count(), threading.Event()

    def read_and_count(reader, source, read=PixelReader.__call__):
        if next(read_counter) == 8:
            second_batch_read.set()
        return read(reader, source)

    def wait_for_second_batch(model, inputs):
        assert second_batch_read.wait(timeout=30)

    monkeypatch.setattr(PixelReader, "__call__", read_and_count)
    predictor.model.register_forward_pre_hook(wait_for_second_batch)
    predictions = predictor.iterate_predictions((paths[1] for _ in source_counter), batch_size=4)
    assert next(predictions)["labels"] == ["red"]
    assert next(source_counter) <= 13


@pytest.mark.parametrize(
    ("size", "decoded_size"), [((1600, 1200), (1600, 1200)), ((2000, 1500), (1000, 750))]
)
def test_only_a_large_jpeg_is_decoded_at_a_reduced_scale(tmp_path, size, decoded_size):
    path, noise = (
        str(tmp_path / "photo.jpg"),
        np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8),
    )
    Image.fromarray(noise).resize(size).save(path)
    read_pixels = PixelReader(Preprocessing([224, 224], [0.5] * 3, [0.5] * 3, 1.0, "squash"))
    assert decode_image(path, read_pixels.min_side).image.size == decoded_size
    assert abs(read_pixels(path).astype(int) - read_pixels(Image.open(path))).mean() < 1
