"""torch.export, ONNX, TorchScript and fx."""

import io

import onnxruntime
import pytest
import torch
from models import KINDS, compute_relative_error, create_images
from stacks.common import (
    create_adapted_model,
    create_base_model,
    create_shallow_model,
    inject_random_adapter,
    parametrize_family,
    parametrize_kind,
)
from timm.models import FeatureGraphNet, register_notrace_module

import hyperpeft

DYNAMIC_BATCH = ({0: torch.export.Dim("batch", min=1, max=1024)},)
pytestmark = [
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),  # From timm's assertions on input sizes.
    pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated"),
]
requires_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)


def create_export_model(family, kind):
    """One block with one adapter, or with two ARC adapters that share a projection."""
    options = {"sharing": "all"} if kind == "arc" else {"sites": "attn"}
    return inject_random_adapter(create_shallow_model(family), kind, **options)


def assert_logits_match(exported, model):
    for batch_size in (1, 3):
        x = create_images(batch_size)
        assert compute_relative_error(exported(x), model(x)) < 1e-5


def load_onnx_model(path):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    input_name = session.get_inputs()[0].name
    return lambda x: torch.from_numpy(session.run(None, {input_name: x.numpy()})[0])


@parametrize_family
@parametrize_kind
def test_exported_program_matches_at_any_batch_size(family, kind):
    model = create_export_model(family, kind)
    program = torch.export.export(model, (create_images(),), dynamic_shapes=DYNAMIC_BATCH, strict=False)
    assert_logits_match(program.module(), model)


@pytest.mark.parametrize(("family", "kind"), [("swin", "hyper"), *(("vit", kind) for kind in KINDS)])
def test_onnx_matches_in_onnxruntime_at_any_batch_size(family, kind, tmp_path):
    model = create_export_model(family, kind)
    torch.onnx.export(
        model, (create_images(),), path := tmp_path / "model.onnx", dynamic_shapes=DYNAMIC_BATCH, dynamo=True
    )
    assert_logits_match(load_onnx_model(path), model)


@parametrize_family
@parametrize_kind
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_legacy_onnx_exporter_matches_in_onnxruntime(family, kind, tmp_path):
    """timm's `onnx_export` uses this exporter."""
    model, path = create_export_model(family, kind), tmp_path / "model.onnx"
    torch.onnx.export(
        model, (create_images(),), path, input_names=["x"], dynamic_axes={"x": {0: "batch"}}, dynamo=False
    )
    assert_logits_match(load_onnx_model(path), model)


@pytest.mark.parametrize("kind", ["hyper", "arc"])
def test_strict_export_of_active_adapter_matches_after_reload(kind):
    model = hyperpeft.inject(create_export_model("vit", kind), adapter="token", name="other")
    hyperpeft.activate(model, "default")
    program = torch.export.export(model, (create_images(),), dynamic_shapes=DYNAMIC_BATCH, strict=True)
    torch.export.save(program, buffer := io.BytesIO())
    assert_logits_match(torch.export.load(io.BytesIO(buffer.getvalue())).module(), model)


def reload_script(script):
    torch.jit.save(script, buffer := io.BytesIO())
    return torch.jit.load(io.BytesIO(buffer.getvalue()))


@parametrize_family
@parametrize_kind
@requires_torchscript
def test_jit_trace_matches_at_any_batch_size(family, kind):
    model = create_export_model(family, kind)
    assert_logits_match(reload_script(torch.jit.trace(model, create_images())), model)


@parametrize_family
@requires_torchscript
def test_merged_model_is_scriptable(family):
    script = torch.jit.script(hyperpeft.merge_arc(create_adapted_model(family, "arc")))
    assert_logits_match(reload_script(script), create_adapted_model(family, "arc"))


@parametrize_family
@requires_torchscript
def test_merged_half_backbone_is_scriptable(family):
    merged = hyperpeft.merge_arc(inject_random_adapter(create_base_model(family).bfloat16(), "arc"))
    x = create_images().bfloat16()
    expected = create_adapted_model(family, "arc")(create_images())
    assert compute_relative_error(torch.jit.script(merged)(x), expected) < 0.05


@parametrize_family
@requires_torchscript
def test_scripting_unmerged_model_is_rejected(family):
    """Scripting the unmodified `forward` would silently omit the adapters."""
    with pytest.raises(ValueError, match="merge_arc"):
        torch.jit.script(create_adapted_model(family, "arc"))


@parametrize_family
@parametrize_kind
def test_fx_feature_extractor_applies_adapters(family, kind):
    register_notrace_module(hyperpeft.HyperAdapter)  # fx cannot trace einops.
    model = create_adapted_model(family, kind)
    extractor = FeatureGraphNet(model, out_indices=(0, 1))
    features, expected_features = extractor(create_images()), []
    for info in model.feature_info[:2]:
        model.get_submodule(info["module"]).register_forward_hook(
            lambda module, args, output: expected_features.append(output)
        )
    model(create_images())
    for actual, expected in zip(features, expected_features, strict=True):
        assert compute_relative_error(actual, expected) < 1e-5
