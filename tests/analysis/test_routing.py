import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import hyperpeft
from hyperpeft import analysis


def compute_reference_routing(patches, adapter):
    cosines = F.cosine_similarity(patches[..., None, :], adapter.prototypes, dim=-1)
    return (cosines / adapter.temperature).softmax(-1)


def get_adapter(model, block, site):
    return next(
        row.adapter for row in hyperpeft.summary(model).sites if (row.block, row.site) == (block, site)
    )


def test_recording_matches_routing_equation_and_preserves_model(create_model, inputs, capture_state):
    model, norm_outputs = create_model(reg_tokens=2), []
    model.blocks[1].norm2.register_forward_hook(lambda module, args, output: norm_outputs.append(output))
    before, logits = capture_state(model), model(inputs)
    with analysis.record_routing(model) as routing:
        assert torch.equal(model(inputs), logits)
    model(inputs)
    assert list(routing) == [(block, site) for block in range(3) for site in ("attn", "mlp")]
    expected = compute_reference_routing(norm_outputs[0][:, 3:], get_adapter(model, 1, "mlp"))
    torch.testing.assert_close(routing[1, "mlp"], expected)
    assert not routing[1, "mlp"].requires_grad
    assert capture_state(model) == before


def test_model_state_is_restored_after_error(create_model, inputs, capture_state):
    model = create_model().train()
    before = capture_state(model)
    with pytest.raises(AssertionError, match="Input height"), analysis.record_routing(model):
        model(inputs[:, :, :8])
    with pytest.raises(AssertionError, match="Input height"):
        analysis.patch_routing(model, inputs[:, :, :8])
    assert capture_state(model) == before


def test_calls_accumulate_and_statistics_exclude_padding(create_model, inputs):
    model = create_model(dynamic_img_size=True)
    with analysis.record_routing(model) as outer_routing:
        model(inputs)
        with analysis.record_routing(model) as inner_routing:
            model(inputs[:1, :, :16])
    assert outer_routing[0, "attn"].shape == (3, 24, 8)
    assert not outer_routing[0, "attn"][2, 12:].any()
    torch.testing.assert_close(
        analysis.routing_entropy(outer_routing)[0, "attn"][2:],
        analysis.routing_entropy(inner_routing)[0, "attn"],
    )


def test_checkpointing_records_each_image_once(create_model, inputs):
    model = create_model().train()
    model.set_grad_checkpointing()
    with analysis.record_routing(model) as routing:
        model(inputs).sum().backward()
    assert {len(matrices) for matrices in routing.values()} == {2}


def test_compiled_model_is_recorded(create_model, inputs):
    compiled = torch.compile(create_model(depth=1), backend="eager")
    compiled(inputs)
    with analysis.record_routing(compiled) as routing:
        compiled(inputs)
    assert routing[0, "mlp"].shape == (2, 24, 8)


def test_parallel_branches_have_distinct_site_names(create_model, inputs):
    grids = analysis.patch_routing(create_model("vit_small_patch16_18x2_224", depth=1), inputs)
    assert sorted(site for _, site in grids) == ["attn", "attn2", "mlp", "mlp2"]


@pytest.mark.parametrize("adapter", [None, "token"])
def test_model_without_hyper_adapter_is_rejected(create_model, adapter):
    with (
        pytest.raises(analysis.NotApplicableError, match="no active HyperAdapter"),
        analysis.record_routing(create_model(adapter=adapter)),
    ):
        pass


def test_reading_empty_recording_raises(create_model):
    with (
        analysis.record_routing(create_model()) as routing,
        pytest.raises(ValueError, match="Call the model"),
    ):
        analysis.routing_entropy(routing)


def test_statistics_match_a_worked_example():
    routing = {(0, "mlp"): torch.tensor([[[1.0, 0.0], [0.5, 0.5]], [[0.5, 0.5], [0.0, 0.0]]])}
    expected_entropy = [math.log(2) / 2, math.log(2)]
    assert analysis.routing_entropy(routing)[0, "mlp"].tolist() == pytest.approx(expected_entropy)
    assert analysis.hyperedge_usage(routing)[0, "mlp"].tolist() == pytest.approx([2 / 3, 1 / 3])


@given(hyperedges=st.integers(1, 9), logit_scale=st.floats(0, 1e4))
def test_statistics_stay_in_range(hyperedges, logit_scale):
    routing = {(0, "mlp"): (torch.randn(2, 7, hyperedges) * logit_scale).softmax(-1)}
    entropy = analysis.routing_entropy(routing)[0, "mlp"]
    assert 0 <= entropy.min() <= entropy.max() <= math.log(hyperedges) + 1e-5
    assert analysis.hyperedge_usage(routing)[0, "mlp"].sum().item() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    ("size", "overrides", "grid_shape"),
    [
        ((32, 48), {"reg_tokens": 4}, (4, 6)),
        ((48, 32), {"class_token": False, "global_pool": "avg"}, (6, 4)),
        ((36, 50), {}, (4, 6)),
        ((36, 50), {"dynamic_img_size": True, "dynamic_img_pad": True}, (5, 7)),
    ],
)
def test_perturbing_one_patch_changes_only_its_grid_cell(create_model, size, overrides, grid_shape):
    inputs = torch.zeros(2, 3, *size)
    inputs[1, :, 8:16, 24:32] = torch.randn(3, 8, 8)
    baseline, perturbed = analysis.patch_routing(create_model(img_size=size, **overrides), inputs)[0, "attn"]
    assert baseline.shape == (*grid_shape, 8)
    assert ((baseline - perturbed).abs().sum(-1) > 1e-5).nonzero().tolist() == [[1, 3]]


@pytest.mark.parametrize("size", [(32, 48), (44, 28)])
def test_swin_grids_match_the_feature_maps_at_every_stage(create_model, size):
    model, norm_outputs = create_model("swin_tiny_patch4_window7_224", img_size=size), []
    for stage in model.layers:
        for block in stage.blocks:
            block.norm1.register_forward_hook(lambda module, args, output: norm_outputs.append(output))
    grids = analysis.patch_routing(model, torch.randn(2, 3, *size))
    assert len(norm_outputs) == 4
    for block, features in enumerate(norm_outputs):
        expected = compute_reference_routing(features, get_adapter(model, block, "attn"))
        torch.testing.assert_close(grids[block, "attn"], expected)
