"""Small datasets in each layout, in which color gives the class, and a tiny backbone on disk."""

import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from hyperpeft import recipes
from hyperpeft.recipes.commands import train as train_command

COLORS = {"blue": (30, 30, 200), "green": (30, 200, 30), "red": (200, 30, 30)}
IMAGES_PER_CLASS = {"train": 6, "val": 2, "test": 3}


def write_dataset(root, layout):
    """The same images in the same order, whatever the layout."""
    generator, rows = np.random.default_rng(0), {split: [] for split in IMAGES_PER_CLASS}
    for split, count in IMAGES_PER_CLASS.items():
        for label, (name, color) in enumerate(COLORS.items()):
            for index in range(count):
                file = f"{name}/{split}{index}.png"
                path = root / {"splits": split, "flat": ""}.get(layout, "images") / file
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray((color + generator.integers(-30, 30, (20, 24, 3))).astype(np.uint8)).save(
                    path
                )
                rows[split].append((file, label))

    def write_list(name, pairs, prefix=""):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text("".join(f"{prefix}{file} {label}\n" for file, label in pairs))

    if layout == "vtab":
        for name, split in {"train800": "train", "val200": "val", "test": "test"}.items():
            write_list(f"{name}.txt", rows[split], "images/")
        write_list("train800val200.txt", rows["train"] + rows["val"], "images/")
        (root / "classes.txt").write_text("\n".join(COLORS))
    for split, pairs in rows.items():
        if layout == "noah":
            write_list(f"annotations/{split}_meta.list", pairs)
        if layout == "vpt":
            ids = {file: (2, 10, 30)[label] for file, label in pairs}
            (root / f"{split}.json").write_text(json.dumps(ids, indent=1))
    return root


@pytest.fixture(autouse=True)
def skip_curves_picture(monkeypatch):
    """Drawing takes as long as a tiny run. tests/recipes/reporting restores it."""
    monkeypatch.setattr(train_command, "save_curves", lambda *arguments: None)


@pytest.fixture
def dataset(tmp_path):
    return lambda layout="vtab", name=None: write_dataset(tmp_path / (name or layout), layout)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A VTAB-1k dataset that all tests share. Do not modify it."""
    return write_dataset(tmp_path_factory.mktemp("data") / "cifar", "vtab")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The settings of a run that takes a fraction of a second."""
    torch.manual_seed(0)
    checkpoint = tmp_path_factory.mktemp("backbone") / "vit.safetensors"
    save_file(timm.create_model("test_vit").state_dict(), checkpoint)
    run = {"img_size": 32, "epochs": 2, "batch_size": 8, "device": "cpu", "precision": "float32"}
    return {"model": "test_vit", "checkpoint": str(checkpoint)} | run


@pytest.fixture(scope="session")
def flags():
    """Settings as command-line arguments."""
    return lambda settings: [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]


@pytest.fixture(scope="session")
def trained(tmp_path_factory, data, tiny):
    """The directory of a finished run with the given adapter."""
    root = tmp_path_factory.mktemp("runs")

    def run(adapter="hyper"):
        head_lr = None if adapter in ("none", "full") else 1e-2  # The default is too low for 12 steps.
        changes = {"adapter": adapter, "epochs": 4, "lr": 1e-2, "head_lr": head_lr}
        recipes.train(data, root / adapter, **tiny | changes)
        return root / adapter

    return run


@pytest.fixture(scope="session")
def tables(tmp_path_factory):
    """For each task, a table over one directory of 56 images with any subset of the channels switched on."""
    root, generator = tmp_path_factory.mktemp("tables"), np.random.default_rng(0)
    (root / "images").mkdir()
    lines = {
        "single-label": ["id,color,split"],
        "multi-label": ["id,tags,split"],
        "regression": ["id,level,offset,split"],
    }
    for index in range(56):
        is_on = np.array([index >> bit & 1 for bit in range(3)])
        split = {5: "val", 6: "test"}.get(index // 8, "train")
        pixels = (40 + 160 * is_on + generator.integers(-30, 30, (16, 16, 3))).astype(np.uint8)
        Image.fromarray(pixels).save(root / "images" / f"{index:03}.png")
        tags = ";".join(np.array(["red", "green", "blue"])[is_on == 1])
        cells = ["red" if is_on[0] else "other", tags, f"{5000 + 100 * is_on[0]},{-0.01 * is_on[1]}"]
        for task, cell in zip(lines, cells, strict=True):
            lines[task].append(f"{index:03},{cell},{split}")
    for task, task_lines in lines.items():
        (root / f"{task}.csv").write_text("\n".join(task_lines))
    return {task: root / f"{task}.csv" for task in lines}


@pytest.fixture(scope="session")
def task_settings(tiny):
    def get_settings(task):
        columns = {"label_column": ["level", "offset"]} if task == "regression" else {}
        return tiny | columns | {"task": task, "adapter": "arc", "blocks": [-1], "epochs": 6, "lr": 1e-2}

    return get_settings


@pytest.fixture(scope="session")
def task_run(tmp_path_factory, tables, task_settings):
    """The directory of a finished run on the table of a task. Do not modify it."""
    root = tmp_path_factory.mktemp("task-runs")

    def run(task):
        if not (root / task).exists():
            recipes.train(tables[task], root / task, **task_settings(task))
        return root / task

    return run


@pytest.fixture(scope="session")
def outcome():
    """The weights, curves and test metrics of a run, without its timings."""

    def read(directory):
        result = json.loads((directory / "result.json").read_text())
        tensors = load_file(directory / "adapter.safetensors")
        return {
            "weights": torch.cat([tensors[key].flatten() for key in sorted(tensors)]).numpy().tobytes(),
            "curves": [point | {"seconds": 0} for point in result["curves"]],
            "test": (result["test_accuracy"], result["test_loss"]),
        }

    return read
