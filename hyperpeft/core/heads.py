"""The head of an adapter: copying it, installing it and making it trainable.

A model's head consists of the children that map features to logits. The classifier is the trainable part of
such a child. A composite head, such as Swin's, has other layers too; otherwise the child is its classifier.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.dtypes import is_half_precision
from .._utils.module_tree import copy_module, get_named_tensors
from .._utils.patching import ModuleMixin, patch
from .._utils.tensors import set_requires_grad
from .._utils.torch_internals import copy_shallow, is_replica, remove_forward_hook
from ..backbones.discovery import get_head_modules, get_library, get_stem_layer
from ..backbones.library import ModelLibrary
from .peft_layers import get_peft_originals


class Head(nn.Module):
    """The head modules of a model as children, and the model's attributes that describe them."""

    def __init__(self, model: nn.Module, library: ModelLibrary) -> None:
        super().__init__()
        self.library = library
        self.attributes = library.get_head_attributes(model)
        for name, module in get_head_modules(model, library).items():
            self.add_module(name, module)

    @classmethod
    def from_backbone(cls, backbone: nn.Module) -> Head:
        """Refers to the modules that are installed in `backbone`, without copying them."""
        return cls(backbone, get_library(backbone))

    def copy(self) -> Head:
        return copy_module(self)

    def copy_containers(self) -> Head:
        """A head with the same layers, which later assignments to the children of this one do not affect."""
        head = copy_shallow(self, Head)
        for name, module in self.get_modules().items():
            if self.library.get_classifier(module) is not module:
                head.add_module(name, copy_shallow(module, type(module)))
        return head

    def get_tensors(self) -> dict[str, Tensor]:
        tensors = get_named_tensors(self, "head")
        return {key: tensor for key, tensor in tensors.items() if not nn.parameter.is_lazy(tensor)}

    def get_modules(self) -> dict[str, nn.Module]:
        return get_head_modules(self, self.library)

    def get_classifiers(self) -> list[nn.Module]:
        return [self.library.get_classifier(module) for module in self.get_modules().values()]

    def count_classes(self) -> int:
        """`out_features` of the last linear layer. `model.num_classes` is stale after `model.head = ...`."""
        linear_layers = [module for module in self.modules() if isinstance(module, nn.Linear)]
        if (
            self.library.has_decoder
            or not linear_layers
            or isinstance(self.get_classifiers()[0], nn.Identity)
        ):
            return 0
        return linear_layers[-1].out_features

    def has_classifier(self) -> bool:
        return any(next(classifier.parameters(), None) is not None for classifier in self.get_classifiers())

    def get_global_pool(self) -> str | None:
        return self.library.get_global_pool(self.attributes)

    def set_class_count(self, class_count: int) -> None:
        self.library.set_class_count(self.attributes, class_count)

    def assign_to(self, model: nn.Module) -> None:
        """Make these modules the head of `model`, bypassing `HeadAssignmentMixin`."""
        # A head module that only the model has, such as a distillation head, is set to None.
        for name in get_head_modules(model, self.library) | self.get_modules():
            nn.Module.__setattr__(model, name, self.get_modules().get(name))  # type: ignore[arg-type]
        self.library.set_head_attributes(model, self.attributes)
        self.train(model.training)

    def freeze(self) -> Head:
        for parameter in self.parameters():
            set_requires_grad(parameter, False)
        return self

    def make_trainable(self, backbone: nn.Module) -> None:
        """Unfreeze only the classifiers, in float32 even on a half-precision backbone."""
        self.freeze()
        unused_parameters = get_peft_originals(self)
        for classifier in self.get_classifiers():
            for parameter in classifier.parameters():
                set_requires_grad(parameter, parameter not in unused_parameters)
        self.cast_trainable_classifiers(backbone)

    def cast_trainable_classifiers(self, backbone: nn.Module) -> None:
        if is_half_precision(get_stem_layer(backbone).weight):
            for classifier in self.get_classifiers():
                if any(parameter.requires_grad for parameter in classifier.parameters()):
                    _cast_classifier_to_float32(classifier)

    def restore_dtype(self, backbone: nn.Module) -> None:
        """Undo the cast of `make_trainable`."""
        for module in self.get_modules().values():
            had_hooks = [remove_forward_hook(layer, cast_input_to_weight_dtype) for layer in module.modules()]
            if any(had_hooks):
                module.to(get_stem_layer(backbone).weight.dtype)


def _cast_classifier_to_float32(classifier: nn.Module) -> None:
    if any(map(is_half_precision, classifier.parameters())):
        classifier.float()
    for layer in classifier.modules():
        if isinstance(getattr(layer, "weight", None), torch.Tensor):
            remove_forward_hook(layer, cast_input_to_weight_dtype)
            layer.register_forward_pre_hook(cast_input_to_weight_dtype)


def cast_input_to_weight_dtype(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return args[0].to(layer.weight.dtype), *args[1:]


class CompositeHeadMixin(ModuleMixin):
    """Reports assignments, such as `model.head.fc = ...`, to the `HeadAssignmentMixin` of its backbone."""

    def __setattr__(self, name: str, value: Any) -> None:
        reference = _BACKBONES_BY_HEAD.get(self) if isinstance(value, nn.Module) else None
        backbone = None if reference is None or is_replica(self) else reference()
        if backbone is None or self not in backbone.children():
            super().__setattr__(name, value)
            return
        with backbone.track_head_assignment(value):  # type: ignore[operator]
            super().__setattr__(name, value)


# Not an attribute of the head, so that a copy of a head does not include a copy of the backbone.
_BACKBONES_BY_HEAD: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()


def link_composite_heads(backbone: nn.Module) -> None:
    library = get_library(backbone)
    for module in get_head_modules(backbone, library).values():
        if library.get_classifier(module) is not module:
            patch(module, CompositeHeadMixin)
            _BACKBONES_BY_HEAD[module] = weakref.ref(backbone)
