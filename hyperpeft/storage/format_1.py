"""The fingerprint of format 1: the shape and 8 evenly spaced elements of each floating-point tensor."""

from typing import Any

from torch import Tensor

_SAMPLE_SIZE = 8
_SAMPLE_LIMIT = 2**15


def matches_sample(entry: Any, tensor: Tensor) -> bool:
    """Whether `tensor` equals a fingerprint entry, up to the rounding of bfloat16 and of float16."""
    shape, saved_values = entry
    values = _sample_tensor(tensor)
    return (shape, len(saved_values)) == (list(tensor.shape), len(values)) and all(
        abs(saved - value) <= 2**-7 * abs(saved) + 1e-7
        for saved, value in zip(saved_values, values, strict=True)
    )


def _sample_tensor(tensor: Tensor) -> list[float]:
    if tensor.is_meta or not tensor.numel():
        return []
    indices = [index * (tensor.numel() - 1) // (_SAMPLE_SIZE - 1) for index in range(_SAMPLE_SIZE)]
    values = tensor.detach().reshape(-1)[indices].float()
    return values.nan_to_num().clamp(-_SAMPLE_LIMIT, _SAMPLE_LIMIT).tolist()
