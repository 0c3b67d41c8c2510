"""Expand the arguments of a benchmark into tasks, rows and tuning candidates, and validate them."""

import itertools
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from ..data import SPLIT_ALIASES, detect_list_protocol, list_subdirectories, load_training_splits
from ..random_state import preserve_random_state
from ..settings import Settings
from ..training.model_checks import validate_image_coverage
from ..training.models import build_model, resolve_preprocessing
from ..training.run_identity import canonicalize_settings, remove_inert_settings
from .results import Overrides, Plan

type Grid = Mapping[str, Sequence[object]]

FEW_SHOT_COUNTS = (1, 2, 4, 8, 16)
# The settings that determine the structure of the model.
_MODEL_FIELDS = (
    "model",
    "checkpoint",
    "img_size",
    "adapter",
    "placement",
    "sites",
    "blocks",
    "options",
    "lean",
)


def expand_grid(grid: Grid) -> list[Overrides]:
    """The Cartesian product of the grid's values."""
    for key, values in grid.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise ValueError(f"cannot vary {key} over {values!r}. Pass a list of values.")
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _is_task_directory(directory: Path) -> bool:
    if detect_list_protocol(directory):
        return True
    return any(
        SPLIT_ALIASES.get(child.name.lower()) == "train" and list_subdirectories(child)
        for child in list_subdirectories(directory)
    )


def find_tasks(root: Path, names: Sequence[str] | None) -> dict[str, Path]:
    """The datasets in `root`, or `root` itself if it is one. Unsplit datasets must be listed in `names`."""
    if names:
        return {Path(name).name: root / name for name in names}
    if _is_task_directory(root):
        return {root.name: root}
    tasks = {child.name: child for child in list_subdirectories(root) if _is_task_directory(child)}
    if not tasks:
        raise ValueError(
            f"{root} contains no dataset with lists or splits. Name unsplit datasets with --tasks."
        )
    return tasks


def detect_common_protocol(tasks: dict[str, Path]) -> str:
    protocols = {detect_list_protocol(task) or "vtab" for task in tasks.values()}
    if len(protocols) > 1:
        raise ValueError(f"the tasks belong to protocols {sorted(protocols)}. Choose one with --protocol.")
    return protocols.pop()


def create_plan(
    base: Settings,
    task_names: list[str],
    *,
    rows: Sequence[Mapping[str, object]],
    sweep: Grid,
    tune: Grid,
    seeds: Sequence[int],
    tune_seeds: Sequence[int],
) -> Plan:
    """The plan as results.json stores it, so that it can be compared with a stored one."""
    row_keys = {key for row in rows for key in row}
    key_counts = Counter([*row_keys, *sweep, *tune])
    invalid_keys = [
        key for key, count in key_counts.items() if count > 1 or key in ("seed", "validation_only")
    ]
    if invalid_keys:
        raise ValueError(
            f"cannot vary {sorted(invalid_keys)}: name a setting in only one of --row, --sweep and --tune. "
            "seed and validation_only cannot be varied there."
        )
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError(f"--seeds takes one or more distinct seeds, got {list(seeds)}")
    if base.protocol == "fewshot" and not base.shots and "shots" not in key_counts:
        sweep = {**sweep, "shots": FEW_SHOT_COUNTS}
    expand_grid(tune)  # Raises for an invalid grid.
    table_rows = [{**row, **swept_values} for row in rows for swept_values in expand_grid(sweep)]
    resolved_rows = [base.apply_changes(row).resolve_defaults(base.protocol) for row in table_rows]
    plan = Plan(
        settings=remove_inert_settings(asdict(base)),
        tasks=task_names,
        rows=table_rows,
        tune={key: list(values) for key, values in tune.items()},
        seeds=list(seeds),
        resolved=[canonicalize_settings(asdict(settings)) for settings in resolved_rows],
        tune_seeds=list(tune_seeds),
    )
    return json.loads(json.dumps(plan, default=list))


def validate_plan(plan: Plan, base: Settings, tasks: dict[str, Path], device: torch.device) -> None:
    """Build each distinct model and read each task, so that an error surfaces before the first run."""
    variants = [
        base.apply_changes(row | candidate) for row in plan["rows"] for candidate in expand_grid(plan["tune"])
    ]
    if other_tasks := {settings.task for settings in variants} - {None, "single-label"}:
        raise ValueError(f"benchmark compares top-1 accuracies, so it cannot run task={other_tasks.pop()!r}.")
    variants_by_model = {
        str([getattr(settings, name) for name in _MODEL_FIELDS]): settings for settings in variants
    }
    with preserve_random_state():
        for settings in variants_by_model.values():
            resolved = settings.resolve_defaults(settings.protocol)
            model = build_model(resolved, 2, device)
            validate_image_coverage(model, resolved, resolve_preprocessing(model, resolved).input_shape)

    variants_by_shots = {settings.shots: settings for settings in variants}
    for task in tasks.values():
        has_list_per_seed = detect_list_protocol(task) == "fewshot"
        seeds = plan["seeds"] if has_list_per_seed else plan["seeds"][:1]
        for settings, seed in itertools.product(variants_by_shots.values(), seeds):
            splits = load_training_splits(task, settings.apply_changes({"seed": seed})).splits
            if "test" not in splits and not settings.validation_only:
                raise ValueError(f"{task} has no test split. Add one, or pass --validation-only.")
