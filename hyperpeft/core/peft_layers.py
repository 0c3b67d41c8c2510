"""Recognize the layers that Hugging Face peft adds to a model, without importing peft."""

from torch import Tensor, nn

from .._utils.module_tree import get_named_tensors, get_peft_base_name, iterate_base_modules


def get_peft_tensors(module: nn.Module, prefix: str) -> dict[str, Tensor]:
    """The tensors that peft's layers add to the layers that they wrap, by canonical path."""
    tensors: dict[str, Tensor] = {}
    for path, layer in iterate_base_modules(module, prefix, canonical_paths=True):
        if base_name := get_peft_base_name(layer):
            base_keys = get_named_tensors(layer.get_submodule(base_name), path)
            tensors |= {key: t for key, t in get_named_tensors(layer, path).items() if key not in base_keys}
    return tensors


def get_peft_originals(module: nn.Module) -> set[nn.Parameter]:
    """The parameters for which peft's `modules_to_save` trains a copy instead."""
    wrappers = [layer for layer in module.modules() if get_peft_base_name(layer) == "original_module"]
    return {p for wrapper in wrappers for p in wrapper.get_submodule("original_module").parameters()}


def is_frozen_by_peft(module: nn.Module) -> bool:
    """Whether `module` has peft's layers around frozen weights. Then peft chose what is trainable."""
    layers = (layer for _, layer in iterate_base_modules(module) if get_peft_base_name(layer) == "base_layer")
    weights = [p for layer in layers for p in layer.get_submodule("base_layer").parameters() if p.ndim > 1]
    return bool(weights) and not any(weight.requires_grad for weight in weights)


def find_temporary_peft_state(module: nn.Module) -> str | None:
    """Describe a state of a peft layer that affects the output and is absent from its tensors."""
    for path, layer in iterate_base_modules(module):
        if get_peft_base_name(layer) is None:
            continue
        if getattr(layer, "merged_adapters", None):
            return (
                f"peft's adapter is merged into {path}. Call unmerge_adapter() or merge_and_unload() first."
            )
        if getattr(layer, "disable_adapters", False):
            return f"peft's adapter is disabled in {path}. Enable it first."
    return None
