"""Add adapters to a model, and remove them."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from .._utils.patching import patch
from .._utils.torch_internals import get_children
from ..backbones.discovery import describe_blocks, find_backbone, get_library, unwrap_model
from ..backbones.spec import BlockInfo
from .adapter_spec import SITES, create_adapter_spec, validate_adapter_name
from .backbone import AdaptedBackboneMixin, ResizableBackboneMixin
from .baseline import Baseline
from .builder import BuiltAdapters, build_adapters, move_adapters_to_block_devices
from .forward import BackboneForwardMixin
from .freezing import freeze_backbone, get_frozen_keys, has_batch_norm
from .head_assignment import HeadAssignmentMixin
from .heads import Head
from .lock import get_backbone_lock
from .manager import AdapterManager, check_modifiable
from .peft_layers import get_peft_tensors
from .state import STATE_ATTRIBUTE, AdapterState


def inject[Model: nn.Module](
    model: Model,
    placement: str | None = None,
    sites: str | Iterable[str] = SITES,
    *,
    adapter: str | type[nn.Module] = "hyper",
    blocks: int | Iterable[int] | None = None,
    name: str = "default",
    **options: Any,
) -> Model:
    """Freeze a vision transformer and add adapters to it, in place. Its output is unchanged until training.

    Afterwards the adapters and the classifier are trainable, as are the user's layers around the backbone.

    Args:
        model: A supported model, or a module that holds one.
        placement: "parallel" to the branch, "pre" or "post". None is "pre" for ARC, otherwise "parallel".
        sites: "attn", "mlp", or both.
        adapter: "hyper", "arc", "token", "none" (a linear probe), or a module class with a `delta` method.
        blocks: Block indices in forward order; negative ones count from the end. None is all blocks.
        name: Identifies the adapter among several. It becomes active, with a copy of the current head.
        **options: For the adapter's constructor. ARC also takes `sharing`: "site", "all" or "none".
    """
    with lock_for_new_adapter(model, name) as target:
        spec = create_adapter_spec(adapter, placement, sites, blocks, options, len(target.blocks))
        built = build_adapters(spec, target.blocks)
        move_adapters_to_block_devices(built)
        plans = (site.merge_plan for adapters in built.by_block.values() for site in adapters.sites)
        if reason := next(
            (plan.unsupported_reason for plan in plans if plan and plan.unsupported_reason), None
        ):
            warnings.warn(f"merge_arc will not be able to merge {name!r}: {reason}", stacklevel=2)
        baseline, head = target.get_baseline(), Head.from_backbone(target.backbone)
        manager = attach_adapter(target, baseline, name, built, head.copy() if target.manager else head)
        built.entry.initial_digest = manager.compute_digest(name)
    return model


def remove[Model: nn.Module](model: Model, name: str | None = None) -> Model:
    """Delete a named adapter and its head, or with None all of them. The last one restores the base model."""
    if name is None and AdapterManager.find(model) is None:
        return model
    action = "remove the adapters" if name is None else f"remove {name!r}"
    with AdapterManager.lock(model, action) as manager:
        if name is not None:
            manager.get_entry(name)
        check_modifiable(manager.backbone, action)
        if name in (None, manager.state.active_name):
            manager.switch(None)
        for removed_name in list(manager.entries) if name is None else [name]:
            manager.delete(removed_name)
    return model


class InjectionTarget(NamedTuple):
    """A model that can take another adapter."""

    root: nn.Module
    backbone: nn.Module
    blocks: list[BlockInfo]
    manager: AdapterManager | None  # None if the model has no adapters yet.

    def get_baseline(self) -> Baseline:
        """The model's baseline. Before the first adapter, this reads every tensor."""
        return self.manager.state.baseline if self.manager else Baseline.record(self.root, self.backbone)


@contextmanager
def lock_for_new_adapter(model: nn.Module, name: str, replace: bool = False) -> Iterator[InjectionTarget]:
    """Lock the model, and validate that it can take an adapter called `name`."""
    validate_adapter_name(name)
    manager, action = AdapterManager.find(model), f"add the adapter {name!r}"
    backbone = manager.backbone if manager else find_backbone(model)
    # Tensors that are created in inference mode could never be trained or activated outside it.
    with get_backbone_lock(backbone).acquire_for_switch(action), torch.inference_mode(False):
        check_modifiable(backbone, action)
        if (manager := AdapterManager.find(model)) is not None:
            _validate_additional_adapter(manager, name, replace)
        yield InjectionTarget(unwrap_model(model), backbone, describe_blocks(backbone), manager)


def _validate_additional_adapter(manager: AdapterManager, name: str, replace: bool) -> None:
    if name in manager.entries and not replace:
        raise ValueError(
            f"the model already has an adapter {name!r}: remove it, pass another name, or pass "
            "replace=True to load_adapter"
        )
    for key, tensor in manager.get_base_tensors().items():
        if tensor.requires_grad and key.startswith("backbone."):
            raise ValueError(
                f"cannot add the adapter {name!r}: {key} is unfrozen, so training one adapter would change "
                "the backbone of the others. Freeze it, or give each task its own model."
            )


def attach_adapter(
    target: InjectionTarget,
    baseline: Baseline,
    name: str,
    built: BuiltAdapters,
    head: Head,
    activate: bool = True,
) -> AdapterManager:
    """Add the adapters and their head to the model."""
    manager = target.manager or _attach_state(target, baseline)
    manager.add(name, built, head, activate)
    return manager


def _attach_state(target: InjectionTarget, baseline: Baseline) -> AdapterManager:
    """Freeze the backbone, and leave it as an adapted model with no active adapter."""
    backbone = target.backbone
    # The base model gets the copy, so that the user's references to the head lead to the trained one.
    base_head = Head.from_backbone(backbone).copy().freeze()
    state = AdapterState(baseline, base_head, get_frozen_keys(backbone)).train(backbone.training)
    state.peft_keys = set(get_peft_tensors(backbone, ""))
    state.has_batch_norm = has_batch_norm(backbone)
    freeze_backbone(backbone)
    base_head.assign_to(backbone)
    children = get_children(backbone)
    last_child_name = next(reversed(children))
    setattr(backbone, STATE_ATTRIBUTE, state)
    children[last_child_name] = children.pop(last_child_name)  # So `children()[:-1]` still drops the head.
    patch(backbone, HeadAssignmentMixin)
    patch(backbone, AdaptedBackboneMixin)
    patch(backbone, BackboneForwardMixin)
    vars(backbone)["class_token_shortcut"] = get_library(backbone).create_class_token_shortcut(backbone)
    if hasattr(backbone, "set_input_size"):
        patch(backbone, ResizableBackboneMixin)
    return AdapterManager(target.root, backbone)
