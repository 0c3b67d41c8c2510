"""Merge an affine adapter into the frozen weights."""

from typing import cast

import torch
from einops import einsum
from torch import Tensor, nn

from .._utils.dtypes import to_float64
from .._utils.module_tree import get_nested_attribute
from .._utils.patching import get_original_class
from .._utils.tensors import copy_values
from ..adapters.protocols import MergeFactors, SupportsMerge
from ..backbones.branches import get_linear_tensors
from ..backbones.merge_plan import MergePlan, is_mergeable_layer
from .adapter_spec import get_constructor_parameters
from .execution import Site
from .lock import get_backbone_lock
from .manager import AdapterManager, check_modifiable

_EXPORT_ADVICE = "The model can be exported unmerged, with torch.export or ONNX."


def merge_arc[Model: nn.Module](model: Model) -> Model:
    """Merge the ARC adapter into the backbone, in place, leaving a plain model with the trained head.

    Each tensor is computed in float64 and rounded once. A model without adapters is returned unchanged.
    """
    if AdapterManager.find(model) is None:
        return model
    with AdapterManager.lock(model, "merge") as manager, torch.no_grad():
        lock = get_backbone_lock(manager.backbone)
        with lock.commit_mutex:
            if not manager.entries:  # An open selection has deferred the rest of their removal.
                return model
            if lock.selection_count:
                raise ValueError(
                    "cannot merge: a `with select_adapters(...)` block is open on this model, and new "
                    "weights would change its outputs. Merge after it, or merge a deep copy."
                )
            name = _get_mergeable_name(manager)
            lock.record_switch()
            is_pre = manager.entries[name].spec.placement == "pre"
            merge_site = _merge_pre_adapter if is_pre else _merge_post_adapter
            for site, block, adapter in manager.get_sites(name):
                assert site.merge_plan is not None
                merge_site(block, site, site.merge_plan, cast(SupportsMerge, adapter).compute_merge_factors())
            manager.delete(name)
    return model


def _get_mergeable_name(manager: AdapterManager) -> str:
    """The name of the model's only adapter. Raises ValueError if it cannot be merged."""
    if len(manager.entries) > 1:
        raise ValueError(
            f"cannot merge while the model has several adapters ({manager.format_names()}): "
            "new weights would invalidate the others. Remove them first, or merge a deep copy."
        )
    [name] = manager.entries
    check_modifiable(manager.backbone, "merge")
    if reason := _find_merge_error(manager, name):
        raise ValueError(f"cannot merge {name!r}: {reason}")
    return name


def _find_merge_error(manager: AdapterManager, name: str) -> str | None:
    spec = manager.entries[name].spec
    # A subclass may change the equation, so it does not inherit the declaration.
    if spec.adapter_class is not None and "compute_merge_factors" not in vars(spec.adapter_class):
        return (
            f"its adapter is {spec.kind!r}. Only 'arc' merges, or a class that itself defines "
            f"compute_merge_factors. {_EXPORT_ADVICE}"
        )
    for site, block, adapter in manager.get_sites(name):
        assert site.merge_plan is not None
        if not _has_mergeable_bias(adapter, site.merge_plan):
            return (
                f"the layers of {site.block_path} cannot absorb its bias. {type(adapter).__name__} must take "
                f"the parameters `bias` and `bias_first`, which inject sets for each site. {_EXPORT_ADVICE}"
            )
        if site.merge_plan.unsupported_reason:
            return f"{site.merge_plan.unsupported_reason}. Inject it with another placement. {_EXPORT_ADVICE}"
        if not all(is_mergeable_layer(block, path) for path in site.merge_plan.layer_paths):
            return f"a layer of {site.block_path} was wrapped or replaced after inject. {_EXPORT_ADVICE}"
    if manager.state.active_name != name:
        return f"it is not active. Call activate(model, {name!r}) first."
    for key, parameter in manager.get_adapter_parameters(name).items():
        if not parameter.isfinite().all():
            return f"{key} holds NaN or infinite values, which would corrupt the backbone. Training diverged."
    return None


def _has_mergeable_bias(adapter: nn.Module, plan: MergePlan) -> bool:
    if cast(SupportsMerge, adapter).compute_merge_factors().bias is None:
        return True
    if plan.bias_target == "norm":
        return "bias_first" in get_constructor_parameters(get_original_class(adapter))
    return plan.bias_target is not None


def _add_in_float64(tensor: Tensor, update: Tensor) -> None:
    copy_values(tensor, to_float64(tensor) + update)


def _merge_pre_adapter(block: nn.Module, site: Site, plan: MergePlan, factors: MergeFactors) -> None:
    """A layer that reads `x M + b`: its weight W becomes `W M^T`, and `W b` is added to its bias.

    The ellipses cover the spatial axes of a convolution's kernel.
    """
    down, up, bias = factors
    if bias is not None and plan.bias_target == "norm":
        _add_in_float64(get_nested_attribute(block, site.source.path).bias, bias)
    for path in plan.layer_paths:
        layer = get_linear_tensors(block, path)
        weight = to_float64(layer.weight)
        if bias is not None and plan.bias_target != "norm":
            bias_update = einsum(weight, bias, "o d ..., d -> o")
            if plan.bias_target == "q_and_v":
                attention = get_nested_attribute(block, path.rpartition(".")[0])
                query_update, _, value_update = bias_update.chunk(3)
                _add_in_float64(attention.q_bias, query_update)
                _add_in_float64(attention.v_bias, value_update)
            else:
                assert layer.bias is not None
                _add_in_float64(layer.bias, bias_update)
        codes = einsum(weight, up, "o d ..., d r -> o r ...")
        copy_values(layer.weight, einsum(codes, down, "o r ..., d r -> o d ...").add_(weight))


def _merge_post_adapter(block: nn.Module, site: Site, plan: MergePlan, factors: MergeFactors) -> None:
    """Layers whose summed output y becomes `y M + b`: each is multiplied by `M^T`, and the first gets b."""
    down, up, bias = factors
    for index, path in enumerate(plan.layer_paths):
        layer = get_linear_tensors(block, path)
        _add_in_float64(layer.weight, up @ (down.t() @ to_float64(layer.weight)))
        if layer.bias is not None:
            bias_update = up @ (down.t() @ to_float64(layer.bias))
            _add_in_float64(
                layer.bias, bias_update + bias if index == 0 and bias is not None else bias_update
            )
