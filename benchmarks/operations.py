"""Measure the time and peak memory of the calls that modify a model, and the import time.

python benchmarks/operations.py
"""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import timm
from measurement import (
    MIB,
    Row,
    describe_machine,
    get_peak_bytes,
    measure_seconds,
    print_table,
    run_in_new_process,
)

import hyperpeft

MODEL_NAMES = ("vit_tiny_patch16_224", "vit_huge_patch14_224")
IMPORT_STATEMENTS = {"hyperpeft": "from hyperpeft import *", "peft": "import peft"}


def measure_operations(model_name: str) -> Row:
    """The milliseconds of one call of each operation, and the total increase in peak memory."""
    model = timm.create_model(model_name, num_classes=100)
    row: Row = {"model": model_name, "MiB": sum(p.nbytes for p in model.parameters()) // MIB}

    def measure_call(function: Callable[..., object], *args: object, **kwargs: object) -> None:
        row[function.__name__] = round(1000 * measure_seconds(partial(function, model, *args, **kwargs)), 1)

    # The first access to a public name imports its module, which must not count toward time or memory.
    for name in hyperpeft.__all__:
        getattr(hyperpeft, name)
    initial_peak_bytes = get_peak_bytes()
    measure_call(hyperpeft.inject)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "adapter.safetensors")
        measure_call(hyperpeft.save_adapter, path)
        measure_call(hyperpeft.load_adapter, path, name="second")
    measure_call(hyperpeft.activate, "default")
    measure_call(hyperpeft.remove)
    hyperpeft.inject(model, adapter="arc")
    measure_call(hyperpeft.merge_arc)
    row["extra peak MiB"] = (get_peak_bytes() - initial_peak_bytes) // MIB
    return row


def measure_import_seconds(statement: str) -> float:
    """The median duration of `statement` in three new processes that have already imported timm."""
    code = f"import time, timm\nstart = time.perf_counter()\n{statement}\nprint(time.perf_counter() - start)"
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3))


if __name__ == "__main__":
    print(describe_machine("cpu"))
    print_table(run_in_new_process(measure_operations, model_name) for model_name in MODEL_NAMES)
    print_table(
        {"import": package, "s after timm": round(measure_import_seconds(statement), 3)}
        for package, statement in IMPORT_STATEMENTS.items()
    )
