import shutil

import pytest
from PIL import Image
from recipes.helpers import (
    read_splits,
    write_random_images,
)

from hyperpeft.recipes import Settings
from hyperpeft.recipes.data import (
    load_training_splits,
)


def read_pixels(samples):
    return {Image.open(sample.path).tobytes() for sample in samples}


@pytest.mark.parametrize(
    "settings", [{}, {"shots": 3}, {"with_val": True}, {"validation_only": True}], ids=str
)
@pytest.mark.parametrize("duplicate", ["copy", "link", "reencoded"])
def test_identical_images_stay_in_one_held_out_split(dataset, duplicate, settings):
    root = dataset("flat")
    expected = load_training_splits(root, Settings(**settings)).splits
    for path in list(root.rglob("*.png")):
        target = path.parent / "more" / path.name
        target.parent.mkdir(exist_ok=True)
        if duplicate == "copy":
            shutil.copy(path, target)
        elif duplicate == "link":
            target.symlink_to(path)
        else:
            Image.open(path).save(target.with_suffix(".bmp"))
    loaded = load_training_splits(root, Settings(**settings))
    assert not any(loaded.overlap.values())
    for split in loaded.splits.keys() - {"train"}:
        assert read_pixels(loaded.splits[split]) == read_pixels(expected[split])
        assert read_pixels(loaded.splits[split]).isdisjoint(read_pixels(loaded.splits["train"]))


def test_validation_held_out_of_a_given_split_keeps_copies_together(tmp_path):
    for name in ("first", "second"):
        write_random_images(tmp_path, [f"train/a/{name}", f"train/b/{name}"], count=10)
    loaded = load_training_splits(tmp_path, Settings(validation_only=True))
    assert (len(loaded.splits["val"]), loaded.overlap) == (4, {"val": 0})


@pytest.mark.parametrize(
    ("settings", "expected_overlap", "expected_sizes"),
    [
        ({}, {"val": 1, "test": 2}, {"train": 18, "val": 5, "test": 7}),
        ({"with_val": True}, {"test": 2}, {"train": 24, "test": 7}),
        ({"validation_only": True}, {"val": 1}, {"train": 18, "val": 5}),
    ],
)
@pytest.mark.parametrize("layout", ["splits", "vtab", "noah", "vpt"])
def test_overlap_of_given_splits_is_counted_and_removed(
    dataset, layout, settings, expected_overlap, expected_sizes
):
    root = dataset(layout)
    for source, target in [("train0", "val0"), ("train1", "test0"), ("val1", "test1")]:
        Image.open(next(root.rglob(f"red/{source}.png"))).save(
            next(root.rglob(f"blue/{target}.png")), compress_level=1
        )
    loaded = load_training_splits(root, Settings(**settings))
    assert loaded.overlap == expected_overlap
    assert {split: len(samples) for split, samples in loaded.splits.items()} == expected_sizes


def test_only_drawn_shots_count_as_overlap(dataset):
    root = dataset()
    (root / "test.txt").write_text((root / "train800.txt").read_text())
    assert load_training_splits(root, Settings(shots=2)).overlap == {"val": 0, "test": 6}


@pytest.mark.parametrize(
    ("source", "target"), [("train800", "test"), ("train800", "val200"), ("val200", "test")]
)
def test_complete_overlap_is_rejected(dataset, source, target):
    root = dataset()
    shutil.copy(root / f"{source}.txt", root / f"{target}.txt")
    with pytest.raises(ValueError, match="none is left to score"):
        read_splits(root)


@pytest.mark.parametrize("layout", ["splits", "vtab", "noah", "vpt"])
def test_scored_class_without_training_images_is_rejected(dataset, layout):
    root = dataset(layout)
    if layout == "splits":
        shutil.rmtree(root / "train/blue")
    else:
        file = (
            root
            / {"vtab": "train800.txt", "noah": "annotations/train_meta.list", "vpt": "train.json"}[layout]
        )
        file.write_text("\n".join(line for line in file.read_text().splitlines() if "blue" not in line))
    with pytest.raises(ValueError, match=r"have no training images: .*blue/val0"):
        read_splits(root)


def test_official_vtab_sample_may_omit_a_class(dataset):
    root = dataset()
    (root / "train800.txt").write_text("images/red/train0.png 2\nimages/blue/train0.png 0\n" * 400)
    assert {label for _, label in read_splits(root)["test"]} == {0, 1, 2}
