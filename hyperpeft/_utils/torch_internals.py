"""Every use of torch's private API. tests/utils/test_torch_internals.py checks that each one exists."""

import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.modules import module as torch_module
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree

# The attributes under which torch.compile and checkpoint_wrapper hold the module that they wrap.
COMPILED_MODULE_ATTRIBUTE = "_orig_mod"
WRAPPED_MODULE_ATTRIBUTES = (COMPILED_MODULE_ATTRIBUTE, "_checkpoint_wrapped_module")

BatchNormBase = _BatchNorm

# Like torch.compiler.disable, without importing Dynamo until the first call.
disable_compiler = torch._disable_dynamo

# Kernels without a public name.
safe_softmax = torch._safe_softmax
softmax_backward = torch._softmax_backward_data
log_softmax_backward = torch._log_softmax_backward_data
layer_norm_backward = torch.ops.aten.native_layer_norm_backward
gelu_backward = torch.ops.aten.gelu_backward.default
dropout_backward = torch.ops.aten.native_dropout_backward.default
sigmoid_backward = torch.ops.aten.sigmoid_backward
silu_backward = torch.ops.aten.silu_backward
quantize_rows_on_cpu = torch.ops.quantized.embedding_bag_byte_prepack
dequantize_rows_on_cpu = torch.ops.quantized.embedding_bag_byte_unpack

# One call for a list of tensors. torch 2.11 has no public names for them.
foreach_add_ = torch._foreach_add_
foreach_addcmul_ = torch._foreach_addcmul_
foreach_copy_ = torch._foreach_copy_
foreach_lerp = torch._foreach_lerp
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_


def prepack_int8_weight(weight: Tensor) -> Tensor:
    # Resolved at call time: the operator exists only in builds with oneDNN.
    return torch.ops.onednn.qlinear_prepack(weight, None)


def run_int8_linear(inputs: Tensor, weight: Tensor, weight_scales: Tensor, zero_points: Tensor) -> Tensor:
    """uint8 `inputs` times a prepacked int8 `weight`, in float32, without bias or activation."""
    return torch.ops.onednn.qlinear_pointwise(
        inputs, 1.0, 0, weight, weight_scales, zero_points, None, 1.0, 0, torch.float32, "none", [], ""
    )


def has_avx2() -> bool:
    return torch.cpu._is_avx2_supported()


def has_avx512_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def is_functorch_active() -> bool:
    """Whether the caller runs inside a `torch.func` transform."""
    return torch._C._are_functorch_transforms_active()


def is_forward_ad_active() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_any_autocast_enabled() -> bool:
    return torch.compiler.is_compiling() or torch._C._is_any_autocast_enabled()


def has_saved_tensors_hooks() -> bool:
    """Whether autograd passes saved tensors to hooks, as it does inside a non-reentrant checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def is_inside_reentrant_checkpoint() -> bool:
    """In its first pass, which is the `forward` of an autograd function. That disables forward-mode AD."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_inside_checkpoint() -> bool:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    is_non_reentrant = hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
    return is_non_reentrant or is_inside_reentrant_checkpoint()


def get_running_autograd_node() -> Any:
    """The node of the backward pass that this thread is executing, or None."""
    return torch._C._current_autograd_node()


def get_next_sequence_number() -> int:
    """The number of the next autograd node that this thread creates."""
    return torch._C._autograd._get_sequence_nr()


def iterate_autograd_nodes(outputs: object, first_sequence_number: int) -> Iterator[Any]:
    """The nodes behind the tensors in `outputs`, from that sequence number on, excluding those of leaves."""
    pending: list[Any] = [tensor.grad_fn for tensor in list_tensors(outputs)]
    visited = {None}
    while pending:
        node = pending.pop()
        if node not in visited and node.next_functions and node._sequence_nr() >= first_sequence_number:
            visited.add(node)
            yield node
            pending += (child for child, _ in node.next_functions)


def list_tensors(tree: object) -> list[Tensor]:
    """The tensors in nested tuples, lists and dicts."""
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[..., Tensor], *trees: Any) -> Any:
    """Apply `function` to the corresponding tensors of `trees`. Other values come from the first tree."""
    return _pytree.tree_map(
        lambda leaf, *others: function(leaf, *others) if isinstance(leaf, Tensor) else leaf, *trees
    )


def is_inside_ddp_forward() -> bool:
    return nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


def is_fsdp_managed(module: nn.Module) -> bool:
    return "_is_fsdp_managed_module" in module.__dict__


def watch_for_writes(tensor: Tensor) -> bool:
    """Make `is_unwritten(tensor)` true until the next write, and return whether the storage supports that.

    A lazy clone makes the storage copy-on-write. The clone is dropped at once, so a write copies nothing and
    only resets that state. Unlike a version counter, this includes writes through `.data`.
    """
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:  # Shared or memory-mapped storage.
        return False
    return True


def is_unwritten(tensor: Tensor) -> bool:
    return torch._C._is_cow_tensor(tensor)


def get_tensor_version(tensor: Tensor) -> int:
    """Autograd's count of in-place writes. It misses writes through `.data` and by fused optimizers."""
    return tensor._version


def get_functional_mutation_count(tensor: Tensor) -> int:
    """While AOTAutograd traces a graph, the count of all writes to the storage of `tensor`. Otherwise 0."""
    if not isinstance(tensor, FunctionalTensor):
        return 0
    return torch._functionalize_mutation_counter(tensor.elem)


def get_children(module: nn.Module) -> dict[str, nn.Module | None]:
    """The module's own mutable dict of children, in registration order and with duplicates."""
    return module._modules


def set_child(module: nn.Module, name: str, child: nn.Module | None) -> None:
    """Add a child, or with None delete it, without disturbing a thread that iterates over the children."""
    children = module._modules | {name: child}
    if child is None:
        del children[name]
    vars(module)["_modules"] = children


class ModuleWatcher:
    """Detects a replaced parameter or child in `modules`, without a Python loop over them.

    For `option_owners`, it also detects new hooks and changed attributes.
    """

    def __init__(self, modules: list[nn.Module], option_owners: list[nn.Module]) -> None:
        self._parameter_tables = [module._parameters for module in modules if module._parameters]
        self._parameters = self._list_parameters()
        self._tables: list[Any] = [
            *map(vars, option_owners),
            *(each._modules for each in modules if each._modules),
        ]
        self._table_copies = list(map(dict, self._tables))
        self._hook_tables = [table for module in option_owners for table in get_hook_tables(module)]

    def _list_parameters(self) -> list[Tensor | None]:
        return list(chain.from_iterable(map(dict.values, self._parameter_tables)))

    def has_changed(self) -> bool:
        parameters = self._list_parameters()
        if len(parameters) != len(self._parameters) or not all(
            map(operator.is_, parameters, self._parameters, strict=True)
        ):
            return True
        return any(self._hook_tables) or self._tables != self._table_copies


def is_replica(module: nn.Module) -> bool:
    """Whether `module` is a temporary copy that DataParallel made for one forward pass."""
    return "_is_replica" in vars(module)


def copy_shallow[Module: nn.Module](module: nn.Module, cls: type[Module]) -> Module:
    """A shallow copy of class `cls`. Assigning an attribute or a child to it leaves `module` unchanged."""
    copy = object.__new__(cls)
    vars(copy).update(vars(module), _modules=dict(module._modules))
    return copy


def iterate_own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters and persistent buffers of `module`, without those of its children."""
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield name, tensor


def get_hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )


def has_hooks(module: nn.Module, ignored_pre_hook: Callable[..., object] | None = None) -> bool:
    """Whether a call of `module` runs a hook of its own, or a global forward hook."""
    pre_hooks = module._forward_pre_hooks
    return (
        len(module._forward_hooks) > 0
        or (len(pre_hooks) > 0 and any(hook is not ignored_pre_hook for hook in pre_hooks.values()))
        or len(module._backward_hooks) > 0
        or len(module._backward_pre_hooks) > 0
        or len(torch_module._global_forward_hooks) > 0
        or len(torch_module._global_forward_pre_hooks) > 0
    )


def get_hooks(module: nn.Module) -> list[Callable[..., object]]:
    """The hooks that `has_hooks` checks for."""
    tables = (
        *(
            module._forward_hooks,
            module._forward_pre_hooks,
            module._backward_hooks,
            module._backward_pre_hooks,
        ),
        *(torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks),
    )
    return [hook for table in tables for hook in table.values()]


def remove_forward_hook(module: nn.Module, hook: Callable[..., object]) -> bool:
    """Remove a forward hook or pre-hook without its handle, and return whether `module` had it."""
    was_registered = False
    for table in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, registered in table.items() if registered is hook]:
            del table[key]
            was_registered = True
    return was_registered


def has_gradient_hook(tensor: Tensor, hook_type: type) -> bool:
    return any(isinstance(hook, hook_type) for hook in (tensor._backward_hooks or {}).values())


class StateDictLoadingMixin(nn.Module):
    """Lets a class take part in `load_state_dict` without a hook on each instance."""

    def prepare_loading(self, state_dict: dict[str, Tensor], prefix: str) -> AbstractContextManager[object]:
        """A context for loading this module's own tensors. Children see changes to `state_dict`."""
        raise NotImplementedError

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        with self.prepare_loading(state_dict, prefix):
            super()._load_from_state_dict(state_dict, prefix, *args)


class UnregisteredChild[Module: nn.Module](nn.Module):
    """Holds a module that follows `to()`, but is absent from `state_dict()` and `parameters()`."""

    def __init__(self, module: Module) -> None:
        super().__init__()
        self.set_module(module)

    def get_module(self) -> Module:
        return self._holder[0]

    def set_module(self, module: Module) -> None:
        self._holder = (module,)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self.get_module()._apply(*args, **kwargs)
        return self


def is_exporting() -> bool:
    """Whether torch.export is tracing. In torch 2.11, the public function is True under torch.compile."""
    flag = getattr(torch.compiler, "_is_exporting_flag", None)  # Absent in torch 2.16.
    return torch.compiler.is_exporting() if flag is None else flag
