"""A run uses the weights that its settings name, and records them in its identity."""

import hashlib
import shutil
from pathlib import Path

import pytest
import timm
import torch
from backbone_sources import TINY_VIT, edit_config, save_backbone
from models import create_images, create_random_model
from safetensors.torch import load_file, save_file
from variants import VARIANTS

from hyperpeft import cli, recipes
from hyperpeft.recipes import Settings
from hyperpeft.recipes.training.backbone import (
    compute_backbone_fingerprints,
    create_backbone,
    resolve_backbone_name,
)
from hyperpeft.recipes.training.trained_model import load_trained_model

SHORT_RUN = {"epochs": 1, "device": "cpu", "precision": "float32"}


def test_checkpoint_replaces_the_weights_of_a_prefixed_model(data, tmp_path, publish_backbone):
    save_backbone(tmp_path / "base")
    expected = save_backbone(tmp_path / "tuned", seed=1)
    model_name = publish_backbone(tmp_path / "base")
    checkpoint = tmp_path / "tuned/model.safetensors"
    recipes.train(data, tmp_path / "run", model=model_name, checkpoint=checkpoint, **SHORT_RUN)
    for override in (None, checkpoint, model_name):
        model = load_trained_model(tmp_path / "run", override).model
        assert model.blocks[0].attn.qkv.weight.equal(expected.blocks[0].attn.qkv.weight)


def test_fingerprint_covers_the_weights_and_the_config(tmp_path, publish_backbone):
    def compute_fingerprints(directory):
        return compute_backbone_fingerprints(Settings(model=publish_backbone(directory)))

    directory = tmp_path / "backbone"
    save_backbone(directory)
    original = compute_fingerprints(directory)
    assert compute_fingerprints(shutil.copytree(directory, tmp_path / "copy")) == original

    weights = load_file(directory / "model.safetensors")
    weights["pos_embed"][0, 3, 5] += 1e-3
    save_file(weights, directory / "model.safetensors")
    fingerprints = [original, compute_fingerprints(directory)]
    with edit_config(directory) as config:
        config["model_args"]["act_layer"] = "relu"
    fingerprints.append(compute_fingerprints(directory))
    with edit_config(directory) as config:
        config["pretrained_cfg"]["mean"] = [0.1, 0.2, 0.3]
    fingerprints.append(compute_fingerprints(directory))
    assert len({fingerprint["backbone"] for fingerprint in fingerprints}) == 4


def test_fingerprint_of_a_checkpoint_matches_stored_runs(tiny):
    digest = hashlib.sha256(Path(tiny["checkpoint"]).read_bytes() + b"/0/").hexdigest()
    assert compute_backbone_fingerprints(Settings(**tiny)) == {"checkpoint": digest[:16]}


def test_fingerprint_of_a_checkpoint_includes_the_config(tmp_path):
    save_backbone(tmp_path)
    settings = Settings(model=f"local-dir:{tmp_path}", checkpoint=tmp_path / "model.safetensors")
    original = compute_backbone_fingerprints(settings)
    with edit_config(tmp_path) as config:
        config["model_args"]["num_heads"] = 4
    assert compute_backbone_fingerprints(settings) != original


@pytest.mark.parametrize(
    ("name", "arguments", "img_size"),
    [
        ("pvt_v2_b0", VARIANTS["pvt"].kwargs, 48),  # Its constructor has no img_size.
        ("vit_tiny_patch16_224", TINY_VIT, 48),
        ("vit_tiny_patch16_224", TINY_VIT | {"dynamic_img_size": True}, None),
        ("deit_tiny_distilled_patch16_224", TINY_VIT, None),  # Its config lists two classifiers.
    ],
    ids=["any-size", "resized", "dynamic", "distilled"],
)
def test_prefixed_model_loads_as_it_was_trained(data, tmp_path, publish_backbone, name, arguments, img_size):
    save_backbone(tmp_path / "backbone", name, arguments)
    settings = {"model": publish_backbone(tmp_path / "backbone"), "img_size": img_size, "blocks": [-1]}
    result = recipes.train(data, tmp_path / "run", **settings, **SHORT_RUN)
    assert recipes.evaluate(tmp_path / "run", data)["loss"] == pytest.approx(result["test_loss"], rel=1e-5)


@pytest.mark.parametrize("as_checkpoint", [False, True])
def test_incomplete_weights_are_rejected(tmp_path, publish_backbone, as_checkpoint):
    directory = tmp_path / "backbone"
    weights = save_backbone(directory).state_dict()
    del weights["blocks.1.mlp.fc1.weight"]
    save_file(weights, directory / "model.safetensors")
    checkpoint = directory / "model.safetensors" if as_checkpoint else None
    with pytest.raises(ValueError, match=r"lacks weights .*blocks\.1\.mlp\.fc1\.weight"):
        create_backbone(Settings(model=publish_backbone(directory), checkpoint=checkpoint), 3)


def test_weights_that_timm_renames_are_accepted(tmp_path):
    expected = save_backbone(tmp_path, "deit3_small_patch16_224")
    weights = {key.replace("ls1.gamma", "gamma_1"): value for key, value in expected.state_dict().items()}
    save_file(weights, tmp_path / "model.safetensors")
    model = create_backbone(Settings(model=f"local-dir:{tmp_path}"), 3)
    assert model.blocks[0].ls1.gamma.equal(expected.blocks[0].ls1.gamma)


@pytest.mark.parametrize("config_names_classifier", [True, False])
def test_classifier_does_not_depend_on_the_pretrained_class_count(tmp_path, config_names_classifier):
    heads = []
    for class_count in (3, 7):
        save_backbone(tmp_path, arguments=TINY_VIT | {"num_classes": class_count})
        if not config_names_classifier:
            with edit_config(tmp_path) as config:
                del config["pretrained_cfg"]["classifier"]
        torch.manual_seed(0)
        heads.append(create_backbone(Settings(model=f"local-dir:{tmp_path}"), 3).head.state_dict())
    torch.testing.assert_close(heads[0], heads[1], rtol=0, atol=0)


def test_classifier_of_a_registry_model_is_new(tmp_path, hub):
    pretrained = save_backbone(tmp_path / "backbone", "test_vit", {"num_classes": 1000})
    hub.publish("timm/test_vit.r160_in1k", tmp_path / "backbone")
    model = create_backbone(Settings(model="test_vit"), 1000)
    assert model.pos_embed.equal(pretrained.pos_embed)
    assert not model.head.weight.equal(pretrained.head.weight)
    assert not model.head.bias.any()


def test_deprecated_name_resolves_to_its_replacement(tmp_path):
    current_name = "vit_tiny_patch16_224.augreg_in21k"
    save_file(timm.create_model(current_name, img_size=32).state_dict(), tmp_path / "vit.safetensors")
    settings = Settings(model="vit_tiny_patch16_224_in21k", checkpoint=tmp_path / "vit.safetensors")
    model = create_backbone(settings, 3)
    assert model.pretrained_cfg["tag"] == "augreg_in21k"
    assert resolve_backbone_name(model, settings) == current_name


@pytest.mark.parametrize(("drop_path", "is_stochastic"), [(0, False), (0.5, True)])
def test_drop_path_overrides_the_default_of_the_architecture(tmp_path, drop_path, is_stochastic):
    save_backbone(tmp_path, VARIANTS["swin"].name, VARIANTS["swin"].kwargs)
    model = create_backbone(Settings(model=f"local-dir:{tmp_path}", drop_path=drop_path), 3).train()
    images = create_images(batch=32)
    assert model(images).equal(model(images)) != is_stochastic


@pytest.mark.parametrize("source", ["config", "checkpoint"])
def test_single_channel_backbone_trains_and_exports(data, tmp_path, source):
    if source == "config":
        save_backbone(tmp_path / "backbone", arguments=TINY_VIT | {"in_chans": 1})
        settings = {"model": f"local-dir:{tmp_path / 'backbone'}"}
    else:
        save_file(create_random_model("test_vit", in_chans=1).state_dict(), tmp_path / "vit.safetensors")
        settings = {"model": "test_vit", "checkpoint": tmp_path / "vit.safetensors", "img_size": 32}
    result = recipes.train(
        data, tmp_path / "run", adapter="arc", normalize="imagenet", **settings, **SHORT_RUN
    )
    assert result["preprocessing"]["mean"] == pytest.approx([0.449])
    assert recipes.evaluate(tmp_path / "run", data)["loss"] == pytest.approx(result["test_loss"], rel=1e-5)
    assert recipes.export(tmp_path / "run", tmp_path / "merged.safetensors")["create_model"]["in_chans"] == 1


@pytest.mark.parametrize("channel_count", [2, 4, 13])
def test_other_channel_counts_are_rejected(data, tmp_path, channel_count):
    save_backbone(tmp_path / "backbone", arguments=TINY_VIT | {"in_chans": channel_count})
    with pytest.raises(ValueError, match=f"takes {channel_count} input channels"):
        recipes.train(data, tmp_path / "run", model=f"local-dir:{tmp_path / 'backbone'}", **SHORT_RUN)


@pytest.mark.parametrize("filename", ["config.json", "model.safetensors"])
def test_interrupted_download_gives_one_error_line(data, tmp_path, hub, capsys, monkeypatch, filename):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client waits between retries.
    save_backbone(tmp_path / "backbone")
    hub.publish("owner/backbone", tmp_path / "backbone")
    hub.truncated_paths.add(f"/owner/backbone/resolve/main/{filename}")
    arguments = ["train", str(data), f"--output={tmp_path / 'run'}", "--model=hf-hub:owner/backbone"]
    assert cli.main(arguments) == 1
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert "hyperpeft train: error: cannot build 'hf-hub:owner/backbone'" in last_line
    hub.truncated_paths.clear()
    assert cli.main([*arguments, "--epochs=1"]) == 0
