import json
import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from recipes.helpers import (
    read_files,
    train_until_interrupted,
    write_16_bit_png,
)
from timm.models._hub import save_for_hf
from torch import nn

import hyperpeft
from hyperpeft import recipes
from hyperpeft.recipes import Settings
from hyperpeft.recipes.commands import train as train_command

STOCHASTIC_SETTINGS = {"dropout": 0.2, "drop_path": 0.2, "augment": "randaugment"}
KILLED_RUN_SCRIPT = """
import os, signal, sys
from hyperpeft.cli import main
from hyperpeft.recipes.training.trainer import Trainer

def step(*arguments, remaining=iter(range(4)), step=Trainer.train_step):
    if next(remaining, None) is None:
        os.kill(os.getpid(), signal.SIGKILL)
    return step(*arguments)

Trainer.train_step = step
main(sys.argv[1:])
"""


@pytest.mark.parametrize("adapter", ["hyper", "arc", "token", "none"])
def test_each_adapter_learns_and_its_run_is_recorded(trained, adapter):
    directory = trained(adapter)
    result = json.loads((directory / "result.json").read_text())
    assert result["test_accuracy"] == 100
    assert [point["epoch"] for point in result["curves"]] == [1, 2, 3, 4]
    assert result["curves"][-1]["train_loss"] < result["curves"][0]["train_loss"] / 2
    assert result["settings"].keys() == vars(Settings()).keys()
    info = hyperpeft.adapter_info(directory / "adapter.safetensors")
    assert (info["adapter"], info["metadata"]["classes"]) == (adapter, ["blue", "green", "red"])
    assert info["metadata"]["preprocessing"]["img_size"] == [32, 32]
    assert not (directory / "resume.pt").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a script with workers needs a main guard")
def test_workers_do_not_rerun_the_callers_script(data, tiny, tmp_path):
    settings = tiny | {"augment": "crop", "workers": 1}
    call = f"recipes.train({str(data)!r}, 'run', **{settings!r})"
    (tmp_path / "script.py").write_text(f"from hyperpeft import recipes\nprint('started')\n{call}\n")
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True) == "started\n"


def test_seed_determines_the_result_for_any_worker_count(data, tiny, tmp_path, outcome):
    for name, changes in {"a": {}, "b": {"workers": 1}, "c": {"seed": 1}}.items():
        recipes.train(data, tmp_path / name, **tiny | STOCHASTIC_SETTINGS | changes)
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")
    assert outcome(tmp_path / "a")["weights"] != outcome(tmp_path / "c")["weights"]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGKILL")
def test_killed_run_resumes_to_the_same_result(data, tiny, flags, tmp_path, outcome, capsys):
    settings = tiny | STOCHASTIC_SETTINGS | {"epochs": 3}
    command = [
        sys.executable,
        "-c",
        KILLED_RUN_SCRIPT,
        "train",
        data,
        "--output",
        tmp_path / "killed",
        *flags(settings),
    ]
    killed = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, timeout=120)
    assert killed.returncode == -signal.SIGKILL
    recipes.train(data, tmp_path / "killed", **settings)
    assert "from epoch 2" in capsys.readouterr().err
    recipes.train(data, tmp_path / "uninterrupted", **settings)
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "uninterrupted")


def test_resuming_restores_the_batch_norm_of_a_head(data, tiny, tmp_path, outcome, monkeypatch):
    def build(*arguments, build=train_command.build_model):
        model = build(*arguments)
        model.head = nn.Sequential(nn.BatchNorm1d(model.num_features), model.head)
        return model

    monkeypatch.setattr(train_command, "build_model", build)
    train_until_interrupted(data, tmp_path / "stopped", **tiny)
    for name in ("stopped", "uninterrupted"):
        recipes.train(data, tmp_path / name, **tiny)
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "uninterrupted")


def test_non_finite_loss_stops_the_run(data, tiny, tmp_path):
    with pytest.raises(FloatingPointError, match=r"diverged in epoch \d.*--lr"):
        recipes.train(data, tmp_path, **tiny, lr=1e12)
    assert not {"adapter.safetensors", "result.json"} & read_files(tmp_path).keys()


def test_validation_only_never_opens_the_test_data(dataset, tiny, tmp_path):
    root = dataset()
    (root / "test.txt").write_bytes(b"\xff not a list")
    result = recipes.train(root, tmp_path / "run", **tiny, validation_only=True)
    assert (result["test_accuracy"], result["images"]) == (None, {"train": 18, "val": 6})


def test_callers_random_state_is_preserved(data, tiny, tmp_path):
    def draw_after(function):
        random.seed(1)
        np.random.seed(2)
        torch.manual_seed(3)
        function()
        return random.random(), np.random.rand(), torch.rand(()).item()

    settings, expected = tiny | STOCHASTIC_SETTINGS, draw_after(lambda: None)
    assert draw_after(lambda: train_until_interrupted(data, tmp_path, **settings)) == expected
    assert draw_after(lambda: recipes.train(data, tmp_path, **settings)) == expected
    assert draw_after(lambda: recipes.evaluate(tmp_path, data)) == expected


def test_overlap_is_reported_and_not_scored(dataset, tiny, tmp_path):
    root = dataset()
    expected = recipes.train(root, tmp_path / "disjoint", **tiny)
    with (root / "test.txt").open("a") as file:
        file.write("images/red/train0.png 2\nimages/red/val0.png 2\n")
    recipes.train(root, tmp_path / "overlapping", **tiny)
    result = json.loads((tmp_path / "overlapping/result.json").read_text())
    assert result["overlap"] == {"val": 0, "test": 2}
    assert (result["images"], result["test_loss"]) == (expected["images"], expected["test_loss"])


def test_8_bit_values_in_16_bit_files_train_and_predict_like_8_bit_files(dataset, tiny, tmp_path, outcome):
    narrow, wide = dataset(name="narrow"), dataset(name="wide")
    for path in wide.rglob("*.png"):
        write_16_bit_png(path, np.asarray(Image.open(path)))
    recipes.train(narrow, tmp_path / "narrow-run", **tiny)
    train_until_interrupted(wide, tmp_path / "wide-run", **tiny)
    result = recipes.train(wide, tmp_path / "wide-run", **tiny)
    assert result["preprocessing"]["intensity_range"] == [0, 255]
    assert outcome(tmp_path / "wide-run") == outcome(tmp_path / "narrow-run")
    assert recipes.evaluate(tmp_path / "wide-run", wide) == recipes.evaluate(tmp_path / "narrow-run", narrow)
    (expected,) = recipes.predict(tmp_path / "narrow-run", narrow / "images/red/val0.png")
    (actual,) = recipes.predict(tmp_path / "wide-run", wide / "images/red/val0.png")
    assert actual["probabilities"] == expected["probabilities"]
    with pytest.raises(ValueError, match="trained on 8-bit images"):
        recipes.predict(tmp_path / "narrow-run", wide / "images/red/val0.png")


def test_one_channel_backbone_works_in_every_command(data, tiny, tmp_path):
    model_args = {"in_chans": 1}
    save_for_hf(
        timm.create_model("test_vit", **model_args),
        tmp_path / "model",
        model_args=model_args,
        safe_serialization=True,
    )
    settings = tiny | {"model": f"local-dir:{tmp_path / 'model'}", "checkpoint": None}
    result = recipes.train(data, tmp_path / "run", **settings)
    assert len(result["preprocessing"]["mean"]) == 1
    assert recipes.evaluate(tmp_path / "run", data)["loss"] == pytest.approx(result["test_loss"], rel=1e-4)
    figures = recipes.explain(tmp_path / "run", data / "images/red/val0.png", tmp_path / "figures")
    assert {Image.open(path).format for path in figures} == {"PNG"}
