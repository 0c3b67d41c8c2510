"""One small model for each block variant in timm."""

import dataclasses
import re
from typing import NamedTuple

import timm
import torch
from models import create_images, create_random_model, randomize_parameters


class Variant(NamedTuple):
    name: str
    kwargs: dict
    grid_sizes: tuple = (4,)  # The side length of the patch grid in each stage.
    image_size: int = 32
    class_path: str | None = (
        None  # A class in timm.models, used if the entry point accepts no size arguments.
    )

    def build(self):
        if self.class_path is None:
            return create_random_model(self.name, **self.kwargs)
        module_name, class_name = self.class_path.split(".")
        module = getattr(timm.models, module_name)
        kwargs = dict(self.kwargs)
        if "cfg" in kwargs:
            config_name = re.sub(r"_\d+$", "", self.name)  # Without the image size.
            kwargs["cfg"] = dataclasses.replace(module.model_cfgs[config_name], **kwargs["cfg"])
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = getattr(module, class_name)(num_classes=5, **kwargs)
            return randomize_parameters(model).eval()

    def create_images(self, batch=2):
        return create_images(batch, self.image_size)


FLAT = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
FLAT_WITHOUT_IMAGE_SIZE = {key: value for key, value in FLAT.items() if key != "img_size"}
SWIN = {"embed_dim": 8, "depths": (2, 2), "num_heads": (2, 2), "window_size": 4}
PYRAMID = {"embed_dims": (8, 16, 24, 32), "num_heads": (2, 2, 2, 2)}
MAXVIT = {"embed_dim": (32, 64), "depths": (1, 1), "block_type": ("M", "M"), "stem_width": 8}
MVIT = {"depths": (1, 2), "embed_dim": (8, 16), "num_heads": (1, 2), "stride_kv": None}
GEMMA = FLAT_WITHOUT_IMAGE_SIZE | {
    "head_dim": 16,
    "num_kv_heads": 2,
    "intermediate_size": 48,
    "pooling_kernel_size": 2,
}


def define_flat_variant(name, **kwargs):
    return Variant(name, FLAT | kwargs)


def define_padded_swin(name):
    """A variant whose patch grids are not multiples of the window size."""
    return Variant(name, SWIN | {"img_size": 40}, (10, 5), 40)


VARIANTS = {
    "vit": define_flat_variant("vit_tiny_patch16_224"),
    "vit-no-qkv-bias": define_flat_variant("vit_tiny_patch16_224", qkv_bias=False, qk_norm=True),
    "deit-distilled": define_flat_variant("deit_tiny_distilled_patch16_224"),
    "deit3": define_flat_variant("deit3_small_patch16_224"),
    "dinov2-registers": define_flat_variant("vit_small_patch14_reg4_dinov2"),
    "dinov2-swiglu": define_flat_variant("vit_giant_patch14_dinov2", mlp_ratio=4),
    "clip": define_flat_variant("vit_base_patch16_clip_224"),
    "siglip": define_flat_variant("vit_base_patch16_siglip_224"),
    "aimv2": define_flat_variant("aimv2_large_patch14_224"),
    "differential": define_flat_variant("vit_dwee_patch16_reg1_gap_256"),
    "res-post": define_flat_variant("vit_base_patch16_rpn_224"),
    "parallel-scaling": define_flat_variant("vit_pwee_patch16_reg1_gap_256"),
    "parallel-scaling-rms": define_flat_variant("vit_base_patch16_xp_224"),
    "parallel-differential": define_flat_variant("vit_dpwee_patch16_reg1_gap_256"),
    "parallel-things": define_flat_variant("vit_small_patch16_18x2_224"),
    "hybrid-resnet": Variant("vit_tiny_r_s16_p8_224", FLAT | {"patch_size": 2}),
    "hybrid-batchnorm": Variant("vit_base_mci_224", {"img_size": 64, "depth": 1}, image_size=64),
    "vitamin": Variant("vitamin_small_224", {"img_size": 32, "depth": 1}, (2,)),
    "naflex": Variant("naflexvit_base_patch16_gap", FLAT_WITHOUT_IMAGE_SIZE),
    "naflex-rope": Variant("naflexvit_base_patch16_gap", FLAT_WITHOUT_IMAGE_SIZE | {"rope_type": "axial"}),
    "beit": define_flat_variant("beit_base_patch16_224"),
    "eva": define_flat_variant("eva_giant_patch14_224"),
    "eva02": define_flat_variant("eva02_tiny_patch14_224"),
    "eva02-split-qkv": define_flat_variant("eva02_base_patch14_224"),
    "eva02-post-norm": define_flat_variant("eva02_enormous_patch14_clip_224"),
    "dinov3": define_flat_variant("vit_small_patch16_dinov3"),
    "dinov3-qkv-bias": define_flat_variant("vit_small_plus_patch16_dinov3_qkvb"),
    "perception-encoder": define_flat_variant("vit_pe_core_base_patch16_224"),
    "sapiens2": define_flat_variant("vit_base_patch16_sapiens2", num_kv_heads=(1, 2)),
    "relpos": define_flat_variant("vit_relpos_small_patch16_224"),
    "relpos-post-norm": define_flat_variant("vit_relpos_small_patch16_rpn_224"),
    "qwen3": Variant("qwen3_vit_88m", FLAT_WITHOUT_IMAGE_SIZE),
    "deepseek": Variant("deepseek_vit_412m", FLAT_WITHOUT_IMAGE_SIZE),
    "swin": Variant("swin_tiny_patch4_window7_224", SWIN | {"img_size": 32}, (8, 4)),
    "swin-padded": define_padded_swin("swin_tiny_patch4_window7_224"),
    "swinv2-padded": define_padded_swin("swinv2_tiny_window8_256"),
    "swinv2-cr-padded": define_padded_swin("swinv2_cr_tiny_ns_224"),
    "sam-padded": define_flat_variant("samvit_base_patch16_224", window_size=3, global_attn_indexes=[1]),
    "pit-distilled": Variant(
        "pit_ti_distilled_224", {"img_size": 56, "base_dims": [4] * 3, "depth": [1] * 3}, (6, 3, 2), 56
    ),
    "crossvit": Variant(
        "crossvit_tiny_240",
        {"img_size": 48, "img_scale": (1, 1), "embed_dim": [12, 24], "depth": [[1, 1, 0]] * 2},
        (4, 3),
        48,
    ),
    "cait": define_flat_variant("cait_xxs24_224"),
    "xcit": define_flat_variant("xcit_nano_12_p8_224"),
    "convit": define_flat_variant("convit_tiny", embed_dim=8, num_heads=4, local_up_to_layer=1),
    "pvt": Variant("pvt_v2_b0", PYRAMID | {"depths": (1,) * 4}, (16, 8, 4, 2), 64),
    "pvt-linear": Variant("pvt_v2_b2_li", PYRAMID | {"depths": (1,) * 4}, (16, 8, 4, 2), 64),
    "twins-padded": Variant("twins_svt_small", PYRAMID | {"depths": (2,) * 4}, (16, 8, 4, 2), 64),
    "nest": Variant(
        "nest_tiny",
        {"img_size": 32, "num_levels": 2, "embed_dims": (8, 16), "num_heads": (2, 2), "depths": (1, 1)},
        (8, 4),
        class_path="nest.Nest",
    ),
    "gcvit": Variant(
        "gcvit_xxtiny",
        {
            "img_size": 64,
            "embed_dim": 16,
            "depths": (2,) * 4,
            "num_heads": (2,) * 4,
            "window_ratio": (32, 32, 16, 32),
        },
        (16, 8, 4, 2),
        64,
        "gcvit.GlobalContextVit",
    ),
    "maxvit": Variant("maxvit_tiny_tf_224", {"img_size": 64, "cfg": MAXVIT}, (16, 8), 64, "maxxvit.MaxxVit"),
    "maxvit-parallel": Variant(
        "maxvit_tiny_pm_256",
        {"img_size": 64, "cfg": MAXVIT | {"block_type": ("PM", "PM"), "embed_dim": (64, 64)}},
        (16, 8),
        64,
        "maxxvit.MaxxVit",
    ),
    "volo": Variant(
        "volo_d1_224",
        {"img_size": 32, "layers": (1, 1, 1, 1), "embed_dims": (8, 16, 16, 16), "num_heads": (2,) * 4},
        (4, 2),
        class_path="volo.VOLO",
    ),
    "davit-padded": Variant("davit_tiny", PYRAMID | {"depths": (1,) * 4}, (16, 8, 4, 2), 64),
    "hiera": Variant(
        "hiera_tiny_224", {"img_size": (64, 64), "embed_dim": 8, "stages": (1, 2, 1, 1)}, (16, 8, 4, 2), 64
    ),
    "sam2-padded": Variant(
        "sam2_hiera_tiny",
        {"embed_dim": 8, "stages": (1, 2, 2, 1), "global_att_blocks": (2,)},
        (16, 8, 4, 2),
        64,
    ),
    "mvit": Variant("mvitv2_tiny", {"img_size": 32, "cfg": MVIT}, (8, 4), class_path="mvitv2.MultiScaleVit"),
    "mvit-class-token": Variant(
        "mvitv2_large_cls",
        {"img_size": 32, "cfg": MVIT | {"expand_attn": False}},
        (8, 4),
        class_path="mvitv2.MultiScaleVit",
    ),
    "tinyvit-padded": Variant(
        "tiny_vit_5m_224", PYRAMID | {"depths": (1,) * 4, "window_sizes": (3, 3, 4, 3)}, (8, 4, 2), 64
    ),
    "tnt": Variant("tnt_s_patch16_224", {"img_size": 32, "embed_dim": 24, "inner_dim": 8, "depth": 2}, (2,)),
    "gemma4": Variant("gemma4_vit_570m", GEMMA),
    "gemma4-clipped": Variant("gemma4_vit_167m", GEMMA),
}
