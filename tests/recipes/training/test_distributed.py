"""Training under torchrun, with two processes on the CPU."""

import json
import subprocess
import sys

import numpy as np
import pytest
from backbone_sources import save_backbone
from variants import VARIANTS

from hyperpeft import recipes


def train_with_two_processes(data, output_directory, flags):
    """Return the JSON that the command prints, which must come from one process only."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = ["--nproc-per-node=2", "-m", "hyperpeft", "train", data, "--output", output_directory, *flags]
    process = subprocess.run([*launcher, *command], capture_output=True, text=True, timeout=180)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_two_processes_match_one(data, tiny, flags, tmp_path, outcome):
    # The last batch has one image. Each process would draw its own noise.
    settings = tiny | {"batch_size": 17, "augment": "crop", "noise": 0, "consistency": 1, "epochs": 3}
    printed = train_with_two_processes(data, tmp_path / "two", flags(settings))
    result = recipes.train(data, tmp_path / "one", **settings)
    assert printed["test_accuracy"] == result["test_accuracy"]
    stored = json.loads((tmp_path / "two/result.json").read_text())
    assert (stored["processes"], stored["test_per_class"]) == (2, result["test_per_class"])
    expected, actual = outcome(tmp_path / "one"), outcome(tmp_path / "two")
    assert actual["test"] == pytest.approx(expected["test"], rel=1e-4)
    assert actual["curves"] == [pytest.approx(point, rel=1e-4) for point in expected["curves"]]
    expected_weights, actual_weights = (
        np.frombuffer(run["weights"], np.float32) for run in (expected, actual)
    )
    assert np.linalg.norm(actual_weights - expected_weights) < 1e-3 * np.linalg.norm(expected_weights)


def test_reported_losses_are_those_of_the_saved_batch_norm_statistics(data, tiny, flags, tmp_path):
    save_backbone(tmp_path / "backbone", VARIANTS["xcit"].name, VARIANTS["xcit"].kwargs)
    settings = tiny | {"model": f"local-dir:{tmp_path / 'backbone'}", "adapter": "full", "lr": 1e-2}
    del settings["checkpoint"]
    train_with_two_processes(data, tmp_path / "run", flags(settings))
    result = json.loads((tmp_path / "run/result.json").read_text())
    for split, reported_loss in {
        "test": result["test_loss"],
        "val": result["curves"][-1]["val_loss"],
    }.items():
        loss = recipes.evaluate(tmp_path / "run", data, split=split)["loss"]
        assert loss == pytest.approx(reported_loss, rel=1e-5)
