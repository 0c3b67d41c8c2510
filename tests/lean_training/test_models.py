"""lean on complete models."""

import copy
import pickle

import pytest
import torch
from lean_training.common import (
    HAS_INT8_KERNEL,
    assert_approximates,
    assert_int8_approximates_eval_mode,
    count_quantized_tensors,
    create_adapted_model,
    parametrize_int8,
    record_saved_tensors,
    requires_int8_kernel,
    run_step,
)
from models import (
    KINDS,
    PLACEMENTS,
    compute_relative_error,
    create_images,
    create_swin,
    create_vit,
    randomize_trainable_parameters,
)
from torch import nn
from variants import VARIANTS

import hyperpeft
from hyperpeft.lean_training import int8
from hyperpeft.lean_training.quantization import ROW_METADATA_BYTES

parametrize_backbone = pytest.mark.parametrize(
    "create_backbone", [create_vit, create_swin], ids=["vit", "swin"]
)


@pytest.mark.parametrize("variant", VARIANTS)
def test_lean_reduces_saved_bytes_and_preserves_gradients(variant):
    # That variant has one block, whose adapters affect the logits only if they update the class token.
    cls_update = "mean" if variant == "hybrid-batchnorm" else "none"
    model = hyperpeft.inject(VARIANTS[variant].build(), cls_update=cls_update)
    randomize_trainable_parameters(model).train()
    for name, parameter in model.named_parameters():
        if "head" in name:  # The head's gradient is exact, and can be large enough to hide all the others.
            parameter.requires_grad_(False)
    images = VARIANTS[variant].create_images()
    exact = run_step(model, images)
    actual = run_step(hyperpeft.lean(model), images)
    assert_approximates(actual, exact, gradient_tolerance=0.05)
    assert actual.saved_bytes < exact.saved_bytes


@parametrize_int8
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("kind", KINDS)
@parametrize_backbone
@pytest.mark.filterwarnings("ignore:merge_arc")
def test_lean_reduces_saved_bytes_for_every_adapter_and_placement(create_backbone, kind, placement, use_int8):
    model = create_adapted_model(create_backbone, adapter=kind, placement=placement, rank=16)
    exact = run_step(model)
    actual = run_step(hyperpeft.lean(model, int8=use_int8))
    assert_approximates(actual, exact, use_int8)
    # At this width, the HyperAdapter's routing tensors are a large part. They are not quantized.
    assert actual.saved_bytes < (0.6 if kind == "hyper" else 0.5) * exact.saved_bytes


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("sites", ["attn", "mlp"])
@pytest.mark.parametrize("options", [{"cls_update": "mean"}, {"self_loop": True}], ids=str)
def test_last_block_computes_the_patches_that_affect_the_class_token(sites, placement, options):
    model = create_adapted_model(placement=placement, sites=sites, **options)
    exact = run_step(model)
    assert_approximates(run_step(hyperpeft.lean(model)), exact)


def test_last_block_skips_patches_only_if_nothing_reads_them():
    model = create_adapted_model()
    expected_features = model.forward_features(create_images())
    skipping_step = run_step(hyperpeft.lean(model))
    assert torch.equal(model.forward_features(create_images()), expected_features)
    hook_outputs = []
    model.norm.register_forward_hook(lambda module, args, output: hook_outputs.append(output))
    hooked_step = run_step(model)
    assert hooked_step.saved_bytes > skipping_step.saved_bytes
    assert torch.equal(hook_outputs[0], expected_features)


def test_logits_are_identical_under_average_pooling():
    model = randomize_trainable_parameters(hyperpeft.inject(create_vit(global_pool="avg"))).train()
    exact = run_step(model)
    actual = run_step(hyperpeft.lean(model))
    assert torch.equal(actual.logits, exact.logits)
    assert_approximates(actual, exact)


@parametrize_int8
@parametrize_backbone
@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "bfloat16 backbone"])
def test_half_precision_error_is_at_most_twice_that_without_lean(autocast, create_backbone, use_int8):
    model, images = create_adapted_model(create_backbone), create_images()
    exact = run_step(model)
    if not autocast:
        state_dict, images = model.state_dict(), images.bfloat16()
        model = hyperpeft.inject(create_backbone(embed_dim=64).bfloat16()).train()
        model.load_state_dict(state_dict)
    baseline = run_step(model, images, autocast)
    unpickled_model = pickle.loads(pickle.dumps(hyperpeft.lean(model, int8=use_int8)))
    actual = run_step(unpickled_model, images, autocast)
    tolerance = 2 * compute_relative_error(baseline.gradients, exact.gradients) + (0.05 if use_int8 else 0)
    assert actual.logits.dtype == baseline.logits.dtype
    assert compute_relative_error(actual.gradients, exact.gradients) < tolerance
    assert actual.saved_bytes < 0.7 * baseline.saved_bytes


@parametrize_int8
@pytest.mark.parametrize("reentrant", [False, True])
@parametrize_backbone
def test_checkpointing_preserves_lean_gradients(create_backbone, reentrant, use_int8, monkeypatch):
    monkeypatch.setattr("timm.layers.config._USE_REENTRANT_CKPT", reentrant)
    model = create_adapted_model(create_backbone, adapter="arc")
    exact = run_step(model)
    expected = run_step(hyperpeft.lean(model, int8=use_int8))
    model.set_grad_checkpointing()
    actual = run_step(model)
    # The first pass of a reentrant checkpoint has gradients disabled, so it does not use int8.
    has_int8_logits = use_int8 and not reentrant
    assert_approximates(actual, exact, has_int8_logits, gradient_tolerance=0.1 if use_int8 else None)
    if has_int8_logits == use_int8:
        assert compute_relative_error(actual.logits, expected.logits) < 1e-5
        assert compute_relative_error(actual.gradients, expected.gradients) < 0.01
    assert actual.saved_bytes < expected.saved_bytes


@pytest.mark.parametrize(
    ("create_backbone", "size", "backend"),
    [(create_vit, {"depth": 2}, "inductor"), (create_swin, {"depths": (1, 1)}, "aot_eager")],
    ids=["vit", "swin"],
)
def test_lean_compiles_to_one_graph(create_backbone, size, backend):
    torch.compiler.reset()
    model = randomize_trainable_parameters(hyperpeft.inject(create_backbone(embed_dim=64, **size))).train()
    exact = run_step(model)
    hyperpeft.lean(model, int8=HAS_INT8_KERNEL)
    actual = run_step(torch.compile(model, fullgraph=True, backend=backend))
    assert_approximates(actual, exact, HAS_INT8_KERNEL)
    assert actual.saved_bytes < 0.5 * exact.saved_bytes


@parametrize_int8
def test_unfrozen_layers_get_accurate_gradients(use_int8):
    model = create_adapted_model()
    unfrozen = [*model.blocks[1].parameters(), model.blocks[2].mlp.fc1.bias, *model.norm.parameters()]
    for parameter in unfrozen:
        parameter.requires_grad_(True)
    exact = run_step(model)
    expected_gradients = [parameter.grad for parameter in unfrozen]
    assert_approximates(run_step(hyperpeft.lean(model, int8=use_int8)), exact, use_int8)
    for parameter, expected in zip(unfrozen, expected_gradients, strict=True):
        assert compute_relative_error(parameter.grad, expected) < 0.1
    assert "unfrozen norms" in str(hyperpeft.summary(model))


@parametrize_int8
def test_evaluation_saving_merging_and_export_are_exact(use_int8, tmp_path):
    model, images = create_adapted_model(adapter="arc", dropout=0.0), create_images()
    reference = copy.deepcopy(model)
    assert_approximates(run_step(hyperpeft.lean(model, int8=use_int8)), run_step(reference), use_int8)
    with torch.no_grad():
        assert torch.equal(model(images), expected := reference(images))
    assert torch.equal(torch.export.export(model, (images,)).module()(images), expected)
    assert torch.equal(run_step(model.eval()).gradients, run_step(reference.eval()).gradients)
    hyperpeft.save_adapter(model, tmp_path / "lean")
    hyperpeft.save_adapter(reference, tmp_path / "reference")
    assert (tmp_path / "lean").read_bytes() == (tmp_path / "reference").read_bytes()
    expected_state = hyperpeft.merge_arc(reference).state_dict()
    torch.testing.assert_close(hyperpeft.merge_arc(model).state_dict(), expected_state, rtol=0, atol=0)


@requires_int8_kernel
def test_int8_requantizes_loaded_weights_without_affecting_copies():
    model = hyperpeft.lean(create_adapted_model(), int8=True)
    first_step = run_step(model)
    model_copy = copy.deepcopy(model)
    model.load_state_dict(hyperpeft.inject(create_vit(embed_dim=64, seed=1)).state_dict())
    assert_int8_approximates_eval_mode(model)
    assert torch.equal(run_step(model_copy).gradients, first_step.gradients)


@parametrize_int8
@parametrize_backbone
def test_remove_restores_the_base_model(create_backbone, use_int8):
    def has_cached_weights():
        return any(parameter.untyped_storage() in int8._WEIGHT_CACHE for parameter in model.parameters())

    model = create_adapted_model(create_backbone, blocks=[1])
    exact = run_step(model)
    assert_approximates(run_step(hyperpeft.lean(model, int8=use_int8)), exact, use_int8)
    assert has_cached_weights() == use_int8
    hyperpeft.remove(model)
    base_model = create_backbone(embed_dim=64)
    for module, base_module in zip(model.modules(), base_model.modules(), strict=True):
        assert type(module) is type(base_module)
        assert vars(module).keys() == vars(base_module).keys()
    assert not has_cached_weights()


def test_lean_applies_to_adapters_that_are_injected_later():
    model = hyperpeft.lean(create_adapted_model(blocks=[0]))
    hyperpeft.inject(model, adapter="token", name="second")
    reference = create_adapted_model(adapter="token")
    exact_bytes = run_step(reference).saved_bytes
    assert run_step(model).saved_bytes == run_step(hyperpeft.lean(reference)).saved_bytes < 0.5 * exact_bytes


def test_int8_without_a_kernel_warns_and_only_saves_memory(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    model = create_adapted_model()
    exact = run_step(model)
    with pytest.warns(UserWarning, match="no fast int8 kernel"):
        hyperpeft.lean(model, int8=True)
    assert_approximates(run_step(model), exact, use_int8=False)
    assert "no fast int8 kernel" in str(hyperpeft.summary(model))


@requires_int8_kernel
def test_summary_counts_the_layers_that_multiply_in_int8():
    model = hyperpeft.lean(create_adapted_model(), int8=True)
    model.blocks[0].mlp.fc1.bias.requires_grad_(True)
    run_step(model)
    assert sum(parameter.untyped_storage() in int8._WEIGHT_CACHE for parameter in model.parameters()) == 11
    assert "11 of the blocks' 12" in str(hyperpeft.summary(model))


def test_summary_names_the_layers_that_are_not_quantized():
    model = hyperpeft.lean(create_adapted_model())
    (note,) = hyperpeft.summary(model).notes
    assert note.endswith("in 8 bits")
    model.blocks[0].mlp.act = nn.Mish()
    assert hyperpeft.summary(model).notes[0].endswith("except in Mish")
    assert "until the model is in train mode" in str(hyperpeft.summary(model.eval()))


def test_lean_rejects_invalid_arguments():
    with pytest.raises(ValueError, match="Call inject"):
        hyperpeft.lean(create_vit())
    with pytest.raises(TypeError, match="int8 must be True or False"):
        hyperpeft.lean(create_adapted_model(), int8="yes")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("create_backbone", "input_shape"),
    [(create_vit, (1, 64, 64)), (create_swin, (1, 8, 8, 64))],
    ids=["vit", "swin"],
)
def test_norm_and_adapter_share_one_saved_tensor(create_backbone, input_shape, kind):
    model = create_adapted_model(create_backbone, adapter=kind, sites="mlp", blocks=[0, 1], rank=3)
    block = hyperpeft.lean(model).get_submodule(hyperpeft.summary(model).sites[0].path)
    with record_saved_tensors() as saved_tensors:
        block(torch.randn(input_shape, requires_grad=True))
    token_tensors = [tensor for tensor in saved_tensors if tensor.numel() == 64 * (64 + ROW_METADATA_BYTES)]
    assert count_quantized_tensors(token_tensors) == 2  # One for each norm.
