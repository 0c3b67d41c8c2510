"""The schema of results.json, and the scores that aggregate its runs."""

from statistics import mean, stdev
from typing import Any, Literal, NotRequired, TypedDict

type Overrides = dict[str, Any]  # Values of settings and adapter options, by name.

VTAB_GROUPS = {
    "Natural": "cifar caltech101 dtd oxford_flowers102 oxford_iiit_pet svhn sun397",
    "Specialized": "patch_camelyon eurosat resisc45 diabetic_retinopathy",
    "Structured": "clevr_count clevr_dist dmlab kitti dsprites_loc dsprites_ori smallnorb_azi smallnorb_ele",
}
VTAB_GROUP_BY_TASK = {task: group for group, tasks in VTAB_GROUPS.items() for task in tasks.split()}
# These datasets have no standard directory names, so each is recognized by a substring.
FINE_GRAINED_KEYWORDS = {
    "fewshot": ("aircraft", "pet", "food", "car", "flower"),
    "fgvc": ("cub", "nabird", "flower", "dog", "car"),
}


class Plan(TypedDict):
    """The identity of a benchmark. A table is continued only by an equal plan."""

    settings: Overrides
    tasks: list[str]
    rows: list[Overrides]
    tune: dict[str, list[object]]
    seeds: list[int]
    resolved: list[Overrides]  # Each row with the recipe's defaults, which may change between releases.
    tune_seeds: list[int]


class Run(TypedDict):
    """A diverged run has None for each measurement."""

    seed: int
    folder: str
    test_accuracy: float | None
    val_accuracy: float | None
    train_seconds: float | None
    trainable_parameters: int | None
    overlap: dict[str, int] | None  # By split, the number of duplicate images that were not scored.
    diverged: bool


class Trial(TypedDict):
    """One tuning candidate, with its mean validation accuracy."""

    values: Overrides
    val_accuracy: float | None
    runs: list[Run]


class Cell(TypedDict):
    """One row on one task."""

    chosen: Overrides
    trials: list[Trial]
    runs: list[Run]


class Score(TypedDict):
    mean: float
    std: float | None


class Row(TypedDict):
    name: str
    values: Overrides
    tasks: dict[str, Cell]
    scores: NotRequired[dict[str, Score]]


class Results(TypedDict):
    format: int
    plan: Plan
    rows: list[Row]
    coverage: str


def format_overrides(overrides: Overrides) -> str:
    return " ".join(f"{key}={value}" for key, value in overrides.items())


def get_metric_name(plan: Plan) -> Literal["val_accuracy", "test_accuracy"]:
    return "val_accuracy" if plan["settings"]["validation_only"] else "test_accuracy"


def get_task_groups(plan: Plan) -> dict[str, list[str]]:
    """The plan's tasks by VTAB-1k group. Empty if any task is not one of VTAB-1k's."""
    if plan["settings"]["protocol"] != "vtab" or not set(plan["tasks"]) <= set(VTAB_GROUP_BY_TASK):
        return {}
    tasks_by_group: dict[str, list[str]] = {group: [] for group in VTAB_GROUPS}
    for task in plan["tasks"]:
        tasks_by_group[VTAB_GROUP_BY_TASK[task]].append(task)
    return {group: tasks for group, tasks in tasks_by_group.items() if tasks}


def compute_scores(row: Row, plan: Plan) -> dict[str, Score]:
    """The mean and the sample standard deviation over seeds, for each task, each group and "Mean".

    An aggregate is omitted if one of its tasks has diverged or is unfinished.
    """
    accuracies_by_column: dict[str, list[float]] = {}
    for task, cell in row["tasks"].items():
        accuracies = [run[get_metric_name(plan)] for run in cell["runs"]]
        if None not in accuracies:
            accuracies_by_column[task] = [accuracy for accuracy in accuracies if accuracy is not None]
    groups = get_task_groups(plan)
    aggregates = groups | {"Mean": list(groups) or plan["tasks"]}
    for column, members in aggregates.items():
        if all(member in accuracies_by_column for member in members):
            accuracies_by_seed = zip(*(accuracies_by_column[member] for member in members), strict=True)
            accuracies_by_column[column] = [mean(values) for values in accuracies_by_seed]
    return {
        column: Score(mean=mean(values), std=stdev(values) if len(values) > 1 else None)
        for column, values in accuracies_by_column.items()
    }


def describe_coverage(rows: list[Row], plan: Plan) -> str:
    """Whether the table is finished, and how many of the protocol's tasks it has."""
    protocol, tasks = plan["settings"]["protocol"], plan["tasks"]
    if any(len(row["tasks"]) < len(tasks) for row in rows):
        return "partial: unfinished"
    if protocol == "vtab":
        is_present = [task in tasks for task in VTAB_GROUP_BY_TASK]
    else:
        keywords = FINE_GRAINED_KEYWORDS[protocol]
        is_present = [any(keyword in task.lower() for task in tasks) for keyword in keywords]
    if all(is_present):
        return f"all {len(is_present)} tasks"
    return f"partial: {sum(is_present)} of the protocol's {len(is_present)} tasks"


def format_title(results: Results) -> str:
    plan = results["plan"]
    metric = get_metric_name(plan).replace("_", " ")
    return f"{plan['settings']['protocol']}: {metric} ({results['coverage']})"
