"""Define a `BranchSpec`, and resolve its paths in a block."""

from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._utils.module_tree import get_nested_attribute
from .spec import BranchSpec, InterceptionPoint, after, before


def define_branch(
    site: str,
    norm: str,
    layer: str,
    scaled_output: InterceptionPoint | None,
    input_layers: str,
    output_layers: str,
    **overrides: Any,
) -> BranchSpec:
    """The branch `layer(norm(x))`. Its linear layers are separated by spaces, and relative to `layer`.

    `scaled_output` is None if the output of `layer` is added to the residual stream directly.
    """

    def expand(names: str) -> tuple[str, ...]:
        return tuple(f"{layer}.{name}".replace("|", f"|{layer}.") for name in names.split())

    points = after(norm), after(layer), scaled_output or after(layer)
    return replace(BranchSpec(site, norm, *points, expand(input_layers), expand(output_layers)), **overrides)


def make_post_norm(branch: BranchSpec) -> BranchSpec:
    """The variant of `branch` that applies its norm to the output, and reads the residual stream."""
    return replace(branch, input=before(branch.output.path))


class LinearTensors(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def get_linear_tensors(block: nn.Module, path: str) -> LinearTensors:
    """`path` is a layer, or the prefix of two parameters, as `in_proj` is in nn.MultiheadAttention."""
    if (layer := get_nested_attribute(block, path)) is not None:
        return LinearTensors(layer.weight, layer.bias)
    return LinearTensors(*(get_nested_attribute(block, f"{path}_{name}") for name in ("weight", "bias")))


def resolve_path(block: nn.Module, alternatives: str) -> str | None:
    """The first path of `a|b` that exists in `block`, as an attribute or as the prefix of a weight."""
    for path in alternatives.split("|"):
        if any(get_nested_attribute(block, path + suffix) is not None for suffix in ("", "_weight")):
            return path
    return None


def changes_shape(block: nn.Module, branch: BranchSpec) -> bool:
    return branch.changes_shape is not None and branch.changes_shape(block)


def get_branch_dim(block: nn.Module, branch: BranchSpec, *, at_output: bool = False) -> int:
    """The token width of a branch's input, or of its output."""
    if at_output and changes_shape(block, branch):
        return get_nested_attribute(block, resolve_path(block, branch.output_layers[0]) or "").out_features
    norm = get_nested_attribute(block, branch.norm)
    if hasattr(norm, "normalized_shape"):
        return norm.normalized_shape[-1]
    path = resolve_path(block, branch.input_layers[0]) or ""
    layer = get_nested_attribute(block, path)
    return get_linear_tensors(block, path).weight.shape[1] if layer is None else layer.in_features
