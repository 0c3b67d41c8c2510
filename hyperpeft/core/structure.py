"""Describe the layers that determine a model's function although they leave no trace in its weights."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn

from .._utils.module_tree import get_peft_base_name, iterate_base_modules
from ..backbones.library import ModelLibrary

_ACTIVATION_INPUTS = (-7.0, -2.0, -0.5, 1.0, 7.0)
_ACTIVATION_NAME_PATTERN = re.compile(r"act(ivation)?\d*(_\w+)?|gate")
_NORM_KINDS = ("rms", "layer", "batch", "group", "instance")


class LayerDescription(NamedTuple):
    """Two layers are equivalent if `kind` and `values` are equal. `label` is for error messages."""

    kind: str
    label: str
    values: tuple[float, ...] = ()

    def matches(self, other: LayerDescription) -> bool:
        return (self.kind, len(self.values)) == (other.kind, len(other.values)) and all(
            math.isclose(left, right, rel_tol=1e-5, abs_tol=1e-6 * (self.kind == "activation"))
            for left, right in zip(self.values, other.values, strict=True)
        )


ATTRIBUTE_KIND = "attribute"
IDENTITY = LayerDescription("identity", "Identity")


def describe_structure(
    root: nn.Module, prefix: str, library: ModelLibrary, skipped_module: nn.Module | None = None
) -> dict[str, LayerDescription]:
    """Describe the activations, norms, pooling, block types and attributes such as strides, by path."""
    structure: dict[str, LayerDescription] = {}
    modules = iterate_base_modules(
        root, prefix, canonical_paths=True, is_leaf=lambda each: each is skipped_module
    )
    for path, module in modules:
        if module is skipped_module:
            continue
        description = _describe_layer(module, path.rpartition(".")[2], library)
        if description is None and prefix == "head":
            description = _describe_head_layer(module)
        if description is not None:
            structure[path] = description
        for name, values in library.get_layer_attributes(module).items():
            label = ", ".join(f"{value:g}" for value in values)
            structure[f"{path}:{name}"] = LayerDescription(ATTRIBUTE_KIND, label, values)
    return structure


def find_structure_mismatch(
    expected: Mapping[str, LayerDescription], actual: Mapping[str, LayerDescription], library: ModelLibrary
) -> str | None:
    """Describe the first layer that both have and that differs. A pruned final norm is not a difference."""
    for path, description in expected.items():
        if path in actual and not description.matches(actual[path]):
            is_pruned = actual[path] == IDENTITY and library.is_final_norm(path)
            if not is_pruned:
                return f"{path.replace(':', '.')} is {actual[path].label} instead of {description.label}"
    return None


def _describe_head_layer(layer: nn.Module) -> LayerDescription | None:
    """A user's classifier, such as a cosine classifier, can have the parameters of a linear layer."""
    if not isinstance(getattr(layer, "weight", None), torch.Tensor):
        return None
    name = type(layer).forward.__qualname__.removesuffix(".forward").rpartition(".")[2]
    return LayerDescription(f"layer {name}", name)


def _describe_layer(module: nn.Module, name: str, library: ModelLibrary) -> LayerDescription | None:
    class_name = type(module).__name__
    if block_key := library.find_block_spec_key(module):
        return LayerDescription(f"block {block_key}", block_key)
    if isinstance(pool_type := vars(module).get("pool_type"), str):
        return LayerDescription(f"pool {pool_type}", f"{class_name}({pool_type!r})")
    if get_peft_base_name(module) and isinstance(scaling := vars(module).get("scaling"), dict):
        active_scaling = {
            name: scaling[name] for name in getattr(module, "active_adapters", ()) if name in scaling
        }
        label = f"a peft layer with scaling={active_scaling}"
        return LayerDescription(
            f"peft {' '.join(active_scaling)}", label, tuple(map(float, active_scaling.values()))
        )
    if "eps" in vars(module) and "norm" in class_name.lower():
        return _describe_norm(module)
    has_activation_name = _ACTIVATION_NAME_PATTERN.fullmatch(name) is not None
    if isinstance(module, nn.Identity):
        return IDENTITY if has_activation_name or "norm" in name or name.isdigit() else None
    has_activation_class = any(".activation" in cls.__module__ for cls in type(module).__mro__)
    if (has_activation_name or has_activation_class) and not module.state_dict():
        return _describe_activation(module)
    return None


def _describe_norm(norm: nn.Module) -> LayerDescription:
    # By kind and not by class, so that nn.LayerNorm equals timm's, and BatchNorm2d equals SyncBatchNorm.
    class_names = " ".join(cls.__name__ for cls in type(norm).__mro__).lower()
    kind = next((kind for kind in _NORM_KINDS if f"{kind}norm" in class_names), type(norm).__name__)
    eps, group_count = float(vars(norm)["eps"] or 0), vars(norm).get("num_groups", 1)
    return LayerDescription(f"{kind} norm", f"{type(norm).__name__}(eps={eps:g})", (eps, group_count))


def _describe_activation(activation: nn.Module) -> LayerDescription:
    # By its outputs and not by class, since timm has several implementations of one function.
    label = f"{type(activation).__name__}({activation.extra_repr()})"
    inputs = torch.tensor(_ACTIVATION_INPUTS, dtype=torch.float64, device="cpu")
    try:
        outputs = (
            () if isinstance(activation, nn.RReLU) else type(activation).forward(activation, inputs).tolist()
        )
    except Exception:  # It is not an elementwise function, and a user's class may raise any type.
        outputs = ()
    if not outputs or not all(isinstance(value, float) and math.isfinite(value) for value in outputs):
        return LayerDescription(f"activation {type(activation).__name__}", label)
    return LayerDescription("activation", label, tuple(round(value, 7) for value in outputs))
