"""Autograd functions that run torch's own forward operator, and save quantized tensors for backward.

`save_for_backward` accepts only tensors, so a `SavedActivation` is passed to a function as separate fields.
Where a forward operator may return a view, its output is detached: autograd forbids in-place operations on a
view that a custom function returns.
"""

from collections.abc import Callable
from typing import Any, Literal, Protocol

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional

from .._utils.torch_internals import (
    gelu_backward,
    layer_norm_backward,
    sigmoid_backward,
    silu_backward,
    softmax_backward,
)
from .attention import compute_attention_gradients
from .int8 import compute_int8_linear
from .quantization import SavedActivation, dequantize_rows, quantize_rows

type ActivationName = Literal["gelu", "gelu_tanh", "silu", "sigmoid"]
type BilinearOperator = Literal["linear", "matmul", "mul"]
type Gradients = tuple[Tensor | None, ...]

_CHUNK_ELEMENTS = 2**20  # Fits in a CPU's cache.
_DERIVATIVE_SCALE = 200
_DERIVATIVE_OFFSET = 100
_FIELD_COUNT = len(SavedActivation._fields)
_NO_FIELD_GRADIENTS = (None,) * _FIELD_COUNT


class _Context(Protocol):
    """The members of autograd's `ctx` that this module uses. torch's `FunctionCtx` declares only some."""

    saved_tensors: tuple[Any, ...]  # Each is a Tensor or None, according to its index.
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...
    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...
    def set_materialize_grads(self, value: bool) -> None: ...


class _FrozenLinearContext(_Context, Protocol):
    use_int8: bool


class _BilinearContext(_Context, Protocol):
    operator: BilinearOperator
    left_shape: torch.Size
    right_shape: torch.Size


class _AttentionContext(_Context, Protocol):
    scale: float | None


def _forbid_double_backward(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """Raise under `create_graph=True`. Quantized tensors would silently give wrong second derivatives."""

    def run_backward(ctx: _Context, *grad_outputs: Tensor) -> Gradients:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            raise RuntimeError(
                "lean has no second derivatives, because it saves quantized activations for backward. "
                "Call model.eval() before a forward pass whose backward pass uses create_graph=True."
            )
        return backward(ctx, *grad_outputs)

    return run_backward


class FrozenNormFunction(Function):
    """LayerNorm, or RMSNorm if not `subtract_mean`, over the last dimension and with frozen parameters.

    Returns the output, and then the `data`, `mean` and `rstd` of the output's `SavedActivation`.
    """

    @staticmethod
    def forward(
        ctx: _Context,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float | None,
        subtract_mean: bool,
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        quantized = quantize_rows(x)
        variance_epsilon = torch.finfo(torch.float32).eps if eps is None else eps
        if subtract_mean:
            output, mean, rstd = torch.native_layer_norm(x, x.shape[-1:], weight, bias, variance_epsilon)
            mean, rstd = mean.float(), rstd.float()
            ctx.mark_non_differentiable(quantized, mean, rstd)
        else:
            output, mean = torch.rms_norm(x, x.shape[-1:], weight, eps), None
            mean_square = torch.linalg.vector_norm(x.float(), dim=-1, keepdim=True).square() / x.shape[-1]
            rstd = (mean_square + variance_epsilon).rsqrt()
            ctx.mark_non_differentiable(quantized, rstd)
        ctx.save_for_backward(quantized, mean, rstd, weight)
        ctx.set_materialize_grads(False)
        return output, quantized, mean, rstd

    @staticmethod
    @_forbid_double_backward
    def backward(ctx: _Context, grad_output: Tensor | None, *_: Tensor | None) -> Gradients:
        quantized, mean, rstd, weight = ctx.saved_tensors
        if grad_output is None:
            return None, None, None, None, None
        x = dequantize_rows(quantized)
        grad_output = grad_output.float()
        weight = None if weight is None else weight.float()
        if mean is not None:
            output_mask = [True, False, False]  # The gradient of x, and not those of the weight and bias.
            grad_x = layer_norm_backward(grad_output, x, x.shape[-1:], mean, rstd, weight, None, output_mask)[
                0
            ]
        else:
            grad_x = grad_output * rstd if weight is None else (grad_output * weight).mul_(rstd)
            radial_component = (grad_x * x).mean(-1, keepdim=True) * rstd.square()
            grad_x = grad_x.addcmul_(x, radial_component, value=-1)
        return grad_x, None, None, None, None


class ActivationFunction(Function):
    """An elementwise activation. Saves its derivative, which is in [-0.13, 1.13], as `round(200 d - 100)`.

    That encoding represents 0 exactly. Most neurons of a pretrained MLP are inactive, so a rounding error
    at 0 would accumulate.
    """

    @staticmethod
    def forward(ctx: _Context, x: Tensor, name: ActivationName) -> Tensor:
        ctx.save_for_backward(_quantize_derivative(x, name))
        if name == "silu":
            return functional.silu(x)
        if name == "sigmoid":
            return torch.sigmoid(x)
        return functional.gelu(x, approximate="tanh" if name == "gelu_tanh" else "none")

    @staticmethod
    @_forbid_double_backward
    def backward(ctx: _Context, grad_output: Tensor) -> Gradients:
        (codes,) = ctx.saved_tensors
        scaled_derivative = codes.to(grad_output.dtype).add_(_DERIVATIVE_OFFSET)
        zero = scaled_derivative.new_zeros(())
        # addcmul multiplies all three factors in one pass, and reuses the buffer.
        grad_x = torch.addcmul(
            zero, scaled_derivative, grad_output, value=1 / _DERIVATIVE_SCALE, out=scaled_derivative
        )
        return grad_x, None


def _quantize_derivative(x: Tensor, name: ActivationName) -> Tensor:
    """The int8 codes of the activation's derivative at `x`."""
    if torch.compiler.is_compiling() or not x.is_cpu:
        return _compute_derivative_codes(torch.full_like(x, _DERIVATIVE_SCALE), x, name).to(torch.int8)
    codes = x.new_empty(x.shape, dtype=torch.int8)
    # oneDNN's kernel requires a dense tensor of scales, rather than an expanded scalar.
    scales = x.new_full((min(x.numel(), _CHUNK_ELEMENTS),), _DERIVATIVE_SCALE)
    input_chunks = x.reshape(-1).split(_CHUNK_ELEMENTS)
    code_chunks = codes.view(-1).split(_CHUNK_ELEMENTS)
    for input_chunk, code_chunk in zip(input_chunks, code_chunks, strict=True):
        code_chunk.copy_(_compute_derivative_codes(scales[: input_chunk.shape[0]], input_chunk, name))
    return codes


def _compute_derivative_codes(scales: Tensor, x: Tensor, name: ActivationName) -> Tensor:
    """`round(scales * derivative - 100)`. A backward kernel with `scales` as its gradient multiplies them."""
    if name == "silu":
        scaled_derivative = silu_backward(scales, x)
    elif name == "sigmoid":
        scaled_derivative = sigmoid_backward(scales, torch.sigmoid(x))
    else:
        scaled_derivative = gelu_backward(scales, x, approximate="tanh" if name == "gelu_tanh" else "none")
    return scaled_derivative.sub_(_DERIVATIVE_OFFSET).round_()


class FrozenLinearFunction(Function):
    """A linear layer with frozen parameters, which multiplies in int8 if `use_int8`.

    Saves the weight itself for backward, whereas autocast would save a cast copy.
    """

    @staticmethod
    def forward(
        ctx: _FrozenLinearContext,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        output_dtype: torch.dtype,
        use_int8: bool,
    ) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.use_int8 = use_int8
        if use_int8:
            output = compute_int8_linear(x, weight, bias, transpose=False)
        else:
            output = functional.linear(x, weight, bias)
        return output.to(output_dtype).detach()

    @staticmethod
    @_forbid_double_backward
    def backward(ctx: _FrozenLinearContext, grad_output: Tensor) -> Gradients:
        (weight,) = ctx.saved_tensors
        if ctx.use_int8:
            grad_x = compute_int8_linear(grad_output, weight, None, transpose=True)
        else:
            grad_x = grad_output @ weight.to(grad_output.dtype)
        return grad_x, None, None, None, None


class BilinearFunction(Function):
    """`linear(left, right, addend)`, `left @ right` or `left * right`.

    `saved_fields` are the fields of the `SavedActivation` of `left`, followed by those of `right`.
    """

    @staticmethod
    def forward(
        ctx: _BilinearContext,
        operator: BilinearOperator,
        left: Tensor,
        right: Tensor,
        addend: Tensor | None,
        *saved_fields: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(*saved_fields)
        ctx.operator, ctx.left_shape, ctx.right_shape = operator, left.shape, right.shape
        if operator == "linear":
            return functional.linear(left, right, addend).detach()
        if operator == "matmul":
            return torch.matmul(left, right).detach()
        return left * right

    @staticmethod
    @_forbid_double_backward
    def backward(ctx: _BilinearContext, grad_output: Tensor) -> Gradients:
        # Autograd sums each returned gradient over the dimensions along which its input was broadcast.
        saved_fields = ctx.saved_tensors
        grad_left = grad_right = None
        if ctx.needs_input_grad[1]:
            right = SavedActivation(*saved_fields[_FIELD_COUNT:]).reconstruct(
                ctx.right_shape, grad_output.dtype
            )
            grad_left = _compute_left_gradient(ctx.operator, grad_output, right)
        if ctx.needs_input_grad[2]:
            left = SavedActivation(*saved_fields[:_FIELD_COUNT]).reconstruct(
                ctx.left_shape, grad_output.dtype
            )
            grad_right = _compute_right_gradient(ctx.operator, grad_output, left)
        grad_addend = grad_output if ctx.needs_input_grad[3] else None
        return None, grad_left, grad_right, grad_addend, *_NO_FIELD_GRADIENTS, *_NO_FIELD_GRADIENTS


def _compute_left_gradient(operator: BilinearOperator, grad_output: Tensor, right: Tensor) -> Tensor:
    if operator == "mul":
        return grad_output * right
    if operator == "linear":
        return grad_output @ right
    return grad_output @ right.mT


def _compute_right_gradient(operator: BilinearOperator, grad_output: Tensor, left: Tensor) -> Tensor:
    if operator == "mul":
        return grad_output * left
    if operator == "linear":
        return grad_output.reshape(-1, grad_output.shape[-1]).t() @ left.reshape(-1, left.shape[-1])
    return left.mT @ grad_output


class SoftmaxFunction(Function):
    """Softmax over the last dimension. Also returns the quantized output, for the next operator to reuse."""

    @staticmethod
    def forward(ctx: _Context, x: Tensor) -> tuple[Tensor, Tensor]:
        output = x.softmax(-1)
        quantized = quantize_rows(output)
        ctx.save_for_backward(quantized)
        ctx.mark_non_differentiable(quantized)
        ctx.set_materialize_grads(False)
        return output, quantized

    @staticmethod
    @_forbid_double_backward
    def backward(ctx: _Context, grad_output: Tensor | None, _: Tensor | None) -> Gradients:
        if grad_output is None:
            return (None,)
        output = dequantize_rows(ctx.saved_tensors[0])
        # Renormalize: a constant added to a row of grad_output cancels only if the output row sums to 1.
        output = output.div_(output.sum(-1, keepdim=True))
        return (softmax_backward(grad_output.float(), output, -1, torch.float32),)


class AttentionFunction(Function):
    """`scaled_dot_product_attention` on [B, heads, N, d]. Backward recomputes the attention weights."""

    @staticmethod
    def forward(
        ctx: _AttentionContext,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        scale: float | None,
    ) -> Tensor:
        ctx.save_for_backward(quantize_rows(query), quantize_rows(key), quantize_rows(value), mask)
        ctx.scale = scale
        return functional.scaled_dot_product_attention(query, key, value, mask, scale=scale).detach()

    @staticmethod
    @_forbid_double_backward
    def backward(ctx: _AttentionContext, grad_output: Tensor) -> Gradients:
        query, key, value, mask = ctx.saved_tensors
        return *compute_attention_gradients(grad_output, query, key, value, mask, ctx.scale), None, None
