"""Compatibility with the supported range of dependency versions."""

import re
from pathlib import Path

import pytest
import torch
from models import create_images
from stacks.common import create_adapted_model, parametrize_family, parametrize_kind

import hyperpeft

ROOT = Path(__file__).parents[2]


@parametrize_family
@parametrize_kind
def test_adapted_block_runs_current_timm_forward(family, kind, monkeypatch):
    """Fails if hyperpeft runs its own copy of the block's `forward`."""
    model, inputs = create_adapted_model(family, kind), []
    block = model.get_submodule(hyperpeft.summary(model).sites[0].path)
    block.register_forward_pre_hook(lambda module, args: inputs.append(args[0]))
    model(create_images())
    expected, original_forward = block(inputs[0]), block.original_class.forward
    monkeypatch.setattr(block.original_class, "forward", lambda self, x: original_forward(self, x) + 1)
    assert torch.equal(block(inputs[0]), expected + 1)


@pytest.mark.parametrize("package", ["torch", "timm", "einops"])
def test_declared_lower_bound_matches_oldest_requirements(package):
    def read_version(pattern, file_name):
        return re.search(pattern, (ROOT / file_name).read_text(), re.MULTILINE)[1].removesuffix(".0")

    declared_version = read_version(rf'"{package}>=([\d.]+)"', "pyproject.toml")
    assert declared_version == read_version(rf"^{package}==([\d.]+)", "requirements-oldest.txt")
