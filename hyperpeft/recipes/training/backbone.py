"""Create the pretrained timm model of a run from a registry name, "hf-hub:" or "local-dir:"."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

import timm
import torch
from timm.layers import DropPath
from timm.models import get_deprecated_models, parse_model_name, resolve_model_input_args
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from ..errors import summarize_error
from ..settings import Settings

# The entries of a timm `pretrained_cfg` that say where the weights are.
_WEIGHT_SOURCE_KEYS = ("source", "file", "url", "hf_hub_id", "hf_hub_filename")
_FINGERPRINT_LENGTH = 16


@contextmanager
def _report_timm_errors(model_name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # timm, the Hub client and the checkpoint readers raise many types.
        raise ValueError(
            f"cannot build {model_name!r}: {summarize_error(error)}. "
            "Check --model, --img-size and --checkpoint."
        ) from error


def _replace_deprecated_name(model_name: str) -> str:
    """timm has no pretrained config under a deprecated name."""
    return get_deprecated_models().get(model_name) or model_name


def resolve_model_arguments(settings: Settings) -> dict[str, Any]:
    """The arguments of `timm.create_model`: a registry name, its `pretrained_cfg` and constructor options.

    Training and loading both call this, so they build the same architecture.
    """
    with _report_timm_errors(settings.model):
        arguments = resolve_model_input_args(_replace_deprecated_name(settings.model))
    config = arguments["pretrained_cfg"]
    # `dynamic_img_size` clears `fixed_input_size` in a config, although the constructor takes `img_size`.
    registry_config = timm.get_pretrained_cfg(arguments["model_name"])
    is_fixed_in_registry = registry_config is not None and registry_config.fixed_input_size
    if config["fixed_input_size"] or "img_size" in arguments or is_fixed_in_registry:
        arguments["img_size"] = tuple(settings.img_size or config["input_size"][1:])
    for key in ("classifier", "first_conv"):  # A config.json may omit the names of these layers.
        config[key] = config[key] or getattr(registry_config, key, None)
    return arguments


@contextmanager
def _record_missing_keys() -> Iterator[set[str]]:
    """Collect the keys that `load_state_dict` finds missing in any module constructed inside the block.

    timm renames a checkpoint's keys, loads it with `strict=False`, and only logs the result.
    """
    hooked_modules: set[nn.Module] = set()
    missing_keys: set[str] = set()
    with ExitStack() as stack:

        def record_keys(module: nn.Module, incompatible_keys: Any) -> None:
            missing_keys.update(incompatible_keys.missing_keys)

        def register_hook(parent: nn.Module, name: str, child: nn.Module) -> None:
            if parent not in hooked_modules:
                hooked_modules.add(parent)
                stack.enter_context(parent.register_load_state_dict_post_hook(record_keys))

        stack.enter_context(register_module_module_registration_hook(register_hook))
        yield missing_keys


def _check_checkpoint_exists(checkpoint: str) -> None:
    if not Path(checkpoint).is_file():
        raise FileNotFoundError(f"backbone checkpoint {checkpoint!r} is not a file. Correct --checkpoint.")


def _set_pretrained_weights(arguments: dict[str, Any], checkpoint: str) -> None:
    """Make `checkpoint` the pretrained weights in `arguments`, so that timm resizes position embeddings."""
    weights = timm.models.load_state_dict(checkpoint, weights_only=True)
    if not weights:
        raise ValueError(f"{checkpoint} contains no tensors")
    config = arguments["pretrained_cfg"]
    config |= dict.fromkeys(_WEIGHT_SOURCE_KEYS) | {"state_dict": dict(weights), "custom_load": False}
    stem_weight = weights.get(f"{config['first_conv']}.weight")
    if stem_weight is not None and stem_weight.ndim == 4 and stem_weight.shape[1] == 1:
        arguments["in_chans"] = 1
        config["input_size"] = (1, *config["input_size"][1:])


def create_backbone(settings: Settings, num_classes: int, **constructor_options: object) -> nn.Module:
    """The pretrained timm model, with a newly initialized classifier.

    `settings.checkpoint` replaces the weights of `settings.model`, which then gives only the architecture.
    """
    checkpoint = settings.checkpoint
    if checkpoint:
        _check_checkpoint_exists(checkpoint)
    arguments = resolve_model_arguments(settings)
    arguments.update(constructor_options)
    arguments["num_classes"] = num_classes
    if settings.drop_path:  # Not every constructor has this parameter.
        arguments["drop_path_rate"] = settings.drop_path
    config = arguments["pretrained_cfg"]
    config["num_classes"] = -1  # timm discards the pretrained classifier only if the class counts differ.
    with _report_timm_errors(settings.model), _record_missing_keys() as missing_keys:
        if checkpoint:
            _set_pretrained_weights(arguments, checkpoint)
        model = timm.create_model(**arguments, pretrained=True)
    get_pretrained_config(model).pop("state_dict", None)
    if settings.drop_path == 0:  # Swin's default rate is above 0, and a config.json can set one.
        for module in model.modules():
            if isinstance(module, DropPath):
                module.drop_prob = 0.0
    classifier_keys = _find_classifier_keys(model)
    if not missing_keys & classifier_keys:  # A model's own loader, as for .npz files, ignores the config.
        cast(Any, model).reset_classifier(num_classes)
    is_registry_source = not checkpoint and parse_model_name(settings.model)[0] is None
    if not is_registry_source and (absent_keys := sorted(missing_keys - classifier_keys)):
        raise ValueError(
            f"{checkpoint or settings.model} lacks weights of {arguments['model_name']}: "
            f"{absent_keys[:3]}. Check --model."
        )
    return model


def get_pretrained_config(model: nn.Module) -> dict[str, Any]:
    return cast(dict[str, Any], model.pretrained_cfg)


def get_classifier_layers(model: nn.Module) -> nn.Module:
    """The layers that compute the logits. A distilled model has two."""
    classifier = cast(Any, model).get_classifier()
    return nn.ModuleList(classifier) if isinstance(classifier, tuple) else classifier


def _find_classifier_keys(model: nn.Module) -> set[str]:
    """The state dict keys of the classifier, and of auxiliary ones that only the config lists, as in VOLO."""
    layers = get_classifier_layers(model)
    tensors = set(layers.state_dict(keep_vars=True).values())
    names = get_pretrained_config(model)["classifier"] or ()
    prefixes = tuple(f"{name}." for name in ([names] if isinstance(names, str) else names))
    state_dict = model.state_dict(keep_vars=True)
    return {key for key, tensor in state_dict.items() if tensor in tensors or key.startswith(prefixes)}


def resolve_backbone_name(model: nn.Module, settings: Settings) -> str:
    """A name for `settings.model` that depends on neither the working directory nor timm's default tag."""
    source, identifier = parse_model_name(settings.model)
    if source == "local-dir":
        return f"local-dir:{Path(identifier).resolve()}"
    if source == "hf-hub":
        return f"hf-hub:{identifier}"
    identifier = _replace_deprecated_name(identifier)
    tag = get_pretrained_config(model).get("tag")
    return f"{identifier}.{tag}" if tag and "." not in identifier else identifier


def compute_backbone_fingerprints(settings: Settings) -> dict[str, str]:
    """Hashes of the backbone's content, for the identity of a run. Moving a file does not change them.

    "checkpoint" covers `settings.checkpoint`. For "hf-hub:" and "local-dir:" models, "backbone" covers the
    config and the weights, or "backbone_config" the config alone if a checkpoint replaces the weights.
    """
    fingerprints = {}
    if settings.checkpoint:
        _check_checkpoint_exists(settings.checkpoint)
        with open(settings.checkpoint, "rb") as file:
            file_digest = hashlib.file_digest(file, "sha256")
        file_digest.update(b"/0/")  # The hashes stored in resume.pt and result.json include this suffix.
        fingerprints["checkpoint"] = file_digest.hexdigest()[:_FINGERPRINT_LENGTH]
    if parse_model_name(settings.model)[0] is None:
        return fingerprints

    native_settings = Settings(model=settings.model)  # Resizing rounds differently on another machine.
    arguments = resolve_model_arguments(native_settings)
    config = arguments.pop("pretrained_cfg")
    input_config = {key: config[key] for key in ("input_size", "mean", "std")}
    digest = hashlib.sha256(json.dumps([arguments, input_config], sort_keys=True).encode())
    if settings.checkpoint:
        return fingerprints | {"backbone_config": digest.hexdigest()[:_FINGERPRINT_LENGTH]}
    with torch.random.fork_rng(devices=[]):
        model = create_backbone(native_settings, num_classes=1)
    weights = model.state_dict()
    for key in sorted(weights.keys() - _find_classifier_keys(model)):
        digest.update(key.encode())
        digest.update(weights[key].flatten().contiguous().view(torch.uint8).numpy().data)
    return {"backbone": digest.hexdigest()[:_FINGERPRINT_LENGTH]}
