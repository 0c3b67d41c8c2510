"""Build the adapted model that a run trains, and choose its preprocessing."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import torch
from timm.data import constants
from timm.models import get_model_input_config
from torch import nn

import hyperpeft

from ..data import Preprocessing
from ..settings import Settings
from . import baselines
from .backbone import create_backbone, get_classifier_layers, get_pretrained_config

# (mean, std) for each value of --normalize other than "model".
NORMALIZATION_STATISTICS = {
    "imagenet": (constants.IMAGENET_DEFAULT_MEAN, constants.IMAGENET_DEFAULT_STD),
    "inception": (constants.IMAGENET_INCEPTION_MEAN, constants.IMAGENET_INCEPTION_STD),
    "none": ((0, 0, 0), (1, 1, 1)),
}
_CENTER_CROP_FRACTION = 224 / 256


def build_model(settings: Settings, num_classes: int, device: torch.device) -> nn.Module:
    """The model that a run trains. The trainer updates every parameter that requires a gradient."""
    torch.manual_seed(settings.seed)
    model = create_backbone(settings, num_classes)
    input_shape = resolve_preprocessing(model, settings).input_shape
    if settings.recipe == "default":  # timm's random classifier costs several points on small datasets.
        _zero_classifier(model)
    if settings.adapter in baselines.OPTIONS:
        baselines.prepare_baseline(model, settings)
    else:
        hyperpeft.inject(
            model,
            adapter=settings.adapter,
            placement=settings.placement,
            sites=settings.sites,
            blocks=settings.blocks,
            **settings.options,
        )
    model.to(device)
    example_images = torch.zeros(1, *input_shape, device=device)
    try:
        with torch.no_grad():
            model.eval()(example_images)
    except (AssertionError, RuntimeError) as error:
        raise ValueError(
            f"{settings.model} cannot run on images of shape {input_shape}: {error}. Change --img-size."
        ) from error
    if settings.adapter == "lora":
        baselines.check_lora_gradients(model, example_images)
    return model if settings.lean == "off" else hyperpeft.lean(model, int8=settings.lean == "int8")


def _zero_classifier(model: nn.Module) -> None:
    for layer in get_classifier_layers(model).modules():
        if isinstance(layer, nn.Linear):
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)


def disable_noise(model: nn.Module) -> None:
    """Make the trained adapters deterministic in both modes, since timm creates models in training mode."""
    for module in model.modules():
        if isinstance(module, hyperpeft.HyperAdapter | hyperpeft.ARCAdapter | hyperpeft.TokenAdapter):
            module.noise = 0.0


def resolve_preprocessing(model: nn.Module, settings: Settings) -> Preprocessing:
    """VTAB-1k resizes the whole image. The protocols that augment evaluate on a center crop."""
    channel_count = get_model_input_config(model)["input_size"][0]
    if channel_count not in (1, 3):
        raise ValueError(
            f"{settings.model} takes {channel_count} input channels, but images are read with 1 (grayscale) "
            "or 3 (RGB). Choose another --model, or use hyperpeft.inject in your own training loop."
        )
    config = get_pretrained_config(model)
    mean, std = NORMALIZATION_STATISTICS.get(settings.normalize, (config["mean"], config["std"]))
    is_augmented = settings.augment != "none"
    return Preprocessing(
        img_size=settings.img_size or config["input_size"][1:],
        mean=_match_channel_count(mean, channel_count),
        std=_match_channel_count(std, channel_count),
        crop_pct=_CENTER_CROP_FRACTION if is_augmented else 1.0,
        crop_mode="center" if is_augmented else "squash",
    )


def get_pretrained_preprocessing(model: nn.Module, settings: Settings) -> Preprocessing:
    """timm's evaluation transform for the model's `pretrained_cfg`, at `settings.img_size` if that is set."""
    config = get_pretrained_config(model)
    return replace(
        resolve_preprocessing(model, settings),
        crop_pct=config["crop_pct"],
        crop_mode=config["crop_mode"],
        interpolation=config["interpolation"],
    )


def _match_channel_count(statistics: Sequence[float], channel_count: int) -> list[float]:
    """Statistics for another channel count are averaged, as in timm's `resolve_input_data_config`."""
    return list(statistics) if len(statistics) == channel_count else [fmean(statistics)] * channel_count
