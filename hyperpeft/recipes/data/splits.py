"""Assemble and validate the training, validation and test splits of a run."""

from dataclasses import dataclass
from pathlib import Path

from ..settings import MAX_CLASSES, Settings
from .holdout import draw_shots, hold_out
from .image_hashes import MAX_RECORDED_IMAGES, RunImageHashes
from .inspection import ImageSummaries, inspect_images
from .intensity import choose_intensity_range
from .layouts import read_dataset
from .samples import Dataset, Sample, Splits, TableColumns, compute_samples_fingerprint

_MAX_TARGET_VALUES = 100_000_000  # Images times classes, in a dense float32 matrix.


@dataclass(frozen=True)
class TrainingSplits:
    classes: list[str]
    splits: Splits  # "train", and "val" and "test" if the run has them, without their overlap.
    overlap: dict[str, int]  # For "val" and "test", the number of images removed as already seen.
    fingerprints: dict[str, str]  # Of each split, including its overlap.
    image_hashes: RunImageHashes
    intensity_range: list[float] | None
    task: str
    columns: TableColumns | None
    description: str


def load_training_splits(root: Path, settings: Settings) -> TrainingSplits:
    """Read the dataset in `root`, and apply `holdout`, `with_val`, `validation_only` and `shots`."""
    dataset = read_dataset(root, _get_requested_splits(settings), settings)
    _validate_size(root, dataset)
    splits, summaries = _assemble_splits(root, dataset.splits, settings)
    # Only a held-out test split needs recording: `evaluate` reads a given one from the dataset.
    recorded = {
        name: samples for name, samples in splits.items() if name != "test" or "all" in dataset.splits
    }
    image_hashes = RunImageHashes.from_splits(recorded, summaries)
    if settings.validation_only:
        splits.pop("test", None)

    disjoint_splits = {"train": splits["train"]}
    overlap: dict[str, int] = {}
    for name in ("val", "test"):
        if name in splits:
            disjoint_splits[name] = [
                sample for sample in splits[name] if not image_hashes.is_seen(name, summaries[sample.path])
            ]
            overlap[name] = len(splits[name]) - len(disjoint_splits[name])
            if not disjoint_splits[name]:
                seen_in = "training" if name == "val" else "training or validation"
                raise ValueError(
                    f"all {overlap[name]} {name} images of {root} are also {seen_in} images, so none is left "
                    f"to score. Remove the {name} split, or replace its images."
                )
    if dataset.task == "single-label" and not dataset.allows_untrained_classes:
        _validate_scored_classes(root, dataset.classes, splits)

    # Training images alone set the scale, unless all of them have 8 bits.
    intensity_range = None
    for samples in disjoint_splits.values():
        bounds = (summaries[sample.path].intensity_bounds for sample in samples)
        intensity_range = intensity_range or choose_intensity_range(bounds)
    fingerprints = {name: compute_samples_fingerprint(splits[name]) for name in disjoint_splits}
    return TrainingSplits(
        dataset.classes,
        disjoint_splits,
        overlap,
        fingerprints,
        image_hashes,
        intensity_range,
        dataset.task,
        dataset.columns,
        dataset.description,
    )


def _get_requested_splits(settings: Settings) -> list[str]:
    names = ["train", "val"]
    if settings.with_val:
        names.append("train+val")
    if not settings.validation_only:
        names.append("test")
    return names


def _assemble_splits(root: Path, given: Splits, settings: Settings) -> tuple[Splits, ImageSummaries]:
    """Return the splits, which may overlap, and a summary of each of their images."""
    splits, summaries = dict(given), {}

    def divide(samples: list[Sample], split_names: list[str]) -> Splits:
        summaries.update(inspect_images(samples))
        return hold_out(
            samples, split_names, settings.holdout, lambda sample: summaries[sample.path].pixel_hash
        )

    if "all" in splits:
        splits = divide(splits["all"], ["test", "val"])
    if settings.with_val:
        concatenated = splits.get("train", []) + splits.pop("val", [])
        splits["train"] = splits.pop("train+val", concatenated)
    if not splits.get("train"):
        if root.is_file():
            raise ValueError(f"{root} has no row of the train split. Add some, or pass --split-column none.")
        raise ValueError(
            f"{root} has no training split. Few-shot lists need a --shots and --seed that they were drawn "
            "for, and train800val200.txt alone needs --with-val."
        )
    if (settings.validation_only or settings.keep_best) and "val" not in splits:
        splits |= divide(splits["train"], ["val"])
        if "val" not in splits:
            raise ValueError(f"{root} has no validation images, and none can be held out. Add a val split.")
    if settings.shots:
        splits["train"] = draw_shots(splits["train"], settings.shots, settings.seed)
    uninspected = [
        sample for samples in splits.values() for sample in samples if sample.path not in summaries
    ]
    return splits, summaries | inspect_images(uninspected)


def _validate_size(root: Path, dataset: Dataset) -> None:
    class_count = len(dataset.classes)
    min_count = 1 if dataset.task == "regression" else 2
    if any(dataset.splits.values()) and not min_count <= class_count <= MAX_CLASSES:
        raise ValueError(
            f"{root} has {class_count} class(es), {dataset.classes[:3]}; "
            f"it needs {min_count} to {MAX_CLASSES}."
        )
    image_count = sum(map(len, dataset.splits.values()))
    if image_count > MAX_RECORDED_IMAGES:
        raise ValueError(f"{root} has {image_count:,} images; the limit is {MAX_RECORDED_IMAGES:,}.")
    if dataset.task != "single-label" and image_count * class_count > _MAX_TARGET_VALUES:
        raise ValueError(
            f"{root} has {image_count:,} images and {class_count:,} classes or targets; the limit of their "
            f"product is {_MAX_TARGET_VALUES:,}."
        )


def _validate_scored_classes(root: Path, classes: list[str], splits: Splits) -> None:
    trained_labels = {sample.label for sample in splits["train"]}
    for name, samples in splits.items():
        untrained = [sample for sample in samples if sample.label not in trained_labels]
        if untrained:
            class_names = sorted({classes[sample.label] for sample in untrained})
            raise ValueError(
                f"{len(class_names)} class(es) of the {name} split of {root} have no training images: "
                f"{class_names[:5]}, for example {untrained[0].origin}{untrained[0].path}. Correct the class "
                f"names or labels, add training images, or remove these classes from {name}."
            )
