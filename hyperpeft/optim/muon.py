"""Muon for matrices and NAdamW for other parameters, computed on stacks of tensors of equal shape.

The update is that of `timm.optim.Muon(momentum=0.9, nesterov=True, adjust_lr_fn="original")`.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._utils.torch_internals import (
    foreach_add_,
    foreach_addcmul_,
    foreach_lerp,
    foreach_lerp_,
    foreach_mul_,
)
from .base import ADAM_STATE_KEYS, MultiTensorOptimizer, ParameterGroup, TensorLists

_MUON_STATE_KEYS = ("momentum_buffer",)
# (a, b, c) for each Newton-Schulz iteration: timm's "quintic" preset.
_NEWTON_SCHULZ_COEFFICIENTS = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
_MIN_MATRIX_SIZE = 4
_MAX_ASPECT_RATIO = 128


class Muon(MultiTensorOptimizer):
    """A group with `use_fallback=True` gets NAdamW, and the matrices of one with `use_muon=True` get Muon.

    In a group with neither key, the shape of each parameter decides.
    """

    def __init__(self, params: ParamsT, lr: float, weight_decay: float) -> None:
        constants = {"momentum": 0.9, "betas": (0.9, 0.95), "eps": 1e-7}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay} | constants)

    def get_state_keys(self, parameter: Tensor, group: Mapping[str, Any]) -> tuple[str, ...]:
        if group.get("use_fallback") or parameter.ndim < 2 or parameter.numel() == 0:
            return ADAM_STATE_KEYS
        uses_muon = group["use_muon"] if "use_muon" in group else _is_suitable_shape(parameter.shape)
        return _MUON_STATE_KEYS if uses_muon else ADAM_STATE_KEYS

    def update_parameters(self, tensors: TensorLists, group: ParameterGroup) -> None:
        if group["weight_decay"]:
            foreach_mul_(tensors.parameters, 1 - tensors.lr * group["weight_decay"])
        if "momentum_buffer" in tensors.state:
            _apply_muon(tensors, group["momentum"], group["eps"])
        else:
            _apply_nadam(tensors, group["betas"], group["eps"])


def _is_suitable_shape(shape: torch.Size) -> bool:
    """False for position embeddings, depthwise convolutions and very narrow matrices, as in timm."""
    short_side, long_side = sorted((shape[0], shape[1:].numel()))
    return shape[1] > 1 and short_side >= _MIN_MATRIX_SIZE and long_side <= _MAX_ASPECT_RATIO * short_side


def _group_indices_by_shape(tensors: Iterable[Tensor]) -> dict[torch.Size, list[int]]:
    indices = defaultdict(list)
    for index, tensor in enumerate(tensors):
        indices[tensor.shape].append(index)
    return indices


def _stack_selected(tensors: list[Tensor] | tuple[Tensor, ...], indices: list[int]) -> Tensor:
    return torch.stack([tensors[index] for index in indices])


def _apply_muon(tensors: TensorLists, momentum: float, eps: float) -> None:
    """W [out, in] -= lr * sqrt(max(1, out / in)) * orthogonalize(Nesterov momentum).

    The scale makes the step of `up` sqrt(D / r) times that of `down`. With equal steps, `down` diverges.
    """
    buffers = tensors.state["momentum_buffer"]
    foreach_lerp_(buffers, tensors.gradients, 1 - momentum)
    directions = foreach_lerp(tensors.gradients, buffers, momentum)

    # A matrix is orthogonalized with its short side first, so `down` and `up` share one batch.
    stacks_by_size = defaultdict(list)
    for shape, indices in _group_indices_by_shape(directions).items():
        stack = _stack_selected(directions, indices).flatten(2)
        wide_stack = stack.mT if stack.shape[1] > stack.shape[2] else stack
        stacks_by_size[wide_stack.shape[1:]].append((shape, indices, wide_stack))

    for entries in stacks_by_size.values():
        matrices = torch.cat([stack for _, _, stack in entries])
        orthogonal = orthogonalize(matrices, eps).to(matrices.dtype)
        parts = orthogonal.split([len(indices) for _, indices, _ in entries])
        for (shape, indices, _), part in zip(entries, parts, strict=True):
            aspect_ratio = shape[0] / shape[1:].numel()
            updates = part * (tensors.lr * -(max(1, aspect_ratio) ** 0.5))
            # The multi-tensor CUDA kernels need the strides of the parameters.
            updates = updates.mT.contiguous() if aspect_ratio > 1 else updates
            parameters = [tensors.parameters[index] for index in indices]
            foreach_add_(parameters, updates.view(-1, *shape).unbind())


def orthogonalize(matrices: Tensor, eps: float) -> Tensor:
    """Move the singular values of `matrices` [S, m, n], m <= n, close to 1. The result is in bfloat16."""
    x = matrices.to(torch.bfloat16)
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=eps)
    for a, b, c in _NEWTON_SCHULZ_COEFFICIENTS:
        gram = torch.bmm(x, x.mT)
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x


def _apply_nadam(tensors: TensorLists, betas: tuple[float, float], eps: float) -> None:
    """Adam, with the first moment advanced by one more step. This is timm's NAdamW, not torch's NAdam."""
    beta1, beta2 = betas
    gradients = tensors.gradients
    steps, first_moments, second_moments = (tensors.state[key] for key in ADAM_STATE_KEYS)
    foreach_lerp_(first_moments, gradients, 1 - beta1)
    foreach_mul_(second_moments, beta2)
    foreach_addcmul_(second_moments, gradients, gradients, 1 - beta2)
    directions = foreach_lerp(first_moments, gradients, 1 - beta1)

    # Each parameter has its own count, since it skips the steps in which it has no gradient.
    foreach_add_(steps, 1)
    indices_by_shape = _group_indices_by_shape(directions)
    step_counts = _stack_selected(
        steps, [index for indices in indices_by_shape.values() for index in indices]
    )
    step_counts = step_counts.to(gradients[0].dtype).unsqueeze(1)
    stack_sizes = [len(indices) for indices in indices_by_shape.values()]
    step_sizes = (tensors.lr / (beta1**step_counts - 1)).split(stack_sizes)
    corrections = (1 - beta2**step_counts).sqrt_().split(stack_sizes)

    for (shape, indices), step_size, correction in zip(
        indices_by_shape.items(), step_sizes, corrections, strict=True
    ):
        flat_shape = len(indices), shape.numel()
        denominators = _stack_selected(second_moments, indices).reshape(flat_shape)
        denominators.sqrt_().div_(correction).add_(eps)
        updates = _stack_selected(directions, indices).reshape(flat_shape).mul_(step_size).div_(denominators)
        parameters = [tensors.parameters[index] for index in indices]
        foreach_add_(parameters, updates.view(len(indices), *shape).unbind())
