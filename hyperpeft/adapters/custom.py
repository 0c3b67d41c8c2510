"""Give a user's adapter, which defines only `delta`, the call signature of the built-in ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._utils.patching import ModuleMixin


class CustomAdapterMixin(ModuleMixin):
    """Lets a block call the adapter as a module, so that its hooks run."""

    delta: Callable[..., Tensor]

    def forward(self, *args: Any, base: Tensor | None = None, **kwargs: Any) -> Any:
        """`base + delta(x, mask)`. Without `base`, the class's own forward, which `delta` may call."""
        if base is None:
            return self.original_class.forward(self, *args, **kwargs)
        x, mask = args[0], kwargs["mask"]
        x = x.to(next(self.parameters(), x).dtype)
        update = self.delta(x) if mask is None else self.delta(x, mask=mask)
        if isinstance(update, Tensor) and not torch.jit.is_tracing() and update.shape != x.shape:
            raise ValueError(
                f"{type(self).__name__}.delta must return its input's shape {list(x.shape)}, "
                f"got {list(update.shape)}"
            )
        return base + update.to(base.dtype)
