"""Helpers for the tests of adapter files."""

import copy
import json
from pathlib import Path

import pytest
import torch
from models import create_images, create_vit, randomize_trainable_parameters
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import hyperpeft

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "files"


def save_trained_adapter(path, model=None, **options):
    model = randomize_trainable_parameters(hyperpeft.inject(model or create_vit(), **options))
    hyperpeft.save_adapter(model, path)
    return model


def read_description(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["hyperpeft"])


def read_tensors(path):
    return {key: tensor.clone() for key, tensor in load_file(path).items()}


def rewrite_file(path, tensors=None, **fields):
    text = json.dumps(read_description(path) | fields)
    save_file(tensors or read_tensors(path), path, {"hyperpeft": text})


def get_backbone_keys(path):
    return sorted(key.removeprefix("backbone.") for key in load_file(path) if key.startswith("backbone."))


def assert_round_trip(model, base_model, path, inputs=None):
    """Saving `model` and loading the file into `base_model` reproduces the outputs exactly."""
    inputs = create_images() if inputs is None else inputs
    hyperpeft.save_adapter(model, path)
    loaded = hyperpeft.load_adapter(base_model, path)
    torch.testing.assert_close(loaded.eval()(inputs), model.eval()(inputs), rtol=0, atol=0)


def assert_load_refused(path, message, model=None, **options):
    """Loading raises an error that names the file, and leaves the model unchanged."""
    model = model or create_vit()
    state_dict = copy.deepcopy(model.state_dict())
    flags = [parameter.requires_grad for parameter in model.parameters()]
    with pytest.raises((ValueError, OSError), match=message) as error:
        hyperpeft.load_adapter(model, path, **options)
    assert str(path) in str(error.value)
    torch.testing.assert_close(model.state_dict(), state_dict, rtol=0, atol=0)
    assert flags == [parameter.requires_grad for parameter in model.parameters()]


def run_training_steps(model, step_count=2, lr=0.1, inputs=None, after_step=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    for _ in range(step_count):
        optimizer.zero_grad()
        model(create_images() if inputs is None else inputs).float().square().mean().backward()
        optimizer.step()
        after_step()
    return model
