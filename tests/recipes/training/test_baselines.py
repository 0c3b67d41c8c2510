"""The baselines: LoRA and full fine-tuning."""

import json

import pytest
import torch
from models import create_vit, randomize_parameters
from safetensors.torch import load_file
from variants import VARIANTS

from hyperpeft import recipes
from hyperpeft.recipes import Settings
from hyperpeft.recipes.training import baselines, models
from hyperpeft.recipes.training.models import build_model


def build_baseline(settings, **changes):
    resolved = Settings().apply_changes(settings | changes).resolve_defaults("vtab")
    return build_model(resolved, 3, torch.device("cpu"))


@pytest.mark.parametrize("lean", ["off", "memory"])
@pytest.mark.parametrize("adapter", ["lora", "full"])
def test_baseline_learns_and_saves_the_modified_weights(data, tiny, tmp_path, adapter, lean):
    result = recipes.train(data, tmp_path, **tiny | {"epochs": 4}, adapter=adapter, lean=lean, lr=3e-3)
    assert result["curves"][-1]["train_loss"] < result["curves"][0]["train_loss"] / 2
    assert recipes.evaluate(tmp_path, data)["loss"] == pytest.approx(result["test_loss"], rel=1e-4)
    pretrained, saved = load_file(tiny["checkpoint"]), load_file(tmp_path / "adapter.safetensors")
    expected = {key for key in pretrained if key.endswith("qkv.weight") or adapter == "full"}
    changed = {key.removeprefix("backbone.") for key in saved if key.startswith("backbone.")}
    assert changed == expected - {"head.weight", "head.bias"}
    assert not saved["backbone.blocks.0.attn.qkv.weight"].equal(pretrained["blocks.0.attn.qkv.weight"])
    assert recipes.export(tmp_path, tmp_path / "merged.safetensors")["max_logit_error"] < 1e-4
    assert json.loads((tmp_path / "result.json").read_text())["settings"]["adapter"] == adapter


def test_lora_trains_its_factors_and_the_head_and_merges_exactly(tiny):
    model = build_baseline(tiny, adapter="lora", rank=2, scale=3, targets="qkv+fc1")
    width, depth = model.embed_dim, len(model.blocks)
    parameters_per_block = 2 * (width + 3 * width) + 2 * (width + model.blocks[0].mlp.fc1.out_features)
    assert (
        sum(p.numel() for p in model.parameters() if p.requires_grad)
        == depth * parameters_per_block + 3 * width + 3
    )
    assert model.blocks[0].attn.qkv.scaling == {"default": 3}
    randomize_parameters(model.head)
    images = torch.randn(2, 3, 32, 32)
    base_logits = model(images)
    randomize_parameters(model.blocks[0].attn.qkv.lora_B)
    expected = model(images)
    baselines.merge_lora(model)
    assert not [key for key in model.state_dict() if "lora" in key]
    assert not torch.allclose(expected, base_logits, atol=1e-3)
    torch.testing.assert_close(model(images), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"adapter": "lora", "hyperedges": 4}, "no option 'hyperedges'. It takes: rank"),
        ({"adapter": "lora", "sites": "mlp"}, "no option 'sites'"),
        ({"adapter": "lora", "rank": "wide"}, "rank must be an integer"),
        ({"adapter": "lora", "dropout": 1}, "dropout must be at least 0 and below 1"),
        ({"adapter": "lora", "targets": "qkv+fc_1"}, "no layer 'fc_1'"),
        ({"adapter": "full", "blocks": "0:2"}, "no option 'blocks'. It takes: none"),
    ],
)
def test_baseline_rejects_unsupported_options(tiny, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build_baseline(tiny, **changes)


@pytest.mark.parametrize("variant", ["beit", "swinv2-padded"])
def test_lora_trains_a_qkv_whose_weight_timm_reads_directly(variant, monkeypatch):
    monkeypatch.setattr(models, "create_backbone", lambda *arguments: VARIANTS[variant].build())
    images = VARIANTS[variant].create_images()
    model = build_baseline({"img_size": images.shape[-1]}, adapter="lora", recipe="paper")
    model(images).sum().backward()
    has_gradient = [p.grad.any() for name, p in model.named_parameters() if "lora_B" in name]
    assert has_gradient
    assert all(has_gradient)


def test_lora_on_a_layer_that_is_never_called_is_rejected(tiny, monkeypatch):
    model = create_vit()
    model.blocks[0].unused = torch.nn.Linear(4, 4)
    monkeypatch.setattr(models, "create_backbone", lambda *arguments: model)
    with pytest.raises(ValueError, match=r"blocks\.0\.unused would not train"):
        build_baseline(tiny, adapter="lora", targets="qkv+unused")


def test_lora_has_noise_only_in_training_mode(tiny):
    model = randomize_parameters(build_baseline(tiny, adapter="lora"), trainable_only=True)
    images = torch.randn(2, 3, 32, 32)
    assert not torch.equal(model.train()(images), model(images))
    assert torch.equal(model.eval()(images), model(images))
