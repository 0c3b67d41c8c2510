import json
import os
import shutil
import stat
import sys
from pathlib import Path

import onnxruntime
import pytest
import timm
import torch
from backbone_sources import save_backbone, serve_mock_hub
from PIL import Image
from safetensors import safe_open
from timm.data import create_transform
from variants import VARIANTS

import hyperpeft
from hyperpeft import cli, recipes
from hyperpeft.recipes.commands import export as export_module

SHORT_RUN = {"epochs": 1, "device": "cpu", "precision": "float32"}
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs a umask and resource limits")


def load_inputs_with_timm(preprocessing, predictions):
    """The predictions' images, preprocessed by timm alone from an export's metadata."""
    options = dict(preprocessing)
    transform = create_transform((3, *options.pop("img_size")), **options)
    return torch.stack([transform(Image.open(prediction["path"])) for prediction in predictions])


def assert_timm_checkpoint_matches(path, predictions):
    with safe_open(path, "pt") as file:
        metadata = {key: json.loads(value) for key, value in file.metadata().items()}
    model = timm.create_model(**metadata["create_model"], checkpoint_path=path).eval()
    logits = model(load_inputs_with_timm(metadata["preprocessing"], predictions))
    probabilities, indices = logits.softmax(1).max(1)
    assert [[metadata["classes"][index]] for index in indices] == [row["labels"] for row in predictions]
    assert probabilities.tolist() == pytest.approx([row["probabilities"][0] for row in predictions], abs=1e-5)


@pytest.mark.parametrize("adapter", ["arc", "none"])
def test_merged_checkpoint_predicts_in_timm(trained, data, tmp_path, adapter):
    recipes.export(trained(adapter), tmp_path / "merged.safetensors")
    predictions = recipes.predict(trained(adapter), data / "images/green")
    assert_timm_checkpoint_matches(tmp_path / "merged.safetensors", predictions)


@pytest.mark.parametrize("scheme", ["local-dir", "hf-hub"])
def test_merged_checkpoint_does_not_need_the_backbone_source(data, tmp_path, scheme):
    directory, path = tmp_path / "backbone", tmp_path / "merged.safetensors"
    save_backbone(directory)
    with serve_mock_hub(tmp_path / "cache") as hub:
        hub.publish("timm/backbone", directory)
        model_name = f"local-dir:{directory}" if scheme == "local-dir" else "hf-hub:timm/backbone"
        recipes.train(data, tmp_path / "run", model=model_name, adapter="arc", img_size=48, **SHORT_RUN)
        predictions = recipes.predict(tmp_path / "run", data / "images/green")
        recipes.export(tmp_path / "run", path)
        shutil.rmtree(directory)
        hub.requested_paths.clear()
        assert_timm_checkpoint_matches(path, predictions)
    assert not hub.requested_paths
    assert tmp_path.name.encode() not in path.read_bytes()


def test_onnx_export_is_one_file_without_local_paths(data, tiny, tmp_path, monkeypatch):
    # Above this size, normally 1.5 GiB, torch writes the weights to a second file.
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 1000)
    recipes.train(data, tmp_path, **tiny | {"img_size": "32x48", "blocks": "0", "augment": "crop"})
    predictions = recipes.predict(tmp_path, data / "images/green")
    path = tmp_path / "export/model.onnx"
    recipes.export(tmp_path, path)
    assert list(path.parent.iterdir()) == [path]
    content = path.read_bytes()
    for directory in (sys.prefix, Path(hyperpeft.__file__).parent, tmp_path, Path(tiny["checkpoint"]).parent):
        assert os.fsencode(directory) not in content

    session = onnxruntime.InferenceSession(content)
    preprocessing = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    [logits] = session.run(None, {"images": load_inputs_with_timm(preprocessing, predictions).numpy()})
    probabilities = torch.from_numpy(logits).softmax(1).amax(1)
    assert probabilities.tolist() == pytest.approx([row["probabilities"][0] for row in predictions], abs=1e-5)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("hiera_tiny_224", {"img_size": (64, 64), "embed_dim": 8, "stages": (1, 1), "q_pool": 1}),
        (VARIANTS["sam-padded"].name, VARIANTS["sam-padded"].kwargs),
        ("nest_tiny", VARIANTS["nest"].kwargs),
    ],
    ids=["hiera", "sam", "nest"],
)
def test_onnx_export_supports_attention_on_any_rank(data, tmp_path, monkeypatch, name, arguments):
    if name == "nest_tiny":  # Its entry point accepts no sizes.
        create_nest = timm.models.nest._create_nest
        monkeypatch.setattr(
            timm.models.nest,
            "_create_nest",
            lambda variant, **defaults: create_nest(variant, **defaults | VARIANTS["nest"].kwargs),
        )
        arguments = {"img_size": 32}
    save_backbone(tmp_path / "backbone", name, arguments)
    recipes.train(data, tmp_path / "run", model=f"local-dir:{tmp_path / 'backbone'}", blocks=[0], **SHORT_RUN)
    assert recipes.export(tmp_path / "run", tmp_path / "model.onnx")["max_logit_error"] < 1e-4


@pytest.mark.filterwarnings("ignore:merge_arc will not")
def test_onnx_export_keeps_an_arc_adapter_that_cannot_be_merged(data, tmp_path):
    save_backbone(tmp_path / "backbone")
    settings = {"model": f"local-dir:{tmp_path / 'backbone'}", "adapter": "arc", "placement": "parallel"}
    recipes.train(data, tmp_path / "run", **settings, **SHORT_RUN)
    assert recipes.export(tmp_path / "run", tmp_path / "model.onnx")["max_logit_error"] < 1e-4


def test_onnx_export_rejects_weights_above_the_limit(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(export_module, "MAX_ONNX_WEIGHT_BYTES", 1000)
    with pytest.raises(ValueError, match="an ONNX file holds at most"):
        recipes.export(trained(), tmp_path / "new/model.onnx")
    assert not list(tmp_path.iterdir())


def test_exporter_failure_is_reported_in_one_line(trained, tmp_path, monkeypatch):
    def raise_exporter_error(*arguments, **keywords):
        raise torch.onnx.OnnxExporterError("a long\nreport") from AssertionError("unsupported\noperator")

    monkeypatch.setattr(torch.onnx, "export", raise_exporter_error)
    with pytest.raises(ValueError, match=r"^torch cannot export \S+ to ONNX: unsupported operator$"):
        recipes.export(trained(), tmp_path / "model.onnx")


@posix_only
def test_export_permissions_follow_the_umask(trained, tmp_path):
    run_directory = trained("arc")
    previous_umask = os.umask(0o027)
    try:
        recipes.export(run_directory, tmp_path / "merged.safetensors")
    finally:
        os.umask(previous_umask)
    assert stat.S_IMODE((tmp_path / "merged.safetensors").stat().st_mode) == 0o640


@posix_only
@pytest.mark.parametrize("filename", ["model.safetensors", "model.onnx"])
def test_failed_write_gives_an_error_and_keeps_the_previous_file(data, tmp_path, capsys, filename):
    import resource

    save_backbone(tmp_path / "backbone")
    model_name = f"local-dir:{tmp_path / 'backbone'}"
    recipes.train(data, tmp_path / "run", model=model_name, adapter="none", **SHORT_RUN)
    path = tmp_path / "export" / filename
    path.parent.mkdir()
    path.write_text("previous")
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, hard_limit))
    try:
        exit_status = cli.main(["export", str(tmp_path / "run"), f"--output={path}", "--overwrite"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert exit_status == 1
    assert f"cannot write {path}: " in capsys.readouterr().err.splitlines()[-1]
    assert [file.read_text() for file in path.parent.iterdir()] == ["previous"]


def test_failed_verification_keeps_the_previous_file(trained, tmp_path, monkeypatch):
    save_file = export_module.save_file

    def save_wrong_bias(weights, *arguments):
        save_file(weights | {"head.bias": weights["head.bias"] + 0.1}, *arguments)

    monkeypatch.setattr(export_module, "save_file", save_wrong_bias)
    path = tmp_path / "merged.safetensors"
    path.write_text("previous")
    with pytest.raises(FileExistsError, match="--overwrite"):
        recipes.export(trained("arc"), path)
    with pytest.raises(ValueError, match=r"logits differ from the model's by 0\.1"):
        recipes.export(trained("arc"), path, overwrite=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["previous"]


@pytest.mark.parametrize("as_checkpoint", [False, True])
def test_export_never_replaces_the_backbone(data, tmp_path, as_checkpoint):
    save_backbone(tmp_path / "backbone")
    path = tmp_path / "backbone/model.safetensors"
    content = path.read_bytes()
    settings = {"model": f"local-dir:{path.parent}", "checkpoint": path if as_checkpoint else None}
    recipes.train(data, tmp_path / "run", adapter="arc", **settings, **SHORT_RUN)
    with pytest.raises(ValueError, match="would replace the backbone's weights"):
        recipes.export(tmp_path / "run", path, overwrite=True)
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("filename", "message"),
    [
        ("model.safetensors", "Export to .onnx"),
        ("model.pt", "must end in .safetensors"),
        ("adapter.safetensors", "the adapter file itself"),
    ],
)
def test_unsupported_output_is_rejected(trained, filename, message):
    with pytest.raises(ValueError, match=message):
        recipes.export(trained(), trained() / filename, overwrite=True)
