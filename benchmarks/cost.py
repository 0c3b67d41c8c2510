"""Measure each method's time and memory relative to peft's LoRA. docs/cost.md describes the procedure.

python benchmarks/cost.py                                  # every suite except `gpu`
python benchmarks/cost.py lean --device cuda
python benchmarks/cost.py --case vit_base_patch16_224 8 224 --methods lora hyper hyper+int8 --peak
"""

import argparse
import json
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import timm
import torch
from measurement import (
    MIB,
    Row,
    compute_time_ratio,
    count_operators,
    describe_machine,
    get_peak_bytes,
    measure_interleaved,
    measure_saved_bytes,
    print_table,
    run_in_new_process,
)
from methods import LiteralHyperAdapter, build_model, create_optimizer, is_compiled
from torch import nn

import hyperpeft

TINY, SMALL, BASE, LARGE = (f"vit_{size}_patch16_224" for size in ("tiny", "small", "base", "large"))
SWIN, DINO = "swin_tiny_patch4_window7_224", "vit_small_patch14_dinov2"


class Case(NamedTuple):
    model_name: str
    batch_size: int
    image_size: int
    methods: str  # Names from methods.py, separated by spaces. The first is the reference.
    precision: str = "float32"
    is_training: bool = True
    include_peak: bool = False
    min_rounds: int = 3  # With 0, only the memory that the forward pass saves for backward is measured.
    is_narrow: bool = False  # Width 32 on one thread, so that the time is the host's and not arithmetic.


EXACT_METHODS = "lora floor lora-all hyper token arc"
INFERENCE_METHODS = "stock lora hyper token arc merged"
LEAN_METHODS = "lora hyper+lean hyper+int8"
ALL_LEAN_METHODS = (
    f"{LEAN_METHODS} token+lean token+int8 arc+lean arc+int8 lora+checkpoint hyper+int8+checkpoint"
)
COMPILED_METHODS = "lora lora+compile hyper+lean+compile hyper+int8+compile"
GPU_METHODS = (
    "lora hyper token arc hyper+lean lora+compile hyper+compile hyper+graphs token+compile hyper+lean+compile"
)
HOST_METHODS = "lora token arc hyper hyper+lean loop+muon token+compile hyper+compile hyper+lean+compile"
HOST_INFERENCE_METHODS = "lora stock token arc hyper token+compile hyper+compile"
# (model, batch size)
STANDARD_SIZES = [(TINY, 1), (TINY, 32), (BASE, 1), (BASE, 8), (SWIN, 16)]
# (model, batch size, image size): workloads on which lean was not tuned.
OTHER_SIZES = [
    (TINY, 1, 224),
    (TINY, 64, 96),
    (SMALL, 2, 448),
    (DINO, 8, 224),
    (BASE, 1, 224),
    (BASE, 4, 224),
    (BASE, 32, 96),
    (LARGE, 2, 224),
    (SWIN, 1, 224),
]
# (dim, batch size)
MODULE_SIZES = [(192, 1), (192, 32), (384, 32), (768, 1), (768, 8), (768, 64)]
SUITES = {
    "train": [Case(name, batch_size, 224, EXACT_METHODS) for name, batch_size in STANDARD_SIZES],
    "infer": [
        Case(name, batch_size, 224, INFERENCE_METHODS, is_training=False)
        for name, batch_size in STANDARD_SIZES
    ],
    "host": [
        Case(BASE, 2, 32, HOST_METHODS, is_narrow=True),
        Case(BASE, 2, 32, HOST_INFERENCE_METHODS, is_training=False, is_narrow=True),
    ],
    "lean": [Case(BASE, 8, 224, ALL_LEAN_METHODS), Case(SWIN, 16, 224, ALL_LEAN_METHODS)],
    "autocast": [
        Case(BASE, batch_size, 224, "lora hyper+lean token+lean arc+lean", "bfloat16", min_rounds=0)
        for batch_size in (1, 4)
    ],
    "sizes": [Case(*size, LEAN_METHODS) for size in OTHER_SIZES],
    "peak": [Case(BASE, 64, 224, LEAN_METHODS, include_peak=True, min_rounds=1)],
    "compile": [Case(BASE, 8, 224, COMPILED_METHODS)],
    "gpu": [Case(BASE, batch_size, 224, GPU_METHODS, "bfloat16") for batch_size in (64, 16)],
}
CLASS_COUNT = 100
THREAD_COUNT = torch.get_num_threads()


def create_base_model(case: Case, device: str) -> nn.Module:
    torch.manual_seed(0)
    options = {"embed_dim": 32, "num_heads": 2} if case.is_narrow else {}
    model = timm.create_model(case.model_name, num_classes=CLASS_COUNT, img_size=case.image_size, **options)
    return model.to(device)


def create_step_function(method: str, model: nn.Module, case: Case, device: str) -> Callable[[], None]:
    """A complete training step, or one forward pass in eval mode."""
    images = torch.randn(case.batch_size, 3, case.image_size, case.image_size, device=device)
    labels = torch.randint(CLASS_COUNT, (case.batch_size,), device=device)
    optimizer = create_optimizer(method, model)
    model.train(case.is_training)

    def run_step() -> None:
        torch.compiler.cudagraph_mark_step_begin()
        autocast = torch.autocast(device, getattr(torch, case.precision), enabled=case.precision != "float32")
        with autocast, torch.set_grad_enabled(case.is_training):
            loss = nn.functional.cross_entropy(model(images), labels)
        if case.is_training and case.min_rounds:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return run_step


def measure_peak_bytes(method: str, case: Case, device: str) -> int:
    run_step = create_step_function(
        method, build_model(method, create_base_model(case, device)), case, device
    )
    run_step()
    run_step()  # The second step runs with the optimizer's state, the int8 weights and a fragmented heap.
    return get_peak_bytes()


def measure_case(case: Case, device: str, seconds_per_method: float) -> Iterator[Row]:
    torch.compiler.reset()
    torch.set_num_threads(1 if case.is_narrow else THREAD_COUNT)
    base_model = create_base_model(case, device)
    models = {method: build_model(method, base_model) for method in case.methods.split()}
    steps = {method: create_step_function(method, model, case, device) for method, model in models.items()}
    # These calls are also the warm-up.
    saved_bytes = {method: measure_saved_bytes(models[method], step) for method, step in steps.items()}
    for method in filter(is_compiled, steps):  # Without saved tensor hooks, a step may need another graph.
        steps[method]()
    min_seconds = seconds_per_method * len(steps) if case.min_rounds else 0
    durations = measure_interleaved(steps, min_seconds, case.min_rounds)
    reference = next(iter(steps))
    for method in steps:
        row: Row = {
            "model": case.model_name,
            "batch": case.batch_size,
            "px": case.image_size,
            "method": method,
        }
        if case.min_rounds:
            time_ratio, spread = compute_time_ratio(durations[method], durations[reference])
            row["ms"] = round(1000 * statistics.median(durations[method]), 1)
            row["time"] = round(time_ratio, 3)
            row["spread"] = round(spread, 3)
        if case.is_narrow:
            row["operators"] = "" if is_compiled(method) else count_operators(steps[method])
        elif case.is_training:
            row["saved MiB"] = round(saved_bytes[method] / MIB, 1)
            row["saved"] = round(saved_bytes[method] / saved_bytes[reference], 3)
        if case.include_peak:
            row["peak MiB"] = run_in_new_process(measure_peak_bytes, method, case, device) // MIB
        yield row


def measure_hyper_adapter(device: str, min_seconds: float) -> Iterator[Row]:
    """The HyperAdapter module against the literal equations: forward and backward on 197 tokens."""

    def run_step(adapter: nn.Module, x: torch.Tensor, grad_output: torch.Tensor) -> None:
        torch.autograd.grad(adapter(x), [x, *adapter.parameters()], grad_output)

    adapter_classes = {"optimized": hyperpeft.HyperAdapter, "literal": LiteralHyperAdapter}
    for dim, batch_size in MODULE_SIZES:
        x = torch.randn(batch_size, 197, dim, device=device, requires_grad=True)
        steps = {
            name: partial(run_step, adapter_class(dim).to(device), x, torch.randn_like(x))
            for name, adapter_class in adapter_classes.items()
        }
        durations = measure_interleaved(steps, min_seconds)
        milliseconds = 1000 * statistics.median(durations["optimized"])
        speedup, _ = compute_time_ratio(durations["literal"], durations["optimized"])
        yield {"width": dim, "batch": batch_size, "ms": round(milliseconds, 2), "speed-up": round(speedup, 2)}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", help=f"any of: module {' '.join(SUITES)}")
    parser.add_argument("--case", nargs=3, metavar=("MODEL", "BATCH", "SIZE"), help="measure one custom case")
    parser.add_argument(
        "--methods", nargs="+", default=LEAN_METHODS.split(), help="for --case; see methods.py"
    )
    parser.add_argument(
        "--peak", action="store_true", help="also measure peak memory, in a new process for each method"
    )
    parser.add_argument("--precision", choices=("float32", "bfloat16", "float16"))
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--seconds", type=float, default=3, help="minimum measurement time for each method")
    parser.add_argument(
        "--output", type=Path, default=Path("runs/cost"), help="directory for the JSON results"
    )
    args = parser.parse_args()
    if unknown_suites := set(args.suites) - {"module", *SUITES}:
        parser.error(f"unknown suite: {', '.join(sorted(unknown_suites))}")
    return args


def main() -> None:
    args = parse_arguments()
    if args.case:
        model_name, batch_size, image_size = args.case
        suites = {"case": [Case(model_name, int(batch_size), int(image_size), " ".join(args.methods))]}
        suite_names = ["case"]
    else:
        suites = SUITES
        suite_names = args.suites or ["module", *(name for name in SUITES if name != "gpu")]
    machine = describe_machine(args.device)
    print(machine)
    args.output.mkdir(parents=True, exist_ok=True)
    for suite_name in suite_names:
        rows = list(measure_hyper_adapter(args.device, args.seconds)) if suite_name == "module" else []
        print_table(rows)
        for case in suites.get(suite_name, []):
            case = case._replace(
                precision=args.precision or case.precision, include_peak=args.peak or case.include_peak
            )
            case_rows = list(measure_case(case, args.device, args.seconds))
            print_table(case_rows)
            rows += case_rows
        (args.output / f"{suite_name}.json").write_text(json.dumps({"machine": machine, "rows": rows}))


if __name__ == "__main__":
    main()
