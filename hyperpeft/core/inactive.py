"""The parameters of an inactive adapter are frozen, and get gradients only through `select_adapters`."""

import copy
import threading
import weakref
from collections.abc import Iterable, Sequence
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._utils.tensors import set_requires_grad
from .._utils.torch_internals import get_hook_tables, has_gradient_hook

# The inactive parameters whose `grad` is not None, by id.
_PARAMETERS_WITH_GRADIENTS: weakref.WeakValueDictionary[int, nn.Parameter] = weakref.WeakValueDictionary()
# The ids of those that `select_adapters` has given a gradient since the last optimizer step.
_RECENTLY_SELECTED_IDS: set[int] = set()
_GRADIENT_MUTEX = threading.Lock()


def freeze_inactive_parameter(parameter: nn.Parameter) -> None:
    needs_check = parameter.requires_grad and not parameter.is_inference()
    if needs_check and not has_gradient_hook(parameter, _ActivityCheck):
        parameter.register_hook(torch.utils.hooks.unserializable_hook(_ActivityCheck(parameter)))
    if parameter.grad is not None:
        _track_gradient(parameter)
    set_requires_grad(parameter, False)


class TrainableAliases:
    """Trainable parameters that share the memory of frozen ones, and pass their gradients on to them.

    Setting `requires_grad` instead would affect other threads, and would have to last until backward.
    """

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._aliases = {id(parameter): _create_alias(parameter) for parameter in parameters}

    def __bool__(self) -> bool:
        return bool(self._aliases)

    def get_tensors(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [self._aliases.get(id(each), each) for each in tensors] if self._aliases else list(tensors)

    def get_module[Module: nn.Module](self, module: Module) -> Module:
        """`module`, or a copy of it that has the aliases and shares all other tensors and hooks."""
        if not self._aliases or not any(id(each) in self._aliases for each in module.parameters()):
            return module
        shared: list[object] = [*module.parameters(), *module.buffers()]
        for layer in module.modules():
            shared += [*get_hook_tables(layer), *filter(torch.is_tensor, vars(layer).values())]
        return copy.deepcopy(module, {id(each): each for each in shared} | self._aliases)


def _create_alias(parameter: nn.Parameter) -> nn.Parameter:
    alias = nn.Parameter(parameter.detach())
    alias.register_post_accumulate_grad_hook(partial(_move_gradient, parameter))
    return alias


def _move_gradient(parameter: nn.Parameter, alias: Tensor) -> None:
    gradient, alias.grad = alias.grad, None
    if gradient is not None:
        with _GRADIENT_MUTEX:
            parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
            _track_gradient(parameter)
            _RECENTLY_SELECTED_IDS.add(id(parameter))


def _track_gradient(parameter: nn.Parameter) -> None:
    _PARAMETERS_WITH_GRADIENTS[id(parameter)] = parameter
    _register_step_hook()


class _ActivityCheck:
    """A gradient hook. Autograd silently drops the gradient of a parameter that was frozen after forward."""

    def __init__(self, parameter: nn.Parameter) -> None:
        self.reference = weakref.ref(parameter)

    def __call__(self, gradient: Tensor) -> None:
        if (parameter := self.reference()) is not None and not parameter.requires_grad:
            raise RuntimeError(
                "backward reached an adapter that is no longer active: call backward() before switching"
            )


@cache
def _register_step_hook() -> None:
    register_optimizer_step_pre_hook(_drop_zero_gradients)


def _drop_zero_gradients(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    """Replace the zero gradients that `zero_grad(set_to_none=False)` leaves with None.

    An optimizer applies momentum and weight decay to every parameter that has a gradient. The gradient is
    not dropped at deactivation, since several adapters may accumulate gradients for one step.
    """
    if not _PARAMETERS_WITH_GRADIENTS:
        return
    for parameter in (each for group in optimizer.param_groups for each in group["params"]):
        if id(parameter) not in _PARAMETERS_WITH_GRADIENTS:
            continue
        if id(parameter) in _RECENTLY_SELECTED_IDS:  # This also avoids a synchronization with the device.
            _RECENTLY_SELECTED_IDS.discard(id(parameter))
            continue
        if not parameter.requires_grad and parameter.grad is not None and not parameter.grad.any():
            parameter.grad = None
        if parameter.requires_grad or parameter.grad is None:
            _PARAMETERS_WITH_GRADIENTS.pop(id(parameter), None)
