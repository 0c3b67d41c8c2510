"""Feature extraction, variable input sizes, padding masks, and behavior specific to one timm family."""

import pytest
import torch
from models import KINDS, PLACEMENTS, create_images, create_swin, create_vit, randomize_trainable_parameters
from variants import VARIANTS

import hyperpeft


def record_first_site_routing(model):
    """Return a list to which each forward pass appends the routing matrices of the first adapter."""
    routings = []
    adapter = hyperpeft.summary(model).sites[0].adapter
    adapter.register_forward_pre_hook(lambda module, args: routings.append(module.routing(*args)))
    return routings


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "variant", ["dinov2-registers", "eva02", "swin", "swinv2-padded", "pit-distilled", "davit-padded"]
)
def test_feature_extractor_adapts_reloads_and_merges(variant, kind, tmp_path):
    def create_model():
        definition = VARIANTS[variant]
        return definition._replace(
            kwargs=definition.kwargs | {"features_only": True, "out_indices": (0, 1)}
        ).build()

    model, x = create_model(), VARIANTS[variant].create_images()
    base_features = model(x)
    torch.testing.assert_close(hyperpeft.inject(model, adapter=kind)(x), base_features)
    adapted_features = randomize_trainable_parameters(model)(x)
    assert not any(map(torch.allclose, adapted_features, base_features, strict=True))
    hyperpeft.save_adapter(model, tmp_path / "adapter.safetensors")
    torch.testing.assert_close(
        hyperpeft.load_adapter(create_model(), tmp_path / "adapter.safetensors")(x), adapted_features
    )
    if kind == "hyper":
        classifier = hyperpeft.inject(VARIANTS[variant].build())
        expected_count = hyperpeft.summary(classifier).sites[0].adapter.prefix_tokens
        assert hyperpeft.summary(model).sites[0].adapter.prefix_tokens == expected_count
    if kind == "arc":
        base_model = create_model()
        base_model.load_state_dict(hyperpeft.merge_arc(model).state_dict())
        torch.testing.assert_close(base_model(x), adapted_features, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("create_model", [create_vit, create_swin])
def test_forward_intermediates_applies_adapters_in_headless_model(create_model):
    model = randomize_trainable_parameters(hyperpeft.inject(create_model(num_classes=0)))
    features, _ = model.forward_intermediates(create_images())
    assert torch.equal(features, model.forward_features(create_images()))
    assert not torch.allclose(features, create_model(num_classes=0).forward_features(create_images()))
    assert hyperpeft.summary(model).head_parameters == 0


@pytest.mark.parametrize("resized", [False, True])
@pytest.mark.parametrize(
    ("create_model", "dynamic_kwargs"),
    [(create_vit, {"dynamic_img_size": True}), (create_swin, {"strict_img_size": False})],
)
def test_routing_follows_dynamic_and_changed_image_size(create_model, dynamic_kwargs, resized):
    x = torch.randn(2, 3, 48, 64)
    kwargs = {} if resized else dynamic_kwargs
    base_model, model = create_model(**kwargs), hyperpeft.inject(create_model(**kwargs))
    if resized:
        window_kwargs = {"window_size": 4} if create_model is create_swin else {}
        base_model.set_input_size((48, 64), **window_kwargs)
        model.set_input_size((48, 64), **window_kwargs)
    torch.testing.assert_close(model(x), base_model(x))
    routings = record_first_site_routing(model)
    assert not torch.allclose(randomize_trainable_parameters(model)(x), base_model(x))
    assert routings[0].shape[1] == 48 * 64 // model.patch_embed.patch_size[0] ** 2


def test_prefix_tokens_are_not_routed_under_patch_dropout():
    model = hyperpeft.inject(create_vit(patch_drop_rate=0.5, reg_tokens=2)).train()
    routings = record_first_site_routing(model)
    model(create_images())
    assert routings[0].shape == (2, 8, 8)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("variant", ["naflex", "naflex-rope", "gemma4"])
def test_logits_are_independent_of_padding_patches(variant, placement, checkpointing):
    model = randomize_trainable_parameters(
        hyperpeft.inject(VARIANTS[variant].build(), placement, cls_update="mean")
    )
    model.set_grad_checkpointing(checkpointing)
    patch_mask = torch.tensor([[True] * 16 + [False] * 4])
    coordinates = torch.cat(
        [torch.cartesian_prod(torch.arange(4), torch.arange(4)), torch.zeros(4, 2).long()]
    )
    patches = torch.rand(1, 20, 8 * 8 * 3)

    def compute_logits(patch_count):
        batch = {"patches": patches, "patch_coord": coordinates[None], "patch_valid": patch_mask}
        return model({key: value[:, :patch_count] for key, value in batch.items()})

    expected = compute_logits(20)
    patches[:, 16:] = torch.rand(1, 4, 192)
    torch.testing.assert_close(compute_logits(20), expected)
    if variant != "gemma4":  # Its pooling grid depends on the padded length.
        torch.testing.assert_close(compute_logits(16), expected)


def test_shape_changing_attention_is_skipped_by_default_and_rejected_if_requested():
    model = hyperpeft.inject(VARIANTS["hiera"].build())
    assert "skipped: the branch changes the shape" in str(hyperpeft.summary(model))
    with pytest.raises(ValueError, match="'attn' in block 1"):
        hyperpeft.inject(VARIANTS["hiera"].build(), blocks=[0, 1])


def test_single_site_of_fused_branches_is_rejected():
    with pytest.raises(ValueError, match="one adapter applies to both"):
        hyperpeft.inject(VARIANTS["parallel-scaling"].build(), sites="mlp")


def test_summary_lists_class_token_blocks():
    model = hyperpeft.inject(VARIANTS["cait"].build())
    assert "class token: blocks_token_only.0" in str(hyperpeft.summary(model))


@pytest.mark.parametrize(
    ("variant", "attention_bias", "bias_first"),
    [
        ("vit", True, False),
        ("beit", True, False),
        ("eva02-post-norm", True, False),
        ("eva02", True, True),
        ("swin", True, True),
        ("aimv2", False, False),
        ("swinv2-padded", False, False),
    ],
)
def test_arc_has_bias_only_where_it_can_be_merged(variant, attention_bias, bias_first):
    site = hyperpeft.summary(hyperpeft.inject(VARIANTS[variant].build(), adapter="arc")).sites[0]
    assert (site.adapter.bias is not None, site.adapter.bias_first) == (attention_bias, bias_first)
    assert site.note.startswith("no bias") != attention_bias
