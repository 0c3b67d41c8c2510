"""The `evaluate` command: score a trained adapter on labeled images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hyperpeft._utils.atomic_write import write_atomically

from ..data import (
    Dataset,
    EvaluationSplit,
    ImageDataset,
    RunImageHashes,
    Sample,
    TableColumns,
    create_targets,
    detect_list_protocol,
    read_dataset,
    recover_image_hashes,
    select_evaluation_split,
)
from ..dependencies import require_packages
from ..files import (
    RESULT_FILENAME,
    PathLike,
    check_output_available,
    read_json,
    resolve_adapter_path,
    write_json,
)
from ..inference.class_matching import match_classes
from ..inference.inputs import validate_bit_depth
from ..reporting.text import describe_unpredicted_classes, format_details, format_metric
from ..settings import Settings
from ..training.devices import resolve_device
from ..training.distributed import get_process_rank, get_world_size, log_on_main_process
from ..training.evaluation import Outcomes, compute_outcomes
from ..training.metrics import SUMMARY_METRICS, compute_metrics, get_details_key
from ..training.trained_model import TrainedModel, load_trained_model


def evaluate(
    adapter: PathLike,
    data: PathLike,
    *,
    split: str | None = None,
    output: PathLike | None = None,
    overwrite: bool = False,
    image_column: str | None = None,
    label_column: str | Sequence[str] | None = None,
    split_column: str | None = None,
    image_directory: PathLike | None = None,
    label_separator: str | None = None,
    batch_size: int = 32,
    device: str = "auto",
    backbone: str | None = None,
) -> dict[str, Any]:
    """Score one split of `data` ("test" by default), without the images that the adapter was trained on.

    If `data` has no splits and is the adapter's training dataset, `split` names one of the splits that its
    run held out; any other dataset without splits is scored as a whole. Classes are matched by name.
    The directory `output` receives the returned metrics and two figures.
    """
    require_packages("sklearn", *(["matplotlib"] if output else []))
    root, settings, target_device = Path(data), Settings(batch_size=batch_size), resolve_device(device)
    detect_list_protocol(root)  # Raises for a missing path, before the slow loading of the model.
    trained = load_trained_model(adapter, backbone)
    trained.require_classifier()
    output_paths = _list_output_paths(Path(output), trained.task, overwrite) if output else []
    settings = settings.apply_changes(
        {
            "task": trained.task,
            "image_column": image_column,
            "label_column": label_column,
            "split_column": split_column,
            "image_directory": image_directory,
            "label_separator": label_separator,
        }
    )
    dataset = read_dataset(root, [split or "test"], settings, _load_table_columns(adapter, trained))
    selection = select_evaluation_split(
        root, dataset.splits, split, _load_image_hashes(adapter, trained, root)
    )
    _log_selection(adapter, dataset, selection)
    samples, names = match_classes(root, selection.samples, dataset, trained)
    validate_bit_depth(samples, trained)

    shard = samples[get_process_rank() :: get_world_size()]
    targets = create_targets(shard, trained.task, len(names))
    with ImageDataset(shard, trained.preprocessing) as images:
        model = trained.model.to(target_device)
        outcomes = compute_outcomes(model, images, targets, trained.task, settings.batch_size)
    metrics = compute_metrics(outcomes, trained.task, names)
    log_on_main_process(format_details(metrics))
    if warning := describe_unpredicted_classes(metrics):
        log_on_main_process(warning)
    evaluation = {
        "split": selection.name,
        "task": trained.task,
        **metrics["summary"],
        "images": len(samples),
        "overlap": selection.overlap,
        get_details_key(trained.task): metrics["details"],
    }
    if output_paths and get_process_rank() == 0:
        _write_report(output_paths, evaluation, outcomes, samples, trained._replace(classes=names))
    return evaluation


def _list_output_paths(directory: Path, task: str, overwrite: bool) -> list[Path]:
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(f"--output {directory} is a file. Pass a directory.")
    comparison_filename = "scatter.png" if task == "regression" else "confusion.png"
    paths = [directory / name for name in ("metrics.json", comparison_filename, "errors.png")]
    for path in paths:
        check_output_available(path, overwrite)
    return paths


def _write_report(
    paths: Sequence[Path],
    evaluation: dict[str, Any],
    outcomes: Outcomes,
    samples: Sequence[Sample],
    trained: TrainedModel,
) -> None:
    from ..reporting.error_sheet import plot_error_sheet
    from ..reporting.evaluation_figures import COMPARISON_PLOTS

    scores = [
        f"{name.replace('_', ' ')} {format_metric(name, evaluation[name])}"
        for name in SUMMARY_METRICS[trained.task]
    ]
    title = f"{evaluation['split']}, {len(samples)} images\n{', '.join(scores)}"
    figures = [
        COMPARISON_PLOTS[trained.task](outcomes, trained.classes, title),
        plot_error_sheet(outcomes, samples, trained.preprocessing, trained.task, trained.classes),
    ]
    metrics_path, *figure_paths = paths
    write_json(metrics_path, evaluation)
    for figure, path in zip(figures, figure_paths, strict=True):
        with write_atomically(path) as temporary_path:
            figure.savefig(temporary_path, format="png")
    log_on_main_process(f"wrote {', '.join(map(str, paths))}")


def _log_selection(adapter: PathLike, dataset: Dataset, selection: EvaluationSplit) -> None:
    if dataset.description:
        log_on_main_process(dataset.description)
    if "all" in dataset.splits and selection.name != "all":
        counts = f"{len(selection.samples)} of {len(dataset.splits['all'])}"
        log_on_main_process(f"scoring the run's {selection.name} split: {counts} images")
    if selection.overlap:
        log_on_main_process(
            f"{selection.overlap} image(s) were seen in the adapter's run, and are not scored"
        )
    elif selection.overlap is None:
        log_on_main_process(f"{adapter} does not identify its training images, so overlap was not checked")


def _load_table_columns(adapter: PathLike, trained: TrainedModel) -> TableColumns | None:
    """The columns that the adapter's run read, or those that its named targets suggest."""
    match trained.run_metadata.get("table_columns"):
        case None:
            return TableColumns("", trained.classes, None, None) if trained.task == "regression" else None
        case {
            "image": str(image),
            "labels": [_, *_] as labels,
            "split": str() | None as split,
            "separator": str() | None as separator,
        }:
            return TableColumns(image, list(map(str, labels)), split, separator)
    raise ValueError(f"{adapter} has an invalid record of its table's columns.")


def _load_image_hashes(adapter: PathLike, trained: TrainedModel, root: Path) -> RunImageHashes | None:
    """The hashes of the images in the adapter's run, or None if they cannot be determined."""
    metadata = trained.run_metadata
    try:
        if "image_hashes" in metadata:
            return RunImageHashes.from_dict(metadata["image_hashes"])
        fingerprints = dict(metadata.get("fingerprints") or {})
        holdout = Settings(holdout=metadata.get("holdout", 0)).holdout
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"{adapter} has an invalid record of its training images: {error}") from None

    if not fingerprints:
        return None

    # A file of 0.4.0 has only fingerprints. They may match `root`, or the dataset that its result names.
    if hashes := recover_image_hashes(root, fingerprints, holdout):
        return hashes
    result = read_json(Path(resolve_adapter_path(adapter)).with_name(RESULT_FILENAME))
    if result.get("fingerprints") != fingerprints or not isinstance(result.get("data"), str):
        return None
    training_root = Path(result["data"])
    if hashes := recover_image_hashes(training_root, fingerprints, holdout):
        return hashes
    if root.resolve().is_relative_to(training_root):
        raise ValueError(
            f"{training_root} has changed since {adapter} was trained on it, and that file does not identify "
            "its training images. Restore the dataset, train again, or pass a directory of new images only."
        )
    return None
