"""Tiny models and datasets for the examples. As a script, runs the example in argv with such a model."""

import runpy
import sys
from pathlib import Path

import timm
import torch
from models import create_images, randomize_parameters
from PIL import Image
from safetensors.torch import load_file
from torchvision.datasets import ImageFolder

import hyperpeft

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
MODEL_NAME = "vit_base_patch16_224.augreg_in21k"
SIZE_KWARGS = {"patch_size": 56, "embed_dim": 16, "depth": 3, "num_heads": 2}
_create_model = timm.create_model


def create_tiny_model(name=MODEL_NAME, pretrained=False, **kwargs):
    """Replaces `timm.create_model`. The weights are random and seeded."""
    with torch.random.fork_rng(devices=[]):
        model = _create_model(name, **SIZE_KWARGS | kwargs)
        torch.manual_seed(0)
        return randomize_parameters(model)


def run_example(name, *arguments):
    """Run the example `name` as `__main__`, and return its global variables."""
    sys.argv = [str(EXAMPLES_DIRECTORY / name), *map(str, arguments)]
    return runpy.run_path(sys.argv[0], run_name="__main__")


def write_class_directories(directory):
    for name, color in (("blue", (0, 0, 150)), ("red", (150, 0, 0))):
        (directory / name).mkdir(parents=True)
        for index, noise in enumerate(create_images(2).sigmoid().permute(0, 2, 3, 1) * 100):
            pixels = (noise + torch.tensor(color)).byte().numpy()
            Image.fromarray(pixels).save(directory / name / f"{index}.png")
    return directory


def assert_adapters_trained(path):
    """The first block's zero-initialized tensors are nonzero, and the file has no backbone tensor."""
    tensors = load_file(path)
    keys = [
        key for key in tensors if key.startswith("adapter.0.") and key.endswith(("up.weight", "coefficients"))
    ]
    assert keys
    assert all(tensors[key].any() for key in keys)
    assert not [key for key in tensors if key.startswith("backbone.")]


def assert_learned_classes(path, directory):
    """Loading the adapter file at `path` reduces the base model's loss on the images in `directory`."""
    model = create_tiny_model(num_classes=2).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    dataset = ImageFolder(directory, transform)
    x, labels = torch.utils.data.default_collate([dataset[index] for index in range(len(dataset))])
    base_loss = torch.nn.functional.cross_entropy(model(x), labels)
    adapted_loss = torch.nn.functional.cross_entropy(hyperpeft.load_adapter(model, path)(x), labels)
    assert adapted_loss < 0.99 * base_loss
    assert hyperpeft.adapter_info(path)["metadata"] == {"classes": ["blue", "red"]}
    assert_adapters_trained(path)


if __name__ == "__main__":
    timm.create_model = create_tiny_model
    run_example(*sys.argv[1:])
