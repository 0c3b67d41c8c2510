"""Runs of `train` on a GPU."""

import pytest
import torch
from recipes.helpers import train_until_interrupted

from hyperpeft import recipes
from hyperpeft.recipes.training import batches
from hyperpeft.recipes.training.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
# With 577 tokens, the attention kernels reduce over several tiles, in a nondeterministic order by default.
GPU_SETTINGS = {"device": "cuda", "img_size": 384}


@pytest.mark.parametrize(
    "settings",
    [
        {"adapter": "hyper", "precision": "bfloat16"},
        {"adapter": "hyper", "precision": "bfloat16", "lean": "memory"},
        {"adapter": "token", "precision": "float16"},
        {"adapter": "arc", "precision": "float32", "recipe": "paper", "augment": "crop", "workers": 2},
        {"adapter": "lora", "precision": "bfloat16"},
        {"adapter": "full", "precision": "bfloat16"},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_run_is_reproducible_and_evaluates_alike_on_the_cpu(settings, data, tiny, outcome, tmp_path):
    first, _ = (recipes.train(data, tmp_path / name, **tiny | GPU_SETTINGS | settings) for name in "ab")
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")
    scores = recipes.evaluate(tmp_path / "a", data, device="cpu")
    assert scores["loss"] == pytest.approx(first["test_loss"], rel=1e-2)


def get_losses(result):
    return [point["train_loss"] for point in result["curves"]] + [result["test_loss"]]


@pytest.mark.parametrize(
    "settings",
    [
        {"adapter": "hyper", "precision": "bfloat16"},
        {"adapter": "hyper", "precision": "bfloat16", "lean": "memory"},
        {"adapter": "hyper", "precision": "bfloat16", "compile": True},
        {"adapter": "arc", "precision": "float32", "recipe": "paper", "augment": "crop", "workers": 2},
        {"adapter": "token", "precision": "float32", "dropout": 0.2, "drop_path": 0.2},
        {"adapter": "lora", "precision": "bfloat16"},
        {"adapter": "none", "precision": "float32"},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_cuda_graph_run_equals_the_eager_run_and_resumes(settings, data, tiny, outcome, tmp_path):
    settings = tiny | {"device": "cuda", "epochs": 3, "val_every": 1} | settings
    eager = recipes.train(data, tmp_path / "eager", **settings)
    replayed = recipes.train(data, tmp_path / "graph", **settings, cuda_graph=True)
    assert get_losses(replayed) == pytest.approx(get_losses(eager), rel=1e-2)
    train_until_interrupted(data, tmp_path / "resumed", **settings, cuda_graph=True)
    recipes.train(data, tmp_path / "resumed", **settings, cuda_graph=True)
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "graph")


def test_pinned_batches_equal_resident_batches(data, tiny, outcome, tmp_path, monkeypatch):
    recipes.train(data, tmp_path / "resident", **tiny | {"device": "cuda"})
    monkeypatch.setattr(batches, "get_max_resident_bytes", lambda device: 0)
    recipes.train(data, tmp_path / "pinned", **tiny | {"device": "cuda"})
    assert outcome(tmp_path / "pinned") == outcome(tmp_path / "resident")


@pytest.mark.parametrize("adapter", ["hyper", "none"])
def test_step_does_not_synchronize(data, tiny, tmp_path, monkeypatch, adapter):
    batch_sizes, train_step = [], Trainer.train_step

    def run_without_synchronization(trainer, batch, *arguments):
        torch.cuda.set_sync_debug_mode("error" if batch_sizes else "default")
        batch_sizes.append(len(batch.inputs))
        try:
            return train_step(trainer, batch, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "train_step", run_without_synchronization)
    recipes.train(data, tmp_path, **tiny | {"device": "cuda", "precision": "bfloat16", "adapter": adapter})
    assert batch_sizes == [8] * 6
