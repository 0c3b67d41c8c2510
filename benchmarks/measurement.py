"""Measure time and memory in the same way for every method."""

import multiprocessing
import platform
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

MIB = 2**20

type Row = dict[str, str | int | float]  # Column name -> value.


def _synchronize_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def measure_seconds(function: Callable[[], object]) -> float:
    _synchronize_gpu()
    start_time = time.perf_counter()
    function()
    _synchronize_gpu()
    return time.perf_counter() - start_time


def measure_interleaved(
    functions: Mapping[str, Callable[[], object]], min_seconds: float, min_rounds: int = 3
) -> dict[str, list[float]]:
    """The duration of each function in each round.

    A round calls every function once, and the order alternates, so a temporary slowdown affects them equally.
    """
    durations: dict[str, list[float]] = {name: [] for name in functions}
    remaining_rounds = min_rounds
    while remaining_rounds > 0 or sum(map(sum, durations.values())) < min_seconds:
        names = list(functions) if remaining_rounds % 2 else reversed(list(functions))
        for name in names:
            durations[name].append(measure_seconds(functions[name]))
        remaining_rounds -= 1
    return durations


def compute_time_ratio(durations: list[float], reference_durations: list[float]) -> tuple[float, float]:
    """The median of the per-round ratios, and half their interquartile range."""
    ratios = [
        duration / reference for duration, reference in zip(durations, reference_durations, strict=True)
    ]
    lower_quartile, median, upper_quartile = statistics.quantiles(ratios, method="inclusive")
    return median, (upper_quartile - lower_quartile) / 2


def measure_saved_bytes(model: nn.Module, function: Callable[[], object]) -> int:
    """The bytes that `function` saves for backward, counting each storage once and excluding `model`'s."""
    saved_tensors = []

    def record_tensor(tensor: Tensor) -> Tensor:
        # Accessing its storage here would make lean assume a write, and stop sharing saved activations.
        saved_tensors.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
        function()
    storages = [tensor.untyped_storage() for tensor in saved_tensors]
    saved_tensors.clear()
    storage_sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
    model_addresses = {
        tensor.untyped_storage().data_ptr() for tensor in (*model.parameters(), *model.buffers())
    }
    return sum(size for address, size in storage_sizes.items() if address not in model_addresses)


class _OperatorCounter(TorchDispatchMode):
    operator_count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operator_count += not operator.is_view
        return operator(*args, **(kwargs or {}))


def count_operators(function: Callable[[], object]) -> int:
    """The ATen operators that `function` dispatches, excluding views. On a GPU, most launch a kernel."""
    with _OperatorCounter() as counter:
        function()
    return counter.operator_count


def get_peak_bytes() -> int:
    """The peak of this process's GPU allocations if it has used a GPU, or else of its resident memory."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def run_in_new_process[*Args, Result](function: Callable[[*Args], Result], *args: *Args) -> Result:
    # With the "spawn" start method, the new process would inherit this one's peak resident memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *args).result()


def describe_machine(device: str) -> str:
    """The hardware and the library versions."""
    if device == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        capability = torch.backends.cpu.get_cpu_capability()
        hardware = f"{platform.machine()} ({capability}), {torch.get_num_threads()} threads"
    versions = [f"{package} {version(package)}" for package in ("torch", "timm", "peft")]
    return ", ".join([hardware, *versions])


def print_table(rows: Iterable[Row]) -> None:
    """Print a Markdown table, one row at a time."""
    for index, row in enumerate(rows):
        if index == 0:
            print("\n| " + " | ".join(row) + " |\n" + "|---" * len(row) + "|")
        print("| " + " | ".join(map(str, row.values())) + " |", flush=True)
