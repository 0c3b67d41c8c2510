import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import timm
import torch
from models import create_random_model, create_vit
from PIL import Image
from safetensors.torch import save_file

from hyperpeft import cli, recipes
from hyperpeft.recipes.benchmarking import runner
from hyperpeft.recipes.benchmarking.results import VTAB_GROUP_BY_TASK
from hyperpeft.recipes.defaults import METHOD_OPTIONS
from hyperpeft.recipes.training import models
from hyperpeft.recipes.training.trainer import Trainer

PROTOCOLS_PAGE = (
    (Path(__file__).parents[3] / "docs/protocols.md").read_text(encoding="utf-8").replace("\\\n", "")
)
DOCUMENTED_COMMANDS = re.findall(r"^hyperpeft (benchmark .*)", PROTOCOLS_PAGE, re.MULTILINE)


@pytest.fixture
def mock_training(monkeypatch):
    """Replace `train` by a function (task, settings) -> (val, test accuracy). Returns the list of calls."""

    def install_mock(get_accuracies):
        def train(data, output, **settings):
            calls.append(settings | {"task": data.name})
            val, test = get_accuracies(data.name, settings)
            return {"val_accuracy": val, "test_accuracy": test, "train_seconds": 1, "trainable_parameters": 1}

        calls = []
        monkeypatch.setattr(runner, "train", train)
        monkeypatch.setattr(runner, "write_report", lambda *arguments, **keywords: None)
        return calls

    return install_mock


def test_vtab_tunes_on_validation_retrains_and_resumes(data, tiny, tmp_path, monkeypatch):
    runs, max_run_count, initialize_trainer = [], 3, Trainer.__init__

    def record_run(trainer, model, images, class_count, settings):
        if len(runs) == max_run_count:
            raise KeyboardInterrupt
        runs.append((settings.lr, settings.seed, len(images), settings.validation_only))
        initialize_trainer(trainer, model, images, class_count, settings)

    monkeypatch.setattr(Trainer, "__init__", record_run)
    arguments = tiny | {"recipe": "paper", "tune": {"lr": [1e-9, 1e-2]}, "tune_seeds": [7]}
    with pytest.raises(KeyboardInterrupt):
        recipes.benchmark(data.parent, tmp_path, **arguments)
    max_run_count = None
    results = recipes.benchmark(data.parent, tmp_path, **arguments)
    assert runs[:2] == [(1e-9, 7, 18, True), (1e-2, 7, 18, True)]
    assert runs[2:] == [(1e-2, seed, 24, False) for seed in range(3)]
    assert json.loads((tmp_path / "results.json").read_text()) == results
    table = (tmp_path / "results.md").read_text(encoding="utf-8")
    assert "partial: 1 of the protocol's 19 tasks" in table
    assert f"| hyper | {results['rows'][0]['scores']['cifar']['mean']:.1f} ± " in table
    assert Image.open(tmp_path / "results.png").format == "PNG"
    with pytest.raises(FileExistsError, match="another benchmark"):
        recipes.benchmark(data.parent, tmp_path, **arguments, seeds=[1])
    recipes.benchmark(data.parent, tmp_path, **arguments, seeds=[1], overwrite=True)
    assert len(runs) == 5


@pytest.mark.parametrize("change", ["data", "weights", "checkpoint"])
def test_overwrite_replaces_a_run_that_cannot_be_reused(dataset, tiny, tmp_path, change):
    root, output_directory = dataset(), tmp_path / "out"
    checkpoint = shutil.copy(tiny["checkpoint"], tmp_path)
    arguments = tiny | {"checkpoint": checkpoint, "seeds": [0]}

    def run_benchmark(**changes):
        results = recipes.benchmark(root, output_directory, **arguments, **changes)
        return results["rows"][0]["tasks"][root.name]["runs"][0]

    first_run = run_benchmark()
    if change == "data":
        Image.new("RGB", (24, 20), "red").save(root / "images/red/train0.png")
    elif change == "weights":
        save_file(create_random_model("test_vit").state_dict(), checkpoint)
    else:
        (output_directory / first_run["folder"] / "resume.pt").write_text("damaged")
    with pytest.raises(FileExistsError, match="--overwrite"):
        run_benchmark()
    second_run = run_benchmark(overwrite=True)
    assert second_run["train_seconds"] != first_run["train_seconds"]
    assert run_benchmark() == run_benchmark(overwrite=True) == second_run


def test_validating_the_plan_preserves_the_random_state(data, tiny, tmp_path, mock_training):
    mock_training(lambda task, settings: (1, 1))
    state = torch.get_rng_state()
    recipes.benchmark(data, tmp_path, **tiny)
    assert torch.get_rng_state().equal(state)


def test_run_directory_ignores_options_at_their_defaults(data, tiny, tmp_path, mock_training):
    mock_training(lambda task, settings: (1, 1))
    rows = [{}, {"dropout": 0.0}, {"bias": True}, {"dropout": 0.1}]
    results = recipes.benchmark(data, tmp_path, **tiny, adapter="arc", seeds=[0], rows=rows[:2])["rows"]
    results += recipes.benchmark(data, tmp_path, **tiny, adapter="arc", seeds=[0], rows=rows[2:])["rows"]
    *same, other = (row["tasks"]["cifar"]["runs"][0]["folder"] for row in results)
    assert len(set(same)) == 1
    assert other not in same


def test_table_is_not_replaced_after_a_change_of_the_recipe(data, tiny, tmp_path, monkeypatch):
    recipes.benchmark(data, tmp_path, **tiny, seeds=[0])
    monkeypatch.setitem(METHOD_OPTIONS, "arc", {"rank": 2})
    with pytest.raises(FileExistsError, match="another benchmark"):
        recipes.benchmark(data, tmp_path, **tiny, seeds=[0])


def test_tuning_ignores_test_accuracy(data, tiny, tmp_path, mock_training):
    mock_training(lambda task, settings: {4: (60, 10), 8: (50, 99)}[settings["options"]["rank"]])
    row = recipes.benchmark(data, tmp_path, **tiny, tune={"rank": [8, 4]})["rows"][0]
    assert (row["tasks"]["cifar"]["chosen"], row["scores"]["Mean"]["mean"]) == ({"rank": 4}, 10)


def test_mean_of_all_19_tasks_is_the_mean_of_the_groups(data, tiny, tmp_path, mock_training):
    for task in VTAB_GROUP_BY_TASK:
        (tmp_path / task).symlink_to(data)
    accuracy_by_group = {"Natural": 80, "Specialized": 90, "Structured": 40}
    mock_training(
        lambda task, settings: (None, accuracy_by_group[VTAB_GROUP_BY_TASK[task]] + settings["seed"] - 1)
    )
    results = recipes.benchmark(tmp_path, tmp_path / "out", **tiny)
    scores = results["rows"][0]["scores"]
    assert {group: scores[group]["mean"] for group in accuracy_by_group} == accuracy_by_group
    assert (scores["Mean"], results["coverage"]) == ({"mean": 70, "std": 1}, "all 19 tasks")


def test_few_shot_lists_run_one_to_sixteen_shots(dataset, tiny, tmp_path):
    results = recipes.benchmark(dataset("noah", "pets"), tmp_path / "out", **tiny | {"epochs": 1}, seeds=[0])
    assert results["coverage"] == "partial: 1 of the protocol's 5 tasks"
    run_directories = [
        tmp_path / "out" / row["tasks"]["pets"]["runs"][0]["folder"] for row in results["rows"]
    ]
    runs = [json.loads((directory / "result.json").read_text()) for directory in run_directories]
    assert [run["settings"]["shots"] for run in runs] == [1, 2, 4, 8, 16]
    assert [run["images"]["train"] for run in runs] == [3, 6, 12, 18, 18]
    assert (runs[0]["settings"]["augment"], runs[0]["preprocessing"]["crop_pct"]) == ("randaugment", 0.875)


def test_diverged_row_has_no_mean_and_other_rows_continue(dataset, tiny, tmp_path):
    root = dataset(name="a|b$^$<i>")
    rows = recipes.benchmark(root, tmp_path / "out", **tiny, seeds=[0], sweep={"lr": [1e12, 1e-2]})["rows"]
    assert ["Mean" in row["scores"] for row in rows] == [False, True]
    table = (tmp_path / "out/results.md").read_text(encoding="utf-8")
    assert "| diverged |" in table
    assert r"| a\|b\$^\$\<i\> |" in table


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sweep": {"hyperedge": [4]}}, "no option 'hyperedge'"),
        ({"sweep": {"placement": ["pre", "before"]}}, "placement='before'"),
        ({"sweep": {"lr": [0.1]}, "tune": {"lr": [0.1]}}, r"cannot vary \['lr'\]"),
        ({"sweep": {"rank": 4}}, "Pass a list"),
        ({"task": "regression"}, "cannot run task='regression'"),
        ({"seeds": [0, 0]}, "distinct seeds"),
        ({"tasks": ["cifar", "missing"]}, "missing does not exist"),
    ],
)
def test_invalid_plan_fails_before_any_run(data, tiny, tmp_path, mock_training, arguments, message):
    calls = mock_training(lambda task, settings: (1, 1))
    with pytest.raises((FileNotFoundError, TypeError, ValueError), match=message):
        recipes.benchmark(data.parent, tmp_path, **tiny, **arguments)
    assert not calls


@pytest.mark.filterwarnings("ignore:merge_arc will not")
@pytest.mark.parametrize("line", DOCUMENTED_COMMANDS, ids=lambda line: re.search(r"--output (\S+)", line)[1])
def test_each_documented_command_builds_its_distinct_rows(
    dataset, tmp_path, mock_training, monkeypatch, line
):
    def create_small_backbone(settings, num_classes):
        assert timm.get_pretrained_cfg(settings.model).has_weights
        return create_vit(depth=12, img_size=224, patch_size=56)

    monkeypatch.setattr(models, "create_backbone", create_small_backbone)
    monkeypatch.chdir(tmp_path)
    calls = mock_training(lambda task, settings: (1, 1))
    arguments = vars(cli.build_parser().parse_args(shlex.split(line)))
    layout = {"vtab-1k": "vtab", "few-shot": "noah", "fgvc": "vpt"}[arguments["data"]]
    dataset(layout, f"{arguments['data']}/caltech101")
    rows = getattr(recipes, arguments.pop("command"))(**arguments)["rows"]
    assert len({str(call) for call in calls if not call["validation_only"]}) == 3 * len(rows)
