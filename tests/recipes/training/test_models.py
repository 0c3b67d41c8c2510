import pytest
import torch
from variants import VARIANTS

from hyperpeft.recipes import Settings
from hyperpeft.recipes.training import models


@pytest.mark.parametrize("variant", ["swin", "deit-distilled", "crossvit"])
def test_default_recipe_starts_with_zero_logits(variant, monkeypatch):
    monkeypatch.setattr(models, "create_backbone", lambda *arguments: VARIANTS[variant].build())
    images = VARIANTS[variant].create_images()
    settings = Settings(img_size=images.shape[-1]).resolve_defaults("vtab")
    model = models.build_model(settings, 5, torch.device("cpu"))
    assert not model(images).any()
