"""Reading adapter files: released formats, damaged files and the Hub."""

import json

import huggingface_hub
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import create_images, create_vit
from safetensors.torch import load_file, save_file
from storage.helpers import (
    FIXTURE_DIRECTORY,
    assert_load_refused,
    read_description,
    read_tensors,
    rewrite_file,
    save_trained_adapter,
)
from torch import nn

import hyperpeft
from hyperpeft.core.fingerprint import compute_fingerprint
from hyperpeft.storage import format as file_format

FIXTURE_NAMES = ["swin-arc", "swin-hyper", "vit-hyper", "vit-token"]


def create_fixture_backbone(metadata):
    model = timm.create_model(metadata["name"], **metadata["kwargs"]).eval()
    model.load_state_dict(load_file(FIXTURE_DIRECTORY / "format-1" / metadata["weights"]))
    return model


@pytest.mark.parametrize("name", FIXTURE_NAMES)
@pytest.mark.parametrize("version", range(1, file_format.FORMAT_VERSION + 1))
def test_file_of_each_format_gives_its_recorded_logits(version, name):
    path = FIXTURE_DIRECTORY / f"format-{version}/{name}.safetensors"
    info = hyperpeft.adapter_info(path)
    assert info["format"] == version
    model = hyperpeft.load_adapter(create_fixture_backbone(info["metadata"]), path)
    inputs = torch.arange(2 * 3 * 24 * 24.0).sin().view(2, 3, 24, 24)
    torch.testing.assert_close(model(inputs), torch.tensor(info["metadata"]["logits"]))

    other = create_fixture_backbone(info["metadata"])
    other.patch_embed.proj.weight.data *= 1.02
    assert_load_refused(path, r"patch_embed\.proj\.weight differs", other)
    hyperpeft.load_adapter(create_fixture_backbone(info["metadata"]).bfloat16(), path)


def test_stored_projections_are_reproduced():
    """They decide between float16 and bfloat16 backbones, so their definition is part of the format."""
    path = FIXTURE_DIRECTORY / "format-2/vit-hyper.safetensors"
    description = read_description(path)
    for key, [(_, digests, statistics)] in description["fingerprint"]["tensors"].items():
        tensor = create_fixture_backbone(description["metadata"]).get_parameter(key.removeprefix("backbone."))
        fingerprint = compute_fingerprint(tensor)
        assert [fingerprint.digest, *fingerprint.cast_digests] == digests
        assert [fingerprint.norm, *fingerprint.projections] == pytest.approx(
            statistics, abs=1e-5 * statistics[0]
        )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format": 3}, "format 3.*Upgrade"),
        ({"options": {"rank": 10**12}}, "rank must be from 1 to 4096"),
        ({"options": {"rank": 4096, "hyperedges": 4096}}, "has shape"),
        ({"options": {"colour": 1}}, "no option 'colour'"),
        ({"options": {"scale": 10**400}}, "scale must be finite"),
        ({"options": {"temperature": float("nan")}}, "NaN is not finite"),
        ({"metadata": {"loss": float("inf")}}, "Infinity is not finite"),
        ({"options": []}, "'options' is missing or of the wrong type"),
        ({"blocks": [10**9]}, "does not exist"),
        ({"blocks": [0]}, "unexpected tensor adapter.1"),
        ({"placement": "post"}, "lacks the tensor adapter.0.post_attn"),
        ({"num_classes": 10**12}, "head.head.weight has shape"),
        ({"fingerprint": {"tensors": 3}}, "fingerprint is damaged"),
        ({"format": 1, "fingerprint": {"backbone.cls_token": 3}}, "cannot load"),
    ],
)
def test_invalid_description_is_refused(fields, message, path):
    save_trained_adapter(path)
    rewrite_file(path, **fields)
    assert_load_refused(path, message, create_vit(num_classes=9))


def test_number_that_overflows_a_float_is_refused(path):
    save_trained_adapter(path)
    text = json.dumps(read_description(path)).replace('"temperature": 0.1', '"temperature": 1e999')
    save_file(read_tensors(path), path, {"hyperpeft": text})
    assert_load_refused(path, "1e999 is not finite")


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e300])
@pytest.mark.parametrize(
    "key",
    ["adapter.1.parallel_mlp.up.bias", "head.head.weight", "backbone.norm.weight", "outer.1.running_var"],
)
def test_non_finite_or_overflowing_value_in_any_tensor_is_refused(key, value, path):
    def create_model():
        return nn.Sequential(create_vit(), nn.BatchNorm1d(5))

    model = hyperpeft.inject(create_model())
    model[0].norm.requires_grad_(True)
    hyperpeft.save_adapter(model, path)
    tensors = read_tensors(path)
    tensors[key] = tensors[key].double()
    tensors[key].view(-1)[2] = value
    rewrite_file(path, tensors)
    assert_load_refused(path, f"{key} holds (NaN or infinite values|values that overflow)", create_model())


def test_value_that_overflows_a_float16_backbone_is_refused(path):
    model = hyperpeft.inject(create_vit())
    model.norm.weight.data[0] = 1e5
    hyperpeft.save_adapter(model, path)
    assert_load_refused(path, "overflow the model's dtype torch.float16", create_vit().half())


def test_foreign_and_incomplete_files_are_refused(path):
    assert_load_refused(path, "no such file")
    assert_load_refused(path.parent, "it is a directory")
    torch.save(create_vit().state_dict(), path)
    assert_load_refused(path, "not a safetensors file")
    save_file(create_vit().state_dict(), path)
    assert_load_refused(path, "not a hyperpeft adapter file")
    save_trained_adapter(path)
    tensors = read_tensors(path)
    rewrite_file(path, tensors | {"head.head.bias": tensors["head.head.bias"].long()})
    assert_load_refused(path, "head.head.bias has dtype torch.int64")
    del tensors["adapter.2.parallel_mlp.scale"]
    rewrite_file(path, tensors)
    assert_load_refused(path, "lacks the tensor adapter.2.parallel_mlp.scale")


@given(st.floats(0, 1, exclude_max=True))
def test_truncated_file_is_refused(tmp_path_factory, fraction):
    content = (FIXTURE_DIRECTORY / "format-2/vit-hyper.safetensors").read_bytes()
    path = tmp_path_factory.getbasetemp() / "truncated.safetensors"
    path.write_bytes(content[: int(fraction * len(content))])
    assert_load_refused(path, "truncated")


@pytest.mark.parametrize(
    ("source", "filename", "revision"),
    [
        ("hf-hub:me/pets", "adapter.safetensors", "main"),
        ("hf-hub:me/pets/a/b.safetensors@v2", "a/b.safetensors", "v2"),
    ],
)
def test_file_loads_from_the_hub_cache(source, filename, revision, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--me--pets", "0" * 40
    model = save_trained_adapter(repository / "snapshots" / commit / filename)
    (repository / "refs").mkdir()
    (repository / "refs" / revision).write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(hyperpeft.load_adapter(create_vit(), source)(create_images()), model(create_images()))


def test_interrupted_download_raises_an_os_error(monkeypatch):
    class TransportError(Exception):
        pass

    def fail_download(*args, **kwargs):
        raise TransportError("peer closed connection")

    monkeypatch.setattr(file_format, "hf_hub_download", fail_download)
    assert_load_refused("hf-hub:me/pets", "cannot download hf-hub:me/pets: .*peer closed connection")
