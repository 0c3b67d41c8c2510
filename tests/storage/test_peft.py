"""Hugging Face peft's LoRA on the same model as an adapter."""

import pytest
from models import create_swin, create_vit, randomize_trainable_parameters
from storage.helpers import assert_load_refused, assert_round_trip, get_backbone_keys
from torch import nn

import hyperpeft

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:merge_arc")


def add_lora(model, alpha=4, wrap=False):
    config = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["qkv"])
    return peft.get_peft_model(model, config) if wrap else peft.inject_adapter_in_model(config, model)


def get_trainable_names(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize("kind", ["hyper", "arc", "none"])
def test_both_orders_train_both_methods_and_give_the_same_file(kind, wrap, tmp_path):
    lora_first = hyperpeft.inject(add_lora(create_vit(), wrap=wrap), adapter=kind)
    lora_last = add_lora(hyperpeft.inject(create_vit(), adapter=kind), wrap=wrap)
    expected = {
        name
        for name, _ in lora_first.named_parameters()
        if "lora" in name or "adapt" in name or "head" in name
    }
    assert get_trainable_names(lora_first) == get_trainable_names(lora_last) == expected

    lora_last.load_state_dict(randomize_trainable_parameters(lora_first).state_dict())
    assert_round_trip(lora_first, add_lora(create_vit()), tmp_path / "first")
    assert_round_trip(lora_last, add_lora(create_vit(), wrap=True), tmp_path / "last")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "last").read_bytes()
    assert [".lora_" in key for key in get_backbone_keys(tmp_path / "last")] == [True] * 6


def test_lora_on_an_outer_module_does_not_freeze_the_adapters():
    model = hyperpeft.inject(nn.Sequential(create_vit()))
    expected = get_trainable_names(model)
    assert {name for name in get_trainable_names(add_lora(model)) if "lora" not in name} == expected


def test_user_can_freeze_the_adapters_after_adding_lora():
    model = add_lora(hyperpeft.inject(create_vit())).requires_grad_(False)
    assert not get_trainable_names(model)


def test_remove_keeps_lora_trainable():
    model = hyperpeft.remove(hyperpeft.inject(add_lora(create_vit())))
    assert get_trainable_names(model) == get_trainable_names(add_lora(create_vit()))


def test_frozen_lora_is_saved_and_needs_the_same_lora(path):
    model = randomize_trainable_parameters(add_lora(hyperpeft.inject(create_vit()))).requires_grad_(False)
    assert_round_trip(model, add_lora(create_vit()), path)
    assert_load_refused(path, "scaling", add_lora(create_vit(), alpha=8))
    assert_load_refused(path, "unexpected tensor .*lora_A.*peft's")


def test_arc_keeps_its_equation_when_lora_hides_the_layers_that_determine_it(path):
    model = randomize_trainable_parameters(add_lora(hyperpeft.inject(create_swin(), adapter="arc")))
    assert hyperpeft.summary(model).sites[0].adapter.bias_first
    assert_round_trip(model, add_lora(create_swin()), path)


@pytest.mark.parametrize("is_lora_first", [False, True])
@pytest.mark.parametrize("options", [{"modules_to_save": ["head"]}, {"bias": "all"}], ids=str)
def test_other_parameters_that_peft_trains_stay_trainable(options, is_lora_first, path):
    def wrap(model):
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["qkv"], **options))

    model = hyperpeft.inject(wrap(create_vit())) if is_lora_first else wrap(hyperpeft.inject(create_vit()))
    assert get_trainable_names(wrap(create_vit())) <= get_trainable_names(model)
    assert not any("original_module" in name for name in get_trainable_names(model))
    assert_round_trip(randomize_trainable_parameters(model), wrap(create_vit()), path)


def test_merged_or_disabled_lora_is_refused(path):
    model = hyperpeft.inject(add_lora(create_vit(), wrap=True))
    with model.disable_adapter(), pytest.raises(ValueError, match="is disabled"):
        hyperpeft.save_adapter(model, path)
    model.merge_adapter()
    with pytest.raises(ValueError, match="is merged"):
        hyperpeft.save_adapter(model, path)
