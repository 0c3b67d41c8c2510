"""The private parts of torch that hyperpeft uses exist, and are used from one module only."""

import ast
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import hyperpeft
from hyperpeft._utils import torch_internals

SOURCE_PATH = Path(torch_internals.__file__)


def find_private_torch_names(path):
    """The dotted names that start at `torch` and have a private part or lie under `torch.ops`."""
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    names = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
    names += [
        f"{node.module}.{alias.name}"
        for node in nodes
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    ]
    dotted_names = [
        name for name in names if name.startswith("torch.") and name.replace(".", "").isidentifier()
    ]
    return sorted(
        {name for name in dotted_names if name.startswith("torch.ops.") or "._" in name.replace(".__", "")}
    )


def find_accessed_attributes(path):
    return {
        node.attr
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute)
    }


@pytest.mark.parametrize("name", find_private_torch_names(SOURCE_PATH))
def test_private_function_exists(name):
    if "onednn" in name and not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    attribute = torch
    for part in name.split(".")[1:]:
        attribute = getattr(attribute, part)
    assert attribute is not None


def test_no_other_module_uses_private_torch_names():
    instance_attributes = {
        name for name in dir(nn.Module()) + dir(torch.zeros(())) if name[0] == "_" and name[1] != "_"
    }
    for path in Path(hyperpeft.__file__).parent.rglob("*.py"):
        if path != SOURCE_PATH:
            assert not find_private_torch_names(path), path
            assert not find_accessed_attributes(path) & instance_attributes, path


def test_wrappers_hold_their_module_under_the_listed_attributes():
    layer = nn.Linear(1, 1)
    wrappers = (torch.compile(layer), checkpoint_wrapper(layer))
    assert (
        tuple(next(wrapper.named_children())[0] for wrapper in wrappers)
        == torch_internals.WRAPPED_MODULE_ATTRIBUTES
    )


def test_own_tensors_match_the_state_dict():
    layer = nn.BatchNorm1d(2)
    layer.register_buffer("scratch", torch.zeros(1), persistent=False)
    assert [name for name, _ in torch_internals.iterate_own_tensors(layer)] == list(layer.state_dict())


def test_shallow_copy_has_its_own_children():
    module = nn.Sequential(layer := nn.Linear(1, 1))
    torch_internals.copy_shallow(module, nn.Sequential)[0] = nn.ReLU()
    assert torch_internals.get_children(module) == {"0": layer}


def test_replicas_are_detected():
    layer = nn.Linear(1, 1)
    assert torch_internals.is_replica(layer._replicate_for_data_parallel())
    assert not torch_internals.is_replica(layer)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks_are_detected_and_removed(kind):
    layer = nn.Linear(1, 1)
    assert not torch_internals.has_hooks(layer)
    getattr(layer, f"register_{kind}_hook")(print)
    assert torch_internals.has_hooks(layer)
    assert (
        torch_internals.remove_forward_hook(layer, print)
        == ("forward" in kind)
        != torch_internals.has_hooks(layer)
    )


def test_tensor_version_and_gradient_hooks_are_readable():
    tensor = torch.zeros(1)
    assert torch_internals.get_tensor_version(tensor.add_(1)) == 1
    assert not torch_internals.has_gradient_hook(tensor.requires_grad_(), type(print))
    tensor.register_hook(print)
    assert torch_internals.has_gradient_hook(tensor, type(print))


def test_loading_mixin_and_unregistered_child_are_called_by_torch():
    class Renaming(torch_internals.StateDictLoadingMixin, nn.Linear):
        def prepare_loading(self, state_dict, prefix):
            state_dict["weight"] = state_dict.pop("kernel")
            return nullcontext()

    layer = Renaming(1, 1, bias=False)
    layer.load_state_dict({"kernel": torch.ones(1, 1)})
    holder = torch_internals.UnregisteredChild(layer).double()
    assert (layer.weight.item(), layer.weight.dtype, holder.state_dict()) == (1, torch.float64, {})
