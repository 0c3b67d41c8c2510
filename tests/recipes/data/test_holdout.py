from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from recipes.helpers import (
    read_splits,
)

from hyperpeft.recipes.data import (
    Sample,
)
from hyperpeft.recipes.data.holdout import hold_out


def get_path(sample):
    return sample.path


def test_holdout_of_distinct_images_is_stable():
    """Stored runs resume only while this division stays the same."""
    samples = [Sample(str(index), index % 2) for index in range(14)]
    splits = hold_out(samples, ["test", "val"], 0.25, get_path)
    indices = {split: [int(sample.path) for sample in members] for split, members in splits.items()}
    assert indices == {"test": [10, 4, 5, 13], "val": [2, 6, 9, 3], "train": [0, 8, 12, 11, 1, 7]}


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 3)), min_size=1, max_size=60), st.floats(0, 0.4))
def test_holdout_is_a_partition_that_keeps_identical_images_together(images, fraction):
    samples = [Sample(str(content), label, f"{index}") for index, (content, label) in enumerate(images)]
    splits = hold_out(samples, ["test", "val"], fraction, get_path)
    assert sorted(sample for members in splits.values() for sample in members) == sorted(samples)
    assert {sample.label for sample in splits["train"]} == {label for _, label in images}
    contents = [{sample.path for sample in members} for members in splits.values()]
    assert sum(map(len, contents)) == len(set.union(*contents))
    for sample in splits.get("test", []) + splits.get("val", []):
        assert {label for content, label in images if str(content) == sample.path} == {sample.label}


def test_holdout_does_not_depend_on_the_seed(dataset):
    root = dataset("flat")
    splits = read_splits(root, holdout=0.2)
    assert {split: len(samples) for split, samples in splits.items()} == {"train": 21, "val": 6, "test": 6}
    assert read_splits(root, holdout=0.2, seed=5) == splits


@pytest.mark.parametrize("layout", ["flat", "splits", "vtab", "noah", "vpt"])
def test_shots_are_balanced_nested_and_seeded(dataset, layout):
    root = dataset(layout)
    two, four = read_splits(root, shots=2), read_splits(root, shots=4)
    assert Counter(label for _, label in two["train"]) == {0: 2, 1: 2, 2: 2}
    assert set(two["train"]) < set(four["train"])
    assert set(two["train"]) != set(read_splits(root, shots=2, seed=1)["train"])
    assert two["test"] == read_splits(root)["test"]
