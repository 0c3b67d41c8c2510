import copy
import subprocess
import sys

import pytest
import timm
import torch
from models import (
    KINDS,
    PLACEMENTS,
    create_images,
    create_random_model,
    create_swin,
    create_vit,
    randomize_trainable_parameters,
)
from timm.models.vision_transformer import Block, ResPostBlock
from torch import nn

import hyperpeft


class ScalingAdapter(nn.Module):
    def __init__(self, dim, gain=2.0):
        super().__init__()
        self.gain, self.weight = gain, nn.Parameter(torch.zeros(dim))

    def delta(self, x):
        return self.gain * self.weight * x


def describe_modules(model):
    return [
        (key, type(module), module.training, [p.requires_grad for p in module.parameters()])
        for key, module in model.named_modules()
    ]


@pytest.mark.parametrize("kind", [*KINDS, "none", ScalingAdapter])
@pytest.mark.parametrize("create_model", [create_vit, create_swin])
def test_inject_preserves_logits_and_trains_only_adapters_and_head(create_model, kind):
    model = create_model()
    before, tensors = model(create_images()), model.state_dict(keep_vars=True)
    assert hyperpeft.inject(model, adapter=kind) is model
    assert torch.equal(model(create_images()), before)
    assert all(model.state_dict(keep_vars=True)[key] is tensor for key, tensor in tensors.items())
    for key, parameter in model.named_parameters():
        assert parameter.requires_grad == (key not in tensors or key.startswith("head.")), key


@pytest.mark.filterwarnings("ignore:merge_arc")
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("kind", [*KINDS, ScalingAdapter])
@pytest.mark.parametrize("block_fn", [Block, ResPostBlock])
def test_placement_matches_documented_equation(block_fn, kind, placement):
    model = hyperpeft.inject(create_vit(init_values=0.1, block_fn=block_fn), placement, adapter=kind)
    block = randomize_trainable_parameters(model).blocks[0]
    x = expected = torch.randn(2, 17, 24)
    for branch_number, row in enumerate(hyperpeft.summary(model).sites[:2], start=1):
        branch, norm = getattr(block, row.site), getattr(block, f"norm{branch_number}")
        if block_fn is Block:
            h, output_layer = norm(expected), getattr(block, f"ls{branch_number}")
        else:
            h, output_layer = expected, norm
        delta = row.adapter.delta
        updates = {
            "parallel": output_layer(branch(h)) + delta(h),
            "pre": output_layer(branch(h + delta(h))),
            "post": output_layer(branch(h) + delta(branch(h))),
        }
        expected = expected + updates[placement]
    torch.testing.assert_close(block(x), expected)


def test_swin_routes_over_the_whole_image():
    model = randomize_trainable_parameters(hyperpeft.inject(create_swin(), sites="attn"))
    block, x = model.layers[0].blocks[1], torch.randn(2, 8, 8, 12)
    h = block.norm1(x)
    update = hyperpeft.summary(model).sites[1].adapter.delta(h.flatten(1, 2)).view_as(x)
    after_attention = x + block._attn(h) + update
    torch.testing.assert_close(block(x), after_attention + block.mlp(block.norm2(after_attention)))


def test_drop_path_applies_to_parallel_update():
    model = randomize_trainable_parameters(hyperpeft.inject(create_vit(drop_path_rate=0.9))).train()
    x = torch.randn(64, 17, 24)
    is_unchanged = (model.blocks[-1](x) == x).flatten(1).all(1)
    assert 0 < is_unchanged.sum() < 64


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"sites": "mlp", "blocks": [-1, 0, 2]}, [(0, "mlp"), (2, "mlp")]),
        ({"blocks": 1}, [(1, "attn"), (1, "mlp")]),
        ({"sites": ["attn"], "blocks": range(1, 3)}, [(1, "attn"), (2, "attn")]),
    ],
)
def test_only_requested_blocks_and_sites_are_adapted(arguments, expected):
    sites = hyperpeft.summary(hyperpeft.inject(create_vit(), **arguments)).sites
    assert [(row.block, row.site) for row in sites] == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sites": "ffn"}, "unknown site 'ffn'"),
        ({"sites": ()}, "sites is empty"),
        ({"placement": "paralel"}, "unknown placement 'paralel'"),
        ({"adapter": "lora"}, "unknown adapter 'lora'"),
        ({"adapter": nn.Linear}, "`delta` method"),
        ({"blocks": [3]}, "block 3 does not exist"),
        ({"blocks": range(10**12)}, "block 3 does not exist"),
        ({"blocks": []}, "blocks is empty"),
        ({"blocks": "0"}, "blocks must be integers"),
        ({"rnak": 4}, "no option 'rnak'. It takes: rank"),
        ({"rank": 0}, "rank must be from 1"),
        ({"sharing": "all"}, "no option 'sharing'"),
        ({"adapter": "arc", "sharing": "layer"}, "unknown sharing 'layer'"),
        ({"prefix_tokens": 0}, "inject sets 'prefix_tokens'"),
        ({"name": "a.b"}, "without dots"),
        ({"name": "train"}, "is reserved"),
    ],
)
def test_invalid_argument_is_rejected_without_modifying_model(arguments, message):
    model = create_vit()
    before = describe_modules(model)
    with pytest.raises((ValueError, TypeError), match=message):
        hyperpeft.inject(model, **arguments)
    assert describe_modules(model) == before


@pytest.mark.parametrize("name", ["resnet18", "mobilevit_xxs", "coatnet_pico_rw_224", "coat_lite_tiny"])
def test_unsupported_model_is_rejected_without_modification(name):
    with torch.device("meta"):
        model = timm.create_model(name)
    before = describe_modules(model)
    with pytest.raises(ValueError, match=f"cannot adapt {name}"):
        hyperpeft.inject(model)
    assert describe_modules(model) == before


def test_block_that_overrides_forward_is_rejected():
    class MlpOnlyBlock(Block):
        def forward(self, x):
            return x + self.mlp(x)

    with pytest.raises(ValueError, match=r"blocks.0 \(MlpOnlyBlock\) replaces the forward"):
        hyperpeft.inject(create_vit(block_fn=MlpOnlyBlock))


def test_multiple_backbones_and_partial_model_are_rejected():
    with pytest.raises(ValueError, match=r"several transformers \(model.a, model.b\)"):
        hyperpeft.inject(nn.ModuleDict({"a": create_vit(), "b": create_swin()}))
    with pytest.raises(ValueError, match="only a part"):
        hyperpeft.merge_arc(hyperpeft.inject(create_vit(), adapter="arc").blocks)


def test_inject_warns_that_parallel_arc_is_unmergeable():
    with pytest.warns(UserWarning, match="merge_arc will not be able to merge .*'parallel'"):
        hyperpeft.inject(create_vit(), "parallel", adapter="arc")


@pytest.mark.parametrize("training", [False, True])
def test_adapters_inherit_mode_device_and_dtype(training):
    model = hyperpeft.inject(create_vit().to("meta", torch.float64).train(training), adapter="arc")
    assert {module.training for module in model.modules()} == {training}
    assert {(p.device.type, p.dtype) for p in model.parameters()} == {("meta", torch.float64)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", KINDS)
def test_remove_restores_base_model(kind, dtype):
    model = create_random_model("xcit_nano_12_p8_224", img_size=32, depth=1).to(dtype).train()
    model.cls_token.requires_grad_(False)
    original = copy.deepcopy(model)
    randomize_trainable_parameters(hyperpeft.inject(model, adapter=kind))
    model(create_images().to(dtype))  # In training mode, this must not update the BatchNorm statistics.
    assert sorted(map(str, describe_modules(hyperpeft.remove(model)))) == sorted(
        map(str, describe_modules(original))
    )
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert list(model.state_dict()) == list(original.state_dict())
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_summary_counts_every_parameter_once():
    model = hyperpeft.inject(create_vit(), adapter="token", blocks=[0, 2], rank=2)
    model.norm.requires_grad_(True)
    report = hyperpeft.summary(model)
    assert (report.adapter_parameters, report.head_parameters, report.other_parameters) == (4 * 123, 125, 48)
    assert report.frozen_parameters == sum(p.numel() for p in model.parameters() if not p.requires_grad)
    assert "0,2     attn  parallel   123" in str(report)


def test_import_is_lazy_and_skips_optional_dependencies():
    code = (
        "import sys, hyperpeft; assert 'torch' not in sys.modules; from hyperpeft import *;"
        "assert not {'matplotlib', 'onnx', 'hyperpeft.recipes', 'hyperpeft.analysis'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_linear_probe_rejects_blocks_argument():
    with pytest.raises(ValueError, match="trains only the head"):
        hyperpeft.inject(create_vit(), adapter="none", blocks=[0])


def test_custom_adapter_with_wrong_output_shape_raises():
    class PoolingAdapter(torch.nn.Module):
        def __init__(self, dim):
            super().__init__()

        def delta(self, x):
            return x.mean(1)

    with pytest.raises(ValueError, match=r"PoolingAdapter\.delta must return its input's shape"):
        hyperpeft.inject(create_vit(), adapter=PoolingAdapter)(create_images())


def test_block_with_missing_layer_is_rejected():
    model = create_vit()
    del model.blocks[1].drop_path1
    with pytest.raises(ValueError, match=r"blocks\.1 lacks a layer"):
        hyperpeft.inject(model)
