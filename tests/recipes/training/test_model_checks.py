import pytest
import torch
from backbone_sources import save_backbone
from recipes.helpers import train_until_interrupted
from variants import VARIANTS

from hyperpeft import recipes
from hyperpeft.recipes import Settings
from hyperpeft.recipes.commands import train as train_command
from hyperpeft.recipes.training.model_checks import (
    transform_classifier,
    validate_image_coverage,
    validate_regression_head,
)


@pytest.mark.parametrize(
    ("name", "size", "advice"),
    [
        ("vit", (35, 35), "such as 40"),
        ("beit", (32, 33), "such as 32x40"),
        ("pit-distilled", (35, 35), "patch size"),
    ],
)
def test_size_whose_last_pixels_are_ignored_is_rejected(name, size, advice):
    model = VARIANTS[name]._replace(kwargs=VARIANTS[name].kwargs | {"img_size": size}).build()
    with pytest.raises(ValueError, match=rf"{advice}\.$"):
        validate_image_coverage(model, Settings(img_size=size), (3, *size))


@pytest.mark.parametrize("name", ["pvt", "davit-padded"])
def test_any_size_is_accepted_if_the_stem_pads(name):
    model, images = VARIANTS[name].build(), torch.randn(1, 3, 67, 67, requires_grad=True)
    validate_image_coverage(model, Settings(img_size=67), (3, 67, 67))
    model(images).square().sum().backward()
    assert images.grad[0, :, -1].any()


def test_size_is_rejected_for_a_new_run_but_not_for_a_stored_one(data, tiny, tmp_path, monkeypatch):
    save_backbone(tmp_path / "backbone")
    settings = tiny | {"model": f"local-dir:{tmp_path / 'backbone'}", "checkpoint": None, "img_size": 35}
    with pytest.raises(ValueError, match="Change --img-size"):
        recipes.train(data, tmp_path, **settings)
    with monkeypatch.context() as patch:
        patch.setattr(train_command, "validate_image_coverage", lambda *arguments: None)
        train_until_interrupted(data, tmp_path, **settings)
    result = recipes.train(data, tmp_path, **settings)
    assert recipes.evaluate(tmp_path, data)["loss"] == pytest.approx(result["test_loss"], rel=1e-4)


@pytest.mark.parametrize("name", ["vit", "deit-distilled", "swin", "crossvit"])
def test_transformed_classifier_gives_the_units_of_the_targets(name):
    model, images = VARIANTS[name].build(), VARIANTS[name].create_images()
    outputs = model(images)
    validate_regression_head(model, Settings(), images.shape[1:])
    scale, shift = torch.rand(2, outputs.shape[1]) * 100
    transform_classifier(model, scale, shift)
    torch.testing.assert_close(model(images), scale * outputs + shift, rtol=1e-4, atol=1e-4)


def test_head_that_is_not_linear_is_rejected_for_regression():
    with pytest.raises(ValueError, match="ends in a linear layer"):
        validate_regression_head(VARIANTS["volo"].build(), Settings(), (3, 32, 32))
