"""The `noise` option: its distribution, and its gradients under each way to run a model."""

import copy

import pytest
import torch
from lean_training.common import record_saved_tensors
from models import (
    KINDS,
    PLACEMENTS,
    compute_relative_error,
    concatenate_gradients,
    create_images,
    create_swin,
    create_vit,
    randomize_parameters,
    randomize_trainable_parameters,
)

import hyperpeft
from hyperpeft import ARCAdapter, HyperAdapter, TokenAdapter

ADAPTER_CLASSES = (HyperAdapter, TokenAdapter, ARCAdapter)


def create_noisy_model(kind, create_model=create_vit, noise=0.5, **options):
    model = hyperpeft.inject(create_model(), adapter=kind, noise=noise, dropout=0, **options)
    return randomize_trainable_parameters(model).train()


def compute_gradients(model):
    torch.manual_seed(1)
    model.zero_grad()
    model(create_images()).sin().sum().backward()
    return concatenate_gradients(model)


@pytest.mark.parametrize("adapter_class", ADAPTER_CLASSES)
def test_update_has_one_normal_factor_for_each_image_and_channel(adapter_class):
    adapter = randomize_parameters(adapter_class(32, noise=0.5, dropout=0).double())
    x = torch.randn(200, 4, 32, dtype=torch.float64)
    factors = ((adapter(x) - x) / adapter.eval().delta(x))[:, 1:]
    torch.testing.assert_close(factors, factors[:, :1].expand_as(factors))
    factors = factors[:, 0]
    assert factors.mean().item() == pytest.approx(1, abs=0.03)
    assert [factors.std(dim).mean().item() for dim in (0, 1)] == pytest.approx([0.5, 0.5], abs=0.03)


@pytest.mark.parametrize("adapter_class", ADAPTER_CLASSES)
def test_gradients_match_finite_differences(adapter_class):
    adapter = randomize_parameters(adapter_class(5, rank=2, noise=0.5).double())

    def run_with_fixed_noise(x, *parameters):
        torch.manual_seed(0)
        return adapter(x)

    x = torch.randn(2, 4, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(run_with_fixed_noise, (x, *adapter.parameters()))


@pytest.mark.parametrize("adapter_class", ADAPTER_CLASSES)
@pytest.mark.parametrize(("noise", "error"), [(-0.1, ValueError), (torch.nan, ValueError), ("1", TypeError)])
def test_invalid_noise_is_rejected(adapter_class, noise, error):
    with pytest.raises(error, match="noise must be"):
        adapter_class(8, noise=noise)


@pytest.mark.parametrize("create_model", [create_vit, create_swin])
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_noise_applies_only_in_training_mode(create_model, placement):
    model, images = create_noisy_model("token", create_model, placement=placement), create_images()
    assert not torch.equal(model(images), model(images))
    torch.manual_seed(0)
    reference = create_noisy_model("token", create_model, noise=0, placement=placement)
    reference.load_state_dict(model.state_dict())
    assert torch.equal(model.eval()(images), reference.eval()(images))


@pytest.mark.parametrize("kind", KINDS)
def test_checkpointing_repeats_the_noise(kind, select_checkpointing):
    model = create_noisy_model(kind)
    expected = compute_gradients(model)
    model.set_grad_checkpointing()
    torch.testing.assert_close(compute_gradients(model), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_lean_has_the_same_noise(kind):
    model = create_noisy_model(kind)
    expected = compute_gradients(model)
    assert compute_relative_error(compute_gradients(hyperpeft.lean(model)), expected) < 0.05


def test_compiled_blocks_have_the_same_noise_without_more_graphs():
    graph_counts = []
    for noise in (0, 0.5):
        torch.compiler.reset()
        graph_counts.append(0)

        def count_graph(graph_module, example_inputs):
            graph_counts[-1] += 1
            return graph_module.forward

        model = create_noisy_model("arc", noise=noise)
        compiled = hyperpeft.compile_blocks(copy.deepcopy(model), backend=count_graph, fullgraph=True)
        torch.testing.assert_close(compute_gradients(compiled), compute_gradients(model))
    assert graph_counts[0] == graph_counts[1] > 0


@pytest.mark.parametrize("kind", KINDS)
def test_noise_saves_only_its_factors_for_backward(kind):
    element_counts = []
    for noise in (0, 0.5):
        model = create_noisy_model(kind, noise=noise)
        with record_saved_tensors() as saved_tensors:
            model(create_images())
        element_counts.append(sum(tensor.numel() for tensor in saved_tensors))
    assert element_counts[1] - element_counts[0] <= 6 * 2 * model.embed_dim


def test_mixed_batch_gives_each_image_the_noise_of_its_adapter():
    model = create_noisy_model("token", name="noisy")
    randomize_trainable_parameters(hyperpeft.inject(model, adapter="token", name="exact"))
    with hyperpeft.select_adapters(model, ["exact", "noisy"]):
        first, second = (model(create_images()) for _ in range(2))
    assert (first == second).all(1).tolist() == [True, False]


def test_adapter_file_stores_the_noise(tmp_path):
    hyperpeft.save_adapter(create_noisy_model("arc"), tmp_path / "adapter.safetensors")
    model = hyperpeft.load_adapter(create_vit(), tmp_path / "adapter.safetensors")
    assert {site.adapter.noise for site in hyperpeft.summary(model).sites} == {0.5}
