"""The training loop, for any timm classifier."""

import math
import random
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from timm.scheduler import CosineLRScheduler
from torch import Tensor, nn

import hyperpeft
from hyperpeft._utils.torch_internals import BatchNormBase

from ..data import ImageDataset, create_targets
from ..errors import summarize_error
from ..settings import Settings
from .batches import Batch, BatchLoader, pad_indices
from .devices import get_model_device
from .distributed import (
    all_reduce_gradients,
    all_reduce_sum,
    broadcast_from_main_process,
    get_process_rank,
    get_world_size,
    show_progress,
)
from .graph import CapturedStep
from .objectives import create_objective

_LOSS_DISPLAY_INTERVAL = 10  # In steps.


def _average_metric_sums(metric_sums: Tensor) -> tuple[float, float]:
    """The mean loss and score over all processes. Every process must call this."""
    loss, score, image_count = all_reduce_sum(metric_sums.clone()).tolist()
    if not math.isfinite(loss):
        raise FloatingPointError(f"the loss is {loss}")
    return loss / image_count, score / image_count


class Trainer:
    """Train with linear warm-up and cosine decay.

    An epoch's random state derives from the seed and the epoch number, so a checkpoint need not store it.
    """

    def __init__(self, model: nn.Module, images: ImageDataset, class_count: int, settings: Settings) -> None:
        self.model = model
        self.images = images
        self.settings = settings
        self.device = get_model_device(model)
        if settings.compile:
            hyperpeft.compile_blocks(model)
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        batch_norms = [module for module in model.modules() if isinstance(module, BatchNormBase)]
        self.batch_norm_buffers = list(nn.ModuleList(batch_norms).buffers())
        self.tensors = [*self.parameters, *self.batch_norm_buffers]  # What training modifies in the model.
        self.optimizer = hyperpeft.create_optimizer(
            model, settings.lr, settings.weight_decay, algorithm=settings.optimizer, head_lr=settings.head_lr
        )
        targets = create_targets(images.samples, settings.task or "single-label", class_count)
        self.objective = create_objective(settings, targets, class_count, self.device)
        self.class_count = class_count
        self.consistency: hyperpeft.ConsistencyLoss | None = None
        if settings.consistency:
            weight = settings.consistency * self.objective.get_consistency_factor(class_count)
            self.consistency = hyperpeft.ConsistencyLoss(len(images), class_count, weight).to(self.device)
        self.loader = BatchLoader(images, targets, self.device, settings.workers or 0)
        self.local_batch_size = math.ceil(min(settings.batch_size, len(images)) / get_world_size())
        # On a CPU, padding would only cost time. Under BatchNorm, it would change the statistics.
        model.train()
        uses_batch_statistics = any(layer.training or layer.running_mean is None for layer in batch_norms)
        needs_static_shapes = self.device.type != "cpu" or settings.cuda_graph
        self.pads_batches = needs_static_shapes and not uses_batch_statistics
        self.captured_step: CapturedStep | None = None
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=settings.precision == "float16")
        self.steps_per_epoch = math.ceil(len(images) / settings.batch_size)
        warmup_steps = int(settings.warmup * self.steps_per_epoch * settings.epochs)
        self.scheduler = CosineLRScheduler(
            self.optimizer,
            t_initial=self.steps_per_epoch * settings.epochs - warmup_steps,
            warmup_t=warmup_steps,
            warmup_lr_init=min(settings.lr, settings.head_lr or math.inf) / (warmup_steps + 1),
            warmup_prefix=True,
            t_in_epochs=False,
        )

    def train_step(self, batch: Batch, global_batch_size: int) -> Tensor:
        """Update the parameters from this process's shard of a batch, and return the shard's metric sums."""
        if self.captured_step is not None and len(batch.inputs) == self.local_batch_size:
            return self.captured_step(batch, global_batch_size)
        return self._run_step(batch, global_batch_size)

    def _create_autocast_context(self) -> AbstractContextManager[object]:
        precision = self.settings.precision
        return (
            nullcontext()
            if precision == "float32"
            else torch.autocast(self.device.type, getattr(torch, precision))
        )

    def _run_step(self, batch: Batch, global_batch_size: int | Tensor) -> Tensor:
        """Reads no value from the device, except for the loss scaler's overflow check in float16."""
        inputs, targets, indices = batch
        if len(targets):
            with self._create_autocast_context():
                outputs = self.model(inputs).float()
            loss = self.objective.compute_loss(outputs, targets)
            metric_sums = self.objective.compute_metric_sums(outputs.detach(), targets)
        else:  # The last batch has fewer images than there are processes.
            outputs = torch.zeros(0, self.class_count, device=self.device)
            loss = 0 * self.parameters[0].sum()
            metric_sums = torch.zeros(3, device=self.device)
        if self.consistency is not None:
            # Its processes exchange their rows, which requires equal batch sizes.
            padding_size = self.local_batch_size - len(indices)
            outputs = nn.functional.pad(outputs, (0, 0, 0, padding_size))
            loss = loss + self.consistency(outputs, pad_indices(indices, padding_size)) * len(outputs)
        self.scaler.scale(loss / global_batch_size).backward()
        all_reduce_gradients(self.parameters)
        if self.settings.clip_grad:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.parameters, self.settings.clip_grad)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return metric_sums

    def _capture_step(self) -> CapturedStep:
        indices = torch.arange(self.local_batch_size)
        inputs = torch.zeros(len(indices), *self.images.preprocessing.input_shape)
        example_batch = Batch(inputs, self.loader.targets[indices], indices)
        tensors = [*self.tensors, *(self.consistency.buffers() if self.consistency else ())]
        try:
            return CapturedStep(self._run_step, example_batch, tensors, self.optimizer)
        except RuntimeError as error:
            raise ValueError(
                f"cannot capture the training step of {self.settings.model} in a CUDA graph: "
                f"{summarize_error(error)}. Omit --cuda-graph."
            ) from error

    def run_steps(self, epoch: int) -> Tensor:
        """Run the steps of epoch number `epoch`, counted from 1, and return their metric sums."""
        self.model.train()
        if self.settings.cuda_graph and self.captured_step is None:
            self.captured_step = self._capture_step()  # Before seeding: the warm-up draws random numbers.
        seed = random.Random(f"{self.settings.seed}/{epoch}").getrandbits(31)
        permutation = torch.randperm(len(self.images), generator=torch.Generator().manual_seed(seed))
        global_batches = permutation.split(self.settings.batch_size)
        local_batches = [batch[get_process_rank() :: get_world_size()] for batch in global_batches]
        min_batch_size = self.local_batch_size if self.pads_batches else 0
        batches = self.loader.iterate_batches(local_batches, seed, min_batch_size)
        torch.manual_seed(seed + 1 + get_process_rank())
        metric_sums = torch.zeros(3, device=self.device)
        progress = show_progress(batches, f"epoch {epoch}", self.steps_per_epoch)
        for step, batch in enumerate(progress):
            self.scheduler.step_update((epoch - 1) * self.steps_per_epoch + step)
            metric_sums += self.train_step(batch, len(global_batches[step]))
            # On another device, reading the loss would make the host wait.
            if self.device.type == "cpu" and step % _LOSS_DISPLAY_INTERVAL == 0:
                progress.set_postfix(loss=_average_metric_sums(metric_sums)[0], refresh=False)
        return metric_sums

    def train_epoch(self, epoch: int) -> dict[str, float]:
        """Train epoch number `epoch`, counted from 1, and return its entry for "curves" in result.json."""
        start_time = time.perf_counter()
        metric_sums = self.run_steps(epoch)
        # Each process has accumulated its own statistics. All must evaluate the model that rank 0 saves.
        broadcast_from_main_process(self.batch_norm_buffers)
        loss, score = _average_metric_sums(metric_sums)
        if not torch.stack([parameter.isfinite().all() for parameter in self.parameters]).all():
            raise FloatingPointError("the weights are not finite")
        return {
            "epoch": epoch,
            "train_loss": loss,
            f"train_{self.objective.score_name}": score,
            "lr": self.optimizer.param_groups[0]["lr"],
            "seconds": time.perf_counter() - start_time,
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "tensors": [tensor.detach() for tensor in self.tensors],
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "consistency": self.consistency.state_dict() if self.consistency else {},
        }

    def copy_tensors(self) -> list[Tensor]:
        return [tensor.detach().to("cpu", copy=True) for tensor in self.tensors]

    @torch.no_grad()
    def load_tensors(self, saved_tensors: Sequence[Tensor]) -> None:
        for tensor, saved_tensor in zip(self.tensors, saved_tensors, strict=True):
            tensor.copy_(saved_tensor)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.load_tensors(state["tensors"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.scaler.load_state_dict(state["scaler"])
        if self.consistency is not None:
            self.consistency.load_state_dict(state["consistency"])
        self.captured_step = None  # A graph would refer to the previous state tensors.
