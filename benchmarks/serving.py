"""Time inference on a batch with a different adapter for each image, beside peft's `adapter_names`.

python benchmarks/serving.py [host] [vit_small_patch16_224 ...] [--device cuda]
"""

import argparse
import copy
import gc
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import peft
import psutil
import timm
import torch
from measurement import (
    MIB,
    Row,
    compute_time_ratio,
    count_operators,
    describe_machine,
    measure_interleaved,
    print_table,
)
from torch import Tensor, nn

import hyperpeft

BATCH_SIZE, LARGE_ADAPTER_COUNT = 64, 1000
NAMES = [f"task{index}" for index in range(BATCH_SIZE)]
SUITES = ["host", "loaded", "vit_small_patch16_224", "vit_base_patch16_224"]


def create_base_model(suite: str, device: str) -> nn.Module:
    """For `host`, a ViT-B of width 32 on 32 px images, whose arithmetic takes almost no time."""
    options = {"img_size": 32, "embed_dim": 32, "num_heads": 2} if suite == "host" else {}
    name = {"host": "vit_base_patch16_224", "loaded": "vit_tiny_patch16_224"}.get(suite, suite)
    return timm.create_model(name, num_classes=100, **options).to(device).eval()


def add_adapters(base_model: nn.Module, kind: str, count: int) -> nn.Module:
    model = copy.deepcopy(base_model)
    for index in range(count):
        hyperpeft.inject(model, adapter=kind, name=f"task{index}")
    return model


def run_selected(model: nn.Module, names: str | list[str], images: Tensor) -> None:
    with hyperpeft.select_adapters(model, names):
        model(images)


def create_peft_model(base_model: nn.Module) -> nn.Module:
    config = peft.LoraConfig(r=8, target_modules=["qkv"], modules_to_save=["head"])
    model = peft.get_peft_model(copy.deepcopy(base_model), config, adapter_name=NAMES[0])
    for name in NAMES[1:]:
        model.add_adapter(name, config)
    return model.eval()


@torch.inference_mode()
def measure_mixed_batches(suite: str, kinds: list[str], device: str, seconds: float) -> Iterator[Row]:
    with torch.inference_mode(False):
        base_model = create_base_model(suite, device)
        peft_model = create_peft_model(base_model)
        models = {kind: add_adapters(base_model, kind, BATCH_SIZE) for kind in kinds}
    images = torch.randn(BATCH_SIZE, 3, *base_model.patch_embed.img_size, device=device)
    functions: dict[str, Callable[[], object]] = {
        "peft, one": partial(peft_model, images),
        "peft, mixed": partial(peft_model, images, adapter_names=NAMES),
    }
    for kind, model in models.items():
        functions[f"{kind}, one"] = partial(model, images)
        functions[f"{kind}, mixed"] = partial(run_selected, model, NAMES, images)
    operator_counts = {
        name: count_operators(function) for name, function in functions.items()
    }  # The warm-up.
    durations = measure_interleaved(functions, seconds)
    for method in ("peft", *kinds):
        mixed = durations[f"{method}, mixed"]
        yield {
            "model": suite,
            "method": method,
            "one adapter, ms": round(1000 * statistics.median(durations[f"{method}, one"]), 1),
            "64 adapters, ms": round(1000 * statistics.median(mixed), 1),
            "ratio": round(compute_time_ratio(mixed, durations[f"{method}, one"])[0], 2),
            "speed-up over peft": round(compute_time_ratio(durations["peft, mixed"], mixed)[0], 2),
            "operators": operator_counts[f"{method}, mixed"],
        }


def measure_loaded_adapters(device: str, seconds: float) -> Iterator[Row]:
    """One image on ViT-Ti, with one HyperAdapter loaded and with 1,000."""
    base_model = create_base_model("loaded", device)
    small_model = add_adapters(base_model, "hyper", 1)
    gc.collect()
    initial_bytes = psutil.Process().memory_info().rss
    large_model = add_adapters(base_model, "hyper", LARGE_ADAPTER_COUNT)
    added_bytes = psutil.Process().memory_info().rss - initial_bytes
    summary, images = hyperpeft.summary(small_model), torch.randn(1, 3, 224, 224, device=device)
    models = {"one": small_model, "many": large_model}
    with torch.inference_mode():
        functions = {key: partial(run_selected, model, NAMES[0], images) for key, model in models.items()}
        durations = measure_interleaved(functions, seconds)
    yield {
        "adapters": LARGE_ADAPTER_COUNT,
        "time ratio": round(compute_time_ratio(durations["many"], durations["one"])[0], 2),
        "weights of each, MiB": round(4 * (summary.adapter_parameters + summary.head_parameters) / MIB, 2),
        "resident memory of each, MiB": round(added_bytes / LARGE_ADAPTER_COUNT / MIB, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", default=SUITES, help="host, loaded, or the name of a timm ViT")
    parser.add_argument("--adapters", nargs="+", default=["hyper", "token", "arc"])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--seconds", type=float, default=10, help="minimum measurement time for each suite")
    args = parser.parse_args()
    print(describe_machine(args.device))
    thread_count = torch.get_num_threads()
    for suite in args.suites:
        torch.set_num_threads(1 if suite == "host" else thread_count)
        if suite == "loaded":
            print_table(measure_loaded_adapters(args.device, args.seconds))
        else:
            print_table(measure_mixed_batches(suite, args.adapters, args.device, args.seconds))


if __name__ == "__main__":
    main()
