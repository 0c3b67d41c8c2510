"""Each operator under `LeanMode`, against plain autograd."""

import inspect

import pytest
import torch
from lean_training.common import compute_max_gradient_error, count_quantized_tensors, run_operator
from torch import Tensor, nn
from torch.nn import functional as F

from hyperpeft.lean_training import attention, functions
from hyperpeft.lean_training.mode import _HANDLERS, LeanMode

NORM_WEIGHT, NORM_BIAS = torch.linspace(-1, 2, 70), torch.linspace(1, -1, 70)
ATTENTION_BIAS = torch.linspace(-3, 5, 63).view(7, 9)
ATTENTION_MASK = torch.ones(2, 1, 7, 9, dtype=torch.bool).tril(3)
ATTENTION_MASK[1, :, 2] = False  # A fully masked query, as a padding token is.
TOKENS, WEIGHT, SCORES = (2, 7, 70), (5, 70), (2, 3, 7, 9)
QKV = [(2, 3, 7, 10), (2, 3, 9, 10), (2, 3, 9, 10)]
sdpa = F.scaled_dot_product_attention


def project_normalized_tokens(x, weight):
    """Two operators consume the output of one norm."""
    tokens = F.layer_norm(x, (70,), NORM_WEIGHT, NORM_BIAS).reshape(1, 14, 70)
    return F.linear(tokens, weight) + F.linear(tokens, weight.flip(0))


def normalize(x):
    return F.layer_norm(x, (70,), NORM_WEIGHT, NORM_BIAS)


# Name: (function, input shapes)
HANDLED_CALLS = {
    "layer norm": (normalize, [TOKENS]),
    "layer norm without parameters": (lambda x: F.layer_norm(x, (70,)), [TOKENS]),
    "layer norm with positional eps": (lambda x: F.layer_norm(x, (70,), None, NORM_BIAS, 0.5), [TOKENS]),
    "rms norm": (lambda x, w: F.linear(F.rms_norm(x, (70,), NORM_WEIGHT, 1e-6), w), [TOKENS, WEIGHT]),
    "rms norm without parameters": (lambda x: F.rms_norm(x, (70,)), [TOKENS]),
    "norm and adapter": (project_normalized_tokens, [TOKENS, WEIGHT]),
    "gelu": (F.gelu, [TOKENS]),
    "tanh gelu": (lambda x: F.gelu(x, approximate="tanh"), [TOKENS]),
    "quick gelu": (lambda x: x * torch.sigmoid(1.702 * x), [TOKENS]),
    "swiglu": (lambda gate, x: F.silu(gate) * x, [TOKENS, TOKENS]),
    "mul by keyword": (lambda gate, x: gate.mul(other=x), [TOKENS, TOKENS]),
    "trainable linear": (F.linear, [TOKENS, WEIGHT, (5,)]),
    "linear by keyword": (lambda x, w, b: F.linear(x, bias=b, weight=w), [TOKENS, WEIGHT, (5,)]),
    "softmax method": (lambda x: x.softmax(-1), [SCORES]),
    "functional softmax": (lambda x: F.softmax(x, -1, 3), [SCORES]),
    "attention": (sdpa, QKV),
    "attention by keyword": (lambda q, k, v: sdpa(q, value=v, key=k), QKV),
    "scaled attention": (lambda *qkv: sdpa(*qkv, scale=0.5), QKV),
    "masked attention": (lambda *qkv: sdpa(*qkv, attn_mask=ATTENTION_MASK), QKV),
    "biased attention": (lambda *qkv: sdpa(*qkv, ATTENTION_BIAS), QKV),
    "unfused attention": (lambda q, k, v: (q @ k.mT / 3).softmax(dim=-1) @ v, QKV),
}
UNHANDLED_CALLS = {
    "softmax with positional dtype": (lambda x: x.softmax(-1, torch.float64), [SCORES]),
    "softmax with keyword dtype": (lambda x: x.softmax(-1, dtype=torch.bfloat16), [SCORES]),
    "functional softmax with dtype": (lambda x: F.softmax(x, -1, 3, torch.float64), [SCORES]),
    "softmax over another dimension": (lambda x: x.softmax(2), [SCORES]),
    "softmax with a numpy keyword": (lambda x: x.softmax(axis=-1), [SCORES]),
    "input by keyword": (lambda x: torch.sigmoid(input=x), [TOKENS]),
    "norm over two dimensions": (lambda x: F.layer_norm(x, (7, 70)), [TOKENS]),
    "in-place silu": (lambda x: F.silu(x + 1, True), [TOKENS]),
    "mul by a scalar": (lambda x: x.mul(2), [TOKENS]),
    "mul by a float64 tensor": (lambda x, y: x * y.double(), [TOKENS, TOKENS]),
    "mul by a complex tensor": (lambda x, y: (x * (y * 1j)).imag, [TOKENS, TOKENS]),
    "causal attention": (lambda *qkv: sdpa(*qkv, None, 0.0, True), QKV),
    "attention with a broadcast value": (sdpa, [*QKV[:2], (1, 1, 9, 10)]),
    "attention with a three-dimensional value": (sdpa, [*QKV[:2], (3, 9, 10)]),
    "grouped-query attention": (lambda *qkv: sdpa(*qkv, enable_gqa=True), [*QKV[:2], (2, 1, 9, 10)]),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", HANDLED_CALLS)
def test_handled_call_has_exact_output_and_approximate_gradients(name, autocast):
    exact = run_operator(*HANDLED_CALLS[name], autocast=autocast)
    actual = run_operator(*HANDLED_CALLS[name], LeanMode(), autocast)
    torch.testing.assert_close(actual.output, exact.output, rtol=0, atol=0)
    assert any(tensor.dtype in (torch.uint8, torch.int8) for tensor in actual.saved_tensors)
    assert 0 < compute_max_gradient_error(actual, exact) < 0.02


@pytest.mark.parametrize("name", UNHANDLED_CALLS)
def test_unhandled_call_is_exact(name):
    function, input_shapes = UNHANDLED_CALLS[name]

    def call_function(*inputs):
        normalize(
            torch.ones(TOKENS, requires_grad=True)
        )  # Its quantized input shows that the mode is active.
        return function(*inputs)

    exact = run_operator(call_function, input_shapes)
    actual = run_operator(call_function, input_shapes, LeanMode())
    assert count_quantized_tensors(actual.saved_tensors) == 1
    torch.testing.assert_close(actual.output, exact.output, rtol=0, atol=0)
    torch.testing.assert_close(actual.gradients, exact.gradients, rtol=0, atol=0)


def list_parameters(function):
    """(name, is keyword-only, default) for each parameter of a Python function or a built-in operator."""
    if inspect.isfunction(function):
        parameters = inspect.signature(function).parameters.values()
        return [(each.name, each.kind is each.KEYWORD_ONLY, each.default) for each in parameters]
    operator = getattr(torch.ops.aten, function.__name__.strip("_"))
    overload = next(name for name in ("Tensor", "int", "default") if name in operator.overloads())
    return [
        (
            "input" if argument.name == "self" else argument.name,
            argument.kwarg_only,
            argument.default_value if argument.has_default_value() else inspect.Parameter.empty,
        )
        for argument in getattr(operator, overload)._schema.arguments
    ]


@pytest.mark.parametrize("function", _HANDLERS, ids=lambda function: function.__qualname__)
def test_handler_parameters_are_a_prefix_of_the_function_parameters(function):
    _, *handler_parameters = list_parameters(_HANDLERS[function].method)
    if function is Tensor.__matmul__:  # It takes the arguments of matmul, under another name for `input`.
        function = Tensor.matmul
    assert handler_parameters == list_parameters(function)[: len(handler_parameters)]


@pytest.mark.parametrize("chunk_elements", [1, 2 * 63, 3 * 63])
def test_attention_gradients_are_independent_of_the_chunk_size(chunk_elements, monkeypatch):
    expected = run_operator(*HANDLED_CALLS["masked attention"], LeanMode())
    monkeypatch.setattr(attention, "_CPU_CHUNK_ELEMENTS", chunk_elements)
    actual = run_operator(*HANDLED_CALLS["masked attention"], LeanMode())
    assert count_quantized_tensors(actual.saved_tensors) == 3
    torch.testing.assert_close(actual.gradients, expected.gradients)


def test_activation_gradients_are_independent_of_the_chunk_size(monkeypatch):
    expected = run_operator(F.gelu, [TOKENS], LeanMode())
    monkeypatch.setattr(functions, "_CHUNK_ELEMENTS", 96)
    actual = run_operator(F.gelu, [TOKENS], LeanMode())
    assert [tensor.dtype for tensor in actual.saved_tensors] == [torch.int8]
    torch.testing.assert_close(actual.gradients, expected.gradients)


def test_inactive_neurons_have_a_gradient_of_exactly_zero():
    call = (lambda x: F.gelu(x.tanh() - 5), [TOKENS])
    assert run_operator(*call).gradients[0].any()
    assert not run_operator(*call, LeanMode()).gradients[0].any()


def test_frozen_linear_saves_no_cast_copy_of_its_weight():
    weight = nn.Parameter(torch.randn(66, 70), requires_grad=False)
    call = (lambda x: F.linear(x, weight, NORM_BIAS[:66]), [TOKENS])
    exact, actual = run_operator(*call, autocast=True), run_operator(*call, LeanMode(), autocast=True)
    torch.testing.assert_close((actual.output, actual.gradients), (exact.output, exact.gradients))
    assert [tensor.data_ptr() for tensor in actual.saved_tensors] == [weight.data_ptr()]


def test_dropout_saves_a_boolean_mask():
    output, (gradient,), saved_tensors = run_operator(lambda x: F.dropout(x, 0.25), [(100, 100)], LeanMode())
    assert [tensor.dtype for tensor in saved_tensors] == [torch.bool]
    assert torch.equal(output == 0, gradient == 0)
    assert output.eq(0).float().mean() == pytest.approx(0.25, abs=0.02)


def test_second_derivatives_are_rejected():
    x = torch.randn(TOKENS, requires_grad=True)
    with LeanMode():
        output = F.gelu(x).sum()
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(output, x, create_graph=True)
