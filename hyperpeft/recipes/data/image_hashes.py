"""Identify a run's training and held-out images by content, for the metadata of its adapter file."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..settings import Settings
from .holdout import hold_out
from .inspection import ImageSummaries, ImageSummary, inspect_images
from .layouts import read_dataset
from .samples import Sample, Splits, compute_samples_fingerprint

# With a million recorded images, a new image matches one of them by chance with probability 1.4e-8.
_HASH_BYTES = 6
# An image takes 16 characters of base64, and a safetensors header holds at most 100 MB.
MAX_RECORDED_IMAGES = 5_000_000


@dataclass(frozen=True)
class RunImageHashes:
    """Truncated hashes by split: "train", "val", and "test" if the run held it out of an unsplit directory.

    An image has two. The pixel hash matches a copy in another format, and the file hash matches the same
    file under a JPEG decoder that rounds differently.
    """

    hashes: Mapping[str, frozenset[bytes]]

    @classmethod
    def from_splits(cls, splits: Splits, summaries: ImageSummaries) -> Self:
        def collect_hashes(samples: Iterable[Sample]) -> frozenset[bytes]:
            return frozenset(value for sample in samples for value in _truncate(summaries[sample.path]))

        return cls({split: collect_hashes(samples) for split, samples in splits.items()})

    @classmethod
    def from_dict(cls, stored: Mapping[str, str]) -> Self:
        hashes = {}
        for split, text in stored.items():
            data = base64.b64decode(text, validate=True)
            if len(data) % _HASH_BYTES:
                raise ValueError(f"the hashes of {split!r} are not a multiple of {_HASH_BYTES} bytes")
            starts = range(0, len(data), _HASH_BYTES)
            hashes[split] = frozenset(data[start : start + _HASH_BYTES] for start in starts)
        if not hashes.get("train"):
            raise ValueError("there are no hashes of training images")
        return cls(hashes)

    def to_dict(self) -> dict[str, str]:
        """For each split, its sorted hashes, concatenated and encoded in base64."""
        return {
            split: base64.b64encode(b"".join(sorted(values))).decode()
            for split, values in self.hashes.items()
        }

    def estimate_image_count(self, split: str) -> int:
        """Exact unless the split has identical images in files with different bytes."""
        return len(self.hashes.get(split, ())) // 2

    def contains(self, split: str, image: ImageSummary) -> bool:
        return not self.hashes.get(split, frozenset()).isdisjoint(_truncate(image))

    def is_seen(self, scored_split: str, image: ImageSummary) -> bool:
        """Whether `image` must be excluded from the score on `scored_split`.

        A test score also excludes validation images, since settings are chosen on them.
        """
        if scored_split == "train":
            return False
        return self.contains("train", image) or (scored_split == "test" and self.contains("val", image))


def _truncate(image: ImageSummary) -> tuple[bytes, bytes]:
    return image.file_hash[:_HASH_BYTES], image.pixel_hash[:_HASH_BYTES]


def recover_image_hashes(
    root: Path, fingerprints: Mapping[str, str], holdout: float
) -> RunImageHashes | None:
    """Compute the hashes for an adapter file that has only one fingerprint per split, as 0.4.0 wrote it.

    Returns None unless the fingerprints show that `root` is the dataset of that run.
    """
    try:
        splits = read_dataset(root, ["train", "val", "train+val", "test"], Settings()).splits
    except OSError, ValueError:  # `root` was not readable as it is now, so it has changed since the run.
        return None
    is_unsplit = "all" in splits
    if is_unsplit:  # Such runs divided the files without grouping identical images.
        splits = hold_out(splits["all"], ["test", "val"], holdout, get_key=lambda sample: sample.path)
    elif "val" not in splits and "val" in fingerprints:
        splits |= hold_out(splits.get("train", []), ["val"], holdout, get_key=lambda sample: sample.path)

    def matches(split: str, samples: Sequence[Sample]) -> bool:
        return split in fingerprints and compute_samples_fingerprint(samples) == fingerprints[split]

    train, val, test = (splits.get(split, []) for split in ("train", "val", "test"))
    train_and_val = splits.get("train+val", train + val)
    if matches("train", train):
        recovered = {"train": train, "val": val, "test": test}
    elif matches("train", train_and_val):
        recovered = {"train": train_and_val, "test": test}
    else:
        # The run drew shots, or its training images have changed: any unverified image may be one of them.
        held_out = {"val": val, "test": test}
        recovered = {split: samples for split, samples in held_out.items() if matches(split, samples)}
        if not recovered:
            return None
        recovered["train"] = train + ([] if "val" in recovered else val)
        if is_unsplit and "test" not in recovered:
            recovered["train"] += test
    if not is_unsplit:
        recovered.pop("test", None)
    summaries = inspect_images([sample for samples in recovered.values() for sample in samples])
    return RunImageHashes.from_splits(recovered, summaries)
