"""One forward pass under `select_adapters`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.tensors import is_sharded
from .._utils.torch_internals import (
    get_next_sequence_number,
    get_running_autograd_node,
    has_saved_tensors_hooks,
    is_fsdp_managed,
    is_inside_checkpoint,
    is_inside_ddp_forward,
    is_inside_reentrant_checkpoint,
)
from ..backbones.discovery import get_stem_layer
from .batch_adapters import BatchAdapters
from .batch_heads import create_model_view
from .inactive import TrainableAliases
from .lock import get_backbone_lock
from .preparation import run_in_forward_pass
from .selection_context import BlockAdapters, attach_to_block_input, attach_to_graph, use_selection
from .snapshot import AdapterSnapshot


class SelectedPass:
    """The `Selection` during one call of a backbone. A checkpoint uses it again in backward."""

    def __init__(
        self,
        backbone: nn.Module,
        modules: frozenset[nn.Module],
        snapshots: list[AdapterSnapshot],
        row_indices: list[int],
    ) -> None:
        if is_inside_checkpoint():
            raise RuntimeError(
                "a checkpoint around the whole model, or around a block that you call directly, cannot "
                "restore the adapters of select_adapters in backward. Use model.set_grad_checkpointing()."
            )
        self.backbone, self.modules, self.snapshots, self.row_indices = (
            backbone,
            modules,
            snapshots,
            row_indices,
        )
        self.model = backbone  # Becomes a view with the selected heads.
        self.is_grad_enabled, self.may_be_recomputed = torch.is_grad_enabled(), False
        with get_backbone_lock(backbone).commit_mutex:
            self.active_snapshot = next((snapshot for snapshot in snapshots if snapshot.is_active()), None)
            self.aliases = TrainableAliases(
                self._collect_inactive_parameters() if self.is_grad_enabled else []
            )
        device = get_stem_layer(backbone).weight.device
        self.adapters = BatchAdapters(snapshots, row_indices, self.aliases, device)

    def _collect_inactive_parameters(self) -> list[nn.Parameter]:
        parameters = [
            parameter
            for snapshot in self.snapshots
            for parameter in snapshot.get_inactive_trainable_parameters()
        ]
        is_distributed = is_inside_ddp_forward() or is_fsdp_managed(self.backbone)
        if parameters and (is_distributed or any(map(is_sharded, parameters))):
            raise RuntimeError(
                "DDP and FSDP synchronize only the active adapter's gradients, so select_adapters cannot "
                "train an inactive one under them. For inference, use torch.no_grad()."
            )
        return parameters

    def resolve_block(self, block: nn.Module, x: Tensor) -> BlockAdapters:
        if self.is_grad_enabled and (has_saved_tensors_hooks() or not torch.is_grad_enabled()):
            if get_running_autograd_node() is not None and is_inside_reentrant_checkpoint():
                raise RuntimeError(
                    "select_adapters does not support nested reentrant checkpoints. Use non-reentrant ones: "
                    "timm.layers.set_reentrant_ckpt(False)."
                )
            self.may_be_recomputed = True
            attach_to_block_input(self, x)
        return self.adapters.resolve_block(block, x)

    def run_method(
        self, method: Callable[..., Any], uses_head: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if uses_head:
            heads = [snapshot.head for snapshot in self.snapshots]
            for snapshot in self.snapshots:
                if snapshot.entry is None:  # `train` does not reach the base model's inactive head.
                    snapshot.head.train(self.backbone.training)
            attributes = [head.attributes for head in heads]
            heads[0].library.prepare_selected_call(self.backbone, attributes, args, kwargs)
            self.model = create_model_view(self.backbone, heads, self.row_indices, self.aliases)
        first_sequence_number = get_next_sequence_number()
        with use_selection(self):
            output = run_in_forward_pass(self.model, self.adapters.get_uniform_adapters, method, args, kwargs)
        if self.is_grad_enabled and self.active_snapshot and not self.active_snapshot.is_active():
            raise RuntimeError(
                f"another thread deactivated {self.active_snapshot.name!r} during a forward pass with "
                "gradients, which froze it. Repeat the step, or use torch.no_grad() for inference."
            )
        if self.may_be_recomputed:
            attach_to_graph(self, output, first_sequence_number)
        return output
