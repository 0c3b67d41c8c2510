"""Operators share a quantized tensor only while its values are unchanged."""

import operator

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from lean_training.common import compute_max_gradient_error, count_quantized_tensors, run_operator
from torch.nn import functional as F

from hyperpeft.lean_training.mode import LeanMode

DIM = 32
INPUT_SHAPES = [(2, 3, DIM, DIM), (DIM, DIM)]
NORM_WEIGHT, NORM_BIAS = torch.linspace(0.5, 2, DIM), torch.linspace(1, -1, DIM)


def write_with_out_argument(x):
    with torch.no_grad():
        torch.mul(x, 3, out=x)


def write_with_foreach_without_gradients(x):
    with torch.no_grad():
        torch._foreach_mul_([x[0]], 3.0)


def assign_slice(x):
    x[..., :10] = 1


def replace_data(x):
    x.data = x.detach() * 3


WRITES = {
    "method": lambda x: x.mul_(3),
    "torch.clamp_": lambda x: torch.clamp_(x, min=0.02),
    "torch.neg_": torch.neg_,
    "positional inplace": lambda x: F.hardtanh(x, 0.02, 0.5, True),
    "aten operator": lambda x: torch.ops.aten.mul_.Scalar(x, 3),
    "augmented assignment": lambda x: operator.iadd(x, 0.5),
    "item assignment": assign_slice,
    "nn.init": lambda x: torch.nn.init.constant_(x[0], 1),
    "foreach": lambda x: torch._foreach_mul_([x], 3.0),
    "foreach without gradients": write_with_foreach_without_gradients,
    "out argument": write_with_out_argument,
    "view": lambda x: torch.neg_(x[0]),
    "detached alias": lambda x: x.detach().mul_(3),
    "data attribute": lambda x: x.data.mul_(3),
    "transpose_": lambda x: x.transpose_(-1, -2),
}
EAGER_WRITES = WRITES | {
    "data assignment": replace_data,
    "numpy": lambda x: operator.imul(x.detach().numpy(), 3),
    "dlpack": lambda x: torch.from_dlpack(x.detach()).mul_(3),
}
# Each takes an activation and a trainable weight, and returns an activation of the same shape.
OPERATORS = {
    "layer norm": lambda x, weight: F.layer_norm(x, (DIM,), NORM_WEIGHT, NORM_BIAS),
    "rms norm": lambda x, weight: F.rms_norm(x, (DIM,), NORM_WEIGHT, 1e-3),
    "linear": lambda x, weight: F.linear(x, weight) / DIM**0.5,
    "gelu": lambda x, weight: F.gelu(x),
    "gate": lambda x, weight: x * torch.sigmoid(x),
    "softmax": lambda x, weight: x.softmax(-1),
    "matmul": lambda x, weight: x @ (x / DIM).tanh(),
    "attention": lambda x, weight: F.scaled_dot_product_attention(x, x, x, scale=0.02),
    "reshape": lambda x, weight: x.flatten(0, 1).reshape(x.shape),
    "cast": lambda x, weight: x.to(torch.bfloat16).to(torch.float32),
    "float8 cast": lambda x, weight: x.to(torch.float8_e5m2).to(torch.float32),
}


def create_program(write):
    """A norm, a write to the norm's output, and a trainable layer that consumes that output."""

    def run_program(x, weight):
        normalized = OPERATORS["layer norm"](x, weight)
        write(normalized)
        return F.linear(normalized, weight)

    return run_program


def compile_with_lean(function, **options):
    def run_with_lean(*inputs):
        with LeanMode():
            return function(*inputs)

    torch.compiler.reset()
    return torch.compile(run_with_lean, backend="aot_eager", **options)


def assert_matches_plain_autograd(actual, program):
    exact = run_operator(program, INPUT_SHAPES)
    torch.testing.assert_close(actual.output, exact.output, rtol=1e-4, atol=1e-4)
    assert 1e-4 < compute_max_gradient_error(actual, exact) < 0.02


@pytest.mark.parametrize("name", EAGER_WRITES)
def test_write_invalidates_the_shared_tensor(name):
    program = create_program(EAGER_WRITES[name])
    assert_matches_plain_autograd(run_operator(program, INPUT_SHAPES, LeanMode()), program)


@pytest.mark.parametrize("name", WRITES)
def test_write_invalidates_the_shared_tensor_in_a_compiled_graph(name):
    program = create_program(WRITES[name])
    actual = run_operator(compile_with_lean(program, fullgraph=True), INPUT_SHAPES)
    assert_matches_plain_autograd(actual, program)


@pytest.mark.parametrize("break_first", [False, True])
def test_write_invalidates_the_shared_tensor_across_a_graph_break(break_first):
    def write_around_graph_break(x):
        if not break_first:
            x.mul_(3)
        torch._dynamo.graph_break()
        if break_first:
            x.mul_(3)

    program = create_program(write_around_graph_break)
    assert_matches_plain_autograd(run_operator(compile_with_lean(program), INPUT_SHAPES), program)


@pytest.mark.parametrize("compiled", [False, True])
def test_write_to_another_tensor_keeps_the_shared_tensor(compiled):
    program = create_program(lambda x: (x + 1).mul_(3))
    if compiled:
        actual = run_operator(compile_with_lean(program, fullgraph=True), INPUT_SHAPES)
    else:
        actual = run_operator(program, INPUT_SHAPES, LeanMode())
    assert count_quantized_tensors(actual.saved_tensors) == 1
    assert_matches_plain_autograd(actual, program)


def test_repeated_operand_compiles_to_one_graph():
    def run_program(x, weight):
        normalized = OPERATORS["layer norm"](x, weight)
        return F.linear(normalized @ normalized, weight) + OPERATORS["attention"](normalized, weight)

    actual = run_operator(compile_with_lean(run_program, fullgraph=True), INPUT_SHAPES)
    assert_matches_plain_autograd(actual, run_program)


def test_lossy_cast_does_not_share_the_tensor():
    def run_program(x, weight):
        return F.linear(OPERATORS["float8 cast"](OPERATORS["layer norm"](x, weight), weight), weight)

    actual, exact = (
        run_operator(run_program, INPUT_SHAPES, LeanMode()),
        run_operator(run_program, INPUT_SHAPES),
    )
    assert count_quantized_tensors(actual.saved_tensors) == 2
    assert compute_max_gradient_error(actual, exact) < 0.02


# A write that bypasses the version counter after autograd has saved the tensor corrupts the reference itself.
VERSIONED_WRITES = [name for name in WRITES if name != "data attribute"]
INSTRUCTIONS = st.tuples(
    st.sampled_from(VERSIONED_WRITES) | st.sampled_from(list(OPERATORS)), st.integers(1, 3)
)


@settings(max_examples=150)
@given(st.lists(INSTRUCTIONS, min_size=1, max_size=6))
def test_random_operator_sequence_matches_plain_autograd(instructions):
    """An instruction is a name, and the position of its operand from the end of the earlier results."""

    def run_program(x, weight):
        results = [OPERATORS["layer norm"](x, weight)]
        for name, position in instructions:
            operand = results[-min(position, len(results))]
            if name in WRITES:
                WRITES[name](operand)
            else:
                results.append(OPERATORS[name](operand, weight))
        return torch.stack([F.linear(result, weight) for result in results])

    try:
        # Saved-tensor hooks disable autograd's check for modified tensors, so run the check without them.
        run_program(*(torch.randn(shape, requires_grad=True) for shape in INPUT_SHAPES)).sum().backward()
    except RuntimeError as error:
        assume("modified by an inplace operation" not in str(error))
        raise
    exact = run_operator(run_program, INPUT_SHAPES)
    actual = run_operator(run_program, INPUT_SHAPES, LeanMode())
    assert torch.equal(actual.output, exact.output)
    assert count_quantized_tensors(actual.saved_tensors) > 0
    assert compute_max_gradient_error(actual, exact) < 0.05
