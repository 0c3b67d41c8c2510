"""load_adapter: heads, headless models and custom classes."""

import subprocess
import sys

import pytest
import timm
import torch
from models import (
    KINDS,
    create_images,
    create_random_model,
    create_swin,
    create_vit,
    randomize_trainable_parameters,
)
from storage.helpers import (
    FIXTURE_DIRECTORY,
    assert_load_refused,
    assert_round_trip,
    rewrite_file,
    run_training_steps,
    save_trained_adapter,
)
from torch import nn
from variants import FLAT, VARIANTS

import hyperpeft


class Gate(nn.Module):
    def __init__(self, dim, gain=1.0):
        super().__init__()
        self.gain, self.weight = gain, nn.Parameter(torch.zeros(dim))

    def delta(self, x):
        return self.gain * self.weight * x.tanh()


def create_distilled_deit(**kwargs):
    return create_random_model("deit_tiny_distilled_patch16_224", **FLAT | kwargs)


def create_vit_with_mlp_head(activation=nn.GELU):
    model = create_vit()
    model.head = nn.Sequential(nn.Linear(24, 7), nn.BatchNorm1d(7), activation(), nn.Linear(7, 3)).eval()
    return model


def test_new_process_reproduces_the_logits(path):
    torch.save(
        save_trained_adapter(path, rank=3, cls_update="mean")(create_images()), path.with_suffix(".pt")
    )
    code = (
        "import sys, torch, hyperpeft, models;"
        "model = hyperpeft.load_adapter(models.create_vit(num_classes=1000), sys.argv[1]);"
        "torch.testing.assert_close(model(models.create_images()), torch.load(sys.argv[2]))"
    )
    command = [sys.executable, "-c", code, path, path.with_suffix(".pt")]
    subprocess.run(command, check=True, cwd=FIXTURE_DIRECTORY.parent)


@pytest.mark.parametrize(("saved_class_count", "model_class_count"), [(5, 1000), (0, 5), (0, 0)])
@pytest.mark.parametrize("create_model", [create_vit, create_swin, create_distilled_deit])
def test_classifier_is_rebuilt_to_match_the_file(create_model, saved_class_count, model_class_count, path):
    model = save_trained_adapter(path, create_model(num_classes=saved_class_count))
    loaded = hyperpeft.load_adapter(create_model(num_classes=model_class_count), path)
    assert torch.equal(loaded(create_images()), model(create_images()))
    assert loaded.num_classes == saved_class_count


@pytest.mark.parametrize("create_model", [create_vit, create_swin, create_distilled_deit])
def test_model_without_classifier_gets_the_features_of_a_classifier_file(create_model, path):
    model = save_trained_adapter(path, create_model())
    expected = model.forward_head(model.forward_features(create_images()), pre_logits=True)
    loaded = hyperpeft.load_adapter(create_model(num_classes=0), path)
    assert torch.equal(loaded(create_images()), expected)
    assert loaded.num_classes == 0


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("out_indices", [(0,), (0, 1)])
@pytest.mark.parametrize("create_model", [create_vit, create_swin])
def test_feature_extractor_gets_the_features_of_a_classifier_file(create_model, out_indices, kind, path):
    model = hyperpeft.inject(create_model(), adapter=kind)
    for name, parameter in model.named_parameters():
        if name.endswith(("0.norm1.weight", "1.norm2.weight")) or name == "norm.weight":
            parameter.requires_grad_(True)
    hyperpeft.save_adapter(randomize_trainable_parameters(model), path)
    expected = model.forward_intermediates(create_images(), out_indices, intermediates_only=True)
    if create_model is create_swin:
        expected = [features.permute(0, 2, 3, 1) for features in expected]

    extractor = create_model(features_only=True, out_indices=out_indices)
    base_weights = create_model().state_dict()
    for key, tensor in extractor.state_dict().items():
        tensor.copy_(base_weights[key.removeprefix("model.").replace("layers_", "layers.")])
    assert_load_refused(path, "differs", create_model(seed=1, features_only=True, out_indices=out_indices))
    hyperpeft.load_adapter(extractor, path)
    torch.testing.assert_close(extractor(create_images()), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["cait", "xcit", "convit", "pit-distilled"])
def test_feature_extractor_may_lack_the_class_token_and_its_blocks(name, path):
    variant = VARIANTS[name]
    save_trained_adapter(path, variant.build())
    extractor = variant._replace(kwargs=variant.kwargs | {"features_only": True, "out_indices": (0,)}).build()
    base_weights = {key.replace("_", "."): tensor for key, tensor in variant.build().state_dict().items()}
    for key, tensor in extractor.state_dict().items():
        tensor.copy_(base_weights[key.partition(".")[2].replace("_", ".")])
    [base_features] = extractor(variant.create_images())
    [features] = hyperpeft.load_adapter(extractor, path)(variant.create_images())
    assert not torch.allclose(features, base_features)


def test_model_without_classifier_must_have_every_tensor_of_its_layers(path):
    save_trained_adapter(path)
    model = create_vit(num_classes=0)
    model.blocks[2].attn.qkv.bias = None
    assert_load_refused(path, r"has no backbone\.blocks\.2\.attn\.qkv\.bias", model)


def test_classifier_that_was_added_after_inject_loads_into_the_headless_base_model(path):
    model = hyperpeft.inject(create_vit(num_classes=0))
    model.reset_classifier(4)
    assert_round_trip(randomize_trainable_parameters(model), create_vit(num_classes=0), path)


def test_checkpoint_without_classifier_gets_the_head_unless_the_user_asked_for_none(path):
    def create_dinov2(**kwargs):
        model = timm.create_model("vit_small_patch14_dinov2", **FLAT | kwargs).eval()
        model.load_state_dict(base_weights, strict=False)
        return model

    base_weights = create_random_model("vit_small_patch14_dinov2", **FLAT, num_classes=0).state_dict()
    model = save_trained_adapter(path, create_dinov2(num_classes=5))
    assert torch.equal(hyperpeft.load_adapter(create_dinov2(), path)(create_images()), model(create_images()))
    assert hyperpeft.load_adapter(create_dinov2(num_classes=0), path)(create_images()).shape == (2, 32)
    assert hyperpeft.load_adapter(nn.Sequential(create_dinov2()), path)(create_images()).shape == (2, 32)


@pytest.mark.parametrize(("create_model", "global_pool"), [(create_vit, "avg"), (create_swin, "max")])
def test_pooling_that_was_changed_after_inject_is_restored(create_model, global_pool, path):
    model = hyperpeft.inject(create_model())
    model.reset_classifier(5, global_pool)
    assert_round_trip(randomize_trainable_parameters(model), create_model(), path)


def test_custom_head_loads_only_into_an_equal_head(path):
    model = hyperpeft.inject(create_vit_with_mlp_head())
    model.train()(create_images())
    assert model.head[1].num_batches_tracked == 1
    assert_round_trip(model, create_vit_with_mlp_head(), path)
    assert_load_refused(path, "pass such a module as `head`")
    assert_load_refused(path, r"head\.head\.2 is ReLU\(\) instead of GELU", create_vit_with_mlp_head(nn.ReLU))


@pytest.mark.parametrize("kind", KINDS)
def test_training_resumes_exactly_after_loading(kind, path):
    model = hyperpeft.inject(create_vit(), adapter=kind)
    model.blocks[0].norm1.requires_grad_(True)
    hyperpeft.save_adapter(run_training_steps(model), path)
    resumed = run_training_steps(hyperpeft.load_adapter(create_vit(), path))
    torch.testing.assert_close(resumed.state_dict(), run_training_steps(model).state_dict(), rtol=0, atol=0)


def test_custom_adapter_class_is_found_but_never_imported(path):
    model = save_trained_adapter(path, adapter=Gate, gain=3.0)
    assert torch.equal(hyperpeft.load_adapter(create_vit(), path)(create_images()), model(create_images()))
    rewrite_file(path, adapter="this:Zen")
    assert_load_refused(path, "'this:Zen' is unknown")
    assert "this" not in sys.modules


def test_file_cannot_change_the_backbone_of_other_adapters(path):
    model = hyperpeft.inject(create_vit())
    model.norm.requires_grad_(True)
    hyperpeft.save_adapter(randomize_trainable_parameters(model), path)
    assert_load_refused(path, "other adapters rely on", hyperpeft.inject(create_vit()), name="second")


def test_second_file_does_not_unfreeze_the_backbone_of_other_adapters(path):
    source = hyperpeft.inject(create_vit())
    source.norm.requires_grad_(True)
    hyperpeft.save_adapter(source, path)
    assert hyperpeft.load_adapter(create_vit(), path).norm.weight.requires_grad
    assert not hyperpeft.load_adapter(
        hyperpeft.inject(create_vit()), path, name="b"
    ).norm.weight.requires_grad
