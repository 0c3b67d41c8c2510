"""React when the user assigns a head to an adapted model, directly or through `reset_classifier`.

An assignment replaces the head of the active adapter. But to load a file that has a custom head, the user
may assign such a head only as a template. The replaced head is therefore kept until it is clear which of the
two the user meant: `load_adapter` restores it if the file needs the template, and a switch discards it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from .._utils.patching import ModuleMixin
from .._utils.torch_internals import is_replica
from ..backbones.discovery import get_library
from .fingerprint import compute_digest, compute_fingerprint
from .heads import Head, link_composite_heads
from .manager import AdapterManager
from .state import HeadAssignment


class HeadAssignmentMixin(ModuleMixin):
    """For a backbone. `CompositeHeadMixin` reports the assignments inside its head."""

    def __setattr__(self, name: str, value: Any) -> None:
        # DataParallel sets `__dict__` on an empty object, and then assigns the children of the replica.
        is_head_attribute = name != "__dict__" and not is_replica(self) and _is_head_attribute(self, name)
        if not is_head_attribute:
            super().__setattr__(name, value)
            return
        with self.track_head_assignment(value):
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        link_composite_heads(self)  # A copy of a head has no link.

    @contextmanager
    def track_head_assignment(self, value: object) -> Iterator[None]:
        """A context in which `value` is assigned to the head, or to an attribute that describes the head."""
        manager = AdapterManager(self, self)
        name = manager.state.active_name
        entry = None if name is None else manager.entries[name]
        is_untrained = (
            name is not None and entry is not None and entry.initial_digest == manager.compute_digest(name)
        )
        replaced_head = find_replaced_head(manager) or Head.from_backbone(self).copy_containers()
        yield
        head = Head.from_backbone(self)
        if isinstance(value, nn.Module):
            head.cast_trainable_classifiers(self)
            link_composite_heads(self)
            head.library.update_config(self, head.count_classes())
        if name is not None and entry is not None and is_untrained:  # There is nothing to restore.
            entry.initial_digest = manager.compute_digest(name)
        else:
            fingerprints = {key: compute_fingerprint(tensor) for key, tensor in head.get_tensors().items()}
            manager.state.head_assignment = HeadAssignment(replaced_head, fingerprints)


def _is_head_attribute(backbone: nn.Module, name: str) -> bool:
    library = get_library(backbone)
    return name in library.head_names or name in library.head_attributes


def find_replaced_head(manager: AdapterManager) -> Head | None:
    """The head from before the user's assignments, if the assigned head has not been modified since."""
    assignment = manager.state.head_assignment
    if assignment is None:
        return None
    tensors = Head.from_backbone(manager.backbone).get_tensors()
    is_unmodified = tensors.keys() == assignment.fingerprints.keys() and all(
        assignment.fingerprints[key].matches_digest(compute_digest(tensor)) for key, tensor in tensors.items()
    )
    return assignment.replaced_head if is_unmodified else None


def restore_head(manager: AdapterManager, head: Head) -> None:
    """Install a result of `find_replaced_head`, which has missed any cast of the model since then."""
    reference = next(Head.from_backbone(manager.backbone).parameters(), None)
    if reference is not None:
        head.to(reference.device)
        for classifier in head.get_classifiers():
            classifier.to(reference.dtype)
    head.assign_to(manager.backbone)
    link_composite_heads(manager.backbone)
    manager.state.head_assignment = None
