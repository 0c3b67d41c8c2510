"""Serialize the calls that modify one backbone, across threads and asyncio tasks."""

import asyncio
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple

from torch import nn

from .._utils.generators import check_not_suspended

SCOPE_TIMEOUT_SECONDS = 30.0


class Scope(NamedTuple):
    """The thread and the asyncio task that are inside a `with activate(...)` block."""

    thread_id: int
    task: asyncio.Task[object] | None
    generator: FrameType | None = None  # The generator that contains the `with` statement, if any.


class BackboneLock:
    """A reentrant mutex, and the open `with activate(...)` blocks, which all belong to one thread."""

    def __init__(self) -> None:
        self.mutex = threading.Condition()  # Also signals the end of a scope.
        # Held only while a validated change is applied, so a request never waits for a file to be read.
        self.commit_mutex = threading.RLock()
        self.selection_count = 0  # The open `with select_adapters(...)` blocks, in any thread.
        self.switch_count, self._switching_thread_id = 0, 0
        self._scopes: list[Scope] = []
        self.latest_activation: weakref.ref[object] | None = None  # See `activation.Activation`.

    @contextmanager
    def acquire_for_switch(self, action: str) -> Iterator[None]:
        """Hold the mutex, once no other thread or task is inside a `with activate(...)` block."""
        current = _get_current_scope()

        def is_available() -> bool:
            return all(scope.thread_id == current.thread_id for scope in self._scopes)

        with self.mutex:
            if not self.mutex.wait_for(is_available, SCOPE_TIMEOUT_SECONDS):
                raise RuntimeError(
                    f"cannot {action}: another thread has been inside `with activate(...)` on this model for "
                    f"{SCOPE_TIMEOUT_SECONDS:g} seconds. Shorten that block, or use one model per thread."
                )
            # Waiting for another task of this thread would block the event loop that has to finish it.
            # A scope without a task encloses the whole event loop, and so conflicts with none.
            if any(scope.task not in (None, current.task) for scope in self._scopes):
                raise RuntimeError(
                    f"cannot {action}: another asyncio task is inside `with activate(...)` on this model. "
                    "Do not await inside that block, or guard it with an asyncio.Lock."
                )
            for scope in self._scopes:
                check_not_suspended(scope.generator, "activate")
            yield

    def record_switch(self) -> None:
        """Call this while holding `commit_mutex`, before changing what a forward pass computes."""
        self._switching_thread_id = threading.get_ident()
        self.switch_count += 1

    def was_switched_by_other_thread(self, initial_switch_count: int) -> bool:
        return (
            self.switch_count != initial_switch_count and self._switching_thread_id != threading.get_ident()
        )

    def open_scope(self, generator: FrameType | None) -> Scope:
        """Call this inside `acquire_for_switch`."""
        self._scopes.append(scope := _get_current_scope()._replace(generator=generator))
        return scope

    def close_scope(self, scope: Scope) -> None:
        with self.mutex:
            self._scopes.remove(scope)
            self.mutex.notify_all()


def _get_current_scope() -> Scope:
    try:
        task = asyncio.current_task()
    except RuntimeError:  # No event loop is running.
        task = None
    return Scope(threading.get_ident(), task)


# Not an attribute of the model, since a lock can be neither copied nor pickled.
_LOCKS: weakref.WeakKeyDictionary[nn.Module, BackboneLock] = weakref.WeakKeyDictionary()
_LOCKS_MUTEX = threading.Lock()


def get_backbone_lock(backbone: nn.Module) -> BackboneLock:
    with _LOCKS_MUTEX:
        if backbone not in _LOCKS:
            _LOCKS[backbone] = BackboneLock()
        return _LOCKS[backbone]
