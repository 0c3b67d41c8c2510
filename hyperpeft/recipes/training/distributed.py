"""Communication between the processes that torchrun starts. With one process, nothing is sent."""

import atexit
import os
import sys
from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm import tqdm


def is_distributed_launch() -> bool:
    return "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def initialize_process_group(device: torch.device) -> None:
    if is_distributed_launch() and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)


def get_process_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Sum `tensor` over the processes, in place."""
    if get_world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def all_reduce_gradients(parameters: Sequence[nn.Parameter]) -> None:
    """Sum the gradients over the processes, in one message.

    DDP averages them instead, which weights the samples unequally if the local batches differ in size.
    """
    if get_world_size() == 1:
        return
    gradients = [
        torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters
    ]
    flat_sum = all_reduce_sum(torch.cat([gradient.flatten() for gradient in gradients]))
    summed_gradients = flat_sum.split([parameter.numel() for parameter in parameters])
    for parameter, gradient in zip(parameters, summed_gradients, strict=True):
        parameter.grad = gradient.view_as(parameter)


def broadcast_from_main_process(tensors: Iterable[Tensor]) -> None:
    """Overwrite each tensor with its value on rank 0."""
    if get_world_size() > 1:
        for tensor in tensors:
            dist.broadcast(tensor, src=0)


def gather_shards(shard: np.ndarray) -> np.ndarray:
    """The whole array, of which each process has the rows [rank::world_size]."""
    if (world_size := get_world_size()) == 1:
        return shard
    shards = [shard] * world_size
    dist.all_gather_object(shards, shard)
    rows = np.empty((sum(map(len, shards)), *shard.shape[1:]), shard.dtype)
    for rank, rank_shard in enumerate(shards):
        rows[rank::world_size] = rank_shard
    return rows


def log_on_main_process(message: str) -> None:
    if get_process_rank() == 0:
        tqdm.write(message, file=sys.stderr)


def show_progress[Item](items: Iterable[Item], description: str, total: int) -> tqdm[Item]:
    """A progress bar that is visible only on rank 0, and only on a terminal."""
    return tqdm(items, description, total, leave=False, disable=None if get_process_rank() == 0 else True)
