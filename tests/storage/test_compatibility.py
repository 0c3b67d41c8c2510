"""A file loads only onto the backbone that it was trained on."""

from functools import partial

import pytest
import timm
import torch
from models import create_images, create_random_model, create_swin, create_vit, randomize_trainable_parameters
from storage.helpers import assert_load_refused, assert_round_trip, get_backbone_keys, save_trained_adapter
from timm.models.vision_transformer import ResPostBlock
from torch import nn

import hyperpeft

HALF_DTYPES = [torch.bfloat16, torch.float16]


def test_other_backbone_is_refused_with_both_names(path):
    save_trained_adapter(path)
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 3, "num_heads": 2}
    other = create_random_model("deit_tiny_patch16_224", seed=1, **sizes)
    assert_load_refused(path, "trained on vit_tiny_patch16_224.*this deit_tiny_patch16_224", other)
    assert_load_refused(path, "global_pool='token', not 'max'", create_vit(global_pool="max", fc_norm=False))
    assert_load_refused(path, "also has backbone.blocks.0.ls1.gamma", create_vit(init_values=1))
    assert hyperpeft.summary(hyperpeft.load_adapter(other, path, check_backbone=False)).sites


@pytest.mark.parametrize("dtype", [torch.float32, *HALF_DTYPES], ids=str)
@pytest.mark.parametrize("create_model", [partial(create_vit, depth=1), partial(create_swin, depths=(1, 1))])
def test_one_different_element_in_any_tensor_is_refused(create_model, dtype, path):
    save_trained_adapter(path, create_model())
    model = create_model().to(dtype)
    for key, parameter in model.named_parameters():
        if key.startswith("head."):
            continue
        values, index = parameter.data.view(-1), parameter.numel() // 3
        original = values[index].item()
        values[index] += 1e-4 if dtype == torch.float32 else 0.5
        with pytest.raises(ValueError, match=f"{key} differs"):
            hyperpeft.load_adapter(model, path)
        values[index] = original


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"act_layer": "quick_gelu"}, r"mlp\.act is QuickGELU\(\) instead of GELU"),
        ({"act_layer": "gelu_tanh"}, r"mlp\.act is GELUTanh"),
        (
            {"norm_layer": partial(nn.LayerNorm, eps=1e-5)},
            r"LayerNorm\(eps=1e-05\) instead of LayerNorm\(eps=1e-06",
        ),
        ({"num_heads": 3}, "num_heads is 3 instead of 2"),
        ({"block_fn": ResPostBlock}, "ResPostBlock instead of vision_transformer.Block"),
    ],
)
def test_same_weights_in_other_layers_are_refused(arguments, message, path):
    save_trained_adapter(path)
    model = create_vit(**arguments)
    model.load_state_dict(create_vit().state_dict())
    assert_load_refused(path, message, model)


def test_other_kind_of_norm_is_refused(path):
    save_trained_adapter(path, create_vit(norm_layer=partial(nn.LayerNorm, eps=1e-6, bias=False)))
    assert_load_refused(
        path, "RMSNorm.* instead of LayerNorm", create_vit(norm_layer=partial(nn.RMSNorm, eps=1e-6))
    )


def test_other_implementation_of_the_same_layers_is_accepted(path):
    model = save_trained_adapter(
        path, create_vit(act_layer=nn.SiLU, norm_layer=partial(nn.LayerNorm, eps=1e-6))
    )
    other = create_vit(act_layer=timm.layers.activations.Swish, norm_layer=timm.layers.LayerNorm)
    torch.testing.assert_close(hyperpeft.load_adapter(other, path)(create_images()), model(create_images()))


@pytest.mark.parametrize("cast_time", ["before inject", "after inject"])
@pytest.mark.parametrize("saved_dtype", [torch.float32, *HALF_DTYPES], ids=str)
@pytest.mark.parametrize("create_model", [create_vit, create_swin])
def test_casts_and_input_sizes_are_accepted(create_model, saved_dtype, cast_time, path):
    model = create_model().to(saved_dtype if cast_time == "before inject" else torch.float32)
    model = randomize_trainable_parameters(hyperpeft.inject(model)).to(saved_dtype)
    hyperpeft.save_adapter(model, path)
    assert get_backbone_keys(path) == []
    for dtype in (torch.float64, *HALF_DTYPES):
        for size in ((32, 32), (64, 64), (16, 64)):
            target = create_model()
            target.set_input_size(size)
            weight = hyperpeft.load_adapter(target.to(dtype), path).get_classifier().weight
            assert torch.equal(weight.float(), model.get_classifier().weight.float())
        assert_load_refused(path, "differs", create_model(seed=1).to(dtype))


@pytest.mark.parametrize("size", [32, 48])
def test_adapter_does_not_run_on_the_position_table_of_another(size, path, tmp_path):
    first = hyperpeft.inject(create_vit())
    first.pos_embed.data += 0.1
    hyperpeft.save_adapter(first, tmp_path / "first")
    save_trained_adapter(path)
    model = hyperpeft.load_adapter(create_vit(), tmp_path / "first", name="first")
    model.set_input_size((size, size))
    assert_load_refused(path, "pos_embed differs", model)


def set_attention_scale(model):
    model.blocks[0].attn.scale = 1.0
    return model


def delete_last_block(model):
    del model.blocks[-1]
    return model


@pytest.mark.parametrize(
    ("modify", "message"),
    [(set_attention_scale, r"attn\.scale was set to 1"), (delete_last_block, r"blocks\.2\.\S+ was removed")],
)
def test_modification_after_inject_must_be_repeated_and_is_named(modify, message, path):
    model = modify(randomize_trainable_parameters(hyperpeft.inject(create_vit())))
    assert_round_trip(model, modify(create_vit()), path)
    assert_load_refused(path, message)


def test_other_activation_in_the_outer_module_is_refused(path):
    save_trained_adapter(path, nn.Sequential(create_vit(), nn.GELU(), nn.Linear(5, 2)))
    assert_load_refused(
        path, "ReLU.* instead of GELU", nn.Sequential(create_vit(), nn.ReLU(), nn.Linear(5, 2))
    )


def test_linear_subclass_with_another_forward_is_another_head(path):
    class CosineClassifier(nn.Linear):
        def forward(self, features):
            return nn.functional.normalize(features) @ nn.functional.normalize(self.weight).T

    model = hyperpeft.inject(create_vit())
    model.head = CosineClassifier(24, 5)
    hyperpeft.save_adapter(model, path)
    assert_load_refused(path, "Linear instead of CosineClassifier")
    loaded = hyperpeft.load_adapter(create_vit(), path, head=CosineClassifier(24, 5))
    assert torch.equal(loaded(create_images()), model(create_images()))
