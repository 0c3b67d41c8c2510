"""save_adapter: the file holds every tensor that changed, or saving raises."""

import copy
import os

import pytest
import timm
import torch
from models import create_images, create_swin, create_vit, randomize_trainable_parameters
from storage.helpers import (
    assert_load_refused,
    assert_round_trip,
    get_backbone_keys,
    run_training_steps,
    save_trained_adapter,
)
from timm.utils import ModelEmaV2, ModelEmaV3
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim.swa_utils import AveragedModel

import hyperpeft


def create_trained_vit(**kwargs):
    return randomize_trainable_parameters(hyperpeft.inject(create_vit(**kwargs)))


class EmbeddingModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = create_vit()
        self.table = nn.Embedding.from_pretrained(torch.arange(5000.0).view(1000, 5).sin(), freeze=False)

    def forward(self, x):
        return self.backbone(x) + self.table(torch.tensor([11, 12]))


def test_change_of_one_ulp_in_any_tensor_is_saved(path):
    model = create_trained_vit(depth=1)
    for key, original in create_vit(depth=1).named_parameters():
        if key.startswith("head."):
            continue
        values, index = model.get_parameter(key).data.view(-1), original.numel() // 3
        values[index] = torch.nextafter(values[index], torch.tensor(torch.inf))
        hyperpeft.save_adapter(model, path)
        assert get_backbone_keys(path) == [key]
        values.copy_(original.data.view(-1))


@pytest.mark.parametrize("lr", [1e-1, 1e-5])
@pytest.mark.parametrize("pattern", ["norm", "pos_embed", "blocks", ""])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_layers_that_were_trained_and_frozen_again_are_saved(pattern, lr, dtype, path):
    inputs, model = create_images().to(dtype), hyperpeft.inject(create_vit().to(dtype))
    for name, parameter in model.named_parameters():
        if pattern in name:
            parameter.requires_grad_(True)
    run_training_steps(model, lr=lr, inputs=inputs).requires_grad_(False)
    assert_round_trip(model, loaded := create_vit().to(dtype), path, inputs)
    assert_round_trip(loaded, create_vit().to(dtype), path, inputs)


def test_only_the_trained_layers_are_saved(path):
    model = hyperpeft.inject(create_vit())
    model.norm.requires_grad_(True)
    hyperpeft.save_adapter(run_training_steps(model).requires_grad_(False), path)
    assert get_backbone_keys(path) == ["norm.bias", "norm.weight"]


def test_trained_backbone_is_saved_after_load_state_dict(path):
    best_state = run_training_steps(hyperpeft.inject(create_vit()).requires_grad_(True)).state_dict()
    model = hyperpeft.inject(create_vit())
    model.load_state_dict(best_state)
    assert_round_trip(model, create_vit(), path)


def test_load_state_dict_with_the_same_backbone_adds_nothing(path):
    model = hyperpeft.inject(create_vit())
    model.load_state_dict(save_trained_adapter(path).state_dict())
    expected = path.read_bytes()
    hyperpeft.save_adapter(model, path)
    assert path.read_bytes() == expected


def test_rows_of_an_outer_embedding_are_saved(path):
    model = run_training_steps(hyperpeft.inject(EmbeddingModel())).requires_grad_(False)
    assert_round_trip(model, EmbeddingModel(), path)


def test_pruned_weights_are_saved_once_they_are_plain_parameters(path):
    model = create_trained_vit()
    prune.l1_unstructured(model.blocks[1].mlp.fc1, "weight", 0.01)
    with pytest.raises(ValueError, match=r"blocks\.1\.mlp\.fc1\.weight was reparametrized.*prune\.remove"):
        hyperpeft.save_adapter(model, path)
    prune.remove(model.blocks[1].mlp.fc1, "weight")
    assert_round_trip(model, create_vit(), path)


def test_replaced_activation_is_refused(path):
    model = create_trained_vit()
    model.blocks[2].mlp.act = nn.ReLU()
    with pytest.raises(ValueError, match=r"blocks\.2\.mlp\.act is ReLU\(\) instead of GELU"):
        hyperpeft.save_adapter(model, path)


def test_reparametrized_adapter_is_refused(path):
    model = create_trained_vit()
    parametrizations.weight_norm(hyperpeft.summary(model).sites[2].adapter.up)
    with pytest.raises(ValueError, match=r"adapters of blocks\.1 were wrapped or reparametrized"):
        hyperpeft.save_adapter(model, path)


def test_option_that_was_changed_after_inject_is_saved(path):
    model = create_trained_vit()
    first, *others = (site.adapter for site in hyperpeft.summary(model).sites)
    first.temperature = 0.5
    with pytest.raises(ValueError, match="'temperature' was changed at only some sites"):
        hyperpeft.save_adapter(model, path)
    for adapter in others:
        adapter.temperature = 0.5
    assert_round_trip(model, create_vit(), path)


def test_replaced_block_is_saved_without_adapters(path):
    model = create_trained_vit()
    model.blocks[1] = create_vit(seed=1).blocks[1].requires_grad_(False)
    assert_round_trip(model, create_vit(), path)
    assert hyperpeft.adapter_info(path)["blocks"] == [0, 2]


@pytest.mark.parametrize("create_model", [create_vit, create_swin])
def test_resized_position_tables_are_saved_only_if_trained(create_model, path):
    def resize(model):
        model.set_input_size((64, 64))
        return model

    inputs = create_images(size=64)
    model = resize(randomize_trainable_parameters(hyperpeft.inject(create_model())))
    assert_round_trip(model, resize(create_model()), path, inputs)
    assert get_backbone_keys(path) == []
    assert torch.equal(resize(hyperpeft.load_adapter(create_model(), path))(inputs), model(inputs))

    key, table = next((key, p) for key, p in model.named_parameters() if "pos" in key)
    table.requires_grad_(True)
    run_training_steps(model, inputs=inputs).requires_grad_(False)
    assert_round_trip(model, resize(create_model()), path, inputs)
    assert get_backbone_keys(path) == [key]
    assert_load_refused(path, "If the model was resized", create_model())


def test_position_table_that_was_trained_before_resizing_is_saved(path):
    model, base_model = create_trained_vit(), create_vit()
    model.pos_embed.data[0, 3, 5] += 1
    for each in (model, base_model):
        each.set_input_size((48, 48))
    assert_round_trip(model, base_model, path, create_images(size=48))


def average_with_decay(model, decay, step_count):
    """Update an EMA whose formula, unlike `lerp`, changes a constant tensor by rounding."""
    ema = ModelEmaV2(model, decay)
    pairs = [list(each.state_dict().values()) for each in (ema.module, model)]
    for _ in range(step_count):
        torch._foreach_mul_(pairs[0], decay)
        torch._foreach_add_(pairs[0], torch._foreach_mul(pairs[1], 1 - decay))
    return ema


@pytest.mark.parametrize(("decay", "step_count"), [(0.9998, 3), (0.999, 1500), (0.9999, 6000)])
def test_rounding_drift_of_an_ema_is_not_saved(decay, step_count, path):
    model = create_trained_vit(depth=1, embed_dim=80)
    ema = average_with_decay(model, decay, step_count)
    assert not torch.equal(ema.module.blocks[0].mlp.fc1.weight, model.blocks[0].mlp.fc1.weight)
    hyperpeft.save_adapter(ema, path)
    assert get_backbone_keys(path) == []
    loaded = hyperpeft.load_adapter(create_vit(depth=1, embed_dim=80), path)
    torch.testing.assert_close(loaded(create_images()), ema(create_images()), rtol=0, atol=5e-3)
    hyperpeft.load_adapter(hyperpeft.remove(copy.deepcopy(ema.module)), path)

    ema.module.blocks[0].mlp.fc1.weight.data[3, 7] *= 1.1
    ema.module.norm.weight.data[5] *= 1.005
    hyperpeft.save_adapter(ema, path)
    assert get_backbone_keys(path) == ["blocks.0.mlp.fc1.weight", "norm.weight"]


def test_negative_zero_that_an_ema_normalizes_is_not_a_change(path):
    model = create_vit()
    model.blocks[0].mlp.fc1.weight.data[0, 0] = -0.0
    ema = ModelEmaV3(hyperpeft.inject(model), decay=0.9)
    ema.update(model)
    hyperpeft.save_adapter(ema, path)
    assert get_backbone_keys(path) == []


@pytest.mark.parametrize("average", [AveragedModel, ModelEmaV3])
def test_weight_average_of_an_outer_module_loads_into_the_plain_module(average, path):
    averaged = average(run_training_steps(hyperpeft.inject(EmbeddingModel())))
    assert_round_trip(averaged, EmbeddingModel(), path)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_values_cannot_replace_a_good_file(value, path):
    def create_model():
        return nn.Sequential(create_vit(), nn.BatchNorm1d(5))

    model = save_trained_adapter(path, create_model())
    content = path.read_bytes()
    with pytest.raises(TypeError, match="must be JSON values"):
        hyperpeft.save_adapter(model, path, metadata={"loss": value})
    for key in ("0.head.weight", "0.blocks.0.norm1.bias", "1.running_var"):
        diverged = copy.deepcopy(model)
        diverged.state_dict()[key].view(-1)[1] = value
        with pytest.raises(ValueError, match=f"{key[2:]} holds NaN or infinite"):
            hyperpeft.save_adapter(diverged, path)
    assert path.read_bytes() == content


def test_mask_buffer_with_infinite_values_round_trips(path):
    def create_model():
        model = nn.Sequential(create_vit())
        model.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))
        return model

    assert_round_trip(hyperpeft.inject(create_model()), create_model(), path)


def test_failed_save_keeps_the_old_file(path, monkeypatch):
    def fail_with_full_disk(descriptor):
        raise OSError("No space left on device")

    model = save_trained_adapter(path)
    content = path.read_bytes()
    with pytest.raises(TypeError, match="must be JSON values"):
        hyperpeft.save_adapter(model, path, metadata={"loss": object()})
    monkeypatch.setattr(os, "fsync", fail_with_full_disk)
    with pytest.raises(OSError, match="No space"):
        hyperpeft.save_adapter(randomize_trainable_parameters(model), path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [content]


def test_info_has_every_option_and_the_metadata(path):
    model = hyperpeft.inject(create_vit(), adapter="token", rank=2)
    hyperpeft.save_adapter(model, path, metadata={"classes": ["é"]})
    info = hyperpeft.adapter_info(path)
    assert info["options"] == {"rank": 2, "scale": 1.0, "dropout": 0.0, "bias": True, "noise": 0.0}
    assert info["metadata"] == {"classes": ["é"]}
    assert timm.is_model(info["backbone"])
