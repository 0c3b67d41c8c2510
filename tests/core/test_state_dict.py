"""The state dict of an adapted model is a storage format: released ones keep loading."""

import copy
import json
from pathlib import Path

import pytest
import timm
import torch
from models import create_images, create_swin, randomize_trainable_parameters
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import hyperpeft

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "files/state-dict-0.4.0"


@pytest.mark.parametrize("family", ["vit", "swin"])
def test_released_state_dict_restores_two_named_adapters(family):
    path = FIXTURE_DIRECTORY / f"{family}.safetensors"
    with safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["description"])
    model = timm.create_model(description["name"], **description["kwargs"])
    for name, adapter in description["adapters"].items():
        hyperpeft.inject(model, name=name, **adapter["options"]).reset_classifier(adapter["num_classes"])

    model.eval().load_state_dict(load_file(path), strict=True)

    inputs = torch.arange(2 * 3 * 24 * 24.0).sin().view(2, 3, 24, 24)
    for name, adapter in description["adapters"].items():
        hyperpeft.activate(model, name)
        torch.testing.assert_close(model(inputs), torch.tensor(adapter["logits"]))


def test_shared_projections_are_stored_once_and_stay_shared(tmp_path):
    model = randomize_trainable_parameters(hyperpeft.inject(create_swin(), adapter="arc"))
    save_file(model.state_dict(), tmp_path / "state_dict")
    restored = hyperpeft.inject(create_swin(), adapter="arc")
    restored.load_state_dict(load_file(tmp_path / "state_dict"))
    hyperpeft.save_adapter(model, tmp_path / "adapter")
    for other in (
        restored,
        copy.deepcopy(model),
        hyperpeft.load_adapter(create_swin(), tmp_path / "adapter"),
    ):
        assert torch.equal(other(create_images()), model(create_images()))
        projections = {site.adapter.projection for site in hyperpeft.summary(other).sites}
        assert len(projections) == 4  # Two stages with two sites each.
