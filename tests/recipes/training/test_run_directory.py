import io
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from recipes.helpers import (
    read_files,
    train_until_interrupted,
    write_16_bit_png,
)

from hyperpeft import recipes
from hyperpeft.recipes.training.run_directory import match_stored_run, read_stored_run
from hyperpeft.recipes.training.trainer import Trainer


@pytest.fixture(scope="module")
def checkpoint_bytes(data, tiny, tmp_path_factory):
    directory = tmp_path_factory.mktemp("interrupted")
    train_until_interrupted(data, directory, **tiny)
    return (directory / "resume.pt").read_bytes()


def load_checkpoint_fixture(version, data, tmp_path, settings):
    stored = torch.load(Path(__file__).parents[2] / f"files/run-format-{version}/resume.pt")
    # The images and the backbone are generated, and their bytes may vary with library versions.
    stored["fingerprints"] = recipes.train(data, tmp_path / "other", **settings)["fingerprints"]
    return stored


def test_previous_run_is_replaced_only_with_overwrite(dataset, tiny, tmp_path):
    root, directory = dataset(), tmp_path / "run"
    first = recipes.train(root, directory, **tiny)
    before = read_files(directory)
    assert recipes.train(root, directory, **tiny) == first
    with pytest.raises(FileExistsError, match=r"lr was 0\.02, now 0\.03.*--overwrite"):
        recipes.train(root, directory, **tiny, lr=0.03)
    (root / "images/red/train0.png").write_bytes((root / "images/red/train1.png").read_bytes())
    with pytest.raises(FileExistsError, match="data or weights changed"):
        recipes.train(root, directory, **tiny)
    train_until_interrupted(root, directory, **tiny, lr=0.03, overwrite=True)
    assert before.items() <= read_files(directory).items()
    assert recipes.train(root, directory, **tiny, lr=0.03, overwrite=True)["settings"]["lr"] == 0.03


@pytest.mark.parametrize("name", ["adapter.safetensors", "result.json", "resume.pt"])
def test_unrecognized_file_is_not_replaced(data, tiny, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(FileExistsError, match=name):
        recipes.train(data, tmp_path, **tiny)
    assert (tmp_path / name).read_text() == "mine"


def test_concurrent_runs_cannot_share_a_directory(data, tiny, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(FileExistsError, match="another run is writing"):
        recipes.train(data, tmp_path, **tiny)


@pytest.mark.parametrize(
    ("version", "changes"),
    [(1, {"rank": 2}), (2, {"adapter": "arc"}), (2, {"adapter": "arc", "head_lr": 3e-2, "consistency": 0})],
)
def test_checkpoint_of_each_format_resumes_with_the_same_command(
    data, tiny, tmp_path, monkeypatch, version, changes
):
    settings = tiny | {"blocks": [0], "sites": "mlp"} | changes
    stored = load_checkpoint_fixture(version, data, tmp_path, settings)
    torch.save(stored, tmp_path / "resume.pt")
    for conflict in ({"lr": 0.123}, {"noise": 0.5}, {"consistency": 0.03}, {"adapter": "token"}):
        with pytest.raises(FileExistsError, match="holds another run"):
            recipes.train(data, tmp_path, **settings | conflict)

    def epoch(trainer, number, epoch=Trainer.train_epoch):
        loaded = trainer.state_dict()
        torch.testing.assert_close(loaded["tensors"], stored["trainer"]["tensors"], rtol=0, atol=0)
        saved = stored["trainer"]["adamw" if version == 1 else "optimizer"]
        torch.testing.assert_close(loaded["optimizer"]["state"], saved["state"])
        assert trainer.scheduler.base_values == [group["initial_lr"] for group in saved["param_groups"]]
        assert trainer.consistency is None
        return epoch(trainer, number)

    monkeypatch.setattr(Trainer, "train_epoch", epoch)
    first, second = recipes.train(data, tmp_path, **settings)["curves"]
    assert (first, second["epoch"]) == (stored["curves"][0], 2)


def test_format_3_checkpoint_restores_the_previous_outputs(data, tiny, tmp_path, monkeypatch):
    settings = tiny | {"blocks": [0], "sites": "mlp", "rank": 2}
    stored = load_checkpoint_fixture(3, data, tmp_path, settings)
    torch.save(stored, tmp_path / "resume.pt")

    def train_epoch(trainer, number, original=Trainer.train_epoch):
        loaded, expected = trainer.state_dict(), stored["trainer"]
        for key in ("tensors", "consistency"):
            torch.testing.assert_close(loaded[key], expected[key], rtol=0, atol=0, equal_nan=True)
        torch.testing.assert_close(loaded["optimizer"]["state"], expected["optimizer"]["state"])
        return original(trainer, number)

    monkeypatch.setattr(Trainer, "train_epoch", train_epoch)
    first, second = recipes.train(data, tmp_path, **settings)["curves"]
    assert (first, second["epoch"]) == (stored["curves"][0], 2)


def test_earlier_checkpoint_keeps_its_default_batch_size(data, tiny, tmp_path):
    settings = tiny | {"blocks": [0], "sites": "mlp", "adapter": "arc", "batch_size": None}
    stored = load_checkpoint_fixture(2, data, tmp_path, settings)
    stored["settings"]["batch_size"] = 32
    torch.save(stored, tmp_path / "resume.pt")
    result = recipes.train(data, tmp_path, **settings)
    assert (result["settings"]["batch_size"], result["curves"][0]) == (32, stored["curves"][0])


def test_flipped_byte_in_a_tensor_is_detected(checkpoint_bytes, data, tiny, tmp_path):
    tensor = torch.load(io.BytesIO(checkpoint_bytes))["trainer"]["tensors"][1]
    damaged = bytearray(checkpoint_bytes)
    damaged[checkpoint_bytes.index(tensor.numpy().tobytes())] ^= 1
    (tmp_path / "resume.pt").write_bytes(damaged)
    with pytest.raises(FileExistsError, match=r"resume\.pt.*checksum.*--overwrite"):
        recipes.train(data, tmp_path, **tiny)
    assert (tmp_path / "resume.pt").read_bytes() == damaged


@given(draw=st.data())
def test_flipped_bit_is_detected_or_harmless(checkpoint_bytes, tmp_path_factory, draw):
    directory, damaged = tmp_path_factory.mktemp("damaged"), bytearray(checkpoint_bytes)
    damaged[-draw.draw(st.integers(1, len(damaged)))] ^= 1 << draw.draw(st.integers(0, 7))
    (directory / "resume.pt").write_bytes(damaged)
    expected = torch.load(io.BytesIO(checkpoint_bytes))
    if loaded := match_stored_run(
        directory, read_stored_run(directory, overwrite=True), expected, overwrite=True
    ):
        assert loaded["curves"] == expected["curves"]
        torch.testing.assert_close(
            loaded["trainer"]["tensors"], expected["trainer"]["tensors"], rtol=0, atol=0
        )


STRUCTURAL_FAULTS = {
    "no trainer": lambda stored: stored.pop("trainer"),
    "no settings": lambda stored: stored.update(settings=None),
    "newer format": lambda stored: stored.update(format=99),
    "no curves": lambda stored: stored["curves"].clear(),
    "repeated epoch": lambda stored: stored["curves"].extend(stored["curves"]),
    "missing tensor": lambda stored: stored["trainer"]["tensors"].pop(),
    "broadcastable tensor": lambda stored: stored["trainer"]["tensors"][1].resize_(1),
    "non-finite tensor": lambda stored: stored["trainer"]["tensors"][1].fill_(torch.nan),
    "no previous outputs": lambda stored: stored["trainer"]["consistency"].clear(),
    "no optimizer state": lambda stored: stored["trainer"]["optimizer"]["state"].clear(),
    "no parameter groups": lambda stored: stored["trainer"]["optimizer"].pop("param_groups"),
}


@pytest.mark.parametrize("fault", STRUCTURAL_FAULTS)
def test_checkpoint_with_a_wrong_structure_does_not_resume(
    checkpoint_bytes, data, tiny, tmp_path, capsys, fault
):
    stored = torch.load(io.BytesIO(checkpoint_bytes))
    STRUCTURAL_FAULTS[fault](stored)
    torch.save(stored, tmp_path / "resume.pt")
    with pytest.raises(FileExistsError, match=r"cannot resume from .*resume\.pt"):
        recipes.train(data, tmp_path, **tiny)
    recipes.train(data, tmp_path, **tiny, overwrite=True)
    assert "from epoch 1" in capsys.readouterr().err


def test_failed_checkpoint_write_names_the_file_and_keeps_the_previous_one(
    checkpoint_bytes, data, tiny, tmp_path
):
    resource = pytest.importorskip("resource")
    (tmp_path / "resume.pt").write_bytes(checkpoint_bytes)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(checkpoint_bytes) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write .*resume\.pt"):
            recipes.train(data, tmp_path, **tiny)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / "resume.pt").read_bytes() == checkpoint_bytes


def test_checkpoint_without_an_intensity_range_keeps_the_full_range(dataset, tiny, tmp_path):
    root, directory = dataset(), tmp_path / "run"
    for path in root.rglob("*.png"):
        write_16_bit_png(path, np.asarray(Image.open(path)).astype(np.uint16) * 16)
    train_until_interrupted(root, directory, **tiny)
    stored = torch.load(directory / "resume.pt")
    del stored["intensity_range"], stored["overlap"]  # As 0.4.0 wrote it.
    torch.save(stored, directory / "resume.pt")
    result = recipes.train(root, directory, **tiny)
    assert "intensity_range" not in result["preprocessing"]
    assert recipes.evaluate(directory, root)["loss"] == pytest.approx(result["test_loss"], rel=1e-4)
