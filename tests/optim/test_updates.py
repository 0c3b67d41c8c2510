"""The update equals that of timm's optimizers, at a constant number of operators."""

import copy

import pytest
import timm.optim
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import KINDS, create_swin, create_vit
from operators import OperatorTrace
from optim.common import (
    assert_equal_parameters,
    get_trainable_parameters,
    requires_meta_adamw,
    run_steps,
    set_random_gradients,
)
from torch import nn

import hyperpeft
from hyperpeft.optim.muon import Muon

TIMM_OPTIONS = {"momentum": 0.9, "nesterov": True, "adjust_lr_fn": "original"}
# A batched product may round differently in bfloat16: about 2**-8 of a step of 0.01.
TOLERANCE = 3e-4


def create_timm_optimizer(model, algorithm, weight_decay):
    if algorithm == "adamw":
        return timm.optim.create_optimizer_v2(model, "adamw", 0.01, weight_decay, foreach=False, fused=True)
    parameters, head_weight = get_trainable_parameters(model), model.get_classifier().weight
    groups = [
        {"params": [p for p in parameters if p.ndim > 1 and p is not head_weight], "use_muon": True},
        {"params": [head_weight], "use_fallback": True},
        {"params": [p for p in parameters if p.ndim <= 1], "use_fallback": True, "weight_decay": 0.0},
    ]
    return timm.optim.Muon(groups, 0.01, weight_decay, **TIMM_OPTIONS)


@pytest.mark.parametrize(("algorithm", "weight_decay"), [("muon", 0.5), ("adamw", 0.5), ("adamw", 0)])
@pytest.mark.parametrize("method", [*KINDS, "none", "full"])
@pytest.mark.parametrize("create_model", [create_vit, create_swin])
def test_update_and_state_layout_equal_timms(create_model, method, algorithm, weight_decay):
    model = hyperpeft.inject(create_model(), adapter="none" if method == "full" else method)
    if method == "full":
        model.requires_grad_(True)
    reference = copy.deepcopy(model)
    reference_optimizer = create_timm_optimizer(reference, algorithm, weight_decay)
    run_steps(reference, reference_optimizer, range(3))
    head_lr = 0.01 if algorithm == "muon" else None
    optimizer = hyperpeft.create_optimizer(model, 0.01, weight_decay, algorithm=algorithm, head_lr=head_lr)
    run_steps(model, optimizer, range(3))
    assert_equal_parameters(model, reference, TOLERANCE)

    resumed_optimizer = hyperpeft.create_optimizer(model, 1.0, weight_decay, algorithm=algorithm)
    resumed_optimizer.load_state_dict(reference_optimizer.state_dict())
    run_steps(reference, reference_optimizer, range(3, 6))
    run_steps(model, resumed_optimizer, range(3, 6))
    assert_equal_parameters(model, reference, TOLERANCE)


@given(
    shapes=st.lists(st.lists(st.sampled_from([1, 3, 4, 9]), max_size=4), min_size=1, max_size=6),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    options=st.sampled_from([{}, {"use_muon": False}, {"use_fallback": True}]),
    seed=st.integers(0, 100),
)
def test_any_shapes_with_missing_gradients_are_updated_as_in_timm(shapes, dtype, options, seed):
    torch.manual_seed(seed)
    shapes = [*shapes, *shapes, (4, 512), (513, 4)]
    parameters = nn.ParameterList(torch.randn(shape, dtype=dtype) for shape in shapes)
    parameters.append(torch.randn(4, 9, dtype=dtype).mT)
    reference = copy.deepcopy(parameters)
    optimizer = Muon([{"params": list(parameters), **options}], 0.01, 0.5)
    reference_optimizer = timm.optim.Muon([{"params": list(reference), **options}], 0.01, 0.5, **TIMM_OPTIONS)
    for _ in range(4):
        for parameter, reference_parameter in zip(parameters, reference, strict=True):
            gradient = torch.randn_like(parameter) if torch.rand(()) < 0.7 else None
            parameter.grad, reference_parameter.grad = gradient, copy.deepcopy(gradient)
        optimizer.step()
        reference_optimizer.step()
    assert_equal_parameters(parameters, reference, 10 * TOLERANCE)


def trace_step(model):
    optimizer = hyperpeft.create_optimizer(model)
    run_steps(model, optimizer, [0])
    set_random_gradients(model)
    with OperatorTrace() as trace:
        optimizer.step()
    return trace


@pytest.mark.parametrize("kind", [*KINDS, "none"])
def test_operator_count_is_independent_of_depth(kind):
    shallow, deep = (
        trace_step(hyperpeft.inject(create_vit(depth=depth), adapter=kind)).count_operators()
        for depth in (2, 24)
    )
    assert shallow == deep < 150


@pytest.mark.parametrize("kind", KINDS)
def test_four_stage_swin_takes_under_300_operators(kind):
    model = create_swin(depths=(2, 2, 2, 2), num_heads=(2, 2, 2, 2))
    assert trace_step(hyperpeft.inject(model, adapter=kind)).count_operators() < 300


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [*KINDS, pytest.param("none", marks=requires_meta_adamw)])
def test_step_uses_only_tensors_on_the_device(kind, dtype):
    trace = trace_step(hyperpeft.inject(create_vit(), adapter=kind).to("meta", dtype))  # `item` would raise.
    assert trace.count_operators() > 0
    assert not trace.find_host_transfers()


@pytest.mark.parametrize("algorithm", ["muon", "adamw"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_step_is_the_rounded_float32_step(dtype, algorithm):
    model = hyperpeft.inject(create_vit()).to(dtype)
    reference = copy.deepcopy(model).float()
    optimizer, reference_optimizer = (
        hyperpeft.create_optimizer(module, algorithm=algorithm) for module in (model, reference)
    )
    for seed in range(3):
        set_random_gradients(model, seed)
        for parameter, reference_parameter in zip(model.parameters(), reference.parameters(), strict=True):
            if parameter.grad is not None:  # The squares of these gradients underflow in float16.
                reference_parameter.grad = parameter.grad.mul_(1e-5).float()
        optimizer.step()
        reference_optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        with torch.no_grad():
            for parameter, expected in zip(model.parameters(), reference.parameters(), strict=True):
                assert torch.equal(parameter, expected.copy_(expected.to(dtype)).to(dtype))


@pytest.mark.parametrize("algorithm", ["muon", "adamw"])
def test_zero_gradients_change_nothing_without_weight_decay(algorithm):
    model = hyperpeft.inject(create_vit())
    initial_model = copy.deepcopy(model)
    for parameter in get_trainable_parameters(model):
        parameter.grad = torch.zeros_like(parameter)
    hyperpeft.create_optimizer(model, weight_decay=0, algorithm=algorithm).step()
    assert_equal_parameters(model, initial_model)
