"""Select the device, the precision and deterministic kernels."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from hyperpeft._utils.torch_internals import has_avx512_bfloat16

from .distributed import initialize_process_group, is_distributed_launch


def _detect_device_type() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() and not is_distributed_launch() else "cpu"


def resolve_device(name: str) -> torch.device:
    """This process's device for the value of --device. Under torchrun, also join the process group."""
    if name == "auto":
        name = _detect_device_type()
    try:
        device = torch.device(name)
        if device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Required by deterministic cuBLAS.
            index = int(os.environ["LOCAL_RANK"]) if is_distributed_launch() else device.index or 0
            device = torch.device("cuda", index)
            torch.cuda.set_device(device)
        torch.zeros(1, device=device).item()
    except (AssertionError, AttributeError, ImportError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"cannot use device {name!r}: {cause} Try --device auto.") from None
    initialize_process_group(device)
    return device


def get_model_device(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


@contextmanager
def use_deterministic_kernels(model: nn.Module, example: Tensor) -> Iterator[None]:
    """Enable torch's deterministic mode inside the block, unless the caller has already enabled it.

    A forward and backward pass on `example` shows whether `model` supports the strict mode.
    """
    if torch.are_deterministic_algorithms_enabled():
        yield
        return
    flags = torch.utils.deterministic
    previous_fill = flags.fill_uninitialized_memory  # type: ignore[attr-defined]
    flags.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True)  # With `warn_only`, attention stays nondeterministic.
    try:
        try:
            model.eval()(example).sum().backward()
        except RuntimeError:  # An operator, such as adaptive pooling, has no deterministic kernel.
            torch.use_deterministic_algorithms(True, warn_only=True)
        model.zero_grad()
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        flags.fill_uninitialized_memory = previous_fill  # type: ignore[attr-defined]


def resolve_precision(name: str, device: torch.device) -> str:
    """For "auto", half precision only if the hardware supports it: emulation is slower than float32.

    The choice depends on capabilities, not on a timing, so that it is the same in every run.
    """
    if name != "auto":
        return name
    if device.type == "cuda":
        major_version, _ = torch.cuda.get_device_capability(device)
        if major_version >= 8:
            return "bfloat16"
        return "float16" if major_version == 7 else "float32"
    return "bfloat16" if device.type == "cpu" and has_avx512_bfloat16() else "float32"
