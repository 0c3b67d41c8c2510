"""The values that each recipe gives to the settings that the user leaves unset."""

from collections.abc import Iterable
from typing import Any

from hyperpeft._utils.optimizer_defaults import (
    DEFAULT_CONSISTENCY_WEIGHT,
    DEFAULT_WEIGHT_DECAY,
    get_optimizer_defaults,
)

_NOISE = 0.5
_BATCH_SIZES = (8, 16, 32)
_MIN_STEPS_PER_EPOCH = 25
# The default recipe's options for each method. docs/accuracy.md gives the measurements behind them.
METHOD_OPTIONS: dict[str, dict[str, object]] = {
    "hyper": {"self_loop": True, "noise": _NOISE},
    "arc": {"rank": 32, "dropout": 0, "sharing": "none", "symmetric": False, "noise": _NOISE},
    "token": {"noise": _NOISE},
    "none": {},
    "lora": {"scale": 2, "noise": _NOISE},
    "full": {},
}
AUGMENTATION_BY_PROTOCOL = {"vtab": "none", "fewshot": "randaugment", "fgvc": "crop"}
_HYPER_OPTIONS_THAT_ARC_LACKS = frozenset({"hyperedges", "temperature", "cls_update", "self_loop", "scale"})


def get_default_adapter(recipe: str, option_names: Iterable[str]) -> str:
    """The most accurate adapter, unless the recipe or an option calls for the HyperAdapter."""
    return (
        "arc" if recipe == "default" and _HYPER_OPTIONS_THAT_ARC_LACKS.isdisjoint(option_names) else "hyper"
    )


def get_default_batch_size(image_count: int) -> int:
    """The default recipe's batch size for `image_count` training images: few images need smaller batches."""
    eligible_sizes = [size for size in _BATCH_SIZES if size * _MIN_STEPS_PER_EPOCH <= image_count]
    return max(eligible_sizes, default=min(_BATCH_SIZES))


def get_recipe_defaults(
    recipe: str, adapter: str, protocol: str, optimizer: str | None = None
) -> dict[str, Any]:
    """The values of `recipe`, "default" or "paper", by field name of `Settings`."""
    common = {
        "augment": AUGMENTATION_BY_PROTOCOL[protocol],
        "normalize": "model",
        "warmup": 0.1,
    }
    if recipe == "default":
        return common | _get_default_recipe_values(adapter, optimizer)
    return common | _get_paper_recipe_values(adapter, protocol)


def _get_default_recipe_values(adapter: str, optimizer: str | None) -> dict[str, object]:
    algorithm, lr = get_optimizer_defaults(adapter, optimizer)
    has_noise = "noise" in METHOD_OPTIONS[adapter]
    return {
        "epochs": 30,
        "batch_size": None if has_noise else max(_BATCH_SIZES),  # None depends on the dataset's size.
        "clip_grad": 1.0,
        "drop_path": 0.0,
        "label_smoothing": 0.1,
        "consistency": DEFAULT_CONSISTENCY_WEIGHT if has_noise else 0.0,
        "optimizer": algorithm,
        "lr": lr,
        "weight_decay": DEFAULT_WEIGHT_DECAY,
        "options": METHOD_OPTIONS[adapter],
    }


def _get_paper_recipe_values(adapter: str, protocol: str) -> dict[str, object]:
    common = {"optimizer": "adamw", "label_smoothing": 0.0, "consistency": 0.0, "options": {}, "epochs": 100}
    if adapter == "arc":  # The ARC paper tunes these for each task. They are its official script's defaults.
        return common | {
            "batch_size": 32,
            "lr": 1e-2,
            "clip_grad": 1.0,
            "drop_path": 0.0,
            "weight_decay": 0.0,
            "normalize": "imagenet",
        }
    adapter_lr = 1e-3 if protocol == "vtab" else 5e-3
    return common | {
        "batch_size": 64,
        "lr": 1e-4 if adapter == "full" else adapter_lr,
        "weight_decay": 1e-4,
        "clip_grad": 0.0,
        "drop_path": 0.1,  # The HyperAdapter paper does not state it; 0.1 is usual in VTAB-1k code.
    }
