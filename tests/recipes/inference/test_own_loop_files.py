"""Adapter files that `hyperpeft.save_adapter` wrote, without the metadata of `train`."""

import pytest
import timm
import torch
from models import randomize_parameters
from PIL import Image
from safetensors.torch import save_file

import hyperpeft
from hyperpeft import recipes


@pytest.fixture
def save_own_adapter(tmp_path):
    """Returns the model, the adapter file, and the backbone's weights as a keyword of the commands."""

    def save(metadata=None, num_classes=3, **arguments):
        model = timm.create_model("test_vit", num_classes=num_classes, **arguments)
        save_file(model.state_dict(), tmp_path / "weights.safetensors")
        randomize_parameters(hyperpeft.inject(model, "pre", adapter="arc", blocks=[-1]), trainable_only=True)
        hyperpeft.save_adapter(model, tmp_path / "own.safetensors", metadata=metadata)
        return model.eval(), tmp_path / "own.safetensors", {"backbone": str(tmp_path / "weights.safetensors")}

    return save


def compute_outputs(model, paths):
    config = timm.data.resolve_model_data_config(model) | {"input_size": (3, *model.patch_embed.img_size)}
    transform = timm.data.create_transform(**config)
    return model(torch.stack([transform(Image.open(path)) for path in paths])).detach()


@pytest.mark.parametrize("arguments", [{}, {"img_size": (32, 48)}, {"global_pool": "avg"}], ids=str)
def test_commands_use_the_pretrained_preprocessing_and_numbered_classes(
    save_own_adapter, data, tmp_path, arguments
):
    model, adapter, backbone = save_own_adapter({"task": "pets", "fingerprints": 3}, **arguments)
    paths = sorted((data / "images").glob("*/test*.png"))
    logits = compute_outputs(model, paths)
    expected = logits.softmax(1).max(1)
    rows = recipes.predict(adapter, paths, **backbone)
    assert [row["labels"] for row in rows] == [[str(label)] for label in expected.indices.tolist()]
    assert [row["probabilities"][0] for row in rows] == pytest.approx(expected.values.tolist(), abs=1e-4)

    evaluation = recipes.evaluate(adapter, data, **backbone)
    loss = torch.nn.functional.cross_entropy(logits, torch.arange(3).repeat_interleave(3))
    assert (evaluation["loss"], evaluation["overlap"]) == (pytest.approx(loss.item(), rel=1e-4), None)

    exported = recipes.export(adapter, tmp_path / "merged.safetensors", **backbone)
    merged = timm.create_model(**exported["create_model"], checkpoint_path=exported["path"]).eval()
    torch.testing.assert_close(compute_outputs(merged, paths), logits, rtol=1e-4, atol=1e-4)


def test_metadata_may_name_the_classes_and_the_task(save_own_adapter):
    _, adapter, backbone = save_own_adapter({"classes": list("xyz"), "task": "multi-label"})
    predictor = recipes.Predictor(adapter, **backbone)
    assert (predictor.classes, predictor.task) == (list("xyz"), "multi-label")


def test_one_output_is_not_passed_through_a_softmax(save_own_adapter, data):
    model, adapter, backbone = save_own_adapter(num_classes=1)
    path = data / "images/red/val0.png"
    expected = pytest.approx(compute_outputs(model, [path]).item(), abs=1e-4)
    assert recipes.predict(adapter, path, **backbone)[0]["values"] == {"0": expected}


def test_file_without_a_classifier_only_embeds(save_own_adapter, data):
    model, adapter, backbone = save_own_adapter(num_classes=0)
    predictor, path = recipes.Predictor(adapter, **backbone), data / "images/red/val0.png"
    torch.testing.assert_close(predictor.embed(path), compute_outputs(model, [path]), rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match="no classifier"):
        predictor.predict(path)


def test_numbered_classes_need_a_dataset_with_as_many(save_own_adapter, data):
    _, adapter, backbone = save_own_adapter(num_classes=4)
    with pytest.raises(ValueError, match="has 3 classes or targets, and the adapter 4 without names"):
        recipes.evaluate(adapter, data, **backbone)


def test_other_constructor_arguments_are_reported(save_own_adapter):
    _, adapter, backbone = save_own_adapter(act_layer="relu")
    with pytest.raises(ValueError, match=r"timm's default arguments.*load_adapter"):
        recipes.Predictor(adapter, **backbone)


@pytest.mark.parametrize("name", ["MyModel", "local-dir:/models/test_vit", "hf-hub:owner/test_vit"])
def test_file_can_select_only_a_model_of_the_registry(tmp_path, name):
    model = timm.create_model("test_vit")
    model.pretrained_cfg = {"architecture": name}
    hyperpeft.save_adapter(hyperpeft.inject(model, adapter="none"), tmp_path / "own.safetensors")
    with pytest.raises(ValueError, match="not a model name of timm"):
        recipes.Predictor(tmp_path / "own.safetensors")
