"""Before training, check that the backbone reads the whole image and that its head suits the task."""

import math

import torch
from torch import Tensor, nn

from ..settings import Settings
from .backbone import get_classifier_layers
from .devices import get_model_device


@torch.no_grad()
def validate_image_coverage(model: nn.Module, settings: Settings, input_shape: tuple[int, int, int]) -> None:
    """Raise ValueError if the model ignores the last rows or columns of an image of `settings.img_size`.

    A NaN reaches the output exactly if its pixel is read, whatever kind of stem the model has.
    """
    if settings.img_size is None:
        return
    _, height, width = input_shape
    images = torch.zeros(2, *input_shape, device=get_model_device(model))
    images[0, :, -1, :] = images[1, :, :, -1] = math.nan
    if model.eval()(images).isnan().any(1).all():
        return
    advice = "a multiple of the patch size"
    stem = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    if stem is not None and stem.kernel_size == stem.stride:
        sides = [
            math.ceil(side / stride) * stride
            for side, stride in zip((height, width), stem.stride, strict=True)
        ]
        if sides != [height, width]:
            advice += f", such as {sides[0]}" + (f"x{sides[1]}" if sides[0] != sides[1] else "")
    raise ValueError(
        f"{settings.model} would ignore the last rows or columns of an image of {height}x{width} pixels. "
        f"Change --img-size to {advice}."
    )


@torch.no_grad()
def transform_classifier(model: nn.Module, scale: Tensor, shift: Tensor) -> None:
    """Change the weights so that the model computes `scale * outputs + shift`. Both are [K]."""
    for layer in _list_output_layers(model):
        layer.weight.mul_(scale[:, None])
        if layer.bias is not None:
            layer.bias.mul_(scale).add_(shift)


@torch.no_grad()
def validate_regression_head(model: nn.Module, settings: Settings, input_shape: tuple[int, int, int]) -> None:
    """Raise ValueError unless `transform_classifier` is exact for `model`. Its weights are not changed."""
    images = torch.ones(1, *input_shape, device=get_model_device(model))
    outputs = model.eval()(images)
    parameters = [parameter for layer in _list_output_layers(model) for parameter in layer.parameters()]
    snapshots = [parameter.clone() for parameter in parameters]
    transform_classifier(model, torch.full_like(outputs[0], 2), torch.ones_like(outputs[0]))
    is_exact = torch.allclose(model(images), 2 * outputs + 1, atol=1e-4)
    for parameter, snapshot in zip(parameters, snapshots, strict=True):
        parameter.copy_(snapshot)
    if not is_exact:
        raise ValueError(
            f"--task regression needs a head that ends in a linear layer with a bias, which {settings.model} "
            "lacks. Choose another --model."
        )


def _list_output_layers(model: nn.Module) -> list[nn.Linear]:
    """The last linear layer of each classifier. A distilled model averages two."""
    classifier = get_classifier_layers(model)
    heads = list(classifier) if isinstance(classifier, nn.ModuleList) else [classifier]
    layers_by_head = [[layer for layer in head.modules() if isinstance(layer, nn.Linear)] for head in heads]
    return [layers[-1] for layers in layers_by_head if layers]
