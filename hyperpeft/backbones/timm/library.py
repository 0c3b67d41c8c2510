"""The `ModelLibrary` of timm."""

import re
from dataclasses import replace
from typing import Any

from timm.layers import DropPath, to_2tuple, use_reentrant_ckpt
from torch import nn

from ..._utils.module_tree import get_nested_attribute, iterate_base_modules
from ..._utils.patching import get_original_class
from ..library import ModelLibrary, find_size_attribute, get_ancestors
from ..spec import AttentionLayers, BlockInfo, BranchSpec, ClassTokenAttention, ClassTokenShortcut
from .blocks import BLOCK_SPECS, CLASS_TOKEN_BLOCKS, PADDING_MASK_MODELS, PREFIX_TOKEN_COUNTS
from .class_token import VisionTransformerShortcut, has_vit_forward

_FINAL_NORM_PATTERN = re.compile(r"backbone(\.(model|body))?(\.encoder)?\.\w*norm(\.\d+)?")
_WINDOW_ATTRIBUTES = ("window_size", "shift_size")
# A family is a module of timm.models. These are allowlists, since a family with another token order, such as
# Hiera or NesT, would give a plausible but permuted map.
_SINGLE_STAGE_FAMILIES = {
    *("beit", "deit", "eva", "naflexvit", "vision_transformer", "vision_transformer_relpos"),
}
_ROW_MAJOR_FAMILIES = _SINGLE_STAGE_FAMILIES | {
    *("swin_transformer", "swin_transformer_v2", "swin_transformer_v2_cr", "vision_transformer_sam"),
}
# Attention classes that compute one softmax and multiply it by the values. Differential attention does not.
_SOFTMAX_ATTENTION_CLASSES = {"Attention", "AttentionRope", "EvaAttention", "RelPosAttention"}


def is_ema_wrapper(module: nn.Module) -> bool:
    return type(module).__module__ == "timm.utils.model_ema"


class TimmLibrary(ModelLibrary):
    name = "timm"
    package = "timm.models"
    block_specs = BLOCK_SPECS
    head_names = ("head", "head_dist", "aux_head")
    head_attributes = ("num_classes", "global_pool")
    layer_attributes = (
        "num_heads",
        "scale",
        "no_embed_class",
        "temperature",
        "rotate_half",
        *_WINDOW_ATTRIBUTES,
    )
    size_dependent_attributes = _WINDOW_ATTRIBUTES
    position_table_pattern = "pos_embed|position_|rel_pos|attention_biases|attn_mask|rope"

    def is_model(self, module: nn.Module) -> bool:
        return bool(self.get_classes(module))

    def get_model_name(self, model: nn.Module) -> str:
        config = getattr(model, "pretrained_cfg", None) or {}
        return ".".join(filter(None, (config.get("architecture"), config.get("tag")))) or type(model).__name__

    def get_branches(self, block: nn.Module) -> tuple[BranchSpec, ...]:
        branches = super().get_branches(block)
        return tuple(branch for branch in branches if get_nested_attribute(block, branch.norm) is not None)

    def count_prefix_tokens(self, ancestors: list[Any], index: int) -> int:
        for module in ancestors:
            for key in filter(PREFIX_TOKEN_COUNTS.__contains__, self.get_classes(module)):
                if (count := PREFIX_TOKEN_COUNTS[key](module, index)) is None:
                    raise ValueError(
                        "its blocks never receive a whole image. "
                        "docs/backbones.md lists the supported families."
                    )
                return count
            if isinstance(count := getattr(module, "num_prefix_tokens", None), int):
                return count
        return 0

    def describe_block(self, backbone: nn.Module, path: str, index: int) -> BlockInfo:
        info, ancestors = super().describe_block(backbone, path, index), get_ancestors(backbone, path)
        block = info.module
        if any(key in PADDING_MASK_MODELS for module in ancestors for key in self.get_classes(module)):
            info = replace(info, mask_argument=self.find_mask_argument(block, "attn_mask"))
        # BEiT and EVA store no key bias. It adds a constant to each row of scores, which the softmax
        # cancels, unless the keys are normalized or rotated first.
        key_bias_is_redundant = (
            get_nested_attribute(block, "attn.q_bias") is not None
            and isinstance(get_nested_attribute(block, "attn.k_norm"), nn.Identity | None)
            and all(getattr(module, "rope", None) is None for module in ancestors)
        )
        return replace(info, key_bias_is_redundant=key_bias_is_redundant)

    def find_class_token_blocks(self, backbone: nn.Module) -> list[str]:
        modules = iterate_base_modules(backbone)
        return [path for path, module in modules if self.get_classes(module).keys() & CLASS_TOKEN_BLOCKS]

    def is_plain_layer(self, module: nn.Module) -> bool:
        is_timm_forward = get_original_class(module).forward.__module__.startswith("timm.")
        return is_timm_forward and not getattr(module, "use_clipped", False)  # Gemma clamps activations.

    def find_drop_rate(self, layer: Any) -> float | None:
        return layer.drop_prob if type(layer) is DropPath and layer.scale_by_keep else None

    def uses_reentrant_checkpointing(self, checkpointed_layer: nn.Module | None) -> bool:
        return use_reentrant_ckpt()

    def get_classifier(self, head: nn.Module) -> nn.Module:
        return getattr(head, "fc", head) if type(head).__module__.startswith("timm.") else head

    def get_global_pool(self, attributes: dict[str, Any]) -> str | None:
        global_pool = attributes.get("global_pool")
        return global_pool if isinstance(global_pool, str) else None

    def reset_classifier(self, model: Any, class_count: int, global_pool: str | None) -> None:
        if hasattr(model, "reset_classifier"):
            model.reset_classifier(class_count, *(() if global_pool is None else (global_pool,)))

    def is_headless_by_default(self, model: nn.Module) -> bool:
        checkpoint_class_count = (getattr(model, "pretrained_cfg", None) or {}).get("num_classes")
        # create_model records the arguments that the user passed.
        return checkpoint_class_count == 0 and "num_classes" not in getattr(model, "_model_args", {})

    def is_feature_extractor(self, model: nn.Module) -> bool:
        return any(key.startswith("_features") for key in self.get_classes(model))

    def normalize_key(self, key: str) -> str:
        # An extractor holds the model as `model` or `body`, or renames `layers.0` to `layers_0`.
        return re.sub(r"^(model|body)(\.|(?=:)|$)", "", key).replace("_", ".")

    def is_final_norm(self, path: str) -> bool:
        return _FINAL_NORM_PATTERN.fullmatch(path) is not None

    def get_layer_attributes(self, module: nn.Module) -> dict[str, tuple[float, ...]]:
        attributes = super().get_layer_attributes(module)
        if hasattr(module, "rope"):
            attributes["rope"] = (float(module.rope is not None),)
        return attributes

    def get_input_size(self, model: nn.Module) -> list[int] | None:
        return find_size_attribute(model, "img_size")

    def get_patch_stride(self, backbone: nn.Module) -> tuple[int, int]:
        model, family = self._find_model_family(backbone)
        if family not in _ROW_MAJOR_FAMILIES:
            raise ValueError(f"the tokens of a {family} model are not known to be in row-major order")
        for module in model.modules():
            if isinstance(module, nn.Conv2d):
                return to_2tuple(module.stride)
            if hasattr(module, "patch_size"):
                return to_2tuple(module.patch_size)
        raise ValueError(f"this {family} model has no patch embedding")

    def find_class_token_attention(self, backbone: nn.Module) -> ClassTokenAttention:
        model, family = self._find_model_family(backbone)
        if family not in _SINGLE_STAGE_FAMILIES or not getattr(model, "num_prefix_tokens", 0):
            raise ValueError(f"this {family} model has no class token that passes through all its blocks")
        if model.global_pool != "token":
            raise ValueError(f"its head reads global_pool={model.global_pool!r}, not the class token")
        if not model.num_classes:
            raise ValueError("it has no classifier, and so no class score")
        attentions = [getattr(block, "attn", None) for block in model.blocks]
        layers = []
        for attention in attentions:
            if attention is None or type(attention).__name__ not in _SOFTMAX_ATTENTION_CLASSES:
                raise ValueError("its blocks have no single, plain softmax attention")
            # EVA-02 has a norm before `proj`. It is not additive over patches, so its input is used.
            layers.append(AttentionLayers(attention.attn_drop, getattr(attention, "norm", attention.proj)))
        flags = ("fused_attn", "grad_checkpointing")
        return ClassTokenAttention(layers, model.num_prefix_tokens, model.num_classes, flags)

    def create_class_token_shortcut(self, backbone: nn.Module) -> ClassTokenShortcut | None:
        return VisionTransformerShortcut() if has_vit_forward(backbone) else None

    def _find_model_family(self, backbone: nn.Module) -> tuple[Any, str]:
        """The outermost module that belongs to a family, skipping feature extractors, and that family."""
        for module in backbone.modules():
            for key in self.get_classes(module):
                if not key.startswith("_"):
                    return module, key.partition(".")[0]
        raise ValueError(f"{type(backbone).__name__} holds no timm model")
