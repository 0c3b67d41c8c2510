"""Time `hyperpeft predict` and `embed` against the bare forward passes, or measure their peak memory.

    python benchmarks/inference.py time 16:500x375 160:500x375 16:1600x1200 16:4000x3000 48:4000x3000
    python benchmarks/inference.py memory 1000:16x16 100000:16x16 --model test_vit --img-size 32

Each case is a directory of COUNT JPEG files of WIDTHxHEIGHT pixels: random crops of scikit-learn's two sample
photographs, with noise, at quality 90. The backbone has random weights and a HyperAdapter. "Bare" is that
model on batches that are already in memory. A command's time includes listing, decoding and writing, and
excludes loading the model, which is reported once.
"""

import argparse
import statistics
import tempfile
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import timm
import torch
from measurement import (
    MIB,
    Row,
    describe_machine,
    get_peak_bytes,
    measure_interleaved,
    measure_seconds,
    print_table,
    run_in_new_process,
)
from PIL import Image
from sklearn.datasets import load_sample_images
from timm.models import save_for_hf

import hyperpeft
from hyperpeft import recipes

BATCH_SIZE = 32
DISTINCT_IMAGE_COUNT = 16  # Further files repeat these bytes. Nothing caches decoded images.
OUTPUT_NAMES = {"predict": "predictions.csv", "embed": "features.npy"}


def write_photographs(directory: Path, case: str) -> int:
    """Write the files of `case`, "COUNT:WIDTHxHEIGHT", and return COUNT."""
    count, width, height = map(int, case.replace(":", "x").split("x"))
    generator, photographs = np.random.default_rng(0), load_sample_images().images
    directory.mkdir()
    for index in range(count):
        path = directory / f"{index}.jpg"
        if index >= DISTINCT_IMAGE_COUNT:
            path.write_bytes((directory / f"{index % DISTINCT_IMAGE_COUNT}.jpg").read_bytes())
            continue
        top, left = generator.integers(100, size=2)
        image = Image.fromarray(photographs[index % 2][top:, left:]).resize((width, height))
        pixels = np.asarray(image) + generator.integers(-6, 7, (height, width, 3), dtype=np.int16)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return count


def write_adapter(directory: Path, model_name: str, img_size: int) -> None:
    torch.manual_seed(0)
    model = timm.create_model(model_name, img_size=img_size, num_classes=10)
    save_for_hf(model, directory, model_args={"img_size": img_size}, safe_serialization=True)
    hyperpeft.save_adapter(hyperpeft.inject(model), directory / "adapter.safetensors")


def run_command(command: str, directory: Path, images: Path, device: str) -> None:
    summary = getattr(recipes, command)(
        directory,
        images,
        output=directory / OUTPUT_NAMES[command],
        overwrite=True,
        device=device,
        backbone=f"local-dir:{directory}",
    )
    if summary["errors"]:
        raise RuntimeError(f"{command} could not read {summary['errors']} images in {images}")


def measure_peak_mib(command: str, directory: Path, images: Path, device: str) -> int:
    run_command(command, directory, images, device)
    return get_peak_bytes() // MIB


def measure_times(
    predictor: recipes.Predictor, directory: Path, images: Path, count: int, arguments: argparse.Namespace
) -> Row:
    inputs = torch.randn(BATCH_SIZE, 3, arguments.img_size, arguments.img_size, device=predictor.device)

    @torch.no_grad()
    def run_forward_passes() -> None:
        for start in range(0, count, BATCH_SIZE):
            predictor.model(inputs[: count - start])

    functions = {"bare": run_forward_passes}
    with ExitStack() as stack:
        for command in arguments.commands:
            module = import_module(f"hyperpeft.recipes.commands.{command}")
            stack.enter_context(mock.patch.object(module, "Predictor", return_value=predictor))
            functions[command] = partial(run_command, command, directory, images, arguments.device)
        durations = measure_interleaved(functions, min_seconds=0, min_rounds=arguments.rounds)
    row: Row = {"Bare, s": f"{statistics.median(durations['bare']):.1f}"}
    for command in arguments.commands:
        ratios = np.divide(durations[command], durations["bare"])
        row[f"{command} / bare"] = f"{np.median(ratios):.3f} ({ratios.min():.3f} to {ratios.max():.3f})"
    return row


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("quantity", choices=("time", "memory"))
    parser.add_argument("cases", nargs="+", metavar="COUNT:WIDTHxHEIGHT")
    parser.add_argument("--commands", nargs="+", choices=OUTPUT_NAMES, default=list(OUTPUT_NAMES))
    parser.add_argument("--model", default="vit_base_patch16_224")
    parser.add_argument("--img-size", type=int, default=224)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    print(f"{arguments.model} at {arguments.img_size} px; {describe_machine(arguments.device)}")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        write_adapter(directory, arguments.model, arguments.img_size)
        load_predictor = partial(
            recipes.Predictor, directory, backbone=f"local-dir:{directory}", device=arguments.device
        )
        if arguments.quantity == "time":
            predictor = load_predictor()
            predictor.predict(torch.zeros(BATCH_SIZE, 3, 8, 8))  # Warms up the allocator.
            print(f"Loading the model takes {measure_seconds(load_predictor):.1f} s.")

        def measure_case(index: int, case: str) -> Row:
            images = directory / f"images{index}"
            count = write_photographs(images, case)
            if arguments.quantity == "time":
                return {"Case": case} | measure_times(predictor, directory, images, count, arguments)
            return {"Case": case} | {
                f"{command}, MiB": run_in_new_process(
                    measure_peak_mib, command, directory, images, arguments.device
                )
                for command in arguments.commands
            }

        print_table(measure_case(index, case) for index, case in enumerate(arguments.cases))


if __name__ == "__main__":
    main()
