"""Run the VTAB-1k, few-shot and FGVC protocols: tune on validation data, then test once for each seed."""

import hashlib
import itertools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import mean
from typing import Any

from ..commands.train import train
from ..defaults import get_default_adapter
from ..dependencies import require_packages
from ..files import PathLike, read_json
from ..settings import Settings
from ..training.devices import resolve_device
from ..training.distributed import get_process_rank, log_on_main_process
from ..training.run_identity import canonicalize_settings
from .planning import Grid, create_plan, detect_common_protocol, expand_grid, find_tasks, validate_plan
from .report import REPORT_FILENAMES, write_report
from .results import (
    Cell,
    Overrides,
    Plan,
    Results,
    Row,
    Run,
    Trial,
    compute_scores,
    describe_coverage,
    format_overrides,
)


def benchmark(
    data: PathLike,
    output: PathLike,
    *,
    tasks: Sequence[str] | None = None,
    seeds: Sequence[int] = (0, 1, 2),
    rows: Sequence[Mapping[str, object]] = ({},),
    sweep: Grid | None = None,
    tune: Grid | None = None,
    tune_seeds: Sequence[int] | None = None,
    overwrite: bool = False,
    **settings: object,
) -> Results:
    """Run a protocol on the task directories in `data`; write results.md, .png and .json to `output`.

    The table has a row for each of `rows` with each combination in `sweep`. For each row and task, the
    combination in `tune` with the best validation accuracy is chosen. All three take the fields of
    `Settings` and the adapter's options.

    Finished runs are reused. `overwrite` replaces the table of another benchmark, and any run whose data,
    backbone weights or device have changed.
    """
    require_packages("matplotlib")
    if "seed" in settings:
        raise ValueError("benchmark takes seeds, a list of distinct seeds, instead of seed")
    base, output_directory = Settings().apply_changes(settings), Path(output)
    device = resolve_device(base.device)
    task_directories = find_tasks(Path(os.path.abspath(data)), tasks)
    base.protocol = base.protocol or detect_common_protocol(task_directories)
    if base.protocol == "vtab" and not base.validation_only:
        base.with_val = True
    if base.adapter is None:  # One for all rows, so that they differ only in what they name.
        varied_names = itertools.chain(*rows, sweep or {}, tune or {})
        base.adapter = get_default_adapter(base.recipe, [*base.options, *varied_names])
    plan = create_plan(
        base,
        list(task_directories),
        rows=rows,
        sweep=sweep or {},
        tune=tune or {},
        seeds=seeds,
        tune_seeds=tune_seeds or seeds,
    )
    has_report = any((output_directory / name).exists() for name in REPORT_FILENAMES)
    if has_report and not overwrite and read_json(output_directory / "results.json").get("plan") != plan:
        raise FileExistsError(
            f"{output_directory} contains the table of another benchmark. Choose another --output, or pass "
            "--overwrite to replace the table; finished runs are reused."
        )
    validate_plan(plan, base, task_directories, device)

    table_rows = [
        Row(name=format_overrides(overrides) or base.adapter, values=overrides, tasks={})
        for overrides in plan["rows"]
    ]
    results = Results(format=1, plan=plan, rows=table_rows, coverage=describe_coverage(table_rows, plan))
    for (task_name, task_directory), row in itertools.product(task_directories.items(), table_rows):
        runner = _TaskRunner(task_directory, output_directory, plan, overwrite)
        row["tasks"][task_name] = runner.run_cell(base.apply_changes(row["values"]))
        row["scores"] = compute_scores(row, plan)
        results["coverage"] = describe_coverage(table_rows, plan)
        if get_process_rank() == 0:
            is_finished = len(table_rows[-1]["tasks"]) == len(task_directories)
            write_report(results, output_directory, with_plot=is_finished)
    return results


@dataclass
class _TaskRunner:
    """Trains the runs of a plan on one task."""

    task_directory: Path
    output_directory: Path
    plan: Plan
    overwrite: bool

    def run_cell(self, settings: Settings) -> Cell:
        """Select the tuning candidate with the best validation accuracy, then run it with every seed."""
        candidates = expand_grid(self.plan["tune"])
        trials = [self._run_trial(settings, values) for values in candidates] if len(candidates) > 1 else []
        chosen = candidates[0]
        if finished_trials := [trial for trial in trials if trial["val_accuracy"] is not None]:
            chosen = max(finished_trials, key=lambda trial: trial["val_accuracy"] or 0)["values"]
        runs = [
            self._run_seed(settings.apply_changes(chosen | {"seed": seed})) for seed in self.plan["seeds"]
        ]
        return Cell(chosen=chosen, trials=trials, runs=runs)

    def _run_trial(self, settings: Settings, candidate: Overrides) -> Trial:
        changes = candidate | {"validation_only": True, "with_val": False}
        runs = [
            self._run_seed(settings.apply_changes(changes | {"seed": seed}))
            for seed in self.plan["tune_seeds"]
        ]
        has_diverged = any(run["diverged"] for run in runs)
        accuracy = None if has_diverged else mean(run["val_accuracy"] or 0 for run in runs)
        return Trial(values=candidate, val_accuracy=accuracy, runs=runs)

    def _run_seed(self, settings: Settings) -> Run:
        """Train in a directory named after the settings, so that any benchmark can reuse the run."""
        values = asdict(settings.resolve_defaults(settings.protocol))
        settings_hash = hashlib.sha256(json.dumps(canonicalize_settings(values), sort_keys=True).encode())
        split = "val" if settings.validation_only else "test"
        run_name = f"{settings.adapter}-{split}-seed{settings.seed}-{settings_hash.hexdigest()[:10]}"
        relative_directory = Path("runs", self.task_directory.name, run_name)
        log_on_main_process(f"\n{self.output_directory / relative_directory}")
        try:
            result = self._train(self.output_directory / relative_directory, values)
        except FloatingPointError as error:  # Divergence is this setting's result. The other runs continue.
            log_on_main_process(str(error))
            result = {}
        return Run(
            seed=settings.seed,
            folder=relative_directory.as_posix(),
            test_accuracy=result.get("test_accuracy"),
            val_accuracy=result.get("val_accuracy"),
            train_seconds=result.get("train_seconds"),
            trainable_parameters=result.get("trainable_parameters"),
            overlap=result.get("overlap"),
            diverged=not result,
        )

    def _train(self, run_directory: Path, values: Overrides) -> Mapping[str, Any]:
        # `overwrite=True` would also repeat a finished run, so it is passed only after a conflict.
        try:
            return train(self.task_directory, run_directory, **values)
        except FileExistsError:
            if not self.overwrite:
                raise
        return train(self.task_directory, run_directory, overwrite=True, **values)
