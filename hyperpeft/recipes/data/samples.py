"""Labelled image files, grouped into splits."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

type Splits = dict[str, list[Sample]]


class Sample(NamedTuple):
    path: str
    label: int  # With `targets`, only the stratum for hold-outs and shots: the rarest class, if any.
    origin: str = ""  # The list file and line, as a prefix for error messages: "test.txt:12: ".
    targets: tuple[float, ...] = ()  # The class indices of a multi-label task, or the regression values.


class TableColumns(NamedTuple):
    """The columns that a table was read with. An adapter file stores them for `evaluate`."""

    image: str
    labels: list[str]
    split: str | None
    separator: str | None  # Between the labels in a multi-label cell.

    def describe(self) -> str:
        labels = ", ".join(map(repr, self.labels[:5])) + (", ..." if len(self.labels) > 5 else "")
        separator = f", separated by {self.separator!r}" if self.separator else ""
        split = f"; split column {self.split!r}" if self.split else ""
        return f"image column {self.image!r}; label column(s) {labels}{separator}{split}"


class Dataset(NamedTuple):
    classes: list[str]  # For regression, the names of the targets.
    splits: Splits  # A directory without splits has the single split "all".
    allows_untrained_classes: bool = False  # Whether a scored class may have no training image.
    task: str = "single-label"
    columns: TableColumns | None = None
    description: str = ""  # For a table, the columns and the directory that were chosen.


def create_targets(samples: Sequence[Sample], task: str, class_count: int) -> Tensor:
    """int64 labels [N] for a single-label task; otherwise float32 [N, K] of indicators or of values."""
    if task == "single-label":
        return torch.tensor([sample.label for sample in samples], dtype=torch.long)
    if task == "regression":
        return torch.tensor([sample.targets for sample in samples], dtype=torch.float32).view(-1, class_count)
    rows = [row for row, sample in enumerate(samples) for _ in sample.targets]
    indicators = torch.zeros(len(samples), class_count)
    indicators[rows, [int(label) for sample in samples for label in sample.targets]] = 1
    return indicators


def compute_samples_fingerprint(samples: Sequence[Sample]) -> str:
    """Hash the files' bytes and labels, in order. The hash does not depend on the paths."""
    digest = hashlib.sha256()
    for sample in samples:
        with open(sample.path, "rb") as file:
            while chunk := file.read(2**20):
                digest.update(chunk)
        digest.update(f"/{sample.targets or sample.label}/".encode())
    return digest.hexdigest()[:16]
