"""Helpers for the tests of datasets and of the commands that read them."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hyperpeft import recipes
from hyperpeft.recipes import Settings
from hyperpeft.recipes.data import load_training_splits
from hyperpeft.recipes.training.trainer import Trainer


def read_splits(root, **settings):
    """For each split of a run, the (file bytes, label) of its images."""
    splits = load_training_splits(root, Settings(**settings)).splits
    return {
        split: [(Path(sample.path).read_bytes(), sample.label) for sample in samples]
        for split, samples in splits.items()
    }


def write_random_images(root, directories, count=4, seed=0):
    generator = np.random.default_rng(seed)
    for directory in directories:
        (root / directory).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            pixels = generator.integers(0, 256, (8, 8, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(root / directory / f"{index}.png")
    return root


def write_16_bit_png(path, values):
    """Pillow cannot write [H, W, 2 to 4] samples of 16 bits."""

    def create_chunk(name, payload):
        return (
            struct.pack(">I", len(payload)) + name + payload + struct.pack(">I", zlib.crc32(name + payload))
        )

    height, width, band_count = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[band_count], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(create_chunk(*chunk) for chunk in chunks))


def train_until_interrupted(data, output, interrupted_epoch=2, **settings):
    def train_epoch(trainer, epoch, train_epoch=Trainer.train_epoch):
        if epoch == interrupted_epoch:
            raise KeyboardInterrupt
        return train_epoch(trainer, epoch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "train_epoch", train_epoch)
        with pytest.raises(KeyboardInterrupt):
            recipes.train(data, output, **settings)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}
