"""Select the images that `evaluate` scores, without those that the run has seen."""

from pathlib import Path
from typing import NamedTuple

from .image_hashes import RunImageHashes
from .inspection import ImageSummaries, inspect_images
from .samples import Sample, Splits


class EvaluationSplit(NamedTuple):
    name: str
    samples: list[Sample]
    overlap: int | None  # The number of images removed as already seen; None if the run's are unknown.


def select_evaluation_split(
    root: Path, splits: Splits, requested_split: str | None, run_hashes: RunImageHashes | None
) -> EvaluationSplit:
    """Select from `splits`, which were read from `root`. `run_hashes` is None if they are unknown."""
    name = "all" if "all" in splits else requested_split or "test"
    if name not in splits:
        raise ValueError(f"{root} has no {name} split. Choose another with --split train, val or test.")
    samples = splits[name]
    summaries = inspect_images(samples)

    if name == "all":
        is_run_dataset = run_hashes is not None and _is_run_dataset(summaries, run_hashes)
        name = requested_split or ("test" if is_run_dataset else "all")
        if name != "all":
            samples = [
                sample
                for sample in samples
                if run_hashes and run_hashes.contains(name, summaries[sample.path])
            ]
        if not samples:
            raise ValueError(
                f"{root} has no splits, and none of its images is known to be in the {name} split of the "
                "adapter's run. Omit --split to score the images that the adapter was not trained on."
            )
    if run_hashes is None:
        return EvaluationSplit(name, samples, None)

    unseen = [sample for sample in samples if not run_hashes.is_seen(name, summaries[sample.path])]
    if not unseen:
        seen_in = "training or validation" if name == "test" else "training"
        raise ValueError(
            f"all {len(samples)} images of the split {name!r} of {root} are {seen_in} images of the adapter, "
            "so none is left to score. Pass other images, or --split train for the training accuracy."
        )
    return EvaluationSplit(name, unseen, len(samples) - len(unseen))


def _is_run_dataset(summaries: ImageSummaries, run_hashes: RunImageHashes) -> bool:
    """Whether these images include training images, and most of the test images that the run held out."""
    if not any(run_hashes.contains("train", image) for image in summaries.values()):
        return False
    test_files = {image.file_hash for image in summaries.values() if run_hashes.contains("test", image)}
    return len(test_files) > run_hashes.estimate_image_count("test") / 2
