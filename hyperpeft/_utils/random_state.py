"""Initialize modules without drawing from the global random number generator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_INITIALIZERS = {Tensor.uniform_, Tensor.normal_, nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_}


class PrivateGeneratorMode(TorchFunctionMode):
    """Gives torch's initializers their own CPU generator, in this thread only.

    `torch.random.fork_rng` would rewind the global generator while other threads draw dropout masks from it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.generator = torch.Generator()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _INITIALIZERS and (args[0] if args else kwargs["tensor"]).is_cpu:
            kwargs = kwargs | {"generator": kwargs.get("generator") or self.generator}
        return func(*args, **kwargs)
