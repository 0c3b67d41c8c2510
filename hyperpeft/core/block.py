"""The mixin that gives a block its adapters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.dtypes import get_matmul_dtype, is_autocast_enabled
from .._utils.patching import ModuleMixin, has_wrapped_forward, patch
from .._utils.torch_internals import (
    disable_compiler,
    get_children,
    is_fsdp_managed,
    is_inside_checkpoint,
    remove_forward_hook,
    set_child,
)
from .._utils.tracing import is_eager
from ..backbones.discovery import get_library
from ..backbones.library import ModelLibrary
from ..backbones.spec import ClassTokenShortcut
from .autocast import get_cast_substitutes
from .execution import BlockCall, ExecutionMode, Site, is_training_call, run_block
from .preparation import get_prepared_weights
from .proxy import Substitutes
from .selection_context import SELECTION_COUNTER, find_selection
from .sites import NamedAdapters, SiteAdapters

type BlockRunner = Callable[[AdaptedBlock, BlockCall, tuple[Any, ...], dict[str, Any]], Any]


class AdaptedBlock(ModuleMixin):
    """Runs the library's own forward through `run_block`, which inserts the active adapters."""

    adapters: NamedAdapters
    active_adapter: str | None
    execution_mode: ExecutionMode | None  # Set by `lean`.
    block_runner: BlockRunner | None  # Set by `compile_blocks`, to be called instead of `run_block`.
    library: ModelLibrary
    library_class: type[nn.Module]  # The class whose forward the interception points describe.
    is_forward_verified: bool  # False after another library overrides forward, until ours has run again.

    def forward(self, *args: Any, shortcut: ClassTokenShortcut | None = None, **kwargs: Any) -> Any:
        if not isinstance(self, AdaptedBlock):  # A wrapper has kept this method since before `remove`.
            return type(self).forward(self, *args, **kwargs)
        if not self.is_forward_verified:
            if self.original_class.forward is not self.library_class.forward:
                return self.original_class.forward(self, *args, **kwargs)  # `_verify_forward` then raises.
            self.is_forward_verified = True
        x = args[0] if args else next(iter(kwargs.values()))
        selection = None
        if not torch.compiler.is_dynamo_compiling():
            selection = find_selection(self, x)
        elif SELECTION_COUNTER.is_positive:  # A graph cannot depend on the thread's selection.
            return _forward_uncompiled(self, *args, shortcut=shortcut, **kwargs)
        if selection is None:
            sites, adapters = self.get_active_sites()
            weights = get_prepared_weights(adapters, x)
        else:
            sites, adapters, weights = selection.resolve_block(self, x)
        mode = self.execution_mode
        if mode is not None and not is_training_call(self.is_in_train_mode(adapters), x):
            mode = None
        call = BlockCall(sites, adapters, weights, self._get_cast_substitutes(x, mode), mode, shortcut)
        if not is_eager(x) or self.block_runner is None:
            return run_block(self, call, args, kwargs)
        return self.block_runner(self, call, args, kwargs)

    def get_site_adapters(self, name: str | None) -> SiteAdapters | None:
        return None if name is None else get_children(self.adapters).get(name)  # type: ignore[return-value]

    def get_active_sites(self) -> tuple[list[Site], list[nn.Module]]:
        """The sites of the active adapter, and their modules."""
        adapters = self.get_site_adapters(self.active_adapter)
        return ([], []) if adapters is None else adapters.get_sites()

    def is_in_train_mode(self, adapters: list[nn.Module] | None = None) -> bool:
        # Some training loops keep the backbone in eval mode, and only the adapters in train mode.
        adapters = self.get_active_sites()[1] if adapters is None else adapters
        return self.training or any(adapter.training for adapter in adapters)

    def _get_cast_substitutes(self, x: Tensor, mode: ExecutionMode | None) -> Substitutes:
        # A traced graph would keep a cast after its original has changed, and FSDP would no longer free it.
        if not is_autocast_enabled(x) or not is_eager(x) or is_fsdp_managed(self):
            return {}
        if mode is not None and mode.reads_original_weights:
            return {}
        return get_cast_substitutes(self, self.library, get_matmul_dtype(x))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("forward", "__class__"):
            # The new forward may wrap ours, as accelerate's does, or replace it. Only a call can tell.
            remove_forward_hook(self, _verify_forward)
            self.is_forward_verified = not (
                has_wrapped_forward(self)
                or type(self).forward is not AdaptedBlock.forward
                or self.original_class.forward is not self.library_class.forward
            )
            if not self.is_forward_verified:
                self.register_forward_hook(_verify_forward)

    def remove_mixin_attributes(self) -> None:
        remove_forward_hook(self, _verify_forward)
        del self.adapters, self.active_adapter, self.execution_mode, self.block_runner
        del self.library, self.library_class, self.is_forward_verified
        super().remove_mixin_attributes()


@disable_compiler
def _forward_uncompiled(block: AdaptedBlock, *args: Any, **kwargs: Any) -> Any:
    if is_inside_checkpoint() and find_selection(block) is not None:
        # Backward may run after the `with` block, and would then use the graph of the active adapter.
        raise RuntimeError(
            "select_adapters cannot checkpoint a block that torch.compile wraps: use hyperpeft.compile_blocks"
        )
    return AdaptedBlock.forward(block, *args, **kwargs)


def _verify_forward(block: AdaptedBlock, args: object, output: object) -> None:
    if block.is_forward_verified:
        return
    sites = block.get_active_sites()[0]
    if sites or (not torch.compiler.is_dynamo_compiling() and find_selection(block) is not None):
        path = sites[0].block_path if sites else "a block"
        raise RuntimeError(
            f"the adapters of {path} did not run: its class or its forward was replaced "
            f"after inject (it is now a {type(block).__name__}). Undo that change, or merge before it."
        )


def patch_block(block: Any) -> AdaptedBlock:
    if not isinstance(block, AdaptedBlock):
        library = get_library(block)
        library_class = library.get_block_class(block)
        set_child(block, "adapters", NamedAdapters().train(block.training))
        block.active_adapter = block.execution_mode = block.block_runner = None
        block.library, block.library_class, block.is_forward_verified = library, library_class, True
        patch(block, AdaptedBlock)  # Last, since another thread may be running the model.
    return block
