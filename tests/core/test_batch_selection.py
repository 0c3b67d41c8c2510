"""select_adapters: each row of a batch equals the output of its own adapter."""

import asyncio
import contextvars
import copy
import threading
from contextlib import contextmanager
from types import MethodType

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import (
    compute_relative_error,
    create_images,
    create_swin,
    create_vit,
    randomize_trainable_parameters,
)
from operators import OperatorTrace
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.utils.checkpoint import checkpoint
from variants import VARIANTS

import hyperpeft
from hyperpeft import select_adapters

pytestmark = pytest.mark.filterwarnings("ignore:merge_arc")


class Gain(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(dim))

    def delta(self, x, mask=None):
        return self.gain * x.mean(1, keepdim=True).expand_as(x)


class ScaledARC(hyperpeft.ARCAdapter):
    def delta(self, x, mask=None):
        return 2 * super().delta(x, mask)


# The class count and the arguments of inject, by name.
TASKS = {
    "hyper": (3, {}),
    "hyper2": (7, {}),
    "loop": (2, {"self_loop": True, "cls_update": "mean", "placement": "pre", "rank": 3}),
    "token": (4, {"adapter": "token", "placement": "post", "sites": "mlp", "blocks": [0]}),
    "arc": (6, {"adapter": "arc", "rank": 4, "dropout": 0.0}),
    "arc2": (2, {"adapter": "arc", "rank": 4, "dropout": 0.0}),
    "subclass": (2, {"adapter": ScaledARC, "rank": 4, "dropout": 0.0}),
    "custom": (3, {"adapter": Gain, "placement": "post"}),
    "probe": (9, {"adapter": "none"}),
}


def add_tasks(model, tasks=TASKS):
    for name, (class_count, options) in tasks.items():
        hyperpeft.inject(model, name=name, **options)
        if class_count:
            model.reset_classifier(class_count)
        randomize_trainable_parameters(model)
    return model.train(model.training)


def add_equal_tasks(model, count, **options):
    return add_tasks(model, {f"task{index}": (2 + index % 3, options) for index in range(count)})


def compute_separately(model, names, images, method="forward"):
    outputs = []
    for row, name in enumerate(names):
        with hyperpeft.activate(model, name):
            outputs.append(getattr(model, method)(images[row : row + 1])[0])
    return outputs


@torch.no_grad()
def assert_rows_match(model, names, images=None, method="forward", tolerance=1e-4):
    images = create_images(len(names)) if images is None else images
    expected_rows = compute_separately(model, names, images, method)
    with select_adapters(model, names):
        actual = getattr(model, method)(images)
    assert actual.shape[-1] == max(row.shape[-1] for row in expected_rows)
    for row, expected in zip(actual, expected_rows, strict=True):
        assert compute_relative_error(row[..., : expected.shape[-1]], expected) < tolerance
        assert (row[..., expected.shape[-1] :] == -torch.inf).all()


@pytest.fixture(scope="module", params=[create_vit, create_swin], ids=["vit", "swin"])
def shared_model(request):
    torch.manual_seed(0)
    return add_tasks(request.param())


@given(names=st.lists(st.sampled_from([*TASKS, None]), min_size=1, max_size=6))
def test_each_row_equals_the_output_of_its_adapter(shared_model, names):
    assert_rows_match(shared_model, names)


def test_features_and_head_can_be_called_separately(shared_model):
    names = [*TASKS, None]
    assert_rows_match(shared_model, names, method="forward_features")
    images = create_images(len(names))
    with select_adapters(shared_model, names):
        features = shared_model.forward_features(images)
        assert torch.equal(shared_model.forward_head(features), shared_model(images))
        assert shared_model.forward_head(features, pre_logits=True).isfinite().all()
        assert torch.equal(shared_model.forward_intermediates(images)[0], features)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_family_takes_a_mixed_batch(variant):
    model = VARIANTS[variant].build()
    add_tasks(model, {name: (None, TASKS[name][1]) for name in ("hyper", "arc", "arc2")})
    assert_rows_match(model, ["arc", "hyper", "arc2"], VARIANTS[variant].create_images(3), tolerance=1e-3)


@pytest.mark.parametrize("variant", ["deit-distilled", "crossvit", "volo", "maxvit"])
def test_families_with_several_or_composite_heads_pad_their_logits(variant):
    model = add_equal_tasks(VARIANTS[variant].build(), 2)
    assert_rows_match(model, ["task1", None, "task0"], VARIANTS[variant].create_images(3), tolerance=1e-3)


@pytest.mark.parametrize(("create_model", "pool"), [(create_vit, "avg"), (create_swin, "max")])
def test_custom_heads_and_other_pooling_share_a_batch(create_model, pool):
    model = add_equal_tasks(create_model(), 3)
    model.reset_classifier(8, pool)
    with hyperpeft.activate(model, "task0"):
        holder, name = (model.head, "fc") if hasattr(model.head, "fc") else (model, "head")
        setattr(holder, name, nn.Sequential(nn.Linear(model.num_features, 6), nn.GELU(), nn.Linear(6, 4)))
    assert_rows_match(model, ["task2", "task0", None, "task1", "task2"])
    assert_rows_match(model, ["task2", "task2"])


@torch.no_grad()
def test_single_name_gives_the_exact_output_and_modifies_nothing(shared_model):
    state_dict, head = copy.deepcopy(shared_model.state_dict()), shared_model.head
    for name in ("hyper", "arc", None):
        with hyperpeft.activate(shared_model, name):
            expected = shared_model(create_images(3))
        with select_adapters(shared_model, name):
            assert torch.equal(shared_model(create_images(3)), expected)
            assert shared_model.head is head
    torch.testing.assert_close(shared_model.state_dict(), state_dict, rtol=0, atol=0)


def test_half_precision_backbone_and_autocast_take_a_mixed_batch():
    names = ["task0", "task1", None]
    model = add_equal_tasks(create_vit().bfloat16(), 2)
    assert_rows_match(model, names, create_images(3).bfloat16(), tolerance=0.05)
    with torch.autocast("cpu"):
        assert_rows_match(add_equal_tasks(create_vit(), 2), names, tolerance=0.05)


@pytest.mark.parametrize("kind", ["hyper", "token", "arc"])
@pytest.mark.parametrize("create_model", [create_vit, create_swin])
@torch.no_grad()
def test_operator_count_does_not_grow_with_the_adapter_count(create_model, kind):
    model, counts = add_equal_tasks(create_model(), 8, adapter=kind), []
    for name_count in (2, 8):
        with (
            select_adapters(model, [f"task{row % name_count}" for row in range(9)]),
            OperatorTrace() as trace,
        ):
            model(create_images(9))
        counts.append(trace.count_operators())
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    "modify",
    [
        lambda adapter: adapter.scale.data.mul_(3),
        lambda adapter: setattr(adapter, "temperature", 3.0),
        lambda adapter: setattr(adapter.up, "weight", nn.Parameter(3 * adapter.up.weight)),
        lambda adapter: adapter.register_forward_hook(lambda module, args, output: 2 * output),
    ],
    ids=["value", "option", "parameter", "hook"],
)
def test_change_between_two_requests_takes_effect(modify):
    model = add_equal_tasks(create_vit(global_pool="avg"), 2)
    assert_rows_match(model, ["task0", "task1"])
    modify(hyperpeft.summary(model).sites[0].adapter)
    assert_rows_match(model, ["task0", "task1"])


def collect_gradients(model):
    gradients = {key: each.grad for key, each in model.named_parameters() if each.grad is not None}
    model.zero_grad()
    return gradients


def compute_loss(logits):
    return nn.functional.cross_entropy(logits, torch.ones(len(logits), dtype=torch.long), reduction="sum")


@pytest.mark.parametrize("mode", ["plain", "lean", "checkpoint", "reentrant", "lean+checkpoint"])
@pytest.mark.parametrize(
    "names", [["hyper", "arc", "custom", "hyper2", "hyper", "subclass"], ["arc"] * 2], ids=str
)
@pytest.mark.parametrize("create_model", [create_vit, create_swin])
def test_each_adapter_gets_the_gradients_that_it_gets_alone(create_model, names, mode, monkeypatch):
    monkeypatch.setattr("timm.layers.config._USE_REENTRANT_CKPT", mode == "reentrant")
    model = add_tasks(create_model(drop_path_rate=0.0, global_pool="avg")).train()
    images = create_images(len(names))
    for row, name in enumerate(names):
        with hyperpeft.activate(model, name):
            compute_loss(model(images[row : row + 1])).backward()
    expected, flags = collect_gradients(model), [each.requires_grad for each in model.parameters()]
    model.set_grad_checkpointing(mode not in ("plain", "lean"))
    if "lean" in mode:
        hyperpeft.lean(model)
    with select_adapters(model, names):
        loss = compute_loss(model(images))
    with select_adapters(model, "token"):  # Backward must use the selection of its forward pass.
        loss.backward()
    actual = collect_gradients(model)
    assert actual.keys() == expected.keys()
    for name in set(names):
        keys = [key for key in expected if f".{name}." in key]
        pair = (torch.cat([each[key].flatten() for key in keys]) for each in (actual, expected))
        assert compute_relative_error(*pair) < (0.05 if "lean" in mode else 1e-3)
    assert flags == [each.requires_grad for each in model.parameters()]


def test_optimizer_moves_only_the_selected_adapters_and_not_frozen_parameters():
    model = add_equal_tasks(create_vit(global_pool="avg"), 3).train()
    with hyperpeft.activate(model, "task0"):
        frozen = hyperpeft.summary(model).sites[0].adapter.prototypes.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    for names in (["task0", "task1"], ["task0", "task0"]):
        before = {key: each.clone() for key, each in model.named_parameters()}
        optimizer.zero_grad(set_to_none=False)
        with select_adapters(model, names):
            compute_loss(model(create_images())).backward()
        optimizer.step()
        changed = {key for key, each in model.named_parameters() if not torch.equal(each, before[key])}
        assert changed == {
            key
            for key, each in model.named_parameters()
            if each is not frozen and any(f".{name}." in key for name in names)
        }


def test_diverged_adapter_does_not_affect_the_other_rows():
    model = add_equal_tasks(create_vit(), 2).train()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.fill_(torch.nan)
    with select_adapters(model, ["task0", "task1"]):
        compute_loss(logits := model(create_images())).backward()
    assert logits[0, :2].isfinite().all()
    gradients = [each for key, each in collect_gradients(model).items() if ".task0." in key]
    assert gradients
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint_around_the_model_or_a_direct_block_call_is_refused(use_reentrant):
    model, images = add_equal_tasks(create_vit(), 2), create_images().requires_grad_()
    for module, x in ((model, images), (model.blocks[0], model.patch_embed(images))):
        with select_adapters(model, "task0"), pytest.raises(RuntimeError, match="around the whole model"):
            checkpoint(module, x, use_reentrant=use_reentrant)
    checkpoint(model, images, use_reentrant=use_reentrant).sum().backward()
    assert model.head.weight.grad.any()


def test_nested_reentrant_checkpoints_are_refused(monkeypatch):
    monkeypatch.setattr("timm.layers.config._USE_REENTRANT_CKPT", True)
    model = add_equal_tasks(create_vit(), 2).train()
    model.blocks[0] = checkpoint_wrapper(model.blocks[0], CheckpointImpl.REENTRANT)
    model.set_grad_checkpointing()
    with select_adapters(model, "task0"), pytest.raises(RuntimeError, match="nested reentrant"):
        model(create_images()).sum().backward()


def test_loss_that_a_hook_computes_inside_a_checkpoint_reaches_the_selected_adapter():
    model, losses, gradients = add_equal_tasks(create_vit(), 2).train(), [], []
    model.blocks[1].mlp.register_forward_hook(
        lambda module, args, output: losses.append(output.square().sum())
    )
    for is_checkpointed in (False, True):
        model.set_grad_checkpointing(is_checkpointed)
        with select_adapters(model, "task0"):
            model(create_images())
        losses.pop().backward()
        gradients.append(collect_gradients(model))
    assert gradients[0]
    torch.testing.assert_close(*gradients)


def test_adapter_that_is_deactivated_inside_the_block_still_trains():
    model = add_equal_tasks(create_vit(global_pool="avg"), 2).train()
    with select_adapters(model, "task1"):
        hyperpeft.activate(model, "task0")
        compute_loss(model(create_images())).backward()
    assert collect_gradients(model).keys() == {key for key, _ in model.named_parameters() if ".task1." in key}


def test_step_after_a_selection_does_not_synchronize():
    model = add_equal_tasks(create_vit(), 2).train()
    optimizer = hyperpeft.create_optimizer(model)
    with select_adapters(model, "task0"):
        compute_loss(model(create_images())).backward()
    with OperatorTrace() as trace:
        optimizer.step()
    assert torch.ops.aten._local_scalar_dense.default not in [operator for operator, *_ in trace.calls]


@pytest.mark.parametrize("open_block", [select_adapters, hyperpeft.activate])
def test_interleaved_generators_are_refused_and_context_managers_nest(open_block):
    model = add_equal_tasks(create_vit(), 2)

    def stream_logits(name):
        with open_block(model, name):
            yield model(create_images())

    first = stream_logits("task0")
    next(first)
    with pytest.raises(RuntimeError, match="stream_logits yielded inside"):
        next(stream_logits("task1"))
    first.close()
    with contextmanager(stream_logits)("task0") as outer, contextmanager(stream_logits)("task1") as inner:
        assert (outer.shape[1], inner.shape[1]) == (2, 3)


def test_context_that_outlives_the_block_is_refused():
    model = add_equal_tasks(create_vit(), 2)
    with select_adapters(model, "task0"):
        context = contextvars.copy_context()
    with pytest.raises(RuntimeError, match="block that has ended"):
        context.run(model, create_images())


@pytest.mark.parametrize("wrapper", ["closure", "method"])
def test_method_that_the_user_wrapped_uses_the_selected_head(wrapper):
    model = add_equal_tasks(create_vit(), 2)
    original = model.forward_head
    model.forward_head = {
        "closure": lambda x: 2 * original(x),
        "method": MethodType(lambda self, x: self.head(x[:, 1]), model),
    }[wrapper]
    assert_rows_match(model, np.array(["task0", "task1"]))


def test_hook_in_a_composite_head_applies_to_its_rows():
    model = add_equal_tasks(create_swin(), 2)
    model.head.drop.register_forward_hook(lambda module, args, output: 2 * output)
    assert_rows_match(model, ["task0", "task1"])


def test_replaced_block_forward_and_fx_tracing_are_refused():
    model = add_equal_tasks(create_vit(), 1)
    hyperpeft.activate(model, None)
    with select_adapters(model, "task0"):
        with pytest.raises(RuntimeError, match="fx cannot trace"):
            torch.fx.symbolic_trace(model)
        model.blocks[0].forward = lambda x: x
        with pytest.raises(RuntimeError, match="did not run"):
            model(create_images())


def test_training_an_inactive_adapter_under_ddp_is_refused(monkeypatch):
    model = add_equal_tasks(create_vit(), 2).train()
    monkeypatch.setattr(nn.parallel.DistributedDataParallel, "_active_ddp_module", model)
    with select_adapters(model, "task0"), pytest.raises(RuntimeError, match="DDP and FSDP"):
        model(create_images())


def test_selection_is_local_to_the_thread_and_to_the_asyncio_task():
    model, images = add_equal_tasks(create_vit(), 3), create_images(1)
    names = ["task0", "task1", "task2"]
    expected = compute_separately(model, names, images.expand(3, -1, -1, -1))

    async def predict(name, barrier):
        with select_adapters(model, name):
            await barrier.wait()
            return model(images)[0]

    async def predict_concurrently():
        barrier = asyncio.Barrier(len(names))
        return await asyncio.gather(*(predict(name, barrier) for name in names))

    torch.testing.assert_close(asyncio.run(predict_concurrently()), expected)
    outputs = []
    with select_adapters(model, "task0"):
        thread = threading.Thread(target=lambda: outputs.append(model(images)[0]))
        thread.start()
        thread.join()
        with select_adapters(model, "task1"):
            outputs.append(model(images)[0])
        outputs.append(model(images)[0])
    torch.testing.assert_close(outputs, expected[::-1])


@pytest.mark.parametrize("target", ["model", "blocks"])
@torch.no_grad()
def test_torch_compile_does_not_ignore_a_selection(target):
    torch.compiler.reset()
    model = add_equal_tasks(create_vit(depth=1, global_pool="avg"), 2)
    for module in [model] if target == "model" else model.blocks:
        module.compile(backend="eager")
    active_logits = model(create_images())
    assert_rows_match(model, ["task0", "task1"], method="__call__")
    assert torch.equal(model(create_images()), active_logits)


def test_checkpointing_a_block_that_the_user_compiled_is_refused():
    torch.compiler.reset()
    model = add_equal_tasks(create_vit(depth=1, global_pool="avg"), 2).train()
    model.set_grad_checkpointing()
    model.blocks[0].compile(backend="eager")
    with select_adapters(model, "task0"), pytest.raises(RuntimeError, match="compile_blocks"):
        model(create_images())


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        (["task0"], ValueError, "1 names, but the batch has 2 images"),
        (["task0", "cats"], ValueError, "no adapter 'cats'"),
        (["task0", "features"], ValueError, "head of the adapter 'features' is not a classifier"),
        (["task0", 1], TypeError, r"names\[1\] must be a str or None"),
        ({"task0", "features"}, TypeError, "got set"),
        ([], ValueError, "names is empty"),
    ],
)
def test_invalid_names_are_refused_before_any_computation(names, error, message):
    model, images = add_equal_tasks(create_vit(), 1), create_images()
    hyperpeft.inject(model, name="features").reset_classifier(0)
    with OperatorTrace() as trace, pytest.raises(error, match=message), select_adapters(model, names):
        model(images)
    assert not trace.calls
