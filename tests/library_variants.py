"""One small model for each block variant and model type of transformers, torchvision and open_clip.

This module does not import hyperpeft, so that a process without it can build the models.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from models import create_images, randomize_parameters

FLAT = {
    "image_size": 32,
    "patch_size": 8,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
VIT = FLAT | {"intermediate_size": 48}
TEXT = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
TEXT |= {"num_attention_heads": 2, "bos_token_id": 0, "eos_token_id": 3, "pad_token_id": 1}
DUAL = {"vision_config": VIT, "text_config": TEXT}
SWIN = {"image_size": 40, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4}
DECODER = {"neck_hidden_sizes": [8, 8], "reassemble_factors": [2, 1], "fusion_hidden_size": 8}
DINOV2_BACKBONE = FLAT | {"model_type": "dinov2", "out_indices": [1, 2], "reshape_hidden_states": False}
TOKEN_IDS = torch.arange(8).view(2, 4)


class LibraryVariant(NamedTuple):
    create_model: Callable
    grid_sizes: tuple = (4,)
    image_size: int = 32

    def build(self, **kwargs):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = self.create_model(**kwargs)
            torch.manual_seed(0)
            return randomize_parameters(model).eval()

    def create_images(self, batch=2):
        return create_images(batch, self.image_size)


def create_transformers_model(class_name, config, **kwargs):
    import transformers

    model_class = getattr(transformers, class_name)
    return model_class(model_class.config_class.from_dict({"num_labels": 5} | config | kwargs))


def define_transformers_variant(class_name, config, **kwargs):
    sizes = ((10, 5), 40) if class_name.startswith("Swin") else ()  # No multiples of the window size.
    return LibraryVariant(partial(create_transformers_model, class_name, config | kwargs), *sizes)


def create_torchvision_vit(num_classes=5, **kwargs):
    from torchvision.models import VisionTransformer

    return VisionTransformer(32, 8, 2, 2, 32, 48, num_classes=num_classes, **kwargs)


def create_torchvision_swin(version, num_classes=5):
    from torchvision.models import swin_transformer

    block = getattr(swin_transformer, f"SwinTransformerBlock{version}")
    return swin_transformer.SwinTransformer(
        [4, 4], 8, [2, 2], [2, 2], [4, 4], num_classes=num_classes, block=block
    )


def create_open_clip(**kwargs):
    import open_clip

    vision_config = {"image_size": 32, "patch_size": 8, "width": 32, "head_width": 16, "layers": 2}
    text_config = {"context_length": 4, "vocab_size": 8, "width": 8, "heads": 2, "layers": 1}
    return open_clip.CLIP(6, vision_config | kwargs, text_config)


def create_open_clip_tower():
    return create_open_clip(ls_init_value=1.0, scale_attn=True, scale_fc=True).visual


def compute_outputs(model, x):
    """The main output of a model of any library for the images `x`, with one row for each image."""
    name = type(model).__name__
    if name == "CLIP":
        return model.encode_image(x) @ model.encode_text(TOKEN_IDS).T
    if not hasattr(model, "config"):
        return model(x)
    if name in ("CLIPModel", "SiglipModel"):
        return model(input_ids=TOKEN_IDS, pixel_values=x).logits_per_image
    # MAE shuffles its patches by the order of `noise`.
    kwargs = {"noise": torch.arange(16.0).sin().expand(len(x), -1)} if "MAE" in name else {}
    outputs = model(pixel_values=x, **kwargs)
    if "feature_maps" in outputs:
        return torch.cat([feature_map.flatten(1) for feature_map in outputs.feature_maps], 1)
    return next(outputs[key] for key in ("logits", "predicted_depth", "last_hidden_state") if key in outputs)


define = define_transformers_variant
LIBRARY_VARIANTS = {
    "hf-vit": define("ViTForImageClassification", VIT),
    "hf-vit-bare": define("ViTModel", VIT, qkv_bias=False),
    "hf-deit": define("DeiTForImageClassificationWithTeacher", VIT),
    "hf-beit": define("BeitForImageClassification", VIT, use_shared_relative_position_bias=True),
    "hf-mae": define("ViTMAEModel", VIT, mask_ratio=0.75)._replace(grid_sizes=(2,)),
    "hf-dinov2": define("Dinov2ForImageClassification", FLAT, drop_path_rate=0.2),
    "hf-dinov2-registers": define(
        "Dinov2WithRegistersBackbone", FLAT, use_swiglu_ffn=True, reshape_hidden_states=False
    ),
    "hf-dinov3": define("DINOv3ViTModel", VIT, num_register_tokens=4),
    "hf-dinov3-gated": define("DINOv3ViTBackbone", VIT, num_register_tokens=2, use_gated_mlp=True),
    "hf-clip": define("CLIPModel", DUAL, projection_dim=6),
    "hf-siglip": define("SiglipForImageClassification", DUAL),
    "hf-swin": define("SwinForImageClassification", SWIN),
    "hf-swinv2": define("Swinv2ForImageClassification", SWIN),
    "hf-dpt": define("DPTForDepthEstimation", VIT | DECODER, backbone_out_indices=[0, 1]),
    "hf-depth-anything": define(
        "DepthAnythingForDepthEstimation",
        DECODER,
        backbone_config=DINOV2_BACKBONE,
        patch_size=8,
        reassemble_hidden_size=32,
        depth_estimation_type="metric",
    ),
    "torchvision-vit": LibraryVariant(create_torchvision_vit),
    "torchvision-swin": LibraryVariant(partial(create_torchvision_swin, ""), (10, 5), 40),
    "torchvision-swinv2": LibraryVariant(partial(create_torchvision_swin, "V2"), (10, 5), 40),
    "open-clip": LibraryVariant(create_open_clip),
    "open-clip-custom-tower": LibraryVariant(create_open_clip_tower),
}
