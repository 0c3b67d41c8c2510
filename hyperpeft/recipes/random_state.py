"""Isolate the global random number generators from the caller."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def preserve_random_state(include_accelerators: bool = True) -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    # torch.manual_seed seeds every accelerator, also in a run on the CPU.
    accelerator = (
        torch.accelerator.current_accelerator(check_available=True) if include_accelerators else None
    )
    device_type = accelerator.type if accelerator else "cpu"
    device_count = torch.accelerator.device_count() if accelerator else 0
    try:
        with torch.random.fork_rng(range(device_count), device_type=device_type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
