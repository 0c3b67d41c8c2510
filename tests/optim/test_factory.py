"""Which parameters `create_optimizer` takes, at which rates, and what it rejects."""

import copy

import peft
import pytest
import torch
from models import create_images, create_vit
from optim.common import assert_equal_parameters, get_trainable_parameters, run_steps
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import hyperpeft
from hyperpeft.recipes import Settings


class CustomAdapter(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.linear = nn.Linear(dim, dim)

    def delta(self, x):
        return self.linear(x)


def describe_updates(model, **arguments):
    """For each parameter that a step updates: its learning rate, and whether it gets Muon."""
    optimizer = hyperpeft.create_optimizer(model, **arguments)
    run_steps(model, optimizer, [0])
    updates = {
        parameter: (group["lr"], "momentum_buffer" in optimizer.state[parameter])
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter in optimizer.state
    }
    assert updates.keys() == set(get_trainable_parameters(model))
    return updates


def add_lora(model):
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["qkv"]), model).head.requires_grad_(True)
    return model


@pytest.mark.parametrize(
    ("method", "prepare", "lr", "uses_muon"),
    [
        ("hyper", hyperpeft.inject, 1e-2, True),
        ("arc", lambda model: hyperpeft.inject(model, adapter="arc"), 2e-2, True),
        ("token", lambda model: hyperpeft.inject(model, adapter="token"), 1e-2, True),
        ("token", lambda model: hyperpeft.inject(model, adapter=CustomAdapter), 1e-2, True),
        ("none", lambda model: hyperpeft.inject(model, adapter="none"), 3e-3, False),
        ("lora", add_lora, 1e-2, True),
        ("lora", lambda model: add_lora(hyperpeft.inject(model, adapter="none")), 1e-2, True),
        ("full", lambda model: model, 3e-4, False),
    ],
)
def test_defaults_are_those_of_train(method, prepare, lr, uses_muon):
    model = prepare(create_vit())
    updates = describe_updates(model)
    assert updates.pop(model.head.weight) == (2.5e-3 if uses_muon else lr, False)
    assert set(updates.values()) == {(lr, False), (lr, uses_muon)}
    settings = Settings(adapter=method).resolve_defaults("vtab")
    assert (settings.lr, settings.optimizer) == (lr, "muon" if uses_muon else "adamw")


def test_unfrozen_weights_have_the_rate_of_full_fine_tuning_unless_lr_is_given():
    backbone = hyperpeft.inject(create_vit(), adapter="arc")
    unfrozen_weight = backbone.blocks[0].mlp.fc1.weight.requires_grad_(True)
    model = nn.ModuleDict({"backbone": backbone, "outer": nn.Linear(5, 8), "table": nn.Embedding(8, 8)})
    updates = describe_updates(model)
    assert updates[unfrozen_weight] == (3e-4, False)
    assert updates[model.outer.weight] == (2e-2, True)
    assert updates[model.outer.bias] == updates[model.table.weight] == (2e-2, False)
    assert {lr for lr, _ in describe_updates(model, lr=0.5, head_lr=0.5).values()} == {0.5}


@pytest.mark.parametrize(
    ("adapter", "arguments", "expected"),
    [("arc", {"lr": 0.5}, 2.5e-3), ("arc", {"lr": 1e-3}, 1e-3), ("none", {"lr": 0.5}, 0.5)],
)
def test_head_rate_is_capped_beside_an_adapter(adapter, arguments, expected):
    model = hyperpeft.inject(create_vit(), adapter=adapter)
    assert describe_updates(model, algorithm="muon", **arguments)[model.head.weight] == (expected, False)


def test_head_rate_is_rejected_under_adamw():
    with pytest.raises(ValueError, match="needs algorithm='muon'"):
        hyperpeft.create_optimizer(hyperpeft.inject(create_vit(), adapter="none"), head_lr=0.1)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_one_optimizer_trains_each_adapter_as_its_own_would(set_to_none):
    def train_step(model, optimizer):
        model(create_images()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none)

    model = create_vit()
    for kind in ("arc", "hyper"):
        hyperpeft.inject(model, adapter=kind, name=kind)
    reference = copy.deepcopy(model)
    optimizer = hyperpeft.create_optimizer(model)
    for name in ("arc", "hyper", "hyper", "arc", "hyper"):
        hyperpeft.activate(model, name)
        train_step(model, optimizer)
    for name, step_count, lr in (("arc", 2, 2e-2), ("hyper", 3, 1e-2)):
        hyperpeft.activate(reference, name)
        reference_optimizer = hyperpeft.create_optimizer(reference, lr)
        for _ in range(step_count):
            train_step(reference, reference_optimizer)
    assert_equal_parameters(model, reference)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"lr": -1}, ValueError, "lr must be at least 0, got -1"),
        ({"lr": float("nan")}, ValueError, "lr must be finite"),
        ({"lr": "1e-3"}, TypeError, "lr must be a number"),
        ({"weight_decay": -0.1}, ValueError, "weight_decay must be at least 0"),
        ({"algorithm": "sgd"}, ValueError, "unknown algorithm 'sgd'"),
    ],
)
def test_invalid_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        hyperpeft.create_optimizer(hyperpeft.inject(create_vit()), **arguments)


def test_unsuitable_model_is_rejected():
    with pytest.raises(TypeError, match=r"model must be .* got generator"):
        hyperpeft.create_optimizer(create_vit().parameters())
    with pytest.raises(ValueError, match="no trainable parameters"):
        hyperpeft.create_optimizer(create_vit().requires_grad_(False))


@pytest.fixture
def process_group():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def test_sharded_model_is_rejected(process_group):
    model = fully_shard(hyperpeft.inject(create_vit()), mesh=init_device_mesh("cpu", (1,)))
    with pytest.raises(ValueError, match=r"DTensor.*FSDP2"):
        hyperpeft.create_optimizer(model)


def test_ddp_wrapper_trains_like_its_module(process_group):
    model = hyperpeft.inject(create_vit())
    reference = copy.deepcopy(model)
    for module in (nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), reference):
        optimizer = hyperpeft.create_optimizer(module)
        for _ in range(3):
            optimizer.zero_grad()
            module(create_images()).square().mean().backward()
            optimizer.step()
    assert_equal_parameters(model, reference)


def test_sparse_gradient_is_rejected_before_any_update():
    model = nn.ModuleList([hyperpeft.inject(create_vit()), nn.Embedding(4, 4, sparse=True)])
    initial_model = copy.deepcopy(model)
    (model[0](create_images()).sum() + model[1](torch.tensor(1)).sum()).backward()
    with pytest.raises(ValueError, match="sparse gradient"):
        hyperpeft.create_optimizer(model).step()
    assert_equal_parameters(model, initial_model)
