"""The settings of a run. The flags, the keyword arguments and the fields of result.json derive from these."""

# ruff: noqa: RUF009

import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from hyperpeft._utils.optimizer_defaults import ALGORITHMS, get_default_head_lr

from .defaults import AUGMENTATION_BY_PROTOCOL, METHOD_OPTIONS, get_default_adapter, get_recipe_defaults
from .parsing import (
    make_range_parser,
    parse_block_indices,
    parse_bool,
    parse_column_names,
    parse_image_size,
    parse_list,
    parse_separator,
)

MAX_CLASSES = 100_000
# These select how a step is executed, and are not part of the identity of a run or of a benchmark.
EXECUTION_FLAGS = ("compile", "cuda_graph")
TASKS = ("single-label", "multi-label", "regression")
# These say how a table is read. The fingerprint of the data stands for them in the identity of a run.
TABLE_SETTINGS = ("image_column", "label_column", "split_column", "image_directory", "label_separator")
# Stored runs and benchmarks may lack these settings, so an identity omits them at their default values.
OPTIONAL_SETTINGS = ("task", *TABLE_SETTINGS, "head_lr", "consistency", "balance", "keep_best")
_DEFAULT_VALIDATION_INTERVAL = 10

type Parser = Callable[[Any], object]


def _define_setting(default: object, parser: Parser | tuple[str, ...], help_text: str) -> Any:
    """A dataclass field with a parser, or a tuple of choices, and the help text of its flag."""
    metadata = {"parser": parser, "help": help_text}
    if parser is dict:
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class Settings:
    """A run's settings, validated on construction. None selects the recipe's or the model's default."""

    model: str = _define_setting(
        "vit_small_patch16_224.augreg_in21k_ft_in1k",
        str,
        "timm model name, hf-hub:OWNER/REPO or local-dir:PATH",
    )
    checkpoint: str | None = _define_setting(
        None, os.path.abspath, "a local file with timm's keys that replaces the weights of --model"
    )
    img_size: Any = _define_setting(None, parse_image_size, "224, or HEIGHTxWIDTH (default: the backbone's)")
    normalize: str = _define_setting(
        None, ("model", "imagenet", "inception", "none"), "mean and standard deviation of the input"
    )

    adapter: str = _define_setting(
        None, tuple(METHOD_OPTIONS), "none is a linear probe; lora and full are baselines"
    )
    placement: str | None = _define_setting(None, ("parallel", "pre", "post"), "default: the adapter's own")
    sites: Any = _define_setting("attn+mlp", parse_list, "attn, mlp or attn+mlp")
    blocks: Any = _define_setting(
        None, parse_block_indices, "a range such as 6:12, or indices such as 0+2 (default: all)"
    )
    options: dict[str, Any] = _define_setting(None, dict, "any argument of the adapter, such as bias=false")

    task: str | None = _define_setting(None, TASKS, "the kind of target (default: single-label)")
    image_column: str | None = _define_setting(None, str, "the column of paths or ids (default: detected)")
    label_column: Any = _define_setting(
        None, parse_column_names, "the column of labels; repeat it for several (default: detected)"
    )
    split_column: str | None = _define_setting(
        None, str, "the column of train, val and test, or none (default: detected)"
    )
    image_directory: str | None = _define_setting(
        None, os.path.abspath, "the directory of the table's images (default: beside or below the table)"
    )
    label_separator: str | None = _define_setting(
        None, parse_separator, "separates the labels in a multi-label cell (default: detected)"
    )

    recipe: str = _define_setting("default", ("default", "paper"), "defaults for the training settings")
    protocol: str = _define_setting(
        None, tuple(AUGMENTATION_BY_PROTOCOL), "default: detected from the dataset's layout"
    )
    epochs: int = _define_setting(None, make_range_parser(int, 1, 100_000), "number of training epochs")
    batch_size: int = _define_setting(
        None, make_range_parser(int, 1, 65_536), "images per step, over all processes"
    )
    optimizer: str = _define_setting(None, ALGORITHMS, "muon uses NAdamW for the head and for vectors")
    lr: float = _define_setting(None, make_range_parser(float, 1e-12, 1e12), "peak learning rate")
    head_lr: float | None = _define_setting(
        None, make_range_parser(float, 1e-12, 1e12), "muon: that of the classifier (default: at most 0.0025)"
    )
    weight_decay: float = _define_setting(
        None, make_range_parser(float, 0, 100), "decoupled, on matrices only"
    )
    label_smoothing: float = _define_setting(
        None, make_range_parser(float, 0, 0.9), "probability mass spread uniformly over the classes"
    )
    consistency: float = _define_setting(
        None, make_range_parser(float, 0, 100), "weight of the consistency loss; 0 disables it"
    )
    balance: bool = _define_setting(False, parse_bool, "train as if all classes were equally frequent")
    keep_best: bool = _define_setting(
        False, parse_bool, "validate after every epoch, and save the best one instead of the last"
    )
    warmup: float = _define_setting(
        None, make_range_parser(float, 0, 0.9), "fraction of the steps before the cosine decay"
    )
    clip_grad: float = _define_setting(
        None, make_range_parser(float, 0, 1e6), "maximum gradient norm; 0 disables clipping"
    )
    drop_path: float = _define_setting(
        None, make_range_parser(float, 0, 0.99), "stochastic depth rate of the backbone"
    )
    augment: str = _define_setting(None, ("none", "crop", "randaugment"), "crop is a random crop and flip")
    seed: int = _define_setting(
        0, make_range_parser(int, 0, 2**31), "seeds initialization, shuffling, augmentation and --shots"
    )

    shots: int | None = _define_setting(None, make_range_parser(int, 1, 10**6), "training images per class")
    holdout: float = _define_setting(
        0.1, make_range_parser(float, 0, 0.4), "fraction of an unsplit dataset for each of val and test"
    )
    with_val: bool = _define_setting(False, parse_bool, "train on the validation images too")
    validation_only: bool = _define_setting(False, parse_bool, "never read the test data")
    val_every: int = _define_setting(
        _DEFAULT_VALIDATION_INTERVAL,
        make_range_parser(int, 1, 100_000),
        "validate every N epochs, and after the last",
    )
    tensorboard: bool = _define_setting(False, parse_bool, "also write the curves to OUTPUT/tensorboard")

    device: str = _define_setting("auto", str, "auto, cpu, cuda, cuda:1, mps")
    precision: str = _define_setting(
        "auto", ("auto", "float32", "bfloat16", "float16"), "precision of the training steps"
    )
    lean: str = _define_setting(
        "off", ("off", "memory", "int8"), "reduce the memory or time that the frozen backbone needs"
    )
    compile: bool = _define_setting(False, parse_bool, "compile the blocks with torch.compile for training")
    cuda_graph: bool = _define_setting(False, parse_bool, "capture the training step in a CUDA graph")
    workers: int | None = _define_setting(
        None, make_range_parser(int, 0, 256), "data loader processes (default: 0 on a CPU)"
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, parser = getattr(self, setting.name), setting.metadata["parser"]
            if value is None and setting.default is None:
                continue
            try:
                if callable(parser):
                    setattr(self, setting.name, parser(value))
                elif value not in parser:
                    raise ValueError(f"choose from {', '.join(parser)}")
            except (TypeError, ValueError) as error:
                raise ValueError(f"cannot use {setting.name}={value!r}: {error}") from None
        self._validate_combinations()

    def _validate_combinations(self) -> None:
        for name in ("validation_only", "keep_best"):
            if self.with_val and getattr(self, name):
                raise ValueError(f"with_val leaves no validation split for {name}. Pass only one of them.")
        if self.keep_best and self.val_every not in (1, _DEFAULT_VALIDATION_INTERVAL):
            raise ValueError(f"keep_best validates after every epoch. Omit val_every={self.val_every}.")
        for name in ("balance", "label_smoothing", "shots"):
            if self.task == "regression" and getattr(self, name):
                raise ValueError(f"{name} needs classes, which task='regression' does not have. Omit it.")
        if self.label_separator and self.task != "multi-label":
            raise ValueError(
                "label_separator needs task='multi-label'. Pass that task, or omit the separator."
            )

    def resolve_defaults(self, protocol: str) -> Settings:
        """A copy with the recipe's value for each unset field. `protocol` applies if that field is unset."""
        protocol = self.protocol or protocol
        adapter = self.adapter or get_default_adapter(self.recipe, self.options)
        defaults = get_recipe_defaults(self.recipe, adapter, protocol, self.optimizer)
        if self.task in ("multi-label", "regression"):
            defaults["label_smoothing"] = 0.0
        changes = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        changes |= {"adapter": adapter, "protocol": protocol, "options": defaults["options"] | self.options}
        resolved = replace(self, **changes)
        if resolved.optimizer == "muon":
            resolved.head_lr = self.head_lr or get_default_head_lr(adapter, resolved.lr)
        elif self.head_lr:
            raise ValueError(f"head_lr={self.head_lr} needs optimizer='muon'. Pass that, or omit head_lr.")
        return resolved

    def apply_changes(self, changes: Mapping[str, object]) -> Settings:
        """A copy with `changes`. A key that is not a field sets an option of the adapter."""
        values = asdict(self)
        option_changes = {key: value for key, value in changes.items() if key not in values}
        values |= {key: value for key, value in changes.items() if key in values}
        values["options"] = values["options"] | option_changes
        return Settings(**values)
