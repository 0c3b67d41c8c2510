"""timm's EMA, optimizer factory and head replacement work on an adapted model."""

import pytest
import torch
from models import compute_relative_error, create_images
from stacks.common import (
    compute_loss,
    copy_state_dict,
    create_adapted_model,
    create_base_model,
    find_changed_keys,
    get_trainable_parameters,
    inject_random_adapter,
    parametrize_family,
    parametrize_kind,
    run_training_steps,
)
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV3
from torch import nn

import hyperpeft


@parametrize_family
@parametrize_kind
@pytest.mark.parametrize("exclude_buffers", [False, True])
def test_ema_converges_to_trained_model(family, kind, exclude_buffers):
    model = create_adapted_model(family, kind)
    ema = ModelEmaV3(model, decay=0.5, exclude_buffers=exclude_buffers)
    before = copy_state_dict(ema.module)
    ema.update(run_training_steps(model))
    assert find_changed_keys(before, ema.module) == set(get_trainable_parameters(model))
    assert compute_relative_error(ema(create_images()), model(create_images())) > 1e-3
    for _ in range(25):
        ema.update(model)
    assert compute_relative_error(ema(create_images()), model(create_images())) < 1e-5


@parametrize_family
@parametrize_kind
def test_ema_saves_only_the_adapter_and_merges(family, kind, tmp_path):
    model = create_adapted_model(family, kind)
    ema = ModelEmaV3(model, decay=0.9)
    for _ in range(3):
        ema.update(run_training_steps(model, steps=1))
    expected, training_logits = ema(create_images()), model(create_images())
    hyperpeft.save_adapter(model, tmp_path / "model.safetensors")
    hyperpeft.save_adapter(ema.module, path := tmp_path / "ema.safetensors")
    assert path.stat().st_size == (tmp_path / "model.safetensors").stat().st_size
    assert torch.equal(hyperpeft.load_adapter(create_base_model(family), path)(create_images()), expected)
    if kind == "arc":
        base_model = create_base_model(family, seed=9)
        base_model.load_state_dict(hyperpeft.merge_arc(ema.module).state_dict())
        assert compute_relative_error(base_model(create_images()), expected) < 1e-5
        assert torch.equal(model(create_images()), training_logits)


@parametrize_family
def test_ema_wrapper_and_its_module_save_identical_files(family, tmp_path):
    ema = ModelEmaV3(create_adapted_model(family, "arc"))
    hyperpeft.save_adapter(ema, wrapper_path := tmp_path / "wrapper.safetensors")
    hyperpeft.save_adapter(ema.module, module_path := tmp_path / "module.safetensors")
    assert wrapper_path.read_bytes() == module_path.read_bytes()


def get_lr_scales(model):
    groups = create_optimizer_v2(model, "adamw", lr=1e-3, weight_decay=0.05, layer_decay=0.5).param_groups
    return {parameter: group["lr_scale"] for group in groups for parameter in group["params"]}


@parametrize_family
@parametrize_kind
def test_layer_decay_assigns_adapter_the_lr_scale_of_its_block(family, kind):
    model = create_base_model(family)
    base_scales = get_lr_scales(model)
    scales = get_lr_scales(inject_random_adapter(model, kind))
    assert set(scales) == set(get_trainable_parameters(model).values())
    for site in hyperpeft.summary(model).sites:
        expected = base_scales[model.get_submodule(site.path).norm1.weight]
        assert {scales.pop(parameter) for parameter in site.adapter.parameters()} == {expected}
    assert set(scales.values()) == {1.0}  # The head, and ARC's shared projections.


@parametrize_family
@parametrize_kind
@pytest.mark.parametrize("layer_decay", [None, 0.75])
def test_optimizer_factory_updates_only_active_adapter(family, kind, layer_decay):
    model = inject_random_adapter(create_adapted_model(family, "arc", name="inactive"), kind)
    optimizer = create_optimizer_v2(model, "adamw", lr=1e-2, weight_decay=0.05, layer_decay=layer_decay)
    before = copy_state_dict(model)
    compute_loss(model.train()(create_images(4))).backward()
    optimizer.step()
    assert find_changed_keys(before, model) == set(get_trainable_parameters(model))
    assert not [name for name in get_trainable_parameters(model) if "inactive" in name]


def reset_classifier(model):
    model.reset_classifier(7)


def assign_linear(model):
    parent, name = (model.head, "fc") if hasattr(model.head, "fc") else (model, "head")
    setattr(parent, name, nn.Linear(model.num_features, 7))


def assign_mlp(model):
    pool = [model.head.global_pool] if hasattr(model.head, "fc") else []
    layers = nn.Linear(model.num_features, 6, bias=False), nn.BatchNorm1d(6), nn.GELU(), nn.Linear(6, 7)
    model.head = nn.Sequential(*pool, *layers).train(model.training)


@parametrize_family
@pytest.mark.parametrize("replace_head", [reset_classifier, assign_linear, assign_mlp])
@pytest.mark.parametrize("timing", ["before inject", "after inject"])
def test_replaced_head_trains_switches_and_reloads(family, replace_head, timing, tmp_path):
    model = create_base_model(family)
    if timing == "before inject":
        replace_head(model)
    inject_random_adapter(model, "hyper")
    if timing == "after inject":
        replace_head(model)
    before = copy_state_dict(model)
    expected = run_training_steps(model)(create_images())
    assert expected.shape == (2, 7)
    assert find_changed_keys(before, model) == {key for key in before if "adapters" in key or "head" in key}
    with hyperpeft.activate(model, None):
        assert model(create_images()).shape == (2, 7 if timing == "before inject" else 5)
    assert torch.equal(model(create_images()), expected)
    hyperpeft.save_adapter(model, path := tmp_path / "adapter.safetensors")
    base_model = create_base_model(family)
    if replace_head is assign_mlp:  # The file stores a custom head's tensors, but not its architecture.
        replace_head(base_model)
    assert torch.equal(hyperpeft.load_adapter(base_model, path)(create_images()), expected)
