"""`base + encode(x @ down + down_bias) @ basis`: the forward and backward pass of every built-in adapter."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from .._utils.dtypes import disable_autocast, get_matmul_dtype
from .._utils.tracing import is_eager
from .encoders import NO_DROPOUT_MASKS, DropoutMasks, Encoder, Encoding, SavedTensors

# An accelerator's fast matrix multiplication kernels need sizes that are a multiple of this.
_CODE_ALIGNMENT = 8


class PreparedWeights(NamedTuple):
    """An adapter's parameters in the form that the matrix multiplications use, or a stack of several.

    `add_update` accepts one leading dimension, which gives each image its own weights.
    """

    down: Tensor  # [..., D, C]. Its last R columns correspond to the codes.
    down_bias: Tensor | None  # [..., C]
    basis: Tensor  # [..., R, D]

    def to(self, dtype: torch.dtype) -> PreparedWeights:
        return self._map(lambda tensor: tensor.to(dtype))

    def unbind(self) -> list[PreparedWeights]:
        """The contiguous entries of a stack."""
        down, down_bias, basis = self._map(Tensor.contiguous)
        down_biases = [None] * len(down) if down_bias is None else down_bias.unbind()
        return list(map(PreparedWeights, down.unbind(), down_biases, basis.unbind(), strict=True))

    def select_images(self, indices: Tensor) -> PreparedWeights:
        """Index the second dimension of a stack. The index after the last selects zero weights."""

        def select(tensor: Tensor) -> Tensor:
            return functional.pad(tensor, (0, 0) * (tensor.ndim - 2) + (0, 1)).index_select(1, indices)

        return self._map(select)

    def _map(self, function: Callable[[Tensor], Tensor]) -> PreparedWeights:
        down_bias = None if self.down_bias is None else function(self.down_bias)
        return PreparedWeights(function(self.down), down_bias, function(self.basis))

    def pad_codes(self) -> PreparedWeights:
        """Append codes whose weights are zero, up to a count that suits an accelerator."""
        padding = -self.basis.shape[-2] % _CODE_ALIGNMENT
        if not padding:
            return self
        down_bias = None if self.down_bias is None else functional.pad(self.down_bias, (0, padding))
        basis = functional.pad(self.basis, (0, 0, 0, padding))
        return PreparedWeights(functional.pad(self.down, (0, padding)), down_bias, basis)


class ActivationCompressor(Protocol):
    """Saves activations for backward in a smaller form. `lean` is the implementation."""

    def compress(self, tensor: Tensor) -> SavedTensors: ...

    @staticmethod
    def decompress(compressed: SavedTensors, shape: torch.Size, dtype: torch.dtype) -> Tensor: ...


def add_update(
    x: Tensor,
    base: Tensor | None,
    mask: Tensor | None,
    weights: PreparedWeights,
    encoder: Encoder,
    compressor: ActivationCompressor | None = None,
    noise_std: float = 0.0,
) -> Tensor:
    """Add the update for x [B, N, D] to `base` [B, N, D], or return the update if `base` is None.

    The update is multiplied by N(1, noise_std^2), drawn for each image and channel (arXiv 2409.17137).
    """
    if noise_std:
        update = add_update(x, None, mask, weights, encoder, compressor)
        factors = update.new_empty((x.shape[0], 1, x.shape[2])).normal_(1, noise_std)
        return update * factors if base is None else torch.addcmul(base, update, factors).to(base.dtype)
    dtype = get_matmul_dtype(x)
    if not isinstance(x, Tensor):  # Under torch.fx, dtypes are known only at run time.
        return _compute_output(x, base, mask, weights.to(dtype), encoder, NO_DROPOUT_MASKS)[0]
    inputs = x if x.dtype == dtype else x.to(dtype)
    weights = weights if weights.down.dtype == dtype else weights.to(dtype)
    # Tracers, compilers and transforms derive their own backward pass, except under a compressor.
    if compressor is None and (encoder.has_cheap_autograd or not torch.is_grad_enabled() or not is_eager(x)):
        return _compute_output(inputs, base, mask, weights, encoder, NO_DROPOUT_MASKS)[0]
    is_residual = base is inputs
    compressed_inputs = () if compressor is None else compressor.compress(inputs)
    options = _Options(encoder, is_residual, None if compressor is None else type(compressor), compressor)
    return UpdateFunction.apply(
        options, inputs, None if is_residual else base, mask, *weights, *compressed_inputs
    )


def _compute_output(
    x: Tensor,
    base: Tensor | None,
    mask: Tensor | None,
    weights: PreparedWeights,
    encoder: Encoder,
    dropout_masks: DropoutMasks,
) -> tuple[Tensor, Encoding]:
    down, down_bias, basis = weights
    rows = x.flatten(0, 1)
    projections = _apply_weight(rows, down, down_bias)
    codes, dropout_masks, saved = encoder.encode(projections, x, mask, dropout_masks)
    if mask is not None:
        codes = codes * mask.reshape(-1, 1)
    codes = codes.to(rows.dtype)
    if base is None:
        output = _apply_weight(codes, basis).view_as(x)
    elif isinstance(base, Tensor) and base.dtype == codes.dtype:
        output = _apply_weight(codes, basis, rows if base is x else base.flatten(0, 1)).view_as(base)
    else:  # Under autocast, addmm would round a float32 base.
        output = (base + _apply_weight(codes, basis).view_as(base)).to(base.dtype)
    return output, Encoding(codes, dropout_masks, saved)


def _apply_weight(rows: Tensor, weight: Tensor, addend: Tensor | None = None) -> Tensor:
    """`rows @ weight + addend`. A `weight` [B, K, C] has one matrix for each image, as has a bias [B, C]."""
    if not isinstance(weight, Tensor) or weight.ndim == 2:
        return torch.mm(rows, weight) if addend is None else torch.addmm(addend, rows, weight)
    rows = _split_images(rows, weight)
    if addend is None:
        return torch.bmm(rows, weight).flatten(0, 1)
    return torch.baddbmm(_split_images(addend, weight), rows, weight).flatten(0, 1)


def _split_images(rows: Tensor, weight: Tensor) -> Tensor:
    """[B * N, C] -> [B, N, C] if `weight` has a matrix for each image."""
    return rows if weight.ndim == 2 else rows.unflatten(0, (weight.shape[0], -1))


class _Options(NamedTuple):
    encoder: Encoder
    is_residual: bool  # Whether x is also the base.
    compressor_class: type[ActivationCompressor] | None
    compressor: ActivationCompressor | None


class UpdateFunction(torch.autograd.Function):
    """`_compute_output` as one autograd node, with a backward pass of half as many operators."""

    @staticmethod
    def forward(
        ctx: Any,
        options: _Options,
        x: Tensor,
        base: Tensor | None,
        mask: Tensor | None,
        down: Tensor,
        down_bias: Tensor | None,
        basis: Tensor,
        *compressed_x: Tensor | None,
    ) -> Tensor:
        encoder, is_residual, ctx.compressor_class, compressor = options
        weights = PreparedWeights(down, down_bias, basis)
        output, encoding = _compute_output(
            x, x if is_residual else base, mask, weights, encoder, NO_DROPOUT_MASKS
        )
        saved_x: SavedTensors = compressed_x or (x,)
        saved_codes: SavedTensors = (encoding.codes,)
        if compressor is not None and encoder.has_quantizable_codes:
            saved_codes = compressor.compress(encoding.codes)
        ctx.save_for_backward(
            mask, *weights, *encoding.dropout_masks, *saved_x, *saved_codes, *encoding.saved
        )
        ctx.encoder, ctx.is_residual, ctx.shapes = encoder, is_residual, (x.shape, encoding.codes.shape)
        ctx.field_counts = len(saved_x), len(saved_codes), len(compressed_x)
        return output.detach()  # Autograd forbids in-place operations on a view that a function returns.

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (grad_output,) = grad_outputs
        mask, down, down_bias, basis, first_mask, second_mask, *saved = ctx.saved_tensors
        x_count, code_count, extra_input_count = ctx.field_counts
        x = _decompress_saved_tensor(ctx, saved[:x_count], ctx.shapes[0], down.dtype)
        weights, dropout_masks = PreparedWeights(down, down_bias, basis), (first_mask, second_mask)
        _, needs_x, needs_base, _, *needs_weights = ctx.needs_input_grad[:7]
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            grad_x, *grad_weights = _differentiate_with_autograd(
                ctx, grad_output, x, mask, weights, dropout_masks
            )
        else:
            codes = _decompress_saved_tensor(
                ctx, saved[x_count : x_count + code_count], ctx.shapes[1], down.dtype
            )
            encoding = Encoding(codes, dropout_masks, tuple(saved[x_count + code_count :]))
            with disable_autocast(x):
                grad_x, *grad_weights = _compute_gradients(
                    ctx, grad_output, x, mask, weights, encoding, (needs_x, *needs_weights)
                )
        grad_base = grad_output if needs_base else None
        return None, grad_x, grad_base, None, *grad_weights, *(None,) * extra_input_count


def _decompress_saved_tensor(ctx: Any, fields: list[Any], shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return fields[0] if len(fields) == 1 else ctx.compressor_class.decompress(tuple(fields), shape, dtype)


def _compute_gradients(
    ctx: Any,
    grad_output: Tensor,
    x: Tensor,
    mask: Tensor | None,
    weights: PreparedWeights,
    encoding: Encoding,
    is_needed: tuple[bool, ...],
) -> tuple[Tensor | None, ...]:
    """The gradients of x, `down`, `down_bias` and `basis`. Only that of x is as large as the input."""
    needs_x, needs_down, needs_down_bias, needs_basis = is_needed
    rows, grad_rows = x.flatten(0, 1), grad_output.to(x.dtype).flatten(0, 1)
    grad_codes = _apply_weight(grad_rows, weights.basis.mT)
    if mask is not None:
        grad_codes = grad_codes * mask.reshape(-1, 1)
    grad_projections, radial_factor = ctx.encoder.compute_gradients(
        grad_codes, mask, encoding.dropout_masks, encoding.saved
    )
    grad_projections = grad_projections.to(x.dtype)
    grad_x = None
    if needs_x:
        grad_x = _apply_weight(grad_projections, weights.down.mT, grad_rows if ctx.is_residual else None)
        if radial_factor is not None:
            grad_x.addcmul_(rows, radial_factor.to(x.dtype), value=-1)
    rows, grad_projections, codes, grad_rows = (
        _split_images(tensor, weights.down) for tensor in (rows, grad_projections, encoding.codes, grad_rows)
    )
    return (
        None if grad_x is None else grad_x.view_as(x),
        rows.mT @ grad_projections if needs_down else None,
        grad_projections.sum(-2) if needs_down_bias else None,
        codes.mT @ grad_rows if needs_basis else None,
    )


def _differentiate_with_autograd(
    ctx: Any,
    grad_output: Tensor,
    x: Tensor,
    mask: Tensor | None,
    weights: PreparedWeights,
    masks: DropoutMasks,
) -> tuple[Tensor | None, ...]:
    """Like `_compute_gradients`, but differentiable, for `create_graph=True`."""
    if ctx.compressor_class is not None:
        raise RuntimeError(
            "lean has no second derivatives, because it saves quantized activations for backward. "
            "Call model.eval() before a forward pass whose backward pass uses create_graph=True."
        )
    # x depends on the weights of earlier adapters, which may be these. Aliases make the derivatives partial.
    x = x.view_as(x)
    aliases = [tensor if tensor is None else tensor.view_as(tensor) for tensor in weights]
    inputs = [x, *aliases]
    base = x if ctx.is_residual else None
    output, _ = _compute_output(x, base, mask, PreparedWeights(*aliases), ctx.encoder, masks)  # type: ignore[arg-type]
    variables = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    gradients = iter(
        torch.autograd.grad(output, variables, grad_output, create_graph=True) if variables else ()
    )
    return tuple(
        next(gradients) if tensor is not None and tensor.requires_grad else None for tensor in inputs
    )
