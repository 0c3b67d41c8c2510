"""A torch function mode that replaces operators in a block's forward pass with those of functions.py."""

import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._utils.dtypes import get_matmul_dtype
from .activation_cache import ActivationCache
from .functions import (
    ActivationFunction,
    ActivationName,
    AttentionFunction,
    BilinearFunction,
    FrozenLinearFunction,
    FrozenNormFunction,
    SoftmaxFunction,
)
from .int8 import supports_int8
from .quantization import SavedActivation

_MIN_QUANTIZED_CHANNELS = 16  # With fewer channels, as in a bottleneck, quantization saves too little.
_QUANTIZABLE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class LeanMode(TorchFunctionMode):
    """Intercepts torch functions during one call of one block.

    The parameters of each `_handle_*` method are the leading parameters of the function that it replaces,
    with the same names and defaults. The original function runs if a call has any other argument, or if the
    handler returns None.

    Args:
        use_int8: Multiply by frozen weights in int8.
        query_count: Compute unmasked attention for only this many leading tokens, and output zeros for the
            others. None computes it for all tokens.
    """

    def __init__(self, use_int8: bool = False, query_count: int | None = None) -> None:
        super().__init__()
        self.use_int8 = use_int8
        self.query_count = query_count
        self.cache = ActivationCache()

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in _HANDLERS and _can_handle(_HANDLERS[func], args, kwargs):
            handler_output = _HANDLERS[func].method(self, *args, **kwargs)
            if handler_output is not None:
                return handler_output
        if func is functional.multi_head_attention_forward and can_intercept_multi_head_attention():
            with self:  # Otherwise the mode would not see the operators inside this function.
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        output = func(*args, **kwargs)
        if func in _VALUE_PRESERVING_FUNCTIONS:
            self._share_saved_activation(args[0], output)
        elif func in _UNVERSIONED_ACCESSORS:
            self.cache.disable()
        return output

    def compress(self, tensor: Tensor) -> tuple[Tensor | None, ...]:
        """The fields of the `SavedActivation` of an adapter's input or codes."""
        if not _is_quantizable(tensor) or tensor.shape[-1] < _MIN_QUANTIZED_CHANNELS:
            return tuple(SavedActivation(tensor.detach()))
        return tuple(self.cache.find_or_quantize(tensor))

    @staticmethod
    def decompress(compressed: tuple[Tensor | None, ...], shape: torch.Size, dtype: torch.dtype) -> Tensor:
        return SavedActivation(*compressed).reconstruct(shape, dtype)

    def _share_saved_activation(self, source: object, output: object) -> None:
        """Let `output`, which has the same values as `source`, use the saved form of `source`."""
        if output is source or not isinstance(source, Tensor) or not isinstance(output, Tensor):
            return
        saved = self.cache.find(source)
        if saved is None or not torch.is_grad_enabled():
            return
        if output.dtype in _QUANTIZABLE_DTYPES and output.device == source.device:
            self.cache.add(output, saved)

    def _apply_norm(
        self,
        x: Tensor,
        normalized_shape: Sequence[int],
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float | None,
        subtract_mean: bool,
    ) -> Tensor | None:
        is_frozen = not _requires_grad(weight) and not _requires_grad(bias)
        if not x.requires_grad or not is_frozen or tuple(normalized_shape) != (x.shape[-1],):
            return None
        output, quantized, mean, rstd = FrozenNormFunction.apply(x, weight, bias, eps, subtract_mean)
        self.cache.add(output, SavedActivation(quantized, mean, rstd, weight, bias))
        return output

    def _handle_layer_norm(
        self,
        input: Tensor,
        normalized_shape: Sequence[int],
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor | None:
        return self._apply_norm(input, normalized_shape, weight, bias, eps, subtract_mean=True)

    def _handle_rms_norm(
        self,
        input: Tensor,
        normalized_shape: Sequence[int],
        weight: Tensor | None = None,
        eps: float | None = None,
    ) -> Tensor | None:
        return self._apply_norm(input, normalized_shape, weight, None, eps, subtract_mean=False)

    def _handle_gelu(self, input: Tensor, *, approximate: str = "none") -> Tensor | None:
        if approximate not in ("none", "tanh"):
            return None
        return _apply_activation(input, "gelu_tanh" if approximate == "tanh" else "gelu")

    def _handle_silu(self, input: Tensor, inplace: bool = False) -> Tensor | None:
        return None if inplace else _apply_activation(input, "silu")

    def _handle_sigmoid(self, input: Tensor) -> Tensor | None:
        return _apply_activation(input, "sigmoid")

    def _handle_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        # A two-dimensional input is not a batch of tokens, but a table such as SwinV2's position bias.
        if input.ndim < 3 or weight.ndim != 2 or not _is_quantizable(weight):
            return None
        if weight.requires_grad or _requires_grad(bias):
            return self._apply_trainable_linear(input, weight, bias)
        use_int8 = self.use_int8 and supports_int8(weight, bias)
        output_dtype = get_matmul_dtype(input)
        would_save_cast_weight = input.requires_grad and output_dtype != weight.dtype
        if use_int8 or would_save_cast_weight:
            return FrozenLinearFunction.apply(input, weight, bias, output_dtype, use_int8)
        return None

    def _apply_trainable_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # Only the weight's gradient depends on x.
        saved_input = self.cache.find(x) if weight.requires_grad else SavedActivation()
        if saved_input is None:
            saved_input = SavedActivation.from_tensor(x)
            self.cache.add(x, saved_input)
        saved_weight = SavedActivation(weight.detach())
        return _apply_function(BilinearFunction, "linear", x, weight, bias, *saved_input, *saved_weight)

    def _handle_matmul(self, input: Tensor, other: Tensor) -> Tensor | None:
        """The two matrix multiplications of unfused attention."""
        if not (input.requires_grad and _requires_grad(other) and _is_quantizable(other)):
            return None
        if input.ndim < 4 or other.ndim != input.ndim:
            return None
        saved_left, saved_right = self.cache.find_or_quantize(input), self.cache.find_or_quantize(other)
        return _apply_function(BilinearFunction, "matmul", input, other, None, *saved_left, *saved_right)

    def _handle_mul(self, input: Tensor, other: Tensor | complex) -> Tensor | None:
        """The gate of a SwiGLU or a QuickGELU."""
        if not isinstance(other, Tensor) or other is input or not _is_quantizable(other):
            return None
        if not (input.requires_grad and other.requires_grad) or input.ndim < 3 or input.shape != other.shape:
            return None
        saved_left, saved_right = self.cache.find_or_quantize(input), self.cache.find_or_quantize(other)
        return _apply_function(BilinearFunction, "mul", input, other, None, *saved_left, *saved_right)

    def _handle_softmax_method(
        self, input: Tensor, dim: int | None, dtype: torch.dtype | None = None
    ) -> Tensor | None:
        """The weights of unfused attention."""
        if not input.requires_grad or input.ndim < 4 or dim != -1 or dtype not in (None, input.dtype):
            return None
        output, quantized = SoftmaxFunction.apply(input)
        self.cache.add(output, SavedActivation(quantized))
        return output

    def _handle_functional_softmax(
        self, input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
    ) -> Tensor | None:
        return self._handle_softmax_method(input, dim, dtype)

    def _handle_dropout(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor | None:
        """On a CPU, `functional.dropout` saves a floating-point mask, and `native_dropout` a boolean one."""
        if not training or inplace or not 0 < p < 1:
            return None
        return torch.native_dropout(input, p, True)[0]

    def _handle_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        if dropout_p or is_causal or _requires_grad(attn_mask):
            return None
        for tensor in (query, key, value):
            # Backward supports neither broadcasting nor grouped heads, so `enable_gqa` has no effect below.
            if not _is_quantizable(tensor) or tensor.ndim != 4 or tensor.shape[:2] != query.shape[:2]:
                return None
        token_count = query.shape[2]
        if self.query_count is not None and attn_mask is None:
            query = query[:, :, : self.query_count]
        if query.requires_grad or key.requires_grad or value.requires_grad:
            output = _apply_function(AttentionFunction, query, key, value, attn_mask, scale)
        else:
            output = functional.scaled_dot_product_attention(query, key, value, attn_mask, scale=scale)
        skipped_count = token_count - query.shape[2]
        if skipped_count == 0:
            return output
        # Pad in the layout [B, N, heads, d], which the caller then reshapes to [B, N, D] without a copy.
        return functional.pad(output.transpose(1, 2), (0, 0, 0, 0, 0, skipped_count)).transpose(1, 2)


def can_intercept_multi_head_attention() -> bool:
    return hasattr(torch.overrides, "redispatch_function") and not torch.compiler.is_compiling()


def _apply_function(function: type[Function], *args: object) -> Tensor:
    """`function.apply(*args)`. Dynamo rejects a tensor that is passed twice, so a repeat becomes a view."""
    if not torch.compiler.is_compiling():
        return function.apply(*args)
    distinct_args: list[object] = []
    for arg in args:
        if isinstance(arg, Tensor) and any(
            isinstance(other, Tensor) and other is arg for other in distinct_args
        ):
            arg = arg.view_as(arg)
        distinct_args.append(arg)
    return function.apply(*distinct_args)


def _apply_activation(x: Tensor, name: ActivationName) -> Tensor | None:
    if not x.requires_grad or x.ndim < 3 or x.shape[-1] < _MIN_QUANTIZED_CHANNELS:
        return None
    return ActivationFunction.apply(x, name)


def _requires_grad(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


def _is_quantizable(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.dtype in _QUANTIZABLE_DTYPES and tensor.ndim > 1 and tensor.numel() > 0


class _Handler(NamedTuple):
    """A method of `LeanMode`, and the arguments that it accepts after `self`."""

    method: Callable[..., Tensor | None]
    max_positional_count: int
    keywords: tuple[str, ...]

    @classmethod
    def from_method(cls, method: Callable[..., Tensor | None]) -> Self:
        _, *parameters = inspect.signature(method).parameters.values()
        positional_count = sum(parameter.kind is not parameter.KEYWORD_ONLY for parameter in parameters)
        return cls(method, positional_count, tuple(parameter.name for parameter in parameters))


def _can_handle(handler: _Handler, args: Sequence[object], kwargs: dict[str, object]) -> bool:
    """Whether gradients are enabled, `args[0]` is an activation, and `handler` accepts all the arguments."""
    if not torch.is_grad_enabled() or not 1 <= len(args) <= handler.max_positional_count:
        return False
    x = args[0]
    if not isinstance(x, Tensor) or isinstance(x, nn.Parameter) or not _is_quantizable(x):
        return False
    return all(keyword in handler.keywords for keyword in kwargs)


_HANDLERS: dict[Callable[..., object], _Handler] = {
    functional.layer_norm: _Handler.from_method(LeanMode._handle_layer_norm),
    functional.rms_norm: _Handler.from_method(LeanMode._handle_rms_norm),
    functional.gelu: _Handler.from_method(LeanMode._handle_gelu),
    functional.silu: _Handler.from_method(LeanMode._handle_silu),
    torch.sigmoid: _Handler.from_method(LeanMode._handle_sigmoid),
    functional.linear: _Handler.from_method(LeanMode._handle_linear),
    torch.matmul: _Handler.from_method(LeanMode._handle_matmul),
    Tensor.matmul: _Handler.from_method(LeanMode._handle_matmul),
    Tensor.__matmul__: _Handler.from_method(LeanMode._handle_matmul),
    Tensor.mul: _Handler.from_method(LeanMode._handle_mul),
    Tensor.__mul__: _Handler.from_method(LeanMode._handle_mul),
    Tensor.softmax: _Handler.from_method(LeanMode._handle_softmax_method),
    functional.softmax: _Handler.from_method(LeanMode._handle_functional_softmax),
    functional.dropout: _Handler.from_method(LeanMode._handle_dropout),
    functional.scaled_dot_product_attention: _Handler.from_method(LeanMode._handle_attention),
}
# These return the values of their input in the same row-major order, apart from the rounding of a cast.
_VALUE_PRESERVING_FUNCTIONS = {Tensor.flatten, Tensor.reshape, Tensor.to, Tensor.contiguous}
# These give write access to a tensor's memory that bypasses its version counter.
_DATA_DESCRIPTOR = inspect.getattr_static(Tensor, "data")
_UNVERSIONED_ACCESSORS = {
    _DATA_DESCRIPTOR.__get__,
    _DATA_DESCRIPTOR.__set__,
    Tensor.numpy,
    Tensor.__array__,
    Tensor.__dlpack__,
    Tensor.untyped_storage,
    Tensor.storage,
    Tensor.data_ptr,
}
