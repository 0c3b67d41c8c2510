"""Give each image of a batch its own head."""

import math
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._utils.dtypes import get_matmul_dtype
from .._utils.module_tree import has_call_overrides
from .._utils.torch_internals import copy_shallow, get_children, has_hooks, map_tensors
from ..backbones.library import ModelLibrary
from .heads import Head, cast_input_to_weight_dtype
from .inactive import TrainableAliases

_MAX_PADDING_ELEMENTS = 2**24


def create_model_view(
    backbone: nn.Module, heads: list[Head], row_indices: list[int], aliases: TrainableAliases
) -> nn.Module:
    """A shallow copy of `backbone`, whose head is `heads[row_indices[i]]` for image i."""
    view, library = copy_shallow(backbone, type(backbone)), heads[0].library
    for name, value in vars(backbone).copy().items():
        if isinstance(value, MethodType) and value.__self__ is backbone:
            vars(view)[name] = MethodType(value.__func__, view)
    library.detach_config(view)
    library.set_head_attributes(view, max((head.attributes for head in heads), key=library.get_class_count))
    children = get_children(view)
    children.update(dict.fromkeys(children.keys() & set(library.head_names)))
    for name in heads[0].get_modules():
        vars(view).pop(name, None)
        modules = [cast(nn.Module, get_children(head)[name]) for head in heads]
        children[name] = _combine_modules(modules, row_indices, aliases, library)
    return view


def _combine_modules(
    modules: list[nn.Module], row_indices: list[int], aliases: TrainableAliases, library: ModelLibrary
) -> nn.Module:
    first = modules[0]
    if len(modules) == 1:
        return aliases.get_module(first)
    if all(map(_is_plain_linear, modules)) and not _is_padding_excessive(modules, len(row_indices)):
        return _BatchedLinear(cast(list[nn.Linear], modules), row_indices, aliases)
    if all(type(module) is nn.ModuleList and len(module) == len(get_children(first)) for module in modules):
        columns = zip(*(module.children() for module in modules), strict=True)
        return nn.ModuleList(_combine_modules(list(each), row_indices, aliases, library) for each in columns)
    classifiers = [library.get_classifier(module) for module in modules]
    descriptions = set(map(_describe_container, modules, classifiers, strict=True))
    if len(descriptions) == 1 and None not in descriptions:
        container = copy_shallow(first, type(first))
        name = next(name for name, child in first.named_children() if child is classifiers[0])
        get_children(container)[name] = _combine_modules(classifiers, row_indices, aliases, library)
        return container
    if all(type(module) is nn.Identity for module in modules):
        return first
    return _RowwiseModules([aliases.get_module(module) for module in modules], row_indices)


def _is_plain_linear(module: nn.Module) -> bool:
    is_overridden = "forward" in vars(module) or has_hooks(
        module, ignored_pre_hook=cast_input_to_weight_dtype
    )
    return type(module) is nn.Linear and not is_overridden


def _is_padding_excessive(layers: list[Any], row_count: int) -> bool:
    """Whether a copy of the largest weight for each image would be much larger than the weights are."""
    sizes = [layer.weight.numel() for layer in layers]
    return row_count * max(sizes) - sum(sizes) > _MAX_PADDING_ELEMENTS


def _describe_container(module: nn.Module, classifier: nn.Module) -> tuple[object, ...] | None:
    """Equal for composite heads that differ only in their classifiers. None if there are other weights."""
    others = [child for child in module.children() if child is not classifier]
    layers = [module, *(layer for child in others for layer in child.modules())]
    if (
        module is classifier
        or any(map(has_call_overrides, layers))
        or any(child.state_dict() for child in others)
    ):
        return None
    return type(module).forward, *map(repr, others)


class _BatchedLinear(nn.Module):
    """A linear layer for each image. The outputs after its own class count are -inf."""

    def __init__(self, layers: list[nn.Linear], row_indices: list[int], aliases: TrainableAliases) -> None:
        super().__init__()
        self.layers, self.row_indices, self.aliases = layers, row_indices, aliases

    def forward(self, x: Tensor) -> Tensor:
        weights = [layer.weight for layer in self.layers]
        biases = [
            layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
            for layer in self.layers
        ]
        weight, bias = (torch.cat(self.aliases.get_tensors(tensors)) for tensors in (weights, biases))
        class_counts = [each.shape[0] for each in weights]
        counts, columns = torch.tensor(class_counts), torch.arange(max(class_counts))
        offsets = counts.cumsum(0) - counts
        # The index of each image's classes in `weight`. The one after the last selects the padding.
        indices = torch.where(columns < counts[:, None], offsets[:, None] + columns, len(weight))
        indices = indices[torch.tensor(self.row_indices)].to(x.device)
        weight = functional.embedding(indices, functional.pad(weight, (0, 0, 0, 1)))
        bias = functional.pad(bias, (0, 1), value=-math.inf)[indices]
        features = x.reshape(x.shape[0], -1, x.shape[-1]).to(get_matmul_dtype(weight))
        return torch.baddbmm(bias.unsqueeze(1), features, weight.mT).view(*x.shape[:-1], -1)


class _RowwiseModules(nn.Module):
    def __init__(self, modules: list[nn.Module], row_indices: list[int]) -> None:
        super().__init__()
        self.functions, self.row_indices = modules, row_indices

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return run_by_rows(self.functions, self.row_indices, args, kwargs)


def run_by_rows(
    functions: Sequence[Callable[..., Any]],
    row_indices: list[int],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Call `functions[row_indices[i]]` on image i. Outputs with fewer classes are padded with -inf."""
    outputs, order = [], []
    for index, function in enumerate(functions):
        rows = [row for row, each in enumerate(row_indices) if each == index]

        def select_rows(tensor: Tensor, rows: list[int] = rows) -> Tensor:
            return tensor[rows] if tensor.shape[:1] == (len(row_indices),) else tensor

        row_args, row_kwargs = map_tensors(select_rows, (args, kwargs))
        outputs.append(function(*row_args, **row_kwargs))
        order += rows
    inverse_order = sorted(range(len(order)), key=order.__getitem__)

    def merge_rows(*tensors: Tensor) -> Tensor:
        if len({tensor.shape[1:-1] for tensor in tensors}) > 1 or min(each.ndim for each in tensors) < 2:
            shapes = [list(tensor.shape) for tensor in tensors]
            raise ValueError(
                f"the selected heads have outputs of shapes {shapes}, which cannot form one batch"
            )
        width = max(tensor.shape[-1] for tensor in tensors)
        padded = [functional.pad(each, (0, width - each.shape[-1]), value=-math.inf) for each in tensors]
        return torch.cat(padded)[inverse_order]

    return map_tensors(merge_rows, *outputs)
