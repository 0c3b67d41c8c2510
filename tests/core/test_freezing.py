"""The BatchNorm statistics of a frozen backbone are constant."""

import copy
from types import SimpleNamespace

import pytest
import torch
from models import create_images, create_random_model
from storage.helpers import get_backbone_keys
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn

import hyperpeft


def create_xcit():
    return create_random_model("xcit_nano_12_p8_224", img_size=32, depth=1)


def get_statistics(model):
    return {key: buffer.clone() for key, buffer in model.named_buffers() if "running" in key}


@pytest.mark.parametrize("name", ["xcit_nano_12_p8_224", "tiny_vit_5m_224"])
def test_statistics_are_constant_in_train_mode(name):
    model = hyperpeft.inject(create_random_model(name).train())
    expected = copy.deepcopy(dict(model.named_buffers()))
    model(create_images())
    model.eval().train()(create_images())
    for child in model.children():
        child.train()
    model(create_images())
    assert any("running_mean" in key for key in expected)
    torch.testing.assert_close(dict(model.named_buffers()), expected, rtol=0, atol=0)


def test_update_bn_estimates_only_the_unfrozen_statistics():
    model = hyperpeft.inject(create_xcit())
    model.blocks[0].local_mp.bn.requires_grad_(True)
    averaged = AveragedModel(model)
    update_bn([create_images()], averaged)
    before, after = get_statistics(model), get_statistics(averaged.module)
    changed_keys = [key for key in before if not torch.equal(before[key], after[key])]
    assert changed_keys == ["blocks.0.local_mp.bn.running_mean", "blocks.0.local_mp.bn.running_var"]


def test_weight_averaging_of_lightning_keeps_the_statistics(tmp_path):
    callbacks = pytest.importorskip("lightning.pytorch.callbacks")
    base_model = create_xcit()
    base_model.train()(create_images())  # Makes `num_batches_tracked` nonzero.
    model = hyperpeft.inject(base_model)
    expected = get_statistics(model)
    callback = callbacks.StochasticWeightAveraging(swa_lrs=0.1)
    callback.reset_batch_norm_and_save_state(SimpleNamespace(modules=model.modules, device="cpu"))
    model.train()(create_images())
    callback.reset_momenta()
    torch.testing.assert_close(get_statistics(model), expected, rtol=0, atol=0)
    hyperpeft.save_adapter(model, tmp_path / "adapter")
    assert get_backbone_keys(tmp_path / "adapter") == []


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_sets_any_statistics(assign):
    source = create_xcit()
    for module in source.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.reset_running_stats()
    model = hyperpeft.inject(create_xcit())
    model.load_state_dict(hyperpeft.inject(source).state_dict(), assign=assign)
    torch.testing.assert_close(get_statistics(model), get_statistics(source), rtol=0, atol=0)
