"""Detect a `with` block that a generator left open at a `yield`, so that its caller now runs inside it."""

import contextlib
import inspect
from types import FrameType


def find_enclosing_generator() -> FrameType | None:
    """While a context manager is entered, the frame of the `with` statement if that belongs to a generator.

    A function that is decorated with `contextmanager` yields on purpose, so its caller counts instead.
    """
    frame = inspect.currentframe()
    frame = frame and frame.f_back and frame.f_back.f_back  # Skip this function and its caller.
    while frame is not None and (_is_contextlib(frame) or _is_contextlib(frame.f_back)):
        frame = frame.f_back
    return frame if frame is not None and frame.f_code.co_flags & inspect.CO_GENERATOR else None


def _is_contextlib(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_globals is vars(contextlib)


def check_not_suspended(generator: FrameType | None, function_name: str) -> None:
    """Refuse a change inside a suspended block. The generator would resume with another adapter."""
    if generator is not None and generator.f_back is None:
        raise RuntimeError(
            f"the generator {generator.f_code.co_name} yielded inside `with {function_name}(...)` on this "
            "model. Compute the value inside the block, and yield after it."
        )
