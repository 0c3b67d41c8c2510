"""Deep copies, pickles, DataParallel replicas and torch.func: each computes with its own tensors."""

import copy
import io
import pickle

import pytest
import torch
from models import (
    compute_relative_error,
    concatenate_gradients,
    create_images,
    randomize_trainable_parameters,
)
from stacks.common import (
    assert_logits_and_gradients_close,
    compute_loss,
    create_adapted_model,
    create_base_model,
    get_trainable_parameters,
    inject_random_adapter,
    parametrize_family,
    parametrize_kind,
    run_forward_backward,
    run_training_steps,
)
from torch import func, nn
from torch.nn.parallel import replicate

import hyperpeft


def copy_with_torch_save(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


parametrize_copy_function = pytest.mark.parametrize(
    "create_copy",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), copy_with_torch_save],
    ids=["deepcopy", "pickle", "torch.save"],
)


@parametrize_family
@parametrize_kind
@parametrize_copy_function
def test_copy_is_equal_and_independent(family, kind, create_copy):
    model = create_adapted_model(family, kind)
    expected = run_forward_backward(model)
    model_copy = create_copy(model)
    assert_logits_and_gradients_close(run_forward_backward(model_copy), expected, 1e-7)
    assert not torch.allclose(run_training_steps(model_copy)(create_images(4)), expected[0])
    assert_logits_and_gradients_close(run_forward_backward(model), expected, 1e-7)
    trained_logits = model_copy(create_images())
    hyperpeft.remove(randomize_trainable_parameters(model))
    assert torch.equal(model_copy(create_images()), trained_logits)


@parametrize_family
@parametrize_copy_function
def test_copy_activates_saves_and_merges_independently(family, create_copy, tmp_path):
    model = inject_random_adapter(create_adapted_model(family, "arc", name="first"), "hyper", seed=2)
    expected = model(create_images())
    model_copy = create_copy(model)
    hyperpeft.activate(model_copy, "first")
    hyperpeft.save_adapter(run_training_steps(model_copy), tmp_path / "copy.safetensors")
    loaded = hyperpeft.load_adapter(create_base_model(family), tmp_path / "copy.safetensors")
    hyperpeft.merge_arc(hyperpeft.remove(model_copy, "default"))
    assert compute_relative_error(model_copy(create_images()), loaded(create_images())) < 1e-5
    assert torch.equal(model(create_images()), expected)


@parametrize_family
@parametrize_copy_function
def test_copy_of_half_backbone_preserves_logits(family, create_copy):
    model = inject_random_adapter(create_base_model(family).bfloat16(), "hyper")
    x = create_images().bfloat16()
    assert torch.equal(create_copy(model)(x), model(x))


@parametrize_family
@parametrize_kind
def test_replicas_compute_with_their_own_tensors(family, kind, monkeypatch):
    """Runs DataParallel's `replicate` on the CPU, with clones instead of copies to other GPUs."""

    def broadcast(tensors, devices, detach=False):
        return [[(tensor.detach() if detach else tensor).clone() for tensor in tensors] for _ in devices]

    monkeypatch.setitem(replicate.__globals__, "_broadcast_coalesced_reshape", broadcast)
    model = create_adapted_model(family, kind).train()
    logits, gradient = run_forward_backward(model)
    model.zero_grad()
    replicas = replicate(model, [0, 1])
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(torch.nan)
    chunks = create_images(4).chunk(2)
    replica_logits = torch.cat([replica(chunk) for replica, chunk in zip(replicas, chunks, strict=True)])
    compute_loss(replica_logits).backward()
    replica_gradient = concatenate_gradients(model)
    assert_logits_and_gradients_close((replica_logits, replica_gradient), (logits, gradient))


@parametrize_family
def test_data_parallel_model_saves_identical_file(family, tmp_path):
    model = create_adapted_model(family, "arc")
    hyperpeft.save_adapter(model, unwrapped_path := tmp_path / "unwrapped.safetensors")
    hyperpeft.save_adapter(nn.DataParallel(model), wrapped_path := tmp_path / "wrapped.safetensors")
    assert wrapped_path.read_bytes() == unwrapped_path.read_bytes()


@parametrize_family
@parametrize_kind
def test_functional_call_uses_the_given_tensors(family, kind):
    model, other_model = create_adapted_model(family, kind), create_adapted_model(family, kind, seed=2)
    expected = model(create_images())
    logits = func.functional_call(model, get_trainable_parameters(other_model), create_images())
    assert torch.equal(logits, other_model(create_images()))
    assert torch.equal(model(create_images()), expected)
    assert not torch.allclose(other_model(create_images()), expected)


@parametrize_family
@parametrize_kind
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_of_grad_gives_per_image_gradients(family, kind):
    model = create_adapted_model(family, kind)

    def compute_image_loss(parameters, image):
        return compute_loss(func.functional_call(model, parameters, image[None]))

    parameters = {name: parameter.detach() for name, parameter in get_trainable_parameters(model).items()}
    gradients = func.vmap(func.grad(compute_image_loss), in_dims=(None, 0))(parameters, create_images(3))
    for index, image in enumerate(create_images(3)):
        image_gradient = torch.cat([grad[index].flatten() for grad in gradients.values()])
        assert compute_relative_error(image_gradient, run_forward_backward(model, image[None])[1]) < 1e-4


@parametrize_family
@parametrize_kind
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_runs_an_ensemble_of_adapters(family, kind):
    models = [create_adapted_model(family, kind, seed=seed) for seed in (1, 2)]
    stacked = {
        name: torch.stack([get_trainable_parameters(model)[name] for model in models])
        for name in get_trainable_parameters(models[0])
    }
    with torch.no_grad():
        logits = func.vmap(func.functional_call, in_dims=(None, 0, None))(models[0], stacked, create_images())
    assert compute_relative_error(logits, torch.stack([model(create_images()) for model in models])) < 1e-5


@parametrize_family
@parametrize_kind
@pytest.mark.parametrize("interface", ["torch.func", "autograd"])
def test_second_derivatives_match_finite_differences(family, kind, interface):
    """Gradient penalties and MAML need second derivatives."""
    model, x = inject_random_adapter(create_base_model(family).double(), kind), create_images().double()
    direction = torch.randn_like(x)

    def compute_directional_derivative(x):
        if interface == "torch.func":
            gradient = func.grad(lambda x: model(x).square().sum())(x)
        else:
            (gradient,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return (gradient * direction).sum()

    # The fused attention kernel has no second derivative.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        (curvature,) = torch.autograd.grad(compute_directional_derivative(x.requires_grad_()), x)
        upper = compute_directional_derivative(x + 1e-5 * direction)
        lower = compute_directional_derivative(x - 1e-5 * direction)
        expected = (upper - lower) / 2e-5
    assert compute_relative_error((curvature * direction).sum(), expected) < 1e-5
