"""A timm model inside another module: only the backbone is frozen, and the other layers are saved."""

import pytest
import timm
import torch
from models import (
    compute_relative_error,
    create_images,
    create_random_model,
    create_swin,
    create_vit,
    randomize_parameters,
)
from safetensors.torch import load_file
from stacks.common import (
    copy_state_dict,
    find_changed_keys,
    inject_random_adapter,
    parametrize_kind,
    run_training_steps,
)
from torch import nn
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops import FeaturePyramidNetwork

import hyperpeft

SIZE_KWARGS = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 2, "num_heads": 2}


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = create_vit(features_only=True, out_indices=(0, 1))
        self.head = nn.Sequential(nn.Conv2d(48, 6, 1, bias=False), nn.BatchNorm2d(6), nn.Conv2d(6, 3, 1))

    def forward(self, x):
        return self.head(torch.cat(self.encoder(x), 1))


class PyramidBackbone(nn.Module):
    out_channels = 32

    def __init__(self):
        super().__init__()
        self.body = create_swin(features_only=True, out_indices=(0, 1))
        self.neck = FeaturePyramidNetwork(self.body.feature_info.channels(), self.out_channels)

    def forward(self, x):
        return self.neck({str(i): level.permute(0, 3, 1, 2) for i, level in enumerate(self.body(x))})


def create_segmenter():
    return Segmenter(), "encoder", lambda model: model(create_images())


def create_detector():
    def compute_outputs(model):
        if not model.training:
            return model.head(list(model.backbone(create_images()).values()))["cls_logits"]
        target = {"boxes": torch.tensor([[2.0, 4.0, 28.0, 30.0]]), "labels": torch.tensor([1])}
        return sum(model(list(create_images()), [target, target]).values())

    anchors = AnchorGenerator(((4,), (8,)), ((1.0,),) * 2)
    model = FCOS(PyramidBackbone(), 2, 32, 32, anchor_generator=anchors, head=FCOSHead(32, 1, 2, num_convs=1))
    return model, "backbone.body", compute_outputs


def create_timm_wrapper():
    transformers = pytest.importorskip("transformers")
    config = transformers.TimmWrapperConfig(architecture="vit_tiny_patch16_224", model_args=SIZE_KWARGS)
    trunk = transformers.TimmWrapperModel(config)
    randomize_parameters(trunk.timm_model)
    model = nn.ModuleDict({"trunk": trunk, "classifier": nn.Linear(24, 3)})
    return model, "trunk", lambda model: model.classifier(model.trunk(create_images()).last_hidden_state)


def create_clip():
    open_clip = pytest.importorskip("open_clip")

    def compute_outputs(model):
        token_ids = torch.arange(8).view(2, 4)
        image_features = model.encode_image(create_images(), normalize=True)
        text_features = model.encode_text(token_ids, normalize=True)
        return model.logit_scale.exp() * image_features @ text_features.T

    vision_config = {
        "timm_model_name": "vit_tiny_patch16_224",
        "timm_model_kwargs": SIZE_KWARGS,
        "image_size": 32,
    }
    text_config = {"context_length": 4, "vocab_size": 8, "width": 8, "heads": 2, "layers": 1}
    model = open_clip.CustomTextCLIP(6, vision_config, text_config)
    randomize_parameters(model.visual.trunk)
    return model, "visual.trunk", compute_outputs


@pytest.fixture(params=[create_segmenter, create_detector, create_timm_wrapper, create_clip])
def create_model(request):
    """A function that returns a model, its backbone's path, and a function that computes its outputs.

    Every call gives the same backbone weights, and different weights in the other layers.
    """

    def create_model():
        torch.manual_seed(0)
        model, backbone_path, compute_outputs = request.param()
        for name, parameter in model.named_parameters():
            if not name.startswith(f"{backbone_path}."):
                parameter.data += 0.01 * torch.randn(parameter.shape, generator=generator)
        return model.eval(), backbone_path, compute_outputs

    generator = torch.Generator().manual_seed(1)
    return create_model


def run_training_step(model, compute_outputs):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad])
    compute_outputs(model.train()).sin().sum().backward()
    optimizer.step()
    return model.eval()


@parametrize_kind
def test_only_backbone_is_frozen_and_outer_layers_are_saved(create_model, kind, tmp_path):
    model, backbone_path, compute_outputs = create_model()
    initial_state, expected = copy_state_dict(model), compute_outputs(model)
    backbone_keys = {key for key in initial_state if key.startswith(f"{backbone_path}.")}
    outer_parameter_count = sum(p.numel() for key, p in model.named_parameters() if key not in backbone_keys)
    assert hyperpeft.inject(model, adapter=kind, rank=4) is model
    torch.testing.assert_close(compute_outputs(model), expected)
    assert hyperpeft.summary(model).other_parameters == outer_parameter_count > 0

    # Layers before a zero-initialized one receive a gradient only from the second step on.
    before = copy_state_dict(run_training_step(model, compute_outputs))
    run_training_step(model, compute_outputs)
    assert find_changed_keys(before, model) == before.keys() - backbone_keys
    assert all(torch.equal(before[key], initial_state[key]) for key in backbone_keys)

    hyperpeft.save_adapter(model, adapter_path := tmp_path / "adapter.safetensors")
    outer_keys = {key for key in load_file(adapter_path) if not key.startswith(("adapter.", "shared."))}
    assert outer_keys == {f"outer.{key}" for key in initial_state.keys() - backbone_keys}
    loaded = hyperpeft.load_adapter(create_model()[0], adapter_path)
    assert torch.equal(compute_outputs(loaded), compute_outputs(model))
    if kind == "arc":
        expected, base_model = compute_outputs(model), create_model()[0]
        nn.Module.load_state_dict(base_model, hyperpeft.merge_arc(model).state_dict())
        assert compute_relative_error(compute_outputs(base_model), expected) < 1e-4


def test_saving_outer_model_includes_adapter_injected_into_backbone(create_model, tmp_path):
    model, backbone_path, compute_outputs = create_model()
    inject_random_adapter(model.get_submodule(backbone_path), "hyper")
    run_training_step(model, compute_outputs)
    hyperpeft.save_adapter(model, adapter_path := tmp_path / "adapter.safetensors")
    loaded = hyperpeft.load_adapter(create_model()[0], adapter_path)
    assert torch.equal(compute_outputs(loaded), compute_outputs(model))


def test_frozen_text_encoder_is_neither_trained_nor_saved(tmp_path):
    model, _, compute_outputs = create_clip()
    model.text.requires_grad_(False)
    before = copy_state_dict(hyperpeft.inject(model))
    changed_keys = find_changed_keys(before, run_training_step(model, compute_outputs))
    assert changed_keys
    assert not [key for key in changed_keys if key.startswith("text.")]
    hyperpeft.save_adapter(model, adapter_path := tmp_path / "adapter.safetensors")
    assert not [key for key in load_file(adapter_path) if key.startswith("outer.text.")]
    base_model = hyperpeft.remove(model)
    randomize_parameters(base_model.text)
    with pytest.raises(ValueError, match=r"outer\.text\..* differs"):
        hyperpeft.load_adapter(base_model, adapter_path)


def test_file_of_outer_model_is_rejected_by_backbone_alone(tmp_path):
    hyperpeft.save_adapter(hyperpeft.inject(Segmenter()), adapter_path := tmp_path / "adapter.safetensors")
    with pytest.raises(ValueError, match=r"unexpected tensor outer\.head"):
        hyperpeft.load_adapter(Segmenter().encoder, adapter_path)


@pytest.mark.parametrize("timing", ["before inject", "after inject"])
def test_sync_batch_norm_statistics_are_frozen(timing, tmp_path):
    def create_model():
        return create_random_model("xcit_nano_12_p8_224", img_size=32, depth=1)

    convert = timm.layers.convert_sync_batchnorm
    if timing == "before inject":
        model = inject_random_adapter(convert(create_model()), "hyper")
    else:
        model = convert(inject_random_adapter(create_model(), "hyper"))
    hyperpeft.save_adapter(run_training_steps(model), adapter_path := tmp_path / "adapter.safetensors")
    assert not any("running_mean" in key for key in load_file(adapter_path))
    loaded = hyperpeft.load_adapter(create_model(), adapter_path)
    torch.testing.assert_close(loaded(create_images()), model(create_images()))


def test_saving_only_backbone_of_adapted_outer_model_is_rejected(tmp_path):
    model = hyperpeft.inject(Segmenter())
    with pytest.raises(ValueError, match="omit your layers"):
        hyperpeft.save_adapter(model.encoder, tmp_path / "adapter.safetensors")
