"""An adapted block runs every adapter and every hook, or raises."""

import copy
from functools import partial
from types import MethodType

import pytest
import torch
from models import KINDS, PLACEMENTS, create_images, create_vit, randomize_trainable_parameters
from storage.helpers import assert_round_trip
from timm.models.vision_transformer import Block
from torch import nn
from variants import VARIANTS

import hyperpeft


class Residual(nn.Linear):
    """A custom adapter whose `delta` calls its own `forward`."""

    def __init__(self, dim):
        super().__init__(dim, dim)

    def delta(self, x):
        return self(x).tanh()


def create_trained_vit(**options):
    return randomize_trainable_parameters(hyperpeft.inject(create_vit(), **options))


def record_called_modules(model, inputs):
    called_paths = []
    for path, module in model.named_modules():
        module.register_forward_hook(
            lambda hooked, *_, path=path: called_paths.append((path, type(hooked).__name__))
        )
    output = model(inputs)
    return [entry for entry in called_paths if "adapt" not in entry[0]], output


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("variant", ["vit", "tinyvit-padded", "vitamin", "parallel-things"])
def test_hooks_of_the_base_model_run_as_before(variant, placement):
    inputs = VARIANTS[variant].create_images()
    model = randomize_trainable_parameters(hyperpeft.inject(VARIANTS[variant].build(), placement))
    expected_output = model(inputs)
    called_modules, output = record_called_modules(model, inputs)
    assert called_modules == record_called_modules(VARIANTS[variant].build(), inputs)[0]
    assert torch.equal(output, expected_output)


def test_hooks_of_a_custom_adapter_run_and_can_change_its_output():
    model = create_trained_vit(adapter=Residual, blocks=[0], sites="mlp")
    adapter = hyperpeft.summary(model).sites[0].adapter
    x = torch.randn(2, 3, 24)
    assert torch.equal(adapter(x), nn.functional.linear(x, adapter.weight, adapter.bias))
    adapter.register_forward_hook(lambda module, args, kwargs, output: kwargs.get("base"), with_kwargs=True)
    assert torch.equal(
        model.forward_features(create_images()), create_vit().forward_features(create_images())
    )


def forward_without_adapters(self, x, *args, **kwargs):
    x = x + self.attn(self.norm1(x))
    return x + self.mlp(self.norm2(x))


REPLACEMENTS = {
    "class": lambda block: ("__class__", type("Other", (Block,), {"forward": forward_without_adapters})),
    "subclass": lambda block: (
        "__class__",
        type("Other", (type(block),), {"forward": forward_without_adapters}),
    ),
    "method": lambda block: ("forward", MethodType(forward_without_adapters, block)),
}


@pytest.mark.parametrize("replacement", REPLACEMENTS)
def test_replaced_forward_raises_and_loses_nothing(replacement, tmp_path):
    model = create_trained_vit()
    expected, block = model(create_images()), model.blocks[1]
    name, value = REPLACEMENTS[replacement](block)
    original = getattr(block, name)
    setattr(block, name, value)
    for each in (model, copy.deepcopy(model)):
        with pytest.raises(RuntimeError, match=r"adapters of blocks\.1 did not run"):
            each(create_images())
    hyperpeft.save_adapter(model, tmp_path / "adapter")
    assert torch.equal(hyperpeft.load_adapter(create_vit(), tmp_path / "adapter")(create_images()), expected)
    setattr(block, name, original)
    assert torch.equal(model(create_images()), expected)
    assert not block._forward_hooks


def test_class_with_the_same_forward_keeps_the_adapters():
    model, subclass = create_trained_vit(), type("Annotated", (Block,), {})
    expected = model(create_images())
    model.blocks[1].__class__ = subclass
    assert torch.equal(model(create_images()), expected)
    assert type(hyperpeft.remove(model).blocks[1]) is subclass


def test_wrappers_around_forward_keep_the_adapters_and_work_after_merging():
    model = hyperpeft.lean(create_trained_vit(adapter="arc", dropout=0.0))
    expected = model(create_images())
    for module in model.modules():
        module.forward = partial(module.forward)
    assert torch.equal(model(create_images()), expected)
    torch.testing.assert_close(hyperpeft.merge_arc(model).train()(create_images()), expected)


def test_layer_that_no_longer_reaches_its_adapter_raises():
    model = hyperpeft.inject(VARIANTS["vitamin"].build(), "pre")
    model.blocks[0].mlp = nn.Sequential(model.blocks[0].mlp)
    with pytest.raises(RuntimeError, match=r"mlp adapter of blocks\.0 did not run.*'mlp\.norm'"):
        model(create_images())


@pytest.mark.parametrize("kind", [*KINDS, Residual])
def test_offloaded_model_gives_the_same_logits(kind, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = create_trained_vit(adapter=kind)
    expected = model(create_images())
    accelerate.cpu_offload(model, torch.device("cpu"))
    assert torch.equal(model(create_images()), expected)
    with pytest.raises(ValueError, match=r"meta device.*remove_hook_from_submodules"):
        hyperpeft.save_adapter(model, tmp_path / "adapter")
    for function in (
        hyperpeft.remove,
        hyperpeft.merge_arc,
        lambda model: hyperpeft.inject(model, name="second"),
    ):
        with pytest.raises(ValueError, match="remove_hook_from_submodules"):
            function(model)

    accelerate.hooks.remove_hook_from_submodules(model)
    assert_round_trip(model, create_vit(), tmp_path / "adapter")
    assert torch.equal(hyperpeft.remove(model)(create_images()), create_vit()(create_images()))


def test_model_whose_offloading_was_removed_can_be_adapted():
    accelerate = pytest.importorskip("accelerate")
    model = accelerate.cpu_offload(create_vit(), torch.device("cpu"))
    accelerate.hooks.remove_hook_from_submodules(model)
    torch.manual_seed(0)
    actual = randomize_trainable_parameters(hyperpeft.inject(model))(create_images())
    torch.manual_seed(0)
    assert torch.equal(actual, create_trained_vit()(create_images()))
