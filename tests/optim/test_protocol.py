"""The optimizer under schedulers, loss scaling, copying and graph capture."""

import copy
import io
import pickle

import pytest
import torch
from models import create_images, create_vit
from operators import OperatorTrace
from optim.common import assert_equal_parameters, run_steps, set_random_gradients
from timm.scheduler import CosineLRScheduler
from torch import nn
from torch.optim import lr_scheduler

import hyperpeft

SCHEDULERS = {
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=8),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 5),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step),
    "timm": lambda optimizer: CosineLRScheduler(optimizer, 5, warmup_t=2, warmup_lr_init=1e-3),
}


@pytest.fixture(params=["muon", "adamw"])
def create_pair(request):
    def create(device="cpu"):
        torch.manual_seed(0)
        model = hyperpeft.inject(create_vit()).to(device)
        return model, hyperpeft.create_optimizer(model, weight_decay=0.1, algorithm=request.param)

    return create


def advance_scheduler(scheduler, step):
    scheduler.step(step + 1) if isinstance(scheduler, CosineLRScheduler) else scheduler.step()


@pytest.mark.parametrize("name", SCHEDULERS)
def test_each_step_uses_the_scheduled_rate(create_pair, name):
    (model, optimizer), (reference, reference_optimizer) = create_pair(), create_pair()
    scheduler, rates = SCHEDULERS[name](optimizer), set()
    for step in range(4):
        # Loading discards the tensors that could hold the rate of an earlier step.
        state = reference_optimizer.state_dict() | {"param_groups": optimizer.state_dict()["param_groups"]}
        reference_optimizer.load_state_dict(state)
        run_steps(model, optimizer, [step])
        run_steps(reference, reference_optimizer, [step])
        rates.add(optimizer.param_groups[0]["lr"])
        advance_scheduler(scheduler, step)
    assert len(rates) == 4
    assert_equal_parameters(model, reference)


@pytest.mark.parametrize("name", ["cosine", "timm"])
def test_recorded_step_follows_the_scheduler_and_counts_steps(name):
    models = [hyperpeft.inject(create_vit())]
    models.append(copy.deepcopy(models[0]))
    for model, is_recorded in zip(models, (True, False), strict=True):
        optimizer = hyperpeft.create_optimizer(model, weight_decay=0.1)
        scheduler = SCHEDULERS[name](optimizer)
        set_random_gradients(model)
        optimizer.step()
        with OperatorTrace() as trace:
            optimizer.step()
        for step in range(3):
            advance_scheduler(scheduler, step)
            trace.replay() if is_recorded else optimizer.step()
    assert_equal_parameters(*models)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("name", ["cosine", "timm"])
def test_cuda_graph_of_a_step_equals_eager_steps(create_pair, name):
    pairs = [create_pair("cuda"), create_pair("cuda")]
    for (model, optimizer), is_captured in zip(pairs, (True, False), strict=True):
        scheduler, graph = SCHEDULERS[name](optimizer), torch.cuda.CUDAGraph()
        set_random_gradients(model)
        optimizer.step()
        if is_captured:
            with torch.cuda.graph(graph):
                optimizer.step()
        for step in range(3):
            advance_scheduler(scheduler, step)
            graph.replay() if is_captured else optimizer.step()
    assert_equal_parameters(pairs[0][0], pairs[1][0], 1e-5)


@pytest.mark.parametrize("form", ["assignment", "update", "tensor"])
def test_rate_of_zero_stops_training_however_it_is_set(create_pair, form):
    model, optimizer = create_pair()
    if form == "tensor":
        for group in optimizer.param_groups:
            group["lr"] = torch.tensor(0.01)
    run_steps(model, optimizer, [0])
    for group in optimizer.param_groups:
        match form:
            case "assignment":
                group["lr"] = 0
            case "update":
                group.update(lr=0)
            case "tensor":
                group["lr"].zero_()
    expected_model = copy.deepcopy(model)
    run_steps(model, optimizer, [1])
    assert_equal_parameters(model, expected_model)


def test_scaled_and_clipped_step_equals_a_closure_step(create_pair):
    (model, optimizer), (reference, reference_optimizer) = create_pair(), create_pair()
    scaler = torch.amp.GradScaler("cpu")
    for factor in (torch.inf, 1.0):  # The first step overflows, and is skipped.
        optimizer.zero_grad()
        loss = model(create_images()).square().mean()
        scaler.scale(factor * loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()

    def compute_gradients():
        loss = reference(create_images()).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        return loss

    assert reference_optimizer.step(compute_gradients) == loss
    assert_equal_parameters(model, reference)


@pytest.mark.parametrize("method", ["deepcopy", "pickle", "state_dict"])
def test_copy_continues_identically_and_independently(create_pair, method):
    model, optimizer = create_pair()
    run_steps(model, optimizer, range(2))
    if method == "state_dict":
        buffer = io.BytesIO()
        torch.save([model.state_dict(), optimizer.state_dict()], buffer)
        copies = create_pair()
        for target, state in zip(copies, torch.load(io.BytesIO(buffer.getvalue())), strict=True):
            target.load_state_dict(state)
    else:
        pair = model, optimizer
        copies = copy.deepcopy(pair) if method == "deepcopy" else pickle.loads(pickle.dumps(pair))
    for module, module_optimizer in ((model, optimizer), copies):
        run_steps(module, module_optimizer, [2])
        for group in module_optimizer.param_groups:
            group["lr"] /= 2
        run_steps(module, module_optimizer, [3])
    assert_equal_parameters(copies[0], model)


def test_state_of_another_model_or_algorithm_is_rejected_without_a_change():
    model, other_model = (hyperpeft.inject(create_vit(), rank=rank) for rank in (8, 4))
    optimizer = hyperpeft.create_optimizer(model)
    run_steps(model, optimizer, [0])
    expected_state = copy.deepcopy(optimizer.state_dict())
    for algorithm, message in (("muon", "no 'momentum_buffer' of shape"), ("adamw", "groups of sizes")):
        other_optimizer = hyperpeft.create_optimizer(other_model, 0.5, algorithm=algorithm)
        run_steps(other_model, other_optimizer, [0])
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(other_optimizer.state_dict())
    torch.testing.assert_close(optimizer.state_dict(), expected_state)


def test_added_group_is_trained_at_its_own_rate(create_pair):
    model, optimizer = create_pair()
    run_steps(model, optimizer, [0])
    parameter = nn.Parameter(torch.zeros(3))
    with pytest.raises(ValueError, match="lr must be at least 0"):
        optimizer.add_param_group({"params": [parameter], "lr": -1})
    optimizer.add_param_group({"params": [parameter], "lr": 0.25})
    parameter.grad = torch.ones(3)
    optimizer.step()
    nesterov_factor = 1.9 if "momentum" in optimizer.defaults else 1
    assert parameter.tolist() == pytest.approx([-0.25 * nesterov_factor] * 3, rel=1e-4)
