"""Validate the values of an adapter file's tensors."""

import torch
from torch import Tensor, nn


def validate_values(key: str, values: Tensor, tensor: Tensor | None) -> None:
    """Validate the file's `values` for the model's `tensor`, which is None if they are not loaded."""
    if tensor is not None and _get_number_kind(values) != _get_number_kind(tensor):
        raise ValueError(
            f"its tensor {key} has dtype {values.dtype}, but the model's has dtype {tensor.dtype}"
        )
    if values.is_floating_point():
        values = values if values.dtype == torch.float64 else values.float()
        is_finite = values.isfinite()
        if not is_finite.all() and not _allows_non_finite_values(tensor, values[~is_finite]):
            raise ValueError(f"its tensor {key} holds NaN or infinite values. The file is damaged.")
        values = values[is_finite]
    if tensor is not None and _overflows(values, tensor.dtype):
        raise ValueError(f"its tensor {key} holds values that overflow the model's dtype {tensor.dtype}")


def _get_number_kind(tensor: Tensor) -> str:
    return "complex" if tensor.is_complex() else "float" if tensor.is_floating_point() else "integer"


def _overflows(values: Tensor, dtype: torch.dtype) -> bool:
    restored = values.to(dtype).to(values.dtype)
    return not (
        restored.isfinite().all() if _get_number_kind(values) != "integer" else restored.equal(values)
    )


def _allows_non_finite_values(tensor: Tensor | None, values: Tensor) -> bool:
    """A buffer may hold the kinds of non-finite values that the model's does, such as -inf in a mask."""
    if tensor is None or tensor.is_meta or isinstance(tensor, nn.Parameter):
        return False
    tests = (torch.isnan, torch.isposinf, torch.isneginf)
    return all(test(tensor).any() or not test(values).any() for test in tests)
