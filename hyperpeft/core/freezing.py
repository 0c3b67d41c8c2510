"""Freeze the backbone's parameters and BatchNorm statistics."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._utils.module_tree import get_named_tensors, iterate_base_modules
from .._utils.patching import ModuleMixin, patch, unpatch
from .._utils.tensors import set_requires_grad
from .._utils.torch_internals import BatchNormBase, StateDictLoadingMixin, remove_forward_hook
from ..backbones.discovery import LIBRARIES, get_library, get_stem_layer
from ..backbones.pretrained_guard import install_pretrained_guard
from .heads import Head
from .peft_layers import get_peft_tensors, is_frozen_by_peft

# A compiled graph cannot create a leaf tensor that requires a gradient, so it adds this one.
_ZERO_REQUIRING_GRAD = torch.zeros((), device="cpu", requires_grad=True)
_CHECKPOINTED_LAYER = "hyperpeft_checkpointed_layer"  # An attribute of the stem that is not a child.
_RESET_VALUES = {"running_mean": 0, "running_var": 1}


class FrozenBatchNormMixin(ModuleMixin, StateDictLoadingMixin):
    """Keeps the running statistics constant, unless the user unfreezes the layer's parameters.

    Stochastic weight averaging resets the statistics in order to estimate them again. This layer would
    not estimate them, so it ignores the reset.
    """

    def is_frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self.parameters())

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.is_frozen())

    def reset_running_stats(self) -> None:
        if not self.is_frozen():
            super().reset_running_stats()  # type: ignore[misc]

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name in _RESET_VALUES and self._is_reset(name, value)):
            super().__setattr__(name, value)

    def _is_reset(self, name: str, value: object) -> bool:
        """Whether an assignment resets a statistic. Lightning does that instead of calling the method."""
        current = getattr(self, name, None)
        if "is_loading" in vars(self) or not isinstance(value, Tensor) or not isinstance(current, Tensor):
            return False
        is_compatible = (value.shape, value.device, value.dtype) == (
            current.shape,
            current.device,
            current.dtype,
        )
        return (
            is_compatible
            and not value.is_meta
            and self.is_frozen()
            and bool((value == _RESET_VALUES[name]).all())
        )

    @contextmanager
    def prepare_loading(self, state_dict: dict[str, Tensor], prefix: str) -> Iterator[None]:
        vars(self)["is_loading"] = True  # load_state_dict(assign=True) assigns the statistics too.
        try:
            yield
        finally:
            del vars(self)["is_loading"]


def _get_parameters(backbone: nn.Module) -> dict[str, nn.Parameter]:
    tensors = get_named_tensors(backbone, "")
    return {key: tensor for key, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}


def get_frozen_keys(backbone: nn.Module) -> set[str]:
    return {key for key, parameter in _get_parameters(backbone).items() if not parameter.requires_grad}


def freeze_backbone(backbone: nn.Module) -> None:
    """Freeze every parameter except those that peft trains, and every BatchNorm outside the classifier."""
    if not is_frozen_by_peft(backbone):
        peft_keys = get_peft_tensors(backbone, "")
        for key, parameter in _get_parameters(backbone).items():
            if key not in peft_keys:
                set_requires_grad(parameter, False)
    stem = get_stem_layer(backbone)
    stem.register_forward_hook(_require_output_grad)
    if (layer := get_library(backbone).find_checkpointed_layer(backbone)) is not None:
        vars(stem)[_CHECKPOINTED_LAYER] = layer
    install_pretrained_guard()
    freeze_batch_norms(backbone)


def has_batch_norm(backbone: nn.Module) -> bool:
    return any(isinstance(module, BatchNormBase) for _, module in iterate_base_modules(backbone))


def freeze_batch_norms(backbone: nn.Module) -> None:
    """Add `FrozenBatchNormMixin` to the layers that lack it, as those of `convert_sync_batchnorm` do."""
    classifiers = Head.from_backbone(backbone).get_classifiers()
    classifier_modules = {module for classifier in classifiers for module in classifier.modules()}
    for _, module in iterate_base_modules(backbone):
        is_new = isinstance(module, BatchNormBase) and not isinstance(module, FrozenBatchNormMixin)
        if is_new and module not in classifier_modules:
            patch(module, FrozenBatchNormMixin)
            module.train(module.training)


def unfreeze_backbone(backbone: nn.Module, frozen_keys: set[str]) -> None:
    """Undo `freeze_backbone` and remove every mixin. The parameters in `frozen_keys` stay frozen."""
    Head.from_backbone(backbone).restore_dtype(backbone)
    peft_keys = get_peft_tensors(backbone, "")
    for key, parameter in _get_parameters(backbone).items():
        if key not in peft_keys:
            set_requires_grad(parameter, key not in frozen_keys)
    for _, module in list(iterate_base_modules(backbone)):
        remove_forward_hook(module, _require_output_grad)
        vars(module).pop(_CHECKPOINTED_LAYER, None)
        was_frozen_batch_norm = isinstance(module, FrozenBatchNormMixin)
        unpatch(module)
        if was_frozen_batch_norm:
            module.train(backbone.training)


def _require_output_grad(module: nn.Module, args: object, output: Tensor) -> Tensor:
    """A reentrant checkpoint computes no gradient for its adapters unless its input requires one."""
    layer = vars(module).get(_CHECKPOINTED_LAYER)
    is_reentrant = any(library.uses_reentrant_checkpointing(layer) for library in LIBRARIES)
    if not is_reentrant or not torch.is_grad_enabled() or output.requires_grad:
        return output
    zero = _ZERO_REQUIRING_GRAD if torch.compiler.is_compiling() else output.new_zeros(()).requires_grad_()
    return output + zero
