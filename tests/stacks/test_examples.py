"""The examples run unmodified on tiny random models, and their adapter files load into a base model."""

import sys

import pytest
import timm
import torch
from models import create_images
from PIL import Image
from stacks import example_support
from stacks.example_support import (
    SIZE_KWARGS,
    assert_adapters_trained,
    assert_learned_classes,
    create_tiny_model,
    run_example,
    write_class_directories,
)

import hyperpeft

ADAPTER_PATH = "adapter.safetensors"


@pytest.fixture(autouse=True)
def isolate_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(timm, "create_model", create_tiny_model)


@pytest.fixture
def data_directory(tmp_path):
    return write_class_directories(tmp_path / "data")


def test_plain_loop_example_trains_adapter(data_directory):
    run_example("plain_loop.py", data_directory)
    assert_learned_classes(ADAPTER_PATH, data_directory)


@pytest.mark.filterwarnings("ignore:.*(many workers|logging interval|tensorboard)")
def test_lightning_trains_and_restores_its_own_checkpoint(data_directory):
    pytest.importorskip("lightning")
    script_globals = run_example("lightning_module.py", data_directory)
    assert_learned_classes(ADAPTER_PATH, data_directory)
    checkpoint = script_globals["trainer"].checkpoint_callback.best_model_path
    restored = script_globals["Classifier"].load_from_checkpoint(checkpoint)
    x = create_images(size=224)
    assert torch.equal(restored.cpu().eval().model(x), script_globals["module"].cpu().eval().model(x))


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_transformers_trainer_trains_and_resumes_from_its_own_checkpoint(data_directory):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    base_model = create_tiny_model(num_classes=2)
    config = transformers.TimmWrapperConfig(
        architecture="vit_base_patch16_224",
        model_args=SIZE_KWARGS,
        num_labels=2,
        pretrained_cfg=base_model.pretrained_cfg,
    )
    pretrained = transformers.TimmWrapperForImageClassification(config)
    pretrained.timm_model.load_state_dict(base_model.state_dict())
    pretrained.save_pretrained("pretrained")
    script_globals = run_example("hf_trainer.py", data_directory, "pretrained")
    assert_learned_classes(ADAPTER_PATH, data_directory)
    trainer = transformers.Trainer(
        hyperpeft.inject(pretrained),
        script_globals["arguments"],
        script_globals["collate"],
        train_dataset=script_globals["data"],
    )
    trainer.train(resume_from_checkpoint=True)  # No steps remain, so this only loads the checkpoint.
    torch.testing.assert_close(pretrained.state_dict(), script_globals["model"].state_dict(), rtol=0, atol=0)


def test_distributed_example_trains_with_fsdp(data_directory, torchrun):
    """test_distributed.py runs the example's other branch, DDP."""
    assert "epoch 10" in torchrun(example_support.__file__, "distributed.py", data_directory, "--fsdp")
    assert_learned_classes(ADAPTER_PATH, data_directory)


def test_dense_prediction_example_learns_masks(tmp_path):
    for subdirectory in ("images", "masks"):
        (tmp_path / subdirectory).mkdir()
    for index, box in enumerate([(0, 0, 20, 30), (0, 15, 40, 30)]):
        image, mask = Image.new("RGB", (40, 30), "blue"), Image.new("L", (40, 30))
        image.paste("red", box)
        mask.paste(1, box)
        mask.putpixel((0, 0), 255)
        image.save(tmp_path / "images" / f"{index}.jpg")
        mask.save(tmp_path / "masks" / f"{index}.png")
    script_globals = run_example("dense_prediction.py", tmp_path, 2)
    assert_adapters_trained(ADAPTER_PATH)
    x, masks = torch.utils.data.default_collate([script_globals["data"][0], script_globals["data"][1]])
    logits = hyperpeft.load_adapter(script_globals["Segmenter"](2), ADAPTER_PATH).eval()(x)
    assert torch.equal(logits, script_globals["model"].cpu().eval()(x))
    assert (logits.argmax(1) == masks).float().mean() > 0.9
