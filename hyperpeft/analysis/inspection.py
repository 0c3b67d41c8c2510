"""Run a model without modifying it, and map its tokens to positions in the image."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..backbones import discovery

_BATCH_SIZE = 4  # Bounds the memory of an analysis.
_DOWNSAMPLING_FACTORS = (1, 2, 4, 8, 16, 32)
# How the stem and the later stages round a grid size: floor if they crop the remainder, ceil if they pad it.
_ROUNDING_FUNCTIONS = ((math.floor, math.floor), (math.floor, math.ceil), (math.ceil, math.ceil))


class NotApplicableError(ValueError):
    """The analysis is not defined for this model, whatever the inputs."""


class PatchLayout(NamedTuple):
    grid_shape: tuple[int, int]  # Rows and columns.
    patch_size: tuple[int, int]  # Height and width in pixels.


@contextmanager
def raise_as_not_applicable(message: str) -> Iterator[None]:
    """Convert a ValueError from `backbones` to NotApplicableError. It replaces {reason} in `message`."""
    try:
        yield
    except ValueError as error:
        raise NotApplicableError(message.format(reason=str(error).removesuffix("."))) from error


def validate_images(images: Tensor, name: str = "inputs") -> None:
    """Raise unless `images`, the argument `name`, is a finite, non-empty float batch [B, C, H, W]."""
    if not isinstance(images, Tensor) or not images.is_floating_point():
        raise TypeError(f"{name} must be a float tensor, got {getattr(images, 'dtype', type(images))}")
    if images.ndim != 4 or not images.numel():
        raise ValueError(f"{name} must be a non-empty batch [B, C, H, W], got shape {list(images.shape)}")
    if not images.isfinite().all():
        raise ValueError(f"{name} contains NaN or infinity. Check the preprocessing.")


def iterate_batches(model: nn.Module, inputs: Tensor) -> Iterator[Tensor]:
    """Split `inputs` into batches on the backbone's device and in its dtype."""
    with raise_as_not_applicable("cannot analyze the model: {reason}."):
        parameter = next(discovery.find_backbone(model).parameters())
    return (batch.to(parameter) for batch in inputs.detach().split(_BATCH_SIZE))


def get_image_encoder(model: nn.Module) -> nn.Module:
    """The module to call with images: the vision tower of a model such as CLIP, or else `model`."""
    backbone = discovery.find_backbone(model)
    tower = discovery.get_tower(backbone)
    return tower if tower is not backbone and discovery.unwrap_model(model) is backbone else model


@contextmanager
def use_eval_mode(model: nn.Module, *disabled_flags: str) -> Iterator[None]:
    """Run eagerly in eval mode, with the attributes `disabled_flags` False. Restores each module's values."""
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            for name in ("training", *disabled_flags):
                if vars(module).get(name):
                    stack.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, False)
        yield


def compute_patch_layout(model: nn.Module, inputs: Tensor, token_count: int) -> PatchLayout:
    """The grid that `token_count` patch tokens of `inputs` form.

    The stem divides the image size by its stride, and each later stage halves the grid. The candidate grids
    shrink along both axes together, so at most one shape has `token_count` cells.
    """
    with raise_as_not_applicable(
        "cannot map tokens to image positions: {reason}. "
        "Entropy, usage and routing heat maps need no positions and still apply."
    ):
        backbone = discovery.find_backbone(model)
        stride_height, stride_width = discovery.get_library(backbone).get_patch_stride(backbone)
    image_height, image_width = inputs.shape[2:]
    for factor in _DOWNSAMPLING_FACTORS:
        for round_stem, round_stages in _ROUNDING_FUNCTIONS:
            row_count = round_stages(round_stem(image_height / stride_height) / factor)
            column_count = round_stages(round_stem(image_width / stride_width) / factor)
            if row_count * column_count == token_count:
                return PatchLayout((row_count, column_count), (stride_height * factor, stride_width * factor))
    raise NotApplicableError(
        f"{token_count} tokens do not tile a {image_height} x {image_width} image with a stride of "
        f"{stride_height} x {stride_width}. "
        "Use a model that neither resizes its input nor drops or overlaps patches."
    )
