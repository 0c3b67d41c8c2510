"""The metadata that a run stores in its adapter file, and the model that is rebuilt from it."""

import os
import re
from typing import Any, NamedTuple

import timm
import torch
from timm.models import parse_model_name
from torch import nn

import hyperpeft
from hyperpeft._utils.validation import validate_choice

from ..data import Preprocessing, TrainingSplits
from ..files import PathLike, resolve_adapter_path
from ..settings import TASKS, Settings
from .backbone import create_backbone, resolve_backbone_name
from .backbone_lookup import BackboneSource, locate_backbone, remove_directories
from .models import get_pretrained_preprocessing

# Format 1 stores absolute paths, and its "checkpoint" is unused if "model" has a source prefix.
RECIPE_FORMAT = 2
_REGISTRY_NAME = re.compile(r"[\w.-]+", re.ASCII)  # Without the prefix of another source.


class TrainedModel(NamedTuple):
    model: nn.Module
    classes: list[str]  # For regression, the names of the targets.
    preprocessing: Preprocessing
    settings: Settings  # Only `model`, `checkpoint` and `img_size` are set.
    info: dict[str, Any]  # The result of `hyperpeft.adapter_info`.
    task: str
    run_metadata: dict[str, Any]  # What `train` stored. It is empty for a file from a user's own loop.
    constructor_options: dict[str, object]  # For timm, where a user's own loop departed from the defaults.
    has_numbered_classes: bool = False  # Whether the file has no names, so that `classes` are 0, 1, ...

    @property
    def has_known_bit_depth(self) -> bool:
        """False for a user's own loop, and for a run that 0.4.0 started."""
        return bool(self.preprocessing.intensity_range or self.run_metadata.get("has_8_bit_images_only"))

    def require_classifier(self) -> None:
        if not self.classes:
            raise ValueError("the adapter file has no classifier. Use `hyperpeft embed` for its features.")


def build_adapter_metadata(
    model: nn.Module,
    settings: Settings,
    dataset: TrainingSplits,
    preprocessing: Preprocessing,
    fingerprints: dict[str, str],
) -> dict[str, Any]:
    """The metadata of a run's adapter file. It contains no local directory."""
    backbone = BackboneSource(resolve_backbone_name(model, settings), settings.checkpoint)
    return {
        "recipe_format": RECIPE_FORMAT,
        "backbone": remove_directories(backbone)._asdict(),
        "task": dataset.task,
        "classes": dataset.classes,
        "preprocessing": preprocessing.to_dict(),
        "table_columns": dataset.columns._asdict() if dataset.columns else None,
        "holdout": settings.holdout,
        "fingerprints": fingerprints,
        "image_hashes": dataset.image_hashes.to_dict(),
        "has_8_bit_images_only": dataset.intensity_range is None,
    }


def _parse_backbone_source(metadata: dict[str, Any]) -> BackboneSource:
    if metadata["recipe_format"] not in range(1, RECIPE_FORMAT + 1):
        raise ValueError(f"recipe_format {metadata['recipe_format']!r} needs a newer hyperpeft")
    model, checkpoint = metadata["backbone"]["model"], metadata["backbone"]["checkpoint"]
    if not isinstance(model, str) or not isinstance(checkpoint, str | None):
        raise TypeError("the backbone's model and checkpoint must be strings")
    scheme, _ = parse_model_name(model)
    return BackboneSource(model, None if scheme and metadata["recipe_format"] == 1 else checkpoint)


def load_trained_model(adapter: PathLike, backbone: PathLike | None = None) -> TrainedModel:
    """Rebuild a model in eval mode, on the CPU, from an adapter file, its run directory or "hf-hub:...".

    `backbone` replaces the recorded source of weights: a checkpoint file, "hf-hub:..." or "local-dir:...".
    """
    adapter_source = resolve_adapter_path(adapter)
    info = hyperpeft.adapter_info(adapter_source)
    override = os.fspath(backbone) if backbone else None
    load_model = _load_run_model if "recipe_format" in info["metadata"] else _load_own_loop_model
    with torch.random.fork_rng(devices=[]):
        return load_model(adapter_source, info, override)


def _load_adapted_model(settings: Settings, adapter_source: str, **constructor_options: object) -> nn.Module:
    # load_adapter resizes the classifier, after it has checked the class count against the tensors.
    backbone = create_backbone(settings, num_classes=1, **constructor_options)
    return hyperpeft.load_adapter(backbone, adapter_source).eval()


def _load_run_model(adapter_source: str, info: dict[str, Any], override: str | None) -> TrainedModel:
    metadata = info["metadata"]
    try:
        recorded = _parse_backbone_source(metadata)
        preprocessing = Preprocessing(**metadata["preprocessing"])
        task = validate_choice("task", metadata.get("task", "single-label"), TASKS)
        classes = [str(name) for name in metadata["classes"]]
        if len(classes) != info["num_classes"]:
            raise ValueError(f"it has {len(classes)} names for {info['num_classes']} classes")
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"{adapter_source} has no usable class names and preprocessing ({error!r}). Pass a file that "
            "`hyperpeft train` wrote, or load this one with hyperpeft.load_adapter."
        ) from None
    source = locate_backbone(recorded, adapter_source, override)
    settings = Settings(model=source.model, checkpoint=source.checkpoint, img_size=preprocessing.img_size)
    model = _load_adapted_model(settings, adapter_source)
    return TrainedModel(model, classes, preprocessing, settings, info, task, metadata, {})


def _load_own_loop_model(adapter_source: str, info: dict[str, Any], override: str | None) -> TrainedModel:
    """A file of `hyperpeft.save_adapter` names its backbone, whose config gives the preprocessing."""
    name = info["backbone"]
    is_replaced = override is not None and override.startswith(("hf-hub:", "local-dir:"))
    if not is_replaced and not (_REGISTRY_NAME.fullmatch(name) and timm.is_model(name)):
        raise ValueError(
            f"{adapter_source} was saved from {name!r}, which is not a model name of timm. Pass its backbone "
            "as --backbone local-dir:PATH or hf-hub:OWNER/REPO, or load the file with hyperpeft.load_adapter."
        )
    source = locate_backbone(BackboneSource(name, None), adapter_source, override)
    settings = Settings(model=source.model, checkpoint=source.checkpoint, img_size=info["input_size"])
    options: dict[str, object] = {}
    try:
        model = _load_adapted_model(settings, adapter_source)
    except ValueError as error:
        try:  # As an argument of the constructor, `global_pool` also moves the final norm.
            options = {"global_pool": info["global_pool"]}
            model = _load_adapted_model(settings, adapter_source, **options)
        except ValueError:
            raise ValueError(
                f"{error} The commands build {source.model!r} with timm's default arguments. Pass other "
                "weights or another config as --backbone, or load the file with hyperpeft.load_adapter."
            ) from None

    # The metadata is the user's own, so these keys count only if their values have this meaning.
    names, task, class_count = (
        info["metadata"].get("classes"),
        info["metadata"].get("task"),
        info["num_classes"],
    )
    has_names = isinstance(names, list) and len(names) == class_count
    classes = [str(name) for name in (names if has_names else range(class_count))]
    if task not in TASKS:
        task = "regression" if class_count == 1 else "single-label"  # The softmax of one logit is always 1.
    preprocessing = get_pretrained_preprocessing(model, settings)
    return TrainedModel(model, classes, preprocessing, settings, info, task, {}, options, not has_names)
