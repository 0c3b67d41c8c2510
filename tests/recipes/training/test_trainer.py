"""The optimizer, the learning rate schedule, the loss and the precision."""

import math

import pytest
import timm
import torch
from recipes.helpers import train_until_interrupted

import hyperpeft
from hyperpeft import recipes
from hyperpeft.recipes import Settings
from hyperpeft.recipes.training.models import build_model
from hyperpeft.recipes.training.trainer import Trainer


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_approximates_float32(data, tiny, tmp_path, precision):
    float32_loss, half_loss = (
        recipes.train(data, tmp_path / name, **tiny | {"epochs": 1, "precision": name})["test_loss"]
        for name in ("float32", precision)
    )
    assert half_loss != float32_loss
    assert half_loss == pytest.approx(float32_loss, rel=0.1)


def test_learning_rate_warms_up_and_follows_a_cosine(data, tiny, tmp_path):
    changes = {"recipe": "paper", "adapter": "none", "epochs": 20, "batch_size": 64}
    rates = [point["lr"] for point in recipes.train(data, tmp_path, **tiny | changes)["curves"]]
    assert rates[0] < rates[1] < rates[2]
    expected = [1e-3 * (1 + math.cos(math.pi * step / 18)) / 2 for step in range(18)]
    assert rates[2:] == pytest.approx(expected, rel=1e-4)


def test_muon_orthogonalizes_adapter_updates_but_not_the_head_update(tiny):
    changes = {"adapter": "token", "lr": 0.1, "weight_decay": 0}
    settings = Settings().apply_changes(tiny | changes).resolve_defaults("vtab")
    model = build_model(settings, 5, torch.device("cpu"))
    adapter = hyperpeft.summary(model).sites[0].adapter
    weights = [adapter.down.weight, adapter.up.weight, model.head.weight]
    initial_weights = [weight.detach().clone() for weight in weights]
    for weight in weights:
        weight.grad = torch.randn_like(weight) + 3  # One singular value dominates.
    hyperpeft.create_optimizer(model, settings.lr, settings.weight_decay).step()
    down_spectrum, up_spectrum, head_spectrum = (
        torch.linalg.svdvals(weight.detach() - initial)
        for weight, initial in zip(weights, initial_weights, strict=True)
    )
    assert down_spectrum.tolist() == pytest.approx([0.1] * 8, rel=0.1)
    assert up_spectrum.tolist() == pytest.approx([0.1 * (model.embed_dim / 8) ** 0.5] * 8, rel=0.1)
    assert head_spectrum[0] > 5 * head_spectrum[1]


def test_schedule_applies_to_the_head_under_muon(data, tiny, tmp_path, monkeypatch):
    update_sizes, train_step = [], Trainer.train_step

    def record_update_size(trainer, *arguments):
        initial_weight = trainer.model.head.weight.detach().clone()
        metric_sums = train_step(trainer, *arguments)
        update_sizes.append((trainer.model.head.weight - initial_weight).abs().max().item())
        return metric_sums

    monkeypatch.setattr(Trainer, "train_step", record_update_size)
    recipes.train(data, tmp_path, **tiny)
    assert update_sizes[-1] < update_sizes[0] / 5


def test_label_smoothing_bounds_the_loss_from_below(data, tiny, tmp_path):
    settings = tiny | {"adapter": "none", "epochs": 15, "lr": 0.05}
    unsmoothed, smoothed = (
        recipes.train(data, tmp_path / str(smoothing), **settings, label_smoothing=smoothing)["curves"][-1]
        for smoothing in (0, 0.3)
    )
    assert unsmoothed["train_loss"] < 0.01
    assert smoothed["train_loss"] == pytest.approx(-math.log(0.8), rel=0.2)


@pytest.mark.parametrize("task", ["single-label", "multi-label", "regression"])
def test_consistency_applies_from_the_second_epoch_and_resumes_exactly(
    tables, task_settings, tmp_path, outcome, task
):
    settings = task_settings(task) | {"epochs": 3}
    recipes.train(tables[task], tmp_path / "default", **settings)
    recipes.train(tables[task], tmp_path / "disabled", **settings, consistency=0)
    train_until_interrupted(tables[task], tmp_path / "resumed", interrupted_epoch=3, **settings)
    recipes.train(tables[task], tmp_path / "resumed", **settings)
    default, disabled, resumed = (outcome(tmp_path / name) for name in ("default", "disabled", "resumed"))
    assert resumed == default
    assert disabled["curves"][0] == default["curves"][0]
    assert disabled["curves"][1] != default["curves"][1]


def test_saved_adapter_has_no_noise_in_training_mode(trained, tiny):
    backbone = timm.create_model(
        "test_vit", pretrained=True, pretrained_cfg_overlay={"file": tiny["checkpoint"]}, img_size=32
    )
    model, images = hyperpeft.load_adapter(backbone, trained("arc")), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(model.train()(images), model.eval()(images))
