"""An adapter file names its backbone without local paths, and can select only trusted sources."""

import json
import shutil

import pytest
import timm
import torch
from backbone_sources import save_backbone
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import hyperpeft
from hyperpeft import recipes
from hyperpeft.recipes.training.trained_model import load_trained_model

SHORT_RUN = {"epochs": 1, "device": "cpu", "precision": "float32"}


def copy_adapter(run_directory, destination, **metadata_changes):
    """Copy a run's adapter file alone into the directory `destination`, with changed recipe metadata."""
    source = run_directory / "adapter.safetensors"
    with safe_open(source, "pt") as file:
        description = json.loads(file.metadata()["hyperpeft"])
    description["metadata"] |= metadata_changes
    destination.mkdir(exist_ok=True)
    save_file(load_file(source), destination / source.name, {"hyperpeft": json.dumps(description)})
    return destination / source.name


def compute_logits(adapter, backbone=None):
    return load_trained_model(adapter, backbone).model(torch.ones(1, 3, 32, 32))


@pytest.fixture
def directory_run(data, tmp_path, monkeypatch):
    """A run on the backbone in tmp_path/backbone, which was given as a relative path."""
    save_backbone(tmp_path / "backbone")
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        recipes.train(data, "run", model="local-dir:backbone", **SHORT_RUN)
    return tmp_path / "run"


def test_adapter_file_contains_no_local_directory(trained, tiny, directory_run, tmp_path_factory):
    expected_records = {
        trained(): {"model": "test_vit.r160_in1k", "checkpoint": "vit.safetensors"},
        directory_run: {"model": "local-dir:backbone", "checkpoint": None},
    }
    for run_directory, expected in expected_records.items():
        path = run_directory / "adapter.safetensors"
        assert hyperpeft.adapter_info(path)["metadata"]["backbone"] == expected
        assert tmp_path_factory.getbasetemp().name.encode() not in path.read_bytes()
        assert compute_logits(run_directory).equal(compute_logits(path))


def test_copied_adapter_needs_its_checkpoint(trained, tiny, tmp_path):
    adapter, expected = copy_adapter(trained(), tmp_path), compute_logits(trained())
    with pytest.raises(FileNotFoundError, match=r"'vit\.safetensors'.*--backbone"):
        load_trained_model(adapter)
    assert compute_logits(adapter, tiny["checkpoint"]).equal(expected)
    shutil.copy(tiny["checkpoint"], tmp_path)
    assert compute_logits(adapter).equal(expected)


def test_other_backbone_weights_are_rejected(trained, tmp_path):
    torch.manual_seed(9)
    torch.save(timm.create_model("test_vit").state_dict(), tmp_path / "other.pth")
    with pytest.raises(ValueError, match="another backbone"):
        load_trained_model(trained(), tmp_path / "other.pth")


def test_moved_directory_is_given_as_a_directory_or_a_file(directory_run, tmp_path):
    expected = compute_logits(directory_run)
    weights_only = shutil.copy(tmp_path / "backbone/model.safetensors", tmp_path / "weights.safetensors")
    assert compute_logits(directory_run, weights_only).equal(expected)

    moved = (tmp_path / "backbone").rename(tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match="--backbone local-dir:PATH"):
        load_trained_model(directory_run)
    with pytest.raises(FileNotFoundError, match=r"config\.json beside the checkpoint"):
        load_trained_model(directory_run, weights_only)
    assert compute_logits(directory_run, f"local-dir:{moved}").equal(expected)
    assert compute_logits(directory_run, moved / "model.safetensors").equal(expected)


def test_format_1_loads_from_an_absolute_checkpoint_path(trained, tiny, tmp_path):
    backbone = {"model": "test_vit.r160_in1k", "checkpoint": tiny["checkpoint"]}
    adapter = copy_adapter(trained(), tmp_path, recipe_format=1, backbone=backbone)
    assert compute_logits(adapter).equal(compute_logits(trained()))


def test_format_1_ignores_the_checkpoint_of_a_prefixed_model(directory_run, tmp_path):
    save_backbone(tmp_path / "unused", seed=1)
    backbone = {
        "model": f"local-dir:{tmp_path / 'backbone'}",
        "checkpoint": str(tmp_path / "unused/model.safetensors"),
    }
    adapter = copy_adapter(directory_run, tmp_path / "copy", recipe_format=1, backbone=backbone)
    assert compute_logits(adapter).equal(compute_logits(directory_run))


def test_untrusted_repository_is_not_contacted(directory_run, tmp_path, hub):
    model_names = [
        "hf-hub:owner/backbone",
        "hf_hub:owner/backbone",
        "HF-HUB:owner/backbone",
        "hf-hub:timm/backbone@refs/pr/7",
        "hf-hub:timm/backbone@branch",
        f"hf-hub:timm/backbone@{'a' * 40}",
        "hf-hub:timm/backbone@main/../refs/pr/7",
        "hf-hub:timm/../owner/backbone",
        "hf-hub:timm-fork/backbone",
    ]
    for model_name in model_names:
        backbone = {"model": model_name, "checkpoint": None}
        with pytest.raises(ValueError, match="If you trust it"):
            load_trained_model(copy_adapter(directory_run, tmp_path / "copy", backbone=backbone))
    assert not hub.requested_paths


def test_revision_loads_when_the_user_names_it(directory_run, tmp_path, hub):
    hub.publish("timm/backbone", tmp_path / "backbone", revision="refs/pr/7")
    model_name = "hf-hub:timm/backbone@refs/pr/7"
    adapter = copy_adapter(
        directory_run, tmp_path / "copy", backbone={"model": model_name, "checkpoint": None}
    )
    assert compute_logits(adapter, model_name).equal(compute_logits(directory_run))


@pytest.mark.parametrize("path", ["backbone", "./backbone", "/{tmp_path}/backbone"])
def test_relative_and_network_paths_are_not_followed(directory_run, tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    model_name = f"local-dir:{path.format(tmp_path=tmp_path)}"
    adapter = copy_adapter(
        directory_run, tmp_path / "copy", backbone={"model": model_name, "checkpoint": None}
    )
    adapter.with_name("result.json").write_text(json.dumps({"backbone": model_name}))
    with pytest.raises(FileNotFoundError, match="--backbone"):
        load_trained_model(adapter)


def test_adapter_from_the_hub_cannot_select_local_files(trained, tiny, directory_run, tmp_path, hub):
    directory = f"local-dir:{tmp_path / 'backbone'}"
    for run_directory, backbone, override in [
        (directory_run, {"model": directory, "checkpoint": None}, directory),
        (trained(), {"model": "test_vit", "checkpoint": tiny["checkpoint"]}, tiny["checkpoint"]),
    ]:
        adapter = copy_adapter(run_directory, tmp_path / "copy", recipe_format=1, backbone=backbone)
        hub.publish("owner/adapter", adapter.parent)
        with pytest.raises(FileNotFoundError, match="--backbone"):
            load_trained_model("hf-hub:owner/adapter")
        assert compute_logits("hf-hub:owner/adapter", override).equal(compute_logits(run_directory))


@pytest.mark.parametrize(
    "changes",
    [
        {"recipe_format": 3},
        {"classes": ["one"]},
        {"task": "detection"},
        {"backbone": {"model": ["test_vit"], "checkpoint": None}},
        {"backbone": {"model": "test_vit", "checkpoint": 3}},
        {"backbone": {"model": "unknown-scheme:name", "checkpoint": None}},
    ],
    ids=str,
)
def test_invalid_metadata_is_rejected(trained, tmp_path, changes):
    with pytest.raises(ValueError, match="no usable class names"):
        load_trained_model(copy_adapter(trained(), tmp_path, **changes))


def test_loading_preserves_the_random_state(trained):
    run_directory = trained()
    state = torch.get_rng_state()
    load_trained_model(run_directory)
    assert torch.get_rng_state().equal(state)
