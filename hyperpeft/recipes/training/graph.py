"""Capture a training step in a CUDA graph once, and replay it for each batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .batches import Batch
from .distributed import get_world_size

# The first step creates the optimizer's state and compiles. Later ones reach the allocator's steady state.
_WARMUP_STEP_COUNT = 3

type StepFunction = Callable[[Batch, Tensor], Tensor]  # (batch, image count) -> metrics


def validate_cuda_graph_support(device: torch.device, precision: str) -> None:
    if get_world_size() > 1:
        raise ValueError("--cuda-graph does not support torchrun. Omit the flag, or train in one process.")
    if precision == "float16":
        raise ValueError(
            "--cuda-graph does not support precision float16, whose loss scaler reads from the device in "
            "every step. Omit the flag, or pass --precision bfloat16 or float32."
        )
    if device.type != "cuda":
        raise ValueError(f"--cuda-graph needs a CUDA device, but the device is {device.type}. Omit the flag.")


@contextmanager
def preserve_training_state(tensors: Sequence[Tensor], optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """On exit, restore `tensors` and the optimizer's state in place, so that their addresses stay valid.

    State that the optimizer creates inside the block is set to zero, which is its initial value.
    """

    def get_tensors() -> list[Tensor]:
        values = [value for state in optimizer.state.values() for value in state.values()]
        return [*tensors, *filter(torch.is_tensor, values)]

    snapshots = {tensor: tensor.detach().clone() for tensor in get_tensors()}
    try:
        yield
    finally:
        with torch.no_grad():
            for tensor in get_tensors():
                if tensor in snapshots:
                    tensor.copy_(snapshots[tensor])
                else:
                    tensor.zero_()


def capture_graph(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Run `step` a few times on a side stream, capture it, and return the function that replays it."""
    main_stream, side_stream = torch.cuda.current_stream(device), torch.cuda.Stream(device)
    side_stream.wait_stream(main_stream)
    with torch.cuda.stream(side_stream):
        for _ in range(_WARMUP_STEP_COUNT):
            step()
    main_stream.wait_stream(side_stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side_stream):
        step()
    return graph.replay


class CapturedStep:
    """`step` for batches of one shape, on static buffers. Construction does not change the training state.

    `tensors` and the optimizer's state are all that `step` may modify. None may be replaced afterwards.
    """

    def __init__(
        self,
        step: StepFunction,
        example_batch: Batch,
        tensors: Sequence[Tensor],
        optimizer: torch.optim.Optimizer,
    ) -> None:
        device, batch_size = tensors[0].device, len(example_batch.inputs)
        self.tensors = list(tensors)
        self.batch = batch = Batch(*(tensor.to(device, copy=True) for tensor in example_batch))
        self.image_count = image_count = torch.full((), float(batch_size), device=device)
        self.metric_sums = metric_sums = torch.zeros(3, device=device)

        def run_step() -> None:
            metric_sums.copy_(step(batch, image_count))

        with preserve_training_state(tensors, optimizer):
            self._replay = capture_graph(run_step, device)

    def __call__(self, batch: Batch, image_count: int) -> Tensor:
        """Run the step. The next call overwrites the returned tensor."""
        for static_tensor, tensor in zip(self.batch, batch, strict=True):
            static_tensor.copy_(tensor)
        self.image_count.fill_(image_count)
        self._replay()
        # A replay bypasses autograd's version counters, by which caches detect a changed weight.
        increment_version(self.tensors)
        return self.metric_sums
