"""What the optimizers share: the learning rate on the device, float32 state, and lists of like tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from .._utils.dtypes import is_half_precision
from .._utils.tensors import is_sharded
from .._utils.torch_internals import foreach_copy_
from .._utils.validation import validate_non_negative

ADAM_STATE_KEYS = ("step", "exp_avg", "exp_avg_sq")


class ParameterGroup(dict[str, Any]):
    """A parameter group that copies each value assigned to "lr" into a tensor on the parameters' device.

    A CUDA graph reads the learning rate from a fixed address. A tensor under "lr" would not provide that,
    since timm's schedulers replace the entry instead of writing to it.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self._lr_tensors: dict[torch.device, Tensor] = {}

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return ParameterGroup, (dict(self),)

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        if key == "lr":
            for tensor in self._lr_tensors.values():
                tensor.fill_(value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __ior__(self, values: Any) -> ParameterGroup:  # type: ignore[override, misc]
        self.update(values)
        return self

    def get_lr_tensor(self, device: torch.device) -> Tensor:
        if isinstance(self["lr"], Tensor):  # torch's schedulers write to a tensor without assigning it.
            return self["lr"].to(device, torch.float32).reshape(())
        if device not in self._lr_tensors:
            self._lr_tensors[device] = torch.full((), self["lr"], dtype=torch.float32, device=device)
        return self._lr_tensors[device]


class TensorLists(NamedTuple):
    """Parameters with one device, dtype and update rule. All tensors have at least float32 precision."""

    parameters: list[Tensor]
    gradients: list[Tensor]
    state: dict[str, list[Tensor]]
    lr: Tensor


class MultiTensorOptimizer(torch.optim.Optimizer):
    """Updates lists of tensors without reading a value on the host. The state is stored per parameter."""

    param_groups: list[ParameterGroup]  # type: ignore[assignment]

    def get_state_keys(self, parameter: Tensor, group: Mapping[str, Any]) -> tuple[str, ...]:
        """The names of the state tensors of `parameter`. All start at zero."""
        raise NotImplementedError

    def update_parameters(self, tensors: TensorLists, group: ParameterGroup) -> None:
        """Modify `tensors.parameters` and `tensors.state` in place."""
        raise NotImplementedError

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = ParameterGroup(self.param_groups.pop())
        _validate_group(group)
        self.param_groups.append(group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.param_groups = [ParameterGroup(self.defaults | group) for group in self.param_groups]

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        partitions = [(group, self._partition_parameters(group)) for group in self.param_groups]
        for group, partition in partitions:
            for (device, _, state_keys), parameters in partition.items():
                self._step_parameters(parameters, state_keys, group.get_lr_tensor(device), group)
        return loss

    def _partition_parameters(
        self, group: ParameterGroup
    ) -> dict[tuple[torch.device, torch.dtype, tuple[str, ...]], list[Tensor]]:
        """The parameters that have a gradient, by device, dtype and state keys."""
        partition = defaultdict(list)
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None:
                continue
            if gradient.is_sparse:
                raise ValueError(
                    f"the parameter of shape {tuple(parameter.shape)} has a sparse gradient, which "
                    "create_optimizer does not support. Create its layer with sparse=False."
                )
            key = parameter.device, parameter.dtype, self.get_state_keys(parameter, group)
            partition[key].append(parameter)
        return partition

    def _step_parameters(
        self, parameters: list[Tensor], state_keys: tuple[str, ...], lr: Tensor, group: ParameterGroup
    ) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state.update({key: _create_state_tensor(parameter, key) for key in state_keys})
        state_lists = {key: [state[key] for state in states] for key in state_keys}
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if not is_half_precision(parameters[0]):
            self.update_parameters(TensorLists(parameters, gradients, state_lists, lr), group)
            return
        # In float16, squared gradients and eps underflow, and the update becomes infinite.
        copies = _copy_to_float32(parameters)
        self.update_parameters(TensorLists(copies, _copy_to_float32(gradients), state_lists, lr), group)
        foreach_copy_(parameters, copies)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Unlike torch's method, this validates the state, and does not round it to half precision."""
        loaded_state: dict[Tensor, dict[str, Any]] = {}

        def extract_state(_: torch.optim.Optimizer, saved: StateDict) -> StateDict:
            loaded_state.update(self._convert_state(saved))
            return saved | {"state": {}}

        def install_state(_: torch.optim.Optimizer) -> None:
            self.state.update(loaded_state)

        # As the innermost hooks, these two are invisible to the user's own.
        with (
            self.register_load_state_dict_pre_hook(extract_state),
            self.register_load_state_dict_post_hook(install_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _convert_state(self, state_dict: StateDict) -> dict[Tensor, dict[str, Any]]:
        saved_groups = state_dict["param_groups"]
        saved_sizes, sizes = _count_parameters(saved_groups), _count_parameters(self.param_groups)
        if saved_sizes != sizes:
            raise ValueError(
                f"state_dict has parameter groups of sizes {saved_sizes}, but this optimizer has {sizes}. "
                "Create it with the same adapters, trainable parameters and arguments."
            )
        state = {}
        for group, saved_group in zip(self.param_groups, saved_groups, strict=True):
            for parameter, index in zip(group["params"], saved_group["params"], strict=True):
                if not (saved := state_dict["state"].get(index)):
                    continue
                state[parameter] = dict(saved)
                for key in self.get_state_keys(parameter, saved_group):
                    tensor = _create_state_tensor(parameter, key)
                    if not isinstance(saved.get(key), Tensor) or saved[key].shape != tensor.shape:
                        raise ValueError(
                            f"state_dict has no {key!r} of shape {tuple(tensor.shape)} for parameter "
                            f"{index}: it belongs to another model or algorithm"
                        )
                    state[parameter][key] = tensor.copy_(saved[key])
        return state


def _count_parameters(groups: Iterable[Mapping[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]


def _validate_group(group: ParameterGroup) -> None:
    if not isinstance(group["lr"], Tensor):
        validate_non_negative("lr", group["lr"])
    validate_non_negative("weight_decay", group["weight_decay"])
    for parameter in group["params"]:
        if is_sharded(parameter):
            raise ValueError(
                "create_optimizer does not support DTensor parameters, which FSDP2's fully_shard creates. "
                "Use torch.optim.AdamW with lr=3e-3, or DistributedDataParallel instead of FSDP2."
            )
        if not parameter.is_floating_point():
            raise TypeError(f"create_optimizer needs real floating-point parameters, got {parameter.dtype}")


def _create_state_tensor(parameter: Tensor, key: str) -> Tensor:
    if key == "step":
        return torch.zeros((), dtype=torch.float32, device=parameter.device)
    if is_half_precision(parameter):  # Fused kernels need the strides of the copies in float32.
        return parameter.new_zeros(parameter.shape, dtype=torch.float32)
    return torch.zeros_like(parameter)


def _copy_to_float32(tensors: list[Tensor]) -> list[Tensor]:
    """Contiguous copies in one allocation."""
    sizes = [tensor.numel() for tensor in tensors]
    buffers = tensors[0].new_empty(sum(sizes), dtype=torch.float32).split(sizes)
    copies = [buffer.view(tensor.shape) for buffer, tensor in zip(buffers, tensors, strict=True)]
    foreach_copy_(copies, tensors)
    return copies
