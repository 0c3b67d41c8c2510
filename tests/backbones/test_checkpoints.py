"""Merged and unmerged models on each library's own path for saving and loading."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from library_variants import LIBRARY_VARIANTS, compute_outputs
from models import create_images, randomize_trainable_parameters
from safetensors.torch import load_file
from stacks.common import copy_state_dict, inject_random_adapter
from torch import nn

import hyperpeft

LOADING_SCRIPT = """
import sys
from pathlib import Path

sys.modules["hyperpeft"] = None  # Importing it now raises.
import pytest, torch, transformers
from library_variants import LIBRARY_VARIANTS, compute_outputs

directory = Path(sys.argv[1])
for name, variant in LIBRARY_VARIANTS.items():
    model, saved = variant.build(), torch.load(directory / f"{name}.pt")
    if hasattr(model, "from_pretrained"):
        model, report = type(model).from_pretrained(directory / name, output_loading_info=True)
        assert not any(report.values()), (name, report)
    else:
        model.load_state_dict(saved["state_dict"], strict=True)
    outputs = compute_outputs(model, variant.create_images())
    torch.testing.assert_close(outputs, saved["outputs"], rtol=1e-3, atol=1e-3, msg=name)
with pytest.raises(ValueError, match="unmerged hyperpeft adapters"):
    transformers.AutoModel.from_pretrained(directory / "unmerged")
print("loaded", len(LIBRARY_VARIANTS))
"""


def create_timm_wrapper():
    size_kwargs = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 1, "num_heads": 2}
    config = transformers.TimmWrapperConfig(
        architecture="vit_tiny_patch16_224", model_args=size_kwargs, num_labels=5
    )
    torch.manual_seed(0)
    return transformers.TimmWrapperForImageClassification(config).eval()


def test_merged_models_load_in_a_process_without_hyperpeft(tmp_path):
    for index, (name, variant) in enumerate(LIBRARY_VARIANTS.items()):
        model = inject_random_adapter(variant.build(), "arc", placement=("pre", "post")[index % 2])
        if name == "hf-dinov2":
            model.classifier = nn.Linear(64, 3)
            model.save_pretrained(tmp_path / "unmerged")
            model.save_pretrained(tmp_path / name)  # The merged model must replace this checkpoint.
        outputs = compute_outputs(model, variant.create_images()).detach()
        hyperpeft.merge_arc(model)
        torch.save({"outputs": outputs, "state_dict": model.state_dict()}, tmp_path / f"{name}.pt")
        if hasattr(model, "save_pretrained"):
            model.save_pretrained(tmp_path / name)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-c", LOADING_SCRIPT, tmp_path]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert f"loaded {len(LIBRARY_VARIANTS)}" in process.stdout, process.stderr


@pytest.mark.parametrize(
    ("create_model", "path"),
    [
        (create_timm_wrapper, ""),
        (create_timm_wrapper, "timm_model"),
        (LIBRARY_VARIANTS["hf-vit"].build, ""),
        (LIBRARY_VARIANTS["hf-clip"].build, "vision_model"),
    ],
)
def test_from_pretrained_rejects_unmerged_adapters_and_they_can_be_restored(create_model, path, tmp_path):
    model, restored = create_model(), create_model()
    inject_random_adapter(model.get_submodule(path), "hyper")
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="unmerged hyperpeft adapters"):
        type(model).from_pretrained(tmp_path)
    hyperpeft.inject(restored.get_submodule(path), rank=4)
    restored.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert torch.equal(compute_outputs(restored, create_images()), compute_outputs(model, create_images()))


def test_merged_timm_wrapper_with_a_resized_classifier_loads_with_from_pretrained(tmp_path):
    model = inject_random_adapter(create_timm_wrapper(), "arc")
    model.timm_model.reset_classifier(3)
    expected = model(create_images()).logits
    hyperpeft.merge_arc(model).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(create_images()).logits, expected, rtol=1e-4, atol=1e-4)


def test_unmerged_model_is_not_uploaded(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.modeling_utils.hf_api", lambda: pytest.fail("the Hub client was created")
    )
    model = hyperpeft.inject(LIBRARY_VARIANTS["hf-vit"].build())
    with pytest.raises(ValueError, match="push_to_hub=True with unmerged adapters"):
        model.save_pretrained(tmp_path / "model", push_to_hub=True)
    assert not list(tmp_path.iterdir())


def test_linear_probe_loads_with_from_pretrained(tmp_path):
    model = randomize_trainable_parameters(
        hyperpeft.inject(LIBRARY_VARIANTS["hf-vit"].build(), adapter="none")
    )
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(create_images()).logits, model(create_images()).logits)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_trainer_resumes_a_model_whose_checkpoint_format_renames_keys(tmp_path):
    samples = [{"pixel_values": image, "labels": index} for index, image in enumerate(create_images(4))]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, learning_rate=0.01, use_cpu=True, report_to="none", disable_tqdm=True
    )
    model, resumed = (hyperpeft.inject(LIBRARY_VARIANTS["hf-vit"].build(), adapter="arc") for _ in range(2))
    initial_state = copy_state_dict(model)
    transformers.Trainer(model, arguments, train_dataset=samples).train()
    transformers.Trainer(resumed, arguments, train_dataset=samples).train(resume_from_checkpoint=True)
    key = "vit.layers.0.adapters.default.pre_attn.coefficients"
    assert not torch.equal(model.state_dict()[key], initial_state[key])
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_importing_hyperpeft_imports_no_optional_library():
    script = (
        "import sys, hyperpeft; assert not {'torchvision', 'transformers', 'open_clip'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
