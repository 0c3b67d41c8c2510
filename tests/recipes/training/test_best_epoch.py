import shutil

import pytest
from recipes.helpers import train_until_interrupted

from hyperpeft import recipes
from hyperpeft.recipes import Settings
from hyperpeft.recipes.training.best_epoch import select_epoch
from hyperpeft.recipes.training.trainer import Trainer


@pytest.mark.parametrize(
    ("settings", "expected_epoch"),
    [({}, 4), ({"keep_best": True}, 2), ({"keep_best": True, "balance": True}, 3)],
)
def test_selection_follows_the_metric_and_then_the_loss(settings, expected_epoch):
    keys = ("epoch", "val_accuracy", "val_balanced_accuracy", "val_loss")
    points = [(1, 90, 50, 0.5), (2, 90, 50, 0.4), (3, 80, 70, 0.6), (4, 70, 60, 0.1)]
    curves = [dict(zip(keys, point, strict=True)) for point in points]
    assert select_epoch(curves, Settings(**settings))["epoch"] == expected_epoch


def test_best_epoch_is_saved_and_survives_an_interruption(data, tiny, tmp_path, outcome, monkeypatch):
    def train_and_degrade(trainer, epoch, train_epoch=Trainer.train_epoch):
        point = train_epoch(trainer, epoch)
        if epoch > 2:
            trainer.model.head.weight.data.copy_(trainer.model.head.weight.roll(1, 0))
        return point

    monkeypatch.setattr(Trainer, "train_epoch", train_and_degrade)
    settings = tiny | {"epochs": 4, "keep_best": True}
    result = recipes.train(data, tmp_path / "run", **settings)
    best, last = result["curves"][1], result["curves"][-1]
    assert (result["saved_epoch"], result["val_loss"]) == (2, best["val_loss"])
    assert last["val_accuracy"] < result["val_accuracy"] == result["test_accuracy"]
    assert recipes.evaluate(tmp_path / "run", data, split="val")["loss"] == pytest.approx(
        best["val_loss"], rel=1e-4
    )
    train_until_interrupted(data, tmp_path / "resumed", interrupted_epoch=4, **settings)
    recipes.train(data, tmp_path / "resumed", **settings)
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "run")


def test_validation_images_are_held_out_of_training_if_there_are_none(dataset, tiny, tmp_path):
    root = dataset("splits")
    shutil.rmtree(root / "val")
    result = recipes.train(root, tmp_path / "run", **tiny, keep_best=True)
    assert result["images"] == {"train": 15, "val": 3, "test": 9}
