"""Select the active adapter."""

import weakref
from contextlib import AbstractContextManager

from torch import nn

from .._utils.generators import find_enclosing_generator
from .lock import Scope, get_backbone_lock
from .manager import AdapterManager


def activate(model: nn.Module, name: str | None) -> AbstractContextManager[None]:
    """Switch to a named adapter and its head, or with None to the base model and its original head.

    The switch takes effect immediately. In a `with` statement, it is undone at the end of the block, and
    other threads that switch or add adapters wait until then. A forward pass outside such a block uses
    whichever adapter is active.
    """
    with AdapterManager.lock(model, f"activate {name!r}") as manager:
        return Activation(manager, name)


class Activation(AbstractContextManager[None]):
    """One call of `activate`.

    `activate` switches before it is known whether a `with` statement follows, so a second thread can call it
    before the first has entered its block. The second Activation must not restore the adapter that it found
    active, since that was temporary. It therefore refers to the first as its `predecessor`, and if that has
    exited, restores what was active before both.

    A call without `with` is permanent. Its Activation is discarded at once, which clears the weak reference
    `lock.latest_activation`, so it is never a predecessor.
    """

    def __init__(self, manager: AdapterManager, name: str | None) -> None:
        self.manager, self.name = manager, name
        self.lock = get_backbone_lock(manager.backbone)
        self.previous_name = manager.state.active_name
        self.predecessor = self._get_latest_activation()
        self.scopes: list[Scope] = []  # One for each `with` block that has entered this object.
        self.has_exited = False
        self._switch()
        self.lock.latest_activation = weakref.ref(self)

    def __enter__(self) -> None:
        with self.lock.acquire_for_switch(f"activate {self.name!r}"):
            active_name = self.manager.state.active_name
            was_switched_permanently = active_name != self.name and self._get_latest_activation() is None
            if was_switched_permanently:  # By another thread, since `activate` returned.
                self.previous_name, self.predecessor = active_name, None
            self._switch()
            self.scopes.append(self.lock.open_scope(find_enclosing_generator()))

    def __exit__(self, *error: object) -> None:
        with self.lock.mutex:
            self.lock.close_scope(self.scopes.pop())
            while self.predecessor is not None and self.predecessor.has_exited:
                self.previous_name = self.predecessor.previous_name
                self.predecessor = self.predecessor.predecessor
            self.has_exited = True
            self.lock.latest_activation = None if self.predecessor is None else weakref.ref(self.predecessor)
            entries = self.manager.entries
            if entries:  # The block may have merged or removed adapters.
                self.manager.switch(self.previous_name if self.previous_name in entries else None)

    def _get_latest_activation(self) -> Activation | None:
        latest = self.lock.latest_activation and self.lock.latest_activation()
        return latest if isinstance(latest, Activation) else None

    def _switch(self) -> None:
        if self.name is not None:
            self.manager.get_entry(self.name)  # Raises for an unknown name.
        if self.manager.entries:  # Otherwise another thread has removed all adapters.
            self.manager.switch(self.name)
