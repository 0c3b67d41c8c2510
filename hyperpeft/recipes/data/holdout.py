"""Seeded random selections within each class: held-out splits, and shots."""

import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from .samples import Sample, Splits


def hold_out(
    samples: Sequence[Sample],
    split_names: Sequence[str],
    fraction: float,
    get_key: Callable[[Sample], Hashable],
) -> Splits:
    """Give `fraction` of each class's distinct images to each of `split_names`, and the rest to "train".

    Samples with the same key are one image, and go to one split: "train" if their labels differ.
    The seed is fixed, so that runs with different seeds are scored on the same images.
    """
    copies: dict[Hashable, list[Sample]] = defaultdict(list)
    for sample in samples:
        copies[get_key(sample)].append(sample)
    distinct, conflicting = [], []
    for group in copies.values():
        if len({(sample.label, sample.targets) for sample in group}) == 1:
            distinct.append(group[0])
        else:
            conflicting += group

    splits: Splits = defaultdict(list)
    for remaining in _shuffle_classes(distinct, seed="holdout"):
        count = max(1, round(fraction * len(remaining))) if fraction else 0
        for name in split_names:
            if 0 < count < len(remaining):
                splits[name] += remaining[:count]
                remaining = remaining[count:]
        splits["train"] += remaining
    for name, members in splits.items():
        splits[name] = [copy for sample in members for copy in copies[get_key(sample)]]
    splits["train"] += conflicting
    return dict(splits)


def draw_shots(samples: Sequence[Sample], shots: int, seed: int) -> list[Sample]:
    """Draw up to `shots` samples of each class. For one seed, a smaller draw is a subset of a larger one."""
    return [sample for members in _shuffle_classes(samples, seed) for sample in members[:shots]]


def _shuffle_classes(samples: Sequence[Sample], seed: int | str) -> list[list[Sample]]:
    """Each class's samples in a random order that depends only on `seed` and the order of `samples`."""
    classes, generator = defaultdict(list), random.Random(seed)
    for sample in samples:
        classes[sample.label].append(sample)
    return [generator.sample(members, len(members)) for _, members in sorted(classes.items())]
