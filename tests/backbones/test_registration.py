"""`register_block`, on a model with the structure and the habits of the original DINOv2 repository."""

import pytest
import torch
from models import create_images, create_vit, randomize_parameters, randomize_trainable_parameters
from timm.models.vision_transformer import Block as TimmBlock
from torch import nn

import hyperpeft
from hyperpeft import analysis
from hyperpeft.backbones import registration

ATTN = {"norm": "norm1", "layer": "attn", "scale": "ls1", "inputs": ["attn.qkv"], "output": "attn.proj"}
MLP = {"norm": "norm2", "layer": "mlp", "scale": "ls2", "inputs": ["mlp.0"], "output": "mlp.2"}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.proj = nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        return self.proj(nn.functional.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attn, self.ls1 = nn.LayerNorm(16), Attention(), nn.Linear(16, 16)
        self.norm2, self.ls2 = nn.LayerNorm(16), nn.Identity()
        self.mlp = nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 16))

    def forward(self, x):
        x = x + self.ls1(self.attn(x=self.norm1(x)))
        return x + self.ls2(self.mlp(self.norm2(x)))


class NestedTensorBlock(Block):
    def forward(self, x_or_x_list):
        return super().forward(x_or_x_list)


class Model(nn.Module):
    def __init__(self, class_count=5):
        super().__init__()
        self.register_count = 2
        self.patch_embed, self.tokens = nn.Conv2d(3, 16, 8, 8), nn.Parameter(torch.zeros(1, 3, 16))
        self.blocks = nn.Sequential(NestedTensorBlock(), NestedTensorBlock())
        self.head = nn.Linear(16, class_count)
        torch.manual_seed(0)
        randomize_parameters(self).eval()

    def forward(self, x):
        patches = self.patch_embed(x).flatten(2).mT
        return self.head(self.blocks(torch.cat([self.tokens.expand(len(x), -1, -1), patches], 1)).mean(1))


@pytest.fixture(autouse=True)
def isolate_registrations(monkeypatch):
    monkeypatch.setattr(registration, "_BLOCKS", {})
    monkeypatch.setattr(registration, "_MODELS", set())


def register(**changes):
    arguments = {"attn": ATTN, "mlp": MLP, "model_class": Model}
    arguments["prefix_tokens"] = lambda model: 1 + model.register_count
    hyperpeft.register_block(NestedTensorBlock, **arguments | changes)


def assert_rejected_without_modification(model, message):
    classes, keys = [type(module) for module in model.modules()], list(model.state_dict())
    with pytest.raises(ValueError, match=message):
        hyperpeft.inject(model)
    assert ([type(module) for module in model.modules()], list(model.state_dict())) == (classes, keys)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_unregistered_block_is_rejected_by_name():
    assert_rejected_without_modification(Model(), "cannot adapt Model: .* NestedTensorBlock.*register_block")


@pytest.mark.parametrize(("kind", "placement"), [("hyper", "parallel"), ("arc", "pre"), ("arc", "post")])
def test_registered_block_adapts_reloads_and_merges(kind, placement, tmp_path):
    register()
    model, x = Model(), create_images()
    base_logits = model(x)
    torch.testing.assert_close(hyperpeft.inject(model, placement, adapter=kind, rank=3)(x), base_logits)
    assert (hyperpeft.summary(model).head_parameters, hyperpeft.summary(model).other_parameters) == (85, 0)
    logits = randomize_trainable_parameters(model)(x)
    hyperpeft.save_adapter(model, path := tmp_path / "adapter.safetensors")
    assert torch.equal(hyperpeft.load_adapter(Model(class_count=2), path)(x), logits)
    if kind == "hyper":
        assert analysis.patch_routing(model, x)[0, "attn"].shape == (2, 4, 4, 8)
    else:
        base_model = Model()
        base_model.load_state_dict(hyperpeft.merge_arc(model).state_dict())
        torch.testing.assert_close(base_model(x), logits, rtol=1e-4, atol=1e-4)


def test_block_that_calls_super_runs_under_compile_blocks():
    register()
    model, x = randomize_trainable_parameters(hyperpeft.inject(Model())), create_images()
    expected = model(x)
    torch.testing.assert_close(hyperpeft.compile_blocks(model, backend="eager")(x), expected)


def test_parallel_update_is_added_after_the_scale():
    register()
    model, x = randomize_trainable_parameters(hyperpeft.inject(Model(), sites="attn")), torch.randn(2, 19, 16)
    block, adapter = model.blocks[0], hyperpeft.summary(model).sites[0].adapter
    hidden = x + block.ls1(block.attn(block.norm1(x))) + adapter.delta(block.norm1(x))
    torch.testing.assert_close(block(x), hidden + block.mlp(block.norm2(hidden)))


def test_registered_block_is_adapted_inside_a_timm_model():
    class HalvedBlock(TimmBlock):
        def forward(self, x):
            x = x + self.attn(self.norm1(x)) / 2
            return x + self.mlp(self.norm2(x))

    mlp = MLP | {"inputs": "mlp.fc1", "output": "mlp.fc2", "scale": "mlp"}
    hyperpeft.register_block(HalvedBlock, attn=ATTN | {"scale": "attn"}, mlp=mlp, prefix_tokens=1)
    model = randomize_trainable_parameters(hyperpeft.inject(create_vit(block_fn=HalvedBlock), adapter="arc"))
    expected = model(create_images())
    torch.testing.assert_close(hyperpeft.merge_arc(model)(create_images()), expected, rtol=1e-4, atol=1e-4)


def test_misspelled_path_is_rejected():
    register(mlp=MLP | {"inputs": ["mlp.0", "mlp.gate"]})
    assert_rejected_without_modification(Model(), r"blocks\.0 has no 'mlp\.gate'")


def test_sequence_first_attention_is_rejected():
    register(attn=ATTN | {"inputs": ["attn.in_proj"], "output": "attn.out_proj"})
    model = Model()
    model.blocks[0].attn = nn.MultiheadAttention(16, 2)
    assert_rejected_without_modification(model, r"blocks\.0 has .* batch_first=False")


@pytest.mark.parametrize("placement", ["parallel", "pre"])
def test_norm_that_both_branches_call_raises_instead_of_being_adapted_twice(placement):
    class SharedNormBlock(Block):
        def forward(self, x):
            x = x + self.ls1(self.attn(self.norm1(x)))
            return x + self.ls1(self.mlp(self.norm1(x)))

    hyperpeft.register_block(SharedNormBlock, attn=ATTN, mlp=MLP, prefix_tokens=3, model_class=Model)
    model = Model()
    model.blocks = nn.Sequential(SharedNormBlock())
    with pytest.raises(RuntimeError, match=r"attn adapter of blocks\.0 would run twice"):
        hyperpeft.inject(model, placement, "attn")(create_images())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attn": {"norm": "norm1"}}, "attn must be a dict with the keys"),
        ({"mlp": MLP | {"layer": 3}}, "values of mlp must be attribute paths"),
        ({"prefix_tokens": -1}, "prefix_tokens must be at least 0"),
        ({"model_class": "Model"}, "model_class must be a subclass"),
    ],
)
def test_invalid_registration_registers_nothing(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        register(**changes)
    assert_rejected_without_modification(Model(), "cannot adapt Model")
