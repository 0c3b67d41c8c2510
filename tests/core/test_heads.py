"""An adapter keeps its head when the user assigns a custom head in order to load a file."""

import copy

import pytest
import timm.utils
import torch
from models import create_images, create_swin, create_vit, randomize_trainable_parameters
from storage.helpers import assert_round_trip
from torch import nn
from torch.optim.swa_utils import AveragedModel

import hyperpeft


def assign_mlp_head(model):
    pooling = [model.head.global_pool] if hasattr(model.head, "fc") else []
    model.head = nn.Sequential(*pooling, nn.Linear(model.num_features, 6), nn.GELU(), nn.Linear(6, 3))
    return model


def assign_mlp_classifier(model):
    holder, name = (model.head, "fc") if hasattr(model.head, "fc") else (model, "head")
    setattr(holder, name, nn.Sequential(nn.Linear(model.num_features, 6), nn.GELU(), nn.Linear(6, 3)))
    return model


def reset_classifier(model):
    model.reset_classifier(3)
    return model


@pytest.fixture(params=[create_vit, create_swin])
def create_model(request):
    return request.param


@pytest.fixture(params=[assign_mlp_head, assign_mlp_classifier, reset_classifier])
def assign_head(request):
    return request.param


@pytest.fixture
def logits(create_model, assign_head, tmp_path):
    """Saves the adapters "plain" and "custom" to `tmp_path`, and returns the logits of each name."""
    logits = {None: create_model()(create_images())}
    for name, model in {"plain": create_model(), "custom": assign_head(create_model())}.items():
        logits[name] = randomize_trainable_parameters(hyperpeft.inject(model))(create_images())
        hyperpeft.save_adapter(model, tmp_path / name)
    return logits


@pytest.mark.parametrize("active_name", ["plain", None])
def test_head_that_is_assigned_for_loading_replaces_no_other(
    create_model, assign_head, logits, active_name, tmp_path
):
    model = hyperpeft.load_adapter(create_model(), tmp_path / "plain", name="plain")
    hyperpeft.activate(model, active_name)
    assign_head(model)(create_images())
    hyperpeft.load_adapter(model, tmp_path / "custom", name="custom")
    hyperpeft.load_adapter(model, tmp_path / "plain", name="again")
    for name, expected in (logits | {"again": logits["plain"]}).items():
        hyperpeft.activate(model, name)
        assert torch.equal(model(create_images()), expected)
        assert model.num_classes == expected.shape[1]
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("use", ["modify", "save", "replace an untrained head"])
def test_assigned_head_that_was_used_stays_with_the_active_adapter(
    create_model, assign_head, logits, use, tmp_path
):
    if use == "replace an untrained head":
        model = assign_head(hyperpeft.inject(create_model()))
    else:
        model = assign_head(hyperpeft.load_adapter(create_model(), tmp_path / "plain"))
    if use == "modify":
        randomize_trainable_parameters(model)
    elif use == "save":
        hyperpeft.save_adapter(model, tmp_path / "other")
    expected = list(model.head.parameters())
    hyperpeft.activate(hyperpeft.load_adapter(model, tmp_path / "custom", name="custom"), "default")
    assert set(model.head.parameters()) == set(expected)


def test_head_argument_is_copied_and_replaces_no_other_head(tmp_path):
    custom = randomize_trainable_parameters(hyperpeft.inject(assign_mlp_head(create_vit())))
    hyperpeft.save_adapter(custom, tmp_path / "custom")
    model = randomize_trainable_parameters(hyperpeft.inject(create_vit()))
    expected, template = model(create_images()), assign_mlp_head(create_vit()).head
    initial_weight = template[0].weight.clone()
    hyperpeft.load_adapter(model, tmp_path / "custom", name="custom", head=template)
    assert torch.equal(model(create_images()), custom(create_images()))
    assert torch.equal(template[0].weight, initial_weight)
    hyperpeft.activate(model, "default")
    assert torch.equal(model(create_images()), expected)
    with pytest.raises(TypeError, match=r"head must be an nn\.Module"):
        hyperpeft.load_adapter(model, tmp_path / "custom", name="other", head="linear")


def test_restored_best_head_survives_loading_another_file(create_model, tmp_path):
    hyperpeft.save_adapter(hyperpeft.inject(create_model()), tmp_path / "other")
    model = randomize_trainable_parameters(hyperpeft.inject(create_model()))
    best_head, expected = copy.deepcopy(model.head), model(create_images())
    randomize_trainable_parameters(model.head)
    model.head = best_head
    hyperpeft.activate(hyperpeft.load_adapter(model, tmp_path / "other", name="other"), "default")
    assert torch.equal(model(create_images()), expected)


def test_pooling_that_is_set_for_loading_replaces_no_other(tmp_path):
    hyperpeft.save_adapter(hyperpeft.inject(create_swin(global_pool="max")), tmp_path / "max")
    model = randomize_trainable_parameters(hyperpeft.inject(create_swin()))
    expected = model(create_images())
    model.reset_classifier(5, "max")
    hyperpeft.activate(hyperpeft.load_adapter(model, tmp_path / "max", name="max"), "default")
    assert torch.equal(model(create_images()), expected)


@pytest.mark.parametrize("library", ["timm", "torch"])
def test_weight_average_pairs_heads_by_name_whichever_is_active(library):
    model = randomize_trainable_parameters(hyperpeft.inject(create_vit(), name="first"))
    expected = {"first": model(create_images())}
    expected["second"] = randomize_trainable_parameters(hyperpeft.inject(model, name="second"))(
        create_images()
    )
    average = timm.utils.ModelEmaV3(model) if library == "timm" else AveragedModel(model)
    hyperpeft.activate(model, "first")
    (average.update if library == "timm" else average.update_parameters)(model)
    for name, logits in expected.items():
        hyperpeft.activate(average.module, name)
        torch.testing.assert_close(average.module(create_images()), logits)


def test_assigned_head_compiles_to_one_graph(tmp_path):
    torch.compiler.reset()
    model = reset_classifier(
        randomize_trainable_parameters(hyperpeft.inject(create_vit(depth=1), adapter="none"))
    )
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert torch.equal(compiled(create_images()), model(create_images()))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("reparametrize", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_normalized_head_trains_and_round_trips(reparametrize, dtype, tmp_path):
    def create_model():
        model = create_vit()
        model.head = nn.Sequential(reparametrize(nn.Linear(24, 9, bias=False)))
        return model.to(dtype)

    inputs, model = (
        create_images().to(dtype),
        randomize_trainable_parameters(hyperpeft.inject(create_model())),
    )
    model(inputs).square().sum().backward()
    assert all(parameter.grad.any() for parameter in model.head.parameters())
    assert_round_trip(hyperpeft.inject(model, name="second"), create_model(), tmp_path / "adapter", inputs)
