"""Measure the relative error of the adapters' gradients under lean, on pretrained weights and your images.

python benchmarks/gradients.py DIRECTORY
"""

import argparse
import copy
import statistics
from collections.abc import Iterator

import timm
import torch
from measurement import Row, print_table
from timm.data import ImageDataset, create_transform, resolve_model_data_config
from torch import Tensor, nn

import hyperpeft

MODEL_NAMES = (
    "vit_small_patch16_224.augreg_in21k_ft_in1k",
    "vit_base_patch16_224.augreg_in21k",
    "swin_tiny_patch4_window7_224.ms_in1k",
)
BATCH_SIZE, BATCH_COUNT = 4, 3


def compute_adapter_gradient(model: nn.Module, images: Tensor) -> Tensor:
    torch.manual_seed(0)  # Use the same dropout masks in every call.
    loss = nn.functional.cross_entropy(model(images), torch.arange(len(images)))
    adapter_parameters = [
        p for name, p in model.named_parameters() if p.requires_grad and not name.startswith("head")
    ]
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, adapter_parameters)])


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual - expected).norm() / expected.norm()).item()


def measure_gradient_errors(name: str, directory: str) -> Iterator[Row]:
    torch.manual_seed(0)
    base_model = timm.create_model(name, pretrained=True, num_classes=10)
    dataset = ImageDataset(directory, transform=create_transform(**resolve_model_data_config(base_model)))
    batches = torch.stack([dataset[index][0] for index in range(BATCH_SIZE * BATCH_COUNT)]).split(BATCH_SIZE)
    for adapter in ("hyper", "token", "arc"):
        model = hyperpeft.inject(copy.deepcopy(base_model), adapter=adapter)
        for parameter in model.parameters():  # With `up` at zero, all other gradients would be zero.
            if parameter.requires_grad and not parameter.any():
                nn.init.normal_(parameter, std=0.01)
        exact = [compute_adapter_gradient(model, images) for images in batches]
        row: Row = {"model": name, "adapter": adapter}
        for column, int8 in {"lean": False, "int8": True}.items():
            actual = [
                compute_adapter_gradient(hyperpeft.lean(model, int8=int8), images) for images in batches
            ]
            errors = list(map(compute_relative_error, actual, exact, strict=True))
            row[column] = f"{statistics.median(errors):.1%} ({max(errors):.1%})"
        yield row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help=f"at least {BATCH_SIZE * BATCH_COUNT} images")
    directory = parser.parse_args().directory
    print("Relative error: the median over the batches, and the maximum")
    print_table(row for name in MODEL_NAMES for row in measure_gradient_errors(name, directory))
