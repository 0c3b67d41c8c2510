"""Build a head that can hold the head tensors of an adapter file."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from .._utils.patching import get_original_class
from .._utils.torch_internals import copy_shallow
from ..backbones.discovery import get_stem_layer
from ..core.heads import Head
from ..core.structure import LayerDescription, describe_structure, find_structure_mismatch
from .tensor_keys import Shapes, find_shape_mismatch


class SavedHead(NamedTuple):
    shapes: Shapes
    class_count: int
    structure: dict[str, LayerDescription]
    global_pool: str | None  # Set if the pooling was changed after `inject`.

    def find_mismatch(self, head: Head) -> str | None:
        if self.global_pool is not None and head.get_global_pool() != self.global_pool:
            return f"it needs global_pool={self.global_pool!r}"
        shape_mismatch = find_shape_mismatch(head.get_tensors(), self.shapes, ("head.",))
        return shape_mismatch or find_structure_mismatch(
            self.structure, describe_head_structure(head), head.library
        )

    def has_class_count_in_shapes(self) -> bool:
        """Whether a tensor has `class_count` rows, so that a damaged count allocates no large classifier."""
        shapes = [shape for key, shape in self.shapes.items() if key.startswith("head.")]
        return self.class_count == 0 or any(
            shape[:1] == [self.class_count] and all(shape) for shape in shapes
        )


def describe_head_structure(head: Head) -> dict[str, LayerDescription]:
    return describe_structure(head, "head", head.library)


def build_matching_head(backbone: nn.Module, templates: Iterable[Head], saved: SavedHead) -> Head:
    """A copy of the first of `templates` that matches `saved`, if necessary with a new classifier."""
    mismatches = []
    for template in templates:
        head = template.copy()
        if mismatch := saved.find_mismatch(head):
            mismatches.append(mismatch)
            if not saved.has_class_count_in_shapes():
                continue
            head = _reset_classifier(backbone, head, saved)
        if saved.find_mismatch(head) is None:
            head.set_class_count(saved.class_count)
            return head
    raise ValueError(
        f"{mismatches[0]}. If it was trained with a head of your own, pass such a module as `head`."
    )


def _reset_classifier(backbone: nn.Module, head: Head, saved: SavedHead) -> Head:
    """Call the library's `reset_classifier` on a shallow copy of `backbone` that has `head`."""
    model = copy_shallow(backbone, get_original_class(backbone))
    head.library.detach_config(model)
    head.assign_to(model)
    head_pools = [
        layer.kind.removeprefix("pool ")
        for layer in saved.structure.values()
        if layer.kind.startswith("pool ")
    ]
    try:
        head.library.reset_classifier(model, saved.class_count, next(iter(head_pools), saved.global_pool))
    except AssertionError, AttributeError:  # The pooling is invalid, or `head` is a user's own.
        return head
    stem_weight = get_stem_layer(backbone).weight
    return Head(model, head.library).to(stem_weight.device, stem_weight.dtype)
