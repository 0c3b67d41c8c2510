"""Determine which of a block's tensors can absorb an affine adapter `x M + b`."""

from dataclasses import dataclass
from typing import Literal

from torch import nn

from .._utils.module_tree import get_nested_attribute
from .branches import LinearTensors, get_linear_tensors, resolve_path
from .discovery import get_library
from .spec import BlockInfo, BranchSpec, after


@dataclass(frozen=True)
class MergePlan:
    """Where `M` and `b` are merged."""

    layer_paths: tuple[str, ...] = ()  # The layers whose weights absorb M, relative to the block.
    # What absorbs b: the biases of those layers, the preceding norm's bias, the attention's `q_bias` and
    # `v_bias`, or nothing, in which case the adapter is built without a bias.
    bias_target: Literal["layers", "norm", "q_and_v"] | None = "layers"
    unsupported_reason: str | None = None  # Set if the site cannot be merged.


def plan_merge(block: BlockInfo, branch: BranchSpec, placement: str) -> MergePlan:
    if placement == "parallel":
        return MergePlan(unsupported_reason="its placement is 'parallel', which bypasses the frozen layers")
    layers = _find_adjacent_layers(block.module, branch, placement)
    if layers is None:
        reason = f"the {branch.site} branch of {block.path} is not adjacent to plain linear layers"
        return MergePlan(unsupported_reason=reason)
    paths = tuple(layers)
    has_bias = [layer.bias is not None for layer in layers.values()]
    if placement == "post":
        return MergePlan(paths, "layers" if has_bias[0] else None)
    # Padding is added after the adapter and must not receive b, as it would through the layers' biases.
    if not branch.pads_input:
        if all(has_bias):
            return MergePlan(paths, "layers")
        if branch.site == "attn" and block.key_bias_is_redundant and len(layers) == 1:
            return MergePlan(paths, "q_and_v")
    follows_norm = branch.input._replace(is_windowed=False) == after(branch.norm)
    norm_has_bias = get_nested_attribute(block.module, f"{branch.norm}.bias") is not None
    return MergePlan(paths, "norm" if follows_norm and norm_has_bias else None)


def _find_adjacent_layers(
    block: nn.Module, branch: BranchSpec, placement: str
) -> dict[str, LinearTensors] | None:
    """The layers that follow a "pre" adapter or precede a "post" one, or None if any is not mergeable."""
    candidates = branch.input_layers if placement == "pre" else branch.output_layers
    paths = [resolve_path(block, alternatives) for alternatives in candidates]
    if not paths or paths[0] is None:
        return None
    existing_paths = [path for path in paths if path is not None]
    used_paths = [
        path for path in existing_paths if not isinstance(get_nested_attribute(block, path), nn.Identity)
    ]
    if not all(is_mergeable_layer(block, path) for path in used_paths):
        return None
    return {path: get_linear_tensors(block, path) for path in used_paths}


def is_mergeable_layer(block: nn.Module, path: str) -> bool:
    """Whether `path` is a plain linear or convolutional layer, with its weight stored as a parameter."""
    parent_path, _, name = path.rpartition(".")
    parent = get_nested_attribute(block, parent_path) if parent_path else block
    if parent is None or not get_library(block).is_plain_layer(parent):
        return False
    layer = getattr(parent, name, None)
    if layer is None:
        return f"{name}_weight" in dict(parent.named_parameters(recurse=False))
    is_plain = type(layer).forward in (nn.Linear.forward, nn.Conv2d.forward)
    return is_plain and "weight" in dict(layer.named_parameters(recurse=False))
