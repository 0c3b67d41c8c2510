"""The `train` command: run or resume one training run, and write its adapter and result."""

import os
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import hyperpeft

from ..data import (
    ImageDataset,
    Preprocessing,
    TrainingSplits,
    create_targets,
    detect_list_protocol,
    load_training_splits,
)
from ..defaults import get_default_batch_size
from ..dependencies import require_packages
from ..files import (
    ADAPTER_FILENAME,
    CHECKPOINT_FILENAME,
    CURVES_FILENAME,
    MODEL_CARD_FILENAME,
    RESULT_FILENAME,
    PathLike,
    write_json,
)
from ..random_state import preserve_random_state
from ..reporting.curves import open_tensorboard_log, save_curves, write_tensorboard_log
from ..reporting.model_card import write_model_card
from ..reporting.text import describe_unpredicted_classes
from ..settings import Settings
from ..training import baselines
from ..training.backbone import compute_backbone_fingerprints, resolve_backbone_name
from ..training.best_epoch import CurvePoint, get_selection_metric, select_epoch
from ..training.devices import resolve_device, resolve_precision, use_deterministic_kernels
from ..training.distributed import get_process_rank, get_world_size, log_on_main_process
from ..training.evaluation import compute_outcomes
from ..training.graph import validate_cuda_graph_support
from ..training.metrics import SUMMARY_METRICS, Metrics, compute_metrics, get_details_key
from ..training.model_checks import transform_classifier, validate_image_coverage, validate_regression_head
from ..training.models import build_model, disable_noise, resolve_preprocessing
from ..training.run_directory import (
    RUN_FORMAT,
    InvalidCheckpointError,
    StoredRun,
    find_migrated_settings,
    lock_output_directory,
    match_stored_run,
    read_stored_run,
    restore_trainer,
    save_checkpoint,
)
from ..training.run_identity import RunRecord, get_default_options
from ..training.trained_model import build_adapter_metadata
from ..training.trainer import Trainer

_MAX_DEFAULT_WORKERS = 8


def train(data: PathLike, output: PathLike, *, overwrite: bool = False, **settings: object) -> dict[str, Any]:
    """Train on the table or directory `data`; write the adapter and its reports to the directory `output`.

    `settings` are the fields of `Settings` and the adapter's options. The same call resumes an interrupted
    run, and returns the result of a finished one. A different run is replaced only with `overwrite`.
    """
    root, directory = Path(data), Path(output)
    run_settings, device = _resolve_settings(root, settings)
    require_packages("matplotlib", "sklearn", *(["tensorboard"] if run_settings.tensorboard else []))
    with preserve_random_state():
        dataset = load_training_splits(root, run_settings)
        if run_settings.batch_size is None:
            run_settings.batch_size = get_default_batch_size(len(dataset.splits["train"]))
        record = RunRecord(
            format=RUN_FORMAT,
            settings=asdict(run_settings),
            processes=get_world_size(),
            data=str(root.resolve()),
            classes=dataset.classes,
            fingerprints=dataset.fingerprints | compute_backbone_fingerprints(run_settings),
            overlap=dataset.overlap,
        )
        with lock_output_directory(directory, device):
            stored_run = read_stored_run(directory, overwrite)
            if migrated_settings := find_migrated_settings(stored_run, record, settings):
                log_on_main_process(f"{directory} keeps the defaults of the version that began its run")
                run_settings, record["settings"] = migrated_settings, asdict(migrated_settings)
            previous_run = match_stored_run(directory, stored_run, record, overwrite)
            if previous_run and "trainer" not in previous_run:
                log_on_main_process(
                    f"{directory} already holds this run, finished. Pass --overwrite to train it again."
                )
                if run_settings.tensorboard and get_process_rank() == 0:
                    write_tensorboard_log(directory, previous_run["curves"])
                return {"overlap": dataset.overlap} | previous_run
            try:
                return fit(run_settings, dataset, device, directory, record, previous_run)
            except InvalidCheckpointError:
                if not overwrite:
                    raise
            return fit(run_settings, dataset, device, directory, record, None)


def fit(
    settings: Settings,
    dataset: TrainingSplits,
    device: torch.device,
    directory: Path,
    record: RunRecord,
    checkpoint: StoredRun | None,
) -> dict[str, Any]:
    """Train from `checkpoint`, or from the start if it is None; then test, and write the output files."""
    model = build_model(settings, len(dataset.classes), device)
    # A checkpoint without an intensity range was trained on the full range of its images' type.
    intensity_range = checkpoint.get("intensity_range") if checkpoint else dataset.intensity_range
    preprocessing = replace(resolve_preprocessing(model, settings), intensity_range=intensity_range)
    if checkpoint is None:  # A stored run can always be finished.
        validate_image_coverage(model, settings, preprocessing.input_shape)
    if dataset.task == "regression":
        validate_regression_head(model, settings, preprocessing.input_shape)
    with ExitStack() as stack:
        if device.type == "cuda":
            example_input = torch.zeros(1, *preprocessing.input_shape, device=device)
            stack.enter_context(use_deterministic_kernels(model, example_input))
        images = {
            split: stack.enter_context(_open_split(dataset, split, preprocessing, settings, directory))
            for split in dataset.splits
        }
        trainer = Trainer(model, images["train"], len(dataset.classes), settings)
        if checkpoint:
            restore_trainer(trainer, checkpoint, directory)
        trainable_count = sum(parameter.numel() for parameter in trainer.parameters)
        curves = _run_epochs(trainer, dataset, images.get("val"), directory, record, checkpoint)

        disable_noise(model)
        if settings.adapter == "lora":
            baselines.merge_lora(model)
        if output_transform := trainer.objective.get_output_transform():
            transform_classifier(model, *output_transform)  # The file's head then gives the targets' units.
        test_metrics = _evaluate(model, images["test"], dataset, settings) if "test" in images else None

    saved_point = select_epoch(curves, settings)
    result = _collect_scores(dataset.task, test_metrics, saved_point) | {
        "task": dataset.task,
        "saved_epoch": saved_point["epoch"],
        "trainable_parameters": trainable_count,
        "train_seconds": sum(point["seconds"] for point in curves),
        "images": {split: len(samples) for split, samples in dataset.splits.items()},
        "backbone": resolve_backbone_name(model, settings),
        "preprocessing": preprocessing.to_dict(),
        "versions": {name: version(name) for name in ("hyperpeft", "torch", "timm")},
        "threads": torch.get_num_threads(),
        **record,
        "curves": curves,
        "adapter_options": get_default_options(settings.adapter) | settings.options,
    }
    if test_metrics and (warning := describe_unpredicted_classes(test_metrics)):
        log_on_main_process(f"in the test split, {warning}")
    if get_process_rank() == 0:
        metadata = build_adapter_metadata(model, settings, dataset, preprocessing, record["fingerprints"])
        _write_output_files(directory, model, metadata, result)
    return result


def _run_epochs(
    trainer: Trainer,
    dataset: TrainingSplits,
    val_images: ImageDataset | None,
    directory: Path,
    record: RunRecord,
    checkpoint: StoredRun | None,
) -> list[CurvePoint]:
    """Train the remaining epochs, leave the model with the weights to save, and return all the curves."""
    settings, is_main_process = trainer.settings, get_process_rank() == 0
    curves: list[CurvePoint] = checkpoint["curves"] if checkpoint else []
    best_tensors = checkpoint.get("best_tensors") if checkpoint else None
    _log_run_summary(dataset, trainer, first_epoch=len(curves) + 1)
    with open_tensorboard_log(directory, curves, settings.tensorboard and is_main_process) as log_point:
        for epoch in range(len(curves) + 1, settings.epochs + 1):
            point = _run_epoch(trainer, dataset, val_images, epoch)
            curves.append(point)
            if settings.keep_best and select_epoch(curves, settings) is point:
                best_tensors = trainer.copy_tensors()
            if is_main_process:
                progress = {
                    "curves": curves,
                    "trainer": trainer.state_dict(),
                    "best_tensors": best_tensors,
                    "intensity_range": trainer.images.preprocessing.intensity_range,
                }
                save_checkpoint(directory, {**record, **progress})
            log_point(point)
            metrics = "  ".join(f"{key} {value:.4g}" for key, value in point.items() if key != "epoch")
            log_on_main_process(f"epoch {epoch}/{settings.epochs}  {metrics}")
    if settings.keep_best and best_tensors:
        trainer.load_tensors(best_tensors)
        best_epoch = select_epoch(curves, settings)["epoch"]
        log_on_main_process(
            f"keeping epoch {best_epoch}, which has the best {get_selection_metric(settings)}"
        )
    return curves


def _collect_scores(task: str, test_metrics: Metrics | None, saved_point: CurvePoint) -> dict[str, Any]:
    """The scores in result.json. Every task has the keys for accuracy, which are None for regression."""
    test_summary = test_metrics["summary"] if test_metrics else {}
    scores: dict[str, Any] = {}
    for name in ("accuracy", *SUMMARY_METRICS[task], "loss"):
        scores |= {f"test_{name}": test_summary.get(name), f"val_{name}": saved_point.get(f"val_{name}")}
    return scores | {f"test_{get_details_key(task)}": test_metrics["details"] if test_metrics else None}


def _write_output_files(
    directory: Path, model: torch.nn.Module, metadata: dict[str, Any], result: dict[str, Any]
) -> None:
    hyperpeft.save_adapter(model, directory / ADAPTER_FILENAME, metadata=metadata)
    write_json(directory / RESULT_FILENAME, result)
    save_curves(result["curves"], result["task"], result["saved_epoch"], directory / CURVES_FILENAME)
    if not write_model_card(directory / MODEL_CARD_FILENAME, result, metadata):
        log_on_main_process(
            f"{directory / MODEL_CARD_FILENAME} is your own file, so no model card was written"
        )
    (directory / CHECKPOINT_FILENAME).unlink()


def _resolve_settings(root: Path, changes: dict[str, object]) -> tuple[Settings, torch.device]:
    """Fill in the settings that depend on the dataset's layout and on the machine."""
    settings = Settings().apply_changes(changes).resolve_defaults(detect_list_protocol(root) or "vtab")
    device = resolve_device(settings.device)
    settings.device = device.type
    settings.precision = resolve_precision(settings.precision, device)
    if settings.cuda_graph:
        validate_cuda_graph_support(device, settings.precision)
    if settings.workers is None:
        cores_per_process = (os.cpu_count() or 1) // get_world_size()
        settings.workers = 0 if device.type == "cpu" else min(_MAX_DEFAULT_WORKERS, cores_per_process)
    return settings, device


def _open_split(
    dataset: TrainingSplits, split: str, preprocessing: Preprocessing, settings: Settings, directory: Path
) -> ImageDataset:
    samples, augment = dataset.splits[split], settings.augment
    if split != "train":
        # Sharded without padding, so that each image is scored exactly once.
        samples, augment = samples[get_process_rank() :: get_world_size()], "none"
    return ImageDataset(samples, preprocessing, augment, directory, get_world_size())


def _log_run_summary(dataset: TrainingSplits, trainer: Trainer, first_epoch: int) -> None:
    if dataset.description:
        log_on_main_process(dataset.description)
    outputs = f"{len(dataset.classes)} {'target(s)' if dataset.task == 'regression' else 'classes'}"
    sizes = ", ".join(f"{len(samples)} {split}" for split, samples in dataset.splits.items())
    trainable_count = sum(parameter.numel() for parameter in trainer.parameters)
    log_on_main_process(f"{outputs}; {sizes} images; {trainable_count:,} trainable parameters")
    for split, count in dataset.overlap.items():
        if count:
            log_on_main_process(f"{count} {split} image(s) are also in another split, and are not scored")
    devices = f"{get_world_size()} x {trainer.settings.device}"
    log_on_main_process(f"training on {devices} in {trainer.settings.precision}, from epoch {first_epoch}")


def _evaluate(
    model: torch.nn.Module,
    images: ImageDataset,
    dataset: TrainingSplits,
    settings: Settings,
    output_transform: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> Metrics:
    targets = create_targets(images.samples, dataset.task, len(dataset.classes))
    # Evaluation would need graphs of its own, and its scores must equal those of `evaluate`.
    with torch.compiler.set_stance("force_eager") if settings.compile else nullcontext():
        outcomes = compute_outcomes(
            model, images, targets, dataset.task, settings.batch_size, output_transform
        )
    return compute_metrics(outcomes, dataset.task, dataset.classes)


def _run_epoch(
    trainer: Trainer, dataset: TrainingSplits, val_images: ImageDataset | None, epoch: int
) -> CurvePoint:
    """Train one epoch, validate if it is due, and return the epoch's entry for "curves"."""
    settings = trainer.settings
    is_validation_due = settings.keep_best or epoch % settings.val_every == 0 or epoch == settings.epochs
    try:
        point = trainer.train_epoch(epoch)
        if val_images is not None and is_validation_due:
            output_transform = trainer.objective.get_output_transform()
            summary = _evaluate(trainer.model, val_images, dataset, settings, output_transform)["summary"]
            point |= {f"val_{name}": value for name, value in summary.items() if value is not None}
    except FloatingPointError as error:
        raise FloatingPointError(
            f"training diverged in epoch {epoch}: {error}. Lower --lr (now {settings.lr:g}), "
            "or try --clip-grad 1 or --precision float32; add --overwrite to reuse the directory."
        ) from None
    return point
