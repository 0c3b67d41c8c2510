"""Deterministic mode, which runs enable on CUDA. torch's flag behaves the same on a CPU."""

import pytest
import torch
from torch import nn

from hyperpeft import recipes
from hyperpeft.recipes.training.devices import use_deterministic_kernels
from hyperpeft.recipes.training.models import build_model


class NondeterministicLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x).put(torch.tensor([0]), torch.ones(1))  # It has no deterministic kernel.


def get_deterministic_flags():
    return torch.get_deterministic_debug_mode(), torch.utils.deterministic.fill_uninitialized_memory


@pytest.mark.parametrize(
    ("layer", "mode"), [(nn.Linear, 2), (NondeterministicLinear, 1)], ids=["strict", "warning"]
)
def test_strictest_supported_mode_is_set_and_restored(layer, mode):
    model, initial_flags = layer(2, 2), get_deterministic_flags()
    with use_deterministic_kernels(model, torch.ones(1, 2)):
        assert get_deterministic_flags() == (mode, False)
        assert model.weight.grad is None
    assert get_deterministic_flags() == initial_flags


def test_existing_deterministic_mode_is_preserved():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with use_deterministic_kernels(nn.Linear(2, 2), torch.ones(1, 2)):
            assert get_deterministic_flags() == (1, True)
        assert get_deterministic_flags() == (1, True)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("settings", [{"lean": "memory"}, {"adapter": "arc"}, {"adapter": "none"}], ids=str)
def test_probing_pass_does_not_change_a_run(settings, data, tiny, outcome, tmp_path, monkeypatch):
    def build_and_probe_model(*args):
        with use_deterministic_kernels(model := build_model(*args), torch.zeros(1, 3, 32, 32)):
            return model

    recipes.train(data, tmp_path / "reference", **tiny | settings)
    monkeypatch.setattr("hyperpeft.recipes.commands.train.build_model", build_and_probe_model)
    recipes.train(data, tmp_path / "probed", **tiny | settings)
    assert outcome(tmp_path / "probed") == outcome(tmp_path / "reference")
