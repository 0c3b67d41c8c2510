"""Block classes and model classes that the user registers."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, NotRequired, TypedDict

from torch import nn

from .._utils.patching import ModuleMixin
from .._utils.validation import validate_integer
from .branches import resolve_path
from .library import ModelLibrary
from .spec import BlockInfo, BranchSpec, after


class BranchPaths(TypedDict):
    """The layers of the branch `x + scale(layer(norm(x)))`, by their paths in the block."""

    norm: str
    layer: str
    scale: NotRequired[str]
    inputs: Sequence[str]  # Every linear layer that reads the output of `norm`.
    output: str  # The linear layer that computes the output of `layer`.


class _Registration(NamedTuple):
    branches: tuple[BranchSpec, ...]
    prefix_tokens: int | Callable[[Any], int]


_BLOCKS: dict[type, _Registration] = {}
_MODELS: set[type] = set()


def register_block(
    block_class: type[nn.Module],
    *,
    attn: BranchPaths,
    mlp: BranchPaths,
    prefix_tokens: int | Callable[[Any], int],
    model_class: type[nn.Module] | None = None,
) -> None:
    """Make a pre-norm block class adaptable. Its first argument must be [batch, ..., dim] whole images.

    Args:
        block_class: The class whose `forward` calls the layers that `attn` and `mlp` name.
        attn: The paths `norm`, `layer`, `inputs`, `output` and optionally `scale` of the attention branch.
        mlp: Those of the MLP branch.
        prefix_tokens: The number of leading tokens that are not patches, or a function of the model for it.
        model_class: The class of the model that contains the blocks, unless hyperpeft supports it already.
            Its head is its child `head` or `classifier`.
    """
    for name, cls in (("block_class", block_class), ("model_class", model_class or nn.Module)):
        if not isinstance(cls, type) or not issubclass(cls, nn.Module):
            raise TypeError(f"{name} must be a subclass of nn.Module, got {cls!r}")
    if not callable(prefix_tokens):
        validate_integer("prefix_tokens", prefix_tokens, 0)
    branches = _create_branch("attn", attn), _create_branch("mlp", mlp)
    _BLOCKS[_get_unpatched_class(block_class)] = _Registration(branches, prefix_tokens)
    if model_class is not None:
        _MODELS.add(_get_unpatched_class(model_class))


def _get_unpatched_class(cls: type[nn.Module]) -> type[nn.Module]:
    return cls.original_class if issubclass(cls, ModuleMixin) else cls


def _create_branch(site: str, paths: BranchPaths) -> BranchSpec:
    required_keys = {"norm", "layer", "inputs", "output"}
    if not isinstance(paths, Mapping) or paths.keys() - {"scale"} != required_keys:
        raise ValueError(
            f"{site} must be a dict with the keys norm, layer, inputs, output and optionally scale, "
            f"got {paths!r}"
        )
    norm, layer, output = paths["norm"], paths["layer"], paths["output"]
    scale = paths.get("scale", layer)
    inputs = (paths["inputs"],) if isinstance(paths["inputs"], str) else tuple(paths["inputs"])
    if not inputs or not all(
        isinstance(path, str) and path for path in (norm, layer, scale, output, *inputs)
    ):
        raise TypeError(f"the values of {site} must be attribute paths such as 'attn.qkv', got {paths!r}")
    # Whether the layer pads its input is unknown, so ARC's bias takes the form that is exact in both cases.
    return BranchSpec(site, norm, after(norm), after(layer), after(scale), inputs, (output,), site == "attn")


class RegisteredLibrary(ModelLibrary):
    name = "registered"
    block_specs = MappingProxyType(
        {}
    )  # `_BLOCKS` is keyed by class, since a user's names need not be unique.
    head_names = ("head", "classifier")

    def get_classes(self, module: nn.Module) -> dict[str, type[nn.Module]]:
        return {cls.__qualname__: cls for cls in type(module).__mro__ if cls in _BLOCKS}

    def is_model(self, module: nn.Module) -> bool:
        return not _MODELS.isdisjoint(type(module).__mro__)

    def find_block_spec_key(self, module: nn.Module) -> str | None:
        return next(iter(self.get_classes(module)), None)

    def get_branches(self, block: nn.Module) -> tuple[BranchSpec, ...]:
        return _BLOCKS[self.get_block_class(block)].branches

    def count_prefix_tokens(self, ancestors: list[Any], index: int) -> int:
        count = _BLOCKS[self.get_block_class(ancestors[0])].prefix_tokens
        return validate_integer("prefix_tokens", count(ancestors[-1]) if callable(count) else count, 0)

    def describe_block(self, backbone: nn.Module, path: str, index: int) -> BlockInfo:
        block = backbone.get_submodule(path)
        for branch in self.get_branches(block):
            points = branch.input, branch.output, branch.scaled_output
            for name in (*(point.path for point in points), *branch.input_layers, *branch.output_layers):
                if resolve_path(block, name) is None:
                    raise ValueError(f"{path} has no {name!r}, which register_block got for {branch.site}")
        return super().describe_block(backbone, path, index)

    def is_plain_layer(self, module: nn.Module) -> bool:
        return True  # The registration declares it.

    def supports_proxy(self, module: nn.Module) -> bool:
        return False

    def get_patch_stride(self, backbone: nn.Module) -> tuple[int, int]:
        if not any(isinstance(module, nn.Conv2d) for module in backbone.modules()):
            raise ValueError(f"{type(backbone).__name__} has no convolutional patch embedding")
        return super().get_patch_stride(backbone)
