"""Time the epochs of `hyperpeft train`, on synthetic images and a backbone with random weights.

    python benchmarks/epoch.py --device cuda --precision bfloat16
    python benchmarks/epoch.py lora arc --model vit_tiny_patch16_224 --img-size 64 --epochs 3

Each row is one real run: an adapter, with `+compile` and `+cuda_graph` for those flags. Its first epoch
includes compilation and graph capture, and is reported separately. The step time is the median over the
following epochs, with data loading. Their total also includes the checkpoints and three validations per 30
epochs. Loading the model and decoding the images are not counted. On a CPU, where operators are synchronous,
"Overhead" is that total divided by the time inside the training steps.
"""

import argparse
import math
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from hyperpeft import recipes
from hyperpeft.recipes.commands import train as train_command
from hyperpeft.recipes.settings import EXECUTION_FLAGS
from hyperpeft.recipes.training.trainer import Trainer

CLASS_COUNT = 10
DEFAULT_ROWS = (
    "lora",
    "lora+compile+cuda_graph",
    "arc",
    "arc+compile",
    "arc+cuda_graph",
    "arc+compile+cuda_graph",
)


class Timing(NamedTuple):
    first_epoch_seconds: float
    step_seconds: float
    total_seconds: float  # Of the epochs after the first.
    overhead_ratio: float


def write_dataset(root: Path, train_count: int) -> None:
    """Small noise images. `train` resizes them once, so their size does not affect an epoch."""
    generator = np.random.default_rng(0)
    for split, count in {"train": train_count, "val": max(CLASS_COUNT, train_count // 5)}.items():
        for index in range(count):
            directory = root / split / f"class{index % CLASS_COUNT}"
            directory.mkdir(parents=True, exist_ok=True)
            pixels = generator.integers(0, 256, (16, 16, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(directory / f"{index}.png")


def measure_run(data: Path, settings: dict[str, object]) -> Timing:
    checkpoint_times, save_checkpoint = [], train_command.save_checkpoint

    def save_and_record_time(*arguments: object) -> None:
        save_checkpoint(*arguments)
        checkpoint_times.append(time.perf_counter())

    step_durations, train_step = [], Trainer.train_step

    def run_timed_step(*arguments: object) -> torch.Tensor:
        start_time = time.perf_counter()
        metric_sums = train_step(*arguments)
        step_durations.append(time.perf_counter() - start_time)
        return metric_sums

    torch.compiler.reset()
    with (
        tempfile.TemporaryDirectory() as output_directory,
        mock.patch.object(train_command, "save_checkpoint", save_and_record_time),
        mock.patch.object(Trainer, "train_step", run_timed_step),
        mock.patch.object(train_command, "log_on_main_process"),
    ):
        result = recipes.train(data, output_directory, validation_only=True, **settings)
    first_epoch_seconds, *epoch_seconds = (point["seconds"] for point in result["curves"])
    steps_per_epoch = math.ceil(result["images"]["train"] / result["settings"]["batch_size"])
    total_seconds = checkpoint_times[-1] - checkpoint_times[0]
    return Timing(
        first_epoch_seconds,
        step_seconds=statistics.median(epoch_seconds) / steps_per_epoch,
        total_seconds=total_seconds,
        overhead_ratio=total_seconds / sum(step_durations[steps_per_epoch:]),
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", help=f"default: {' '.join(DEFAULT_ROWS)}; off CUDA, no cuda_graph")
    parser.add_argument("--model", default="vit_base_patch16_224")
    parser.add_argument("--img-size", type=int, default=224)
    parser.add_argument("--images", type=int, default=1000, help="training images")
    parser.add_argument("--epochs", type=int, default=30, help="timed epochs, after the first")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="float32")
    arguments = parser.parse_args()
    if arguments.epochs < 1 or arguments.images < CLASS_COUNT:
        parser.error(f"--epochs must be at least 1, and --images at least {CLASS_COUNT}")
    for row in arguments.rows:
        if not set(row.split("+")[1:]) <= set(EXECUTION_FLAGS):
            parser.error(f"row {row!r} must be an adapter, with any of +{' +'.join(EXECUTION_FLAGS)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    is_cuda = torch.device(arguments.device).type == "cuda"
    rows = arguments.rows or [row for row in DEFAULT_ROWS if is_cuda or "cuda_graph" not in row]
    hardware = torch.cuda.get_device_name(arguments.device) if is_cuda else arguments.device
    print(
        f"{arguments.model} at {arguments.img_size} px, {arguments.images} images, batch "
        f"{arguments.batch_size}, {arguments.precision}; {hardware}, {torch.get_num_threads()} threads, "
        f"torch {torch.__version__}\n"
    )
    total_title = f"Next {arguments.epochs} epochs, s"
    print(f"| Run | Step, ms | Against {rows[0]} | First epoch, s | {total_title} | Overhead |")
    print("|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        data, checkpoint = Path(directory, "data"), Path(directory, "backbone.safetensors")
        write_dataset(data, arguments.images)
        torch.manual_seed(0)
        save_file(timm.create_model(arguments.model).state_dict(), checkpoint)
        names = ("model", "img_size", "batch_size", "device", "precision")
        settings = {name: getattr(arguments, name) for name in names}
        settings |= {"checkpoint": checkpoint, "epochs": arguments.epochs + 1}
        timings = []
        for row in rows:
            adapter, *flags = row.split("+")
            timing = measure_run(data, settings | {"adapter": adapter} | dict.fromkeys(flags, True))
            timings.append(timing)
            ratio = timing.step_seconds / timings[0].step_seconds
            overhead = f"{timing.overhead_ratio:.2f}" if arguments.device == "cpu" else "-"
            print(
                f"| {row} | {1000 * timing.step_seconds:.1f} | {ratio:.2f} "
                f"| {timing.first_epoch_seconds:.1f} | {timing.total_seconds:.1f} | {overhead} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
