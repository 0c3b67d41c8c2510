"""Compare the compile time of `compile_blocks` with that of whole-model torch.compile, for a HyperAdapter.

python benchmarks/compile_time.py [MODEL ...]
"""

import argparse
import os
import tempfile
from collections.abc import Iterator

import timm
import torch
from measurement import Row, describe_machine, print_table, run_in_new_process
from methods import build_model

MODEL_NAMES = ["vit_base_patch16_224", "vit_large_patch16_224", "swin_tiny_patch4_window7_224"]
METHODS = {"compile_blocks, s": "hyper+compile", "whole model, s": "hyper+whole"}


def measure_compile_seconds(model_name: str, method: str, device: str) -> float:
    """The CPU time of the first training step minus that of the second, including the C++ compiler's."""
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache_directory
        model = build_model(method, timm.create_model(model_name, num_classes=100).to(device))
        images = torch.randn(2, 3, 224, 224, device=device)
        durations = []
        for _ in range(2):
            start_time = sum(os.times()[:4])
            with torch._inductor.config.patch(compile_threads=1):
                model(images).sum().backward()
            durations.append(sum(os.times()[:4]) - start_time)
    return durations[0] - durations[1]


def measure_models(model_names: list[str], device: str) -> Iterator[Row]:
    for name in model_names:
        row: Row = {"model": name}
        for column, method in METHODS.items():
            row[column] = round(run_in_new_process(measure_compile_seconds, name, method, device))
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODEL_NAMES)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    args = parser.parse_args()
    print(describe_machine(args.device))
    print_table(measure_models(args.models, args.device))


if __name__ == "__main__":
    main()
