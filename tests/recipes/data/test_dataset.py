import io
import shutil
import tempfile

import pytest
import torch
from PIL import Image

from hyperpeft import recipes
from hyperpeft.recipes import Settings
from hyperpeft.recipes.data import (
    ImageDataset,
    Preprocessing,
    Sample,
    load_training_splits,
)
from hyperpeft.recipes.data import pixels as pixels_module
from hyperpeft.recipes.data.decoding import decode_image

PREPROCESSING = Preprocessing([16, 16], [0.5] * 3, [0.5] * 3, 1.0, "squash")


def test_epochs_without_augmentation_decode_no_image(data, tiny, tmp_path, monkeypatch):
    def record_open(path, *arguments):
        opened_paths.append(path)
        return decode_image(path, *arguments)

    opened_paths = []
    monkeypatch.setattr(pixels_module, "decode_image", record_open)
    recipes.train(data, tmp_path, **tiny, val_every=1)
    assert len(opened_paths) == len(set(opened_paths)) == 33


@pytest.mark.parametrize("failure", ["no free space", "failed write"])
def test_pixels_are_the_same_without_a_cache(data, tmp_path, monkeypatch, failure):
    samples, key = load_training_splits(data, Settings()).splits["val"], (0, [5, 0, 3])
    with ImageDataset(samples, PREPROCESSING, cache_directory=tmp_path) as cached:
        assert cached.cache
        expected = cached[key]
    if failure == "no free space":
        usage = shutil.disk_usage(tmp_path)._replace(free=0)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    else:
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: io.BufferedReader(io.BytesIO()))
    with ImageDataset(samples, PREPROCESSING, cache_directory=tmp_path) as uncached:
        assert not uncached.cache
        assert torch.equal(uncached[key], expected)


@pytest.mark.parametrize("augment", ["none", "crop", "randaugment"])
def test_one_channel_preprocessing_gives_grayscale_batches(tmp_path, augment):
    Image.new("RGB", (20, 20), (255, 0, 0)).save(tmp_path / "a.png")
    samples = [Sample(str(tmp_path / "a.png"), 0)] * 40
    with ImageDataset(samples, Preprocessing([16, 16], [0.0], [1.0], 1.0, "squash"), augment) as images:
        inputs = images.preprocessing.normalize(images[0, list(range(40))])
    assert inputs.shape == (40, 1, 16, 16)
    assert inputs.median().item() == pytest.approx(76 / 255, abs=0.02)
