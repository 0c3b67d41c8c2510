"""A reference to a module whose weights several adapters share."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from .._utils.torch_internals import StateDictLoadingMixin


class ModuleReference[Target: nn.Module](StateDictLoadingMixin):
    """Refers to a module that is registered elsewhere in the model.

    `target` is a child, so it follows deep copies and DataParallel replicas. It is excluded from
    named_modules() and state_dict(), so it is serialized and sharded once: safetensors rejects tensors
    that share storage.
    """

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target

    def named_children(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        yield from ()

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        yield prefix, self

    def state_dict(self, *args: Any, destination: Any = None, **kwargs: Any) -> Any:
        return {} if destination is None else destination

    def prepare_loading(self, state_dict: dict[str, Tensor], prefix: str) -> AbstractContextManager[object]:
        # load_state_dict visits every child, including `target`. Supply the tensors that it already has.
        state_dict.update(self.target.state_dict(prefix=f"{prefix}target.", keep_vars=True))
        return nullcontext()

    def __repr__(self) -> str:
        return "shared"
