"""Match a dataset's classes or regression targets to the outputs of an adapter."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..data import Dataset, Sample, normalize_class_name
from ..training.distributed import log_on_main_process
from ..training.trained_model import TrainedModel


def match_classes(
    root: Path, samples: Sequence[Sample], dataset: Dataset, trained: TrainedModel
) -> tuple[list[Sample], list[str]]:
    """`samples` with labels and targets in the order of the adapter's outputs, and those outputs' names."""
    names, adapter_names = dataset.classes, trained.classes
    if names == adapter_names:
        return list(samples), names
    if trained.has_numbered_classes and not set(names) <= set(adapter_names):
        if len(names) != len(adapter_names):
            raise ValueError(
                f"{root} has {len(names)} classes or targets, and the adapter {len(adapter_names)} without "
                'names, so they cannot be matched. Save the adapter with metadata={"classes": [...]}.'
            )
        log_on_main_process(f"the adapter has no class names, so they are taken in this order: {names[:10]}")
        return list(samples), names

    has_column_per_output = dataset.task == "regression" or (
        dataset.task == "multi-label" and dataset.columns is not None and len(dataset.columns.labels) > 1
    )
    if has_column_per_output and len(names) != len(adapter_names):
        raise ValueError(
            f"{root} has the label columns {names[:5]}, but the adapter needs {len(adapter_names)}: "
            f"{adapter_names[:5]}. Select them with --label-column."
        )
    if dataset.task == "regression" and len(names) == 1:
        return list(samples), adapter_names
    if has_column_per_output:
        used_labels: Iterable[int] = range(len(names))
    elif dataset.task == "multi-label":
        used_labels = {int(label) for sample in samples for label in sample.targets}
    else:
        used_labels = {sample.label for sample in samples}
    new_labels = _match_names(root, used_labels, names, adapter_names)

    def relabel_sample(sample: Sample) -> Sample:
        if dataset.task == "single-label":
            return sample._replace(label=new_labels[sample.label])
        if dataset.task == "multi-label":
            return sample._replace(targets=tuple(new_labels[int(label)] for label in sample.targets))
        columns = sorted(new_labels, key=new_labels.__getitem__)
        return sample._replace(targets=tuple(sample.targets[column] for column in columns))

    return list(map(relabel_sample, samples)), adapter_names


def _match_names(
    root: Path, labels: Iterable[int], dataset_names: Sequence[str], adapter_names: Sequence[str]
) -> dict[int, int]:
    """For each of `labels`, which index `dataset_names`, the index of that name in `adapter_names`."""
    similar_labels = defaultdict(list)
    for label, name in enumerate(adapter_names):
        similar_labels[normalize_class_name(name)].append(label)
    new_labels, unmatched = {}, []
    for label in labels:
        name = dataset_names[label]
        candidates = similar_labels[normalize_class_name(name)]
        candidates = [index for index in candidates if adapter_names[index] == name] or candidates
        if len(candidates) == 1:
            new_labels[label] = candidates[0]
        else:
            unmatched.append(name)
    if unmatched:
        raise ValueError(
            f"{root} has classes {sorted(unmatched)[:5]} that the adapter lacks or has more than once; "
            f"its first classes are {adapter_names[:5]}"
        )
    return new_labels
