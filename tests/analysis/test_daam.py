import copy
from functools import partial

import pytest
import timm
import torch
from torch import nn

import hyperpeft
from hyperpeft import analysis


def compute_reference_daam(model, image, target):
    """DAAM of one image in float64, with explicit loops over the q, k and v of timm's ViT."""
    model = copy.deepcopy(model).double()
    qkv_outputs, attention_outputs = [], []
    for block in model.blocks:
        block.attn.qkv.register_forward_hook(lambda module, args, qkv: qkv_outputs.append(qkv[0].detach()))
        block.attn.proj.register_forward_pre_hook(lambda module, args: attention_outputs.append(args[0]))
    class_score = model(image[None].double().requires_grad_())[0, target]
    gradients = torch.autograd.grad(class_score, attention_outputs)
    accumulated_scores, maps = 0, []
    for block, qkv, gradient in zip(model.blocks, qkv_outputs, gradients, strict=True):
        heads = range(block.attn.num_heads)
        q, k, v = qkv.unflatten(1, (3, len(heads), -1)).unbind(1)
        weights = [(k[:, head] @ q[0, head] / q.shape[2] ** 0.5).softmax(0) for head in heads]
        scores = []
        for patch in range(model.num_prefix_tokens, len(qkv)):
            weighted_value = torch.cat([weights[head][patch] * v[patch, head] for head in heads])
            scores.append(max(0.0, float(weighted_value @ gradient[0, 0].clamp(min=0))))
        scores = torch.tensor(scores) - min(scores)
        accumulated_scores = accumulated_scores + (scores / scores.max() if scores.any() else scores)
        maps.append(accumulated_scores.view(4, 6))
    return torch.stack(maps)


@pytest.mark.parametrize(
    "overrides",
    [{}, {"adapter": "arc", "reg_tokens": 2}, {"adapter": None, "name": "deit_tiny_distilled_patch16_224"}],
)
def test_daam_matches_reference_implementation(create_model, overrides):
    model, inputs, targets = create_model(**overrides), torch.randn(5, 3, 32, 48), [3, 0, 1, 4, 2]
    expected = torch.stack(
        [compute_reference_daam(model, *pair) for pair in zip(inputs, targets, strict=True)]
    )
    assert expected[:, -1].amax((1, 2)).min() >= 1
    torch.testing.assert_close(analysis.daam(model, inputs, targets), expected, atol=1e-3, rtol=0)


def test_daam_explains_the_prediction_by_default(create_model, inputs):
    model = create_model()
    block_maps = analysis.daam(model, inputs, accumulate=False)
    torch.testing.assert_close(block_maps.cumsum(1), analysis.daam(model, inputs, model(inputs).argmax(1)))
    assert not torch.allclose(block_maps.cumsum(1), analysis.daam(model, inputs, model(inputs).argmin(1)))


def test_merging_and_freezing_preserve_maps(create_model, inputs):
    model = create_model(adapter="arc", options={"rank": 4})
    expected = analysis.daam(model, inputs, 2)
    hyperpeft.merge_arc(model).requires_grad_(False)
    with torch.inference_mode():
        torch.testing.assert_close(analysis.daam(model, inputs.clone(), 2), expected, atol=1e-3, rtol=0)


def test_daam_restores_state_of_model_in_training_mode(create_model, inputs, capture_state):
    model = create_model(drop_path_rate=0.5, patch_drop_rate=0.5)
    expected = analysis.daam(model, inputs)
    model.train().set_grad_checkpointing()
    model.blocks[1].eval()
    before = capture_state(model)
    assert torch.equal(analysis.daam(model, inputs), expected)
    with pytest.raises(AssertionError, match="Input height"):
        analysis.daam(model, inputs[:, :, :8])
    assert capture_state(model) == before
    assert not inputs.requires_grad


@pytest.mark.parametrize(
    ("name", "overrides"),
    [("beit_base_patch16_224", {}), ("eva02_tiny_patch14_224", {"num_heads": 3, "scale_attn_inner": True})],
)
def test_patch_with_zero_attention_weight_has_zero_attribution(create_model, inputs, name, overrides):
    model = create_model(name, global_pool="token", **overrides)
    assert analysis.daam(model, inputs)[:, -1, 1, 2].all()
    key_mask = torch.arange(25) != 1 + 1 * 6 + 2  # After the class token, row 1 and column 2 of a 4 x 6 grid.
    for block in model.blocks:
        block.attn.attn_drop.register_forward_pre_hook(lambda module, args: args[0] * key_mask)
    maps = analysis.daam(model, inputs)[:, -1]
    assert maps.any()
    assert not maps[:, 1, 2].any()


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"name": "swin_tiny_patch4_window7_224"}, "no class token"),
        ({"global_pool": "avg"}, "global_pool='avg'"),
        ({"num_classes": 0}, "no classifier"),
        ({"name": "vit_small_patch16_18x2_224"}, "plain softmax attention"),
    ],
)
def test_daam_rejects_unsupported_architecture(create_model, inputs, overrides, reason):
    with pytest.raises(analysis.NotApplicableError, match=reason):
        analysis.daam(create_model(adapter=None, **overrides), inputs)


@pytest.mark.parametrize("target", [5, -1, 1.5, [0, 1, 2], []])
def test_invalid_target_is_rejected(create_model, inputs, target):
    with pytest.raises(ValueError, match="one class from 0 to 4"):
        analysis.daam(create_model(), inputs, target)


@pytest.mark.parametrize("analyze", [analysis.daam, analysis.patch_routing])
def test_model_without_transformer_blocks_is_not_applicable(inputs, analyze):
    for model in (timm.create_model("test_resnet"), nn.Linear(2, 2)):
        with pytest.raises(analysis.NotApplicableError, match="supported transformer blocks"):
            analyze(model, inputs)


@pytest.mark.parametrize("analyze", [analysis.daam, analysis.patch_routing])
def test_model_with_two_backbones_is_not_applicable(create_model, inputs, analyze):
    model = nn.ModuleDict({"student": create_model(adapter=None), "teacher": create_model(adapter=None)})
    with pytest.raises(analysis.NotApplicableError, match=r"model\.student, model\.teacher"):
        analyze(model, inputs)


@pytest.mark.parametrize("adapter", [None, "hyper"])
@pytest.mark.parametrize(
    "wrap", [nn.Sequential, partial(torch.compile, backend="eager")], ids=["Sequential", "compile"]
)
def test_wrapped_model_has_the_same_maps(create_model, inputs, wrap, adapter):
    model = create_model(adapter=adapter)
    assert torch.equal(analysis.daam(wrap(model), inputs), analysis.daam(model, inputs))
