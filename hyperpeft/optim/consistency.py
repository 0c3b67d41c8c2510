"""The consistency loss of PACE's one-pass variant (arXiv 2409.17137)."""

import math

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._utils.optimizer_defaults import DEFAULT_CONSISTENCY_WEIGHT
from .._utils.validation import validate_integer, validate_non_negative

_DEFAULT_MAX_BYTES = 64 * 2**20
_PADDING_INDEX = -1


class ConsistencyLoss(nn.Module):
    """`weight * mean_i ||outputs_i - previous_i||^2`, where `previous_i` is sample i's last output.

    With adapters that have `noise`, this penalizes the model's sensitivity to that noise without a second
    forward pass. A sample has no loss at its first occurrence. In evaluation mode, the loss is zero.

    If a process group is initialized, every process must call the module, with equal batch sizes.

    Args:
        sample_count: Length of the training dataset.
        output_count: Number of the model's outputs, such as classes.
        weight: Factor of the loss.
        max_bytes: Limit on the stored outputs. Beyond it, each sample's loss covers only some outputs.
    """

    previous_outputs: Tensor  # [sample_count + 1, stored outputs]. NaN is missing. Padding uses the last row.

    def __init__(
        self,
        sample_count: int,
        output_count: int,
        weight: float = DEFAULT_CONSISTENCY_WEIGHT,
        *,
        max_bytes: int = _DEFAULT_MAX_BYTES,
    ) -> None:
        super().__init__()
        self.sample_count = validate_integer("sample_count", sample_count, 1)
        self.output_count = validate_integer("output_count", output_count, 1)
        self.weight = validate_non_negative("weight", weight)
        row_count = self.sample_count + 1
        column_bytes = row_count * torch.float32.itemsize
        max_columns = validate_integer("max_bytes", max_bytes, column_bytes) // column_bytes
        shape = row_count, min(self.output_count, max_columns)
        self.register_buffer("previous_outputs", torch.full(shape, math.nan, dtype=torch.float32))

    def forward(self, outputs: Tensor, indices: Tensor) -> Tensor:
        """The loss of `outputs` [B, output_count], whose samples have the dataset `indices` [B].

        The outputs are stored for the next call. A row with the index -1 is padding, and has no loss.
        """
        self._validate_inputs(outputs, indices)
        if not self.training:
            return outputs.new_zeros((), dtype=torch.float32)
        indices = indices.to(outputs.device, torch.int64)
        outputs = self._select_stored_columns(outputs, indices).float()
        previous = self.previous_outputs[indices]
        # An output that overflowed in float16 counts as missing too.
        is_comparable = previous.isfinite() & (indices != _PADDING_INDEX).unsqueeze(1)
        differences = torch.where(is_comparable, outputs - previous, 0)
        stored_outputs = _gather_rows(outputs.detach()).to(self.previous_outputs.dtype)
        self.previous_outputs[_gather_rows(indices)] = stored_outputs
        return differences.square().sum() * (self.weight / max(1, len(outputs)))

    def _select_stored_columns(self, outputs: Tensor, indices: Tensor) -> Tensor:
        """Consecutive samples get consecutive column ranges, so that the samples cover every output."""
        column_count = self.previous_outputs.shape[1]
        if column_count == self.output_count:
            return outputs
        columns = column_count * indices.unsqueeze(1) + torch.arange(column_count, device=indices.device)
        return outputs.gather(1, columns % self.output_count)

    def _validate_inputs(self, outputs: Tensor, indices: Tensor) -> None:
        for name, value in (("outputs", outputs), ("indices", indices)):
            if not isinstance(value, Tensor):
                raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
        if outputs.ndim != 2 or outputs.shape[1] != self.output_count:
            raise ValueError(f"outputs must be [batch, {self.output_count}], got {list(outputs.shape)}")
        if indices.shape != outputs.shape[:1] or indices.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"indices must be an integer tensor of shape [{len(outputs)}] with each sample's index in "
                f"the dataset, got {indices.dtype} {list(indices.shape)}"
            )
        if outputs.device != self.previous_outputs.device:
            raise ValueError(
                f"outputs are on {outputs.device}, but the ConsistencyLoss is on "
                f"{self.previous_outputs.device}. Move it with .to(device)."
            )
        # On an accelerator, reading the indices would make the host wait.
        if indices.is_cpu and not torch.compiler.is_compiling():
            invalid = indices[(indices < _PADDING_INDEX) | (indices >= self.sample_count)]
            if len(invalid):
                raise IndexError(
                    f"index {int(invalid[0])} is out of range for sample_count={self.sample_count}. Pass "
                    "the length of the whole dataset as sample_count."
                )

    def extra_repr(self) -> str:
        return f"{self.sample_count}, {self.output_count}, weight={self.weight}"


def _gather_rows(rows: Tensor) -> Tensor:
    """The rows of all processes, since a sample goes to another process in the next epoch."""
    if not dist.is_available() or not dist.is_initialized():
        return rows
    shards = [
        torch.empty_like(rows, memory_format=torch.contiguous_format) for _ in range(dist.get_world_size())
    ]
    dist.all_gather(shards, rows.contiguous())
    return torch.cat(shards)
