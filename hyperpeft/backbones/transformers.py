"""The vision transformers of Hugging Face transformers."""

import copy
import inspect
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from .._utils.module_tree import iterate_base_modules
from .._utils.torch_internals import get_children, get_hooks
from .branches import define_branch
from .library import BlockSpec, ModelLibrary
from .spec import BlockInfo, BranchSpec, InterceptionPoint, after, before

_QKV = "q_proj k_proj v_proj"


def _define_block(
    attention_norm: str, attention: str, mlp_norm: str, scaled_output: InterceptionPoint | None
) -> tuple[BranchSpec, BranchSpec]:
    return (
        define_branch("attn", attention_norm, attention, scaled_output, _QKV, "o_proj|out_proj"),
        define_branch("mlp", mlp_norm, "mlp", scaled_output, "fc1|up_proj gate_proj", "fc2|down_proj"),
    )


def _define_split_block(self_attention: str) -> tuple[BranchSpec, BranchSpec]:
    """The layout whose MLP is the two modules `intermediate` and `output`."""
    qkv = " ".join(f"{self_attention}.{name}" for name in ("query", "key", "value"))
    mlp_points = after("layernorm_after"), after("output.dense"), after("output.dropout")
    return (
        define_branch("attn", "layernorm_before", "attention", None, qkv, "output.dense"),
        BranchSpec("mlp", "layernorm_after", *mlp_points, ("intermediate.dense",), ("output.dense",)),
    )


_VIT = _define_block("layernorm_before", "attention", "layernorm_after", after("dropout"))
_DINO = _define_block("norm1", "attention", "norm2", before("drop_path"))
_CLIP = _define_block("layer_norm1", "self_attn", "layer_norm2", None)
_SWINV2_ATTN, _SWINV2_MLP = _define_split_block("self")
_DROP_PATH = before("drop_path")

BLOCK_SPECS: dict[str, BlockSpec] = {
    "beit.BeitLayer": _define_block("layernorm_before", "attention", "layernorm_after", _DROP_PATH),
    "clip.CLIPEncoderLayer": _CLIP,
    "deit.DeiTLayer": _VIT,
    "dinov2.Dinov2Layer": _DINO,
    "dinov2_with_registers.Dinov2WithRegistersLayer": _DINO,
    "dinov3_vit.DINOv3ViTLayer": _DINO,
    "dpt.DPTViTLayer": _define_split_block("attention"),
    "siglip.SiglipEncoderLayer": _CLIP,
    # Swin and SwinV2 call `attention` on windows, so these rows intercept the whole image around it.
    "swin.SwinLayer": (
        replace(_VIT[0], output=_DROP_PATH, scaled_output=_DROP_PATH, pads_input=True),
        _VIT[1],
    ),
    "swinv2.Swinv2Layer": (
        replace(
            _SWINV2_ATTN,
            input=before("maybe_pad"),
            output=before("layernorm_before"),
            scaled_output=_DROP_PATH,
            pads_input=True,
        ),
        replace(_SWINV2_MLP, input=before("intermediate"), output=after("output"), scaled_output=_DROP_PATH),
    ),
    "vit.ViTLayer": _VIT,
    "vit_mae.ViTMAELayer": _VIT,
}
# The tokens in front of the registers and the patches, for the families that do not have exactly one.
_CLASS_TOKEN_COUNTS = {"deit": 2, "siglip": 0, "swin": 0, "swinv2": 0}
_FAMILIES = {key.partition(".")[0] for key in BLOCK_SPECS}
_BASE_PREFIX_PATTERN = re.compile(rf"^(({'|'.join(sorted(_FAMILIES))}|vision_model|backbone)(\.|$))+")
_CAPTURING_MODULE = "transformers.utils.output_capturing"
_RECORDING_OPTIONS = ("output_hidden_states", "output_attentions")
_SINGLE_LABEL = "single_label_classification"
_LABEL_ATTRIBUTES = ("id2label", "label2id", "problem_type")  # Of the config. The loss depends on them.


class TransformersLibrary(ModelLibrary):
    """Classifiers, and models without a head. Any other model is treated like a user's module around one."""

    name = "transformers"
    package = "transformers.models"
    block_specs = BLOCK_SPECS
    model_pattern = (
        rf"({'|'.join(sorted(_FAMILIES))})\.(?!\w*(Text|PreTrained))"
        r"\w+(Model(WithProjection)?|Backbone|ForImageClassification(WithTeacher)?)"
    )
    head_names: tuple[str, ...] = ("classifier", "cls_classifier", "distillation_classifier")
    image_methods = ("get_image_features",)
    head_attributes = ("num_labels",)
    # Without `shift_size`, which Swin's forward pass modifies.
    layer_attributes = ("num_heads", "num_attention_heads", "scale", "scaling", "window_size", "base")

    def is_model(self, module: nn.Module) -> bool:
        return any(re.fullmatch(self.model_pattern, key) for key in self.get_classes(module))

    def get_model_name(self, model: Any) -> str:
        name = model.config.name_or_path
        # A local directory does not identify a checkpoint elsewhere, and must not be stored in a file.
        is_repository = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not Path(name).exists()
        return name if is_repository else type(model).__name__

    def get_tower_path(self, model: nn.Module) -> str:
        return "vision_model" if "vision_model" in get_children(model) else ""

    def count_prefix_tokens(self, ancestors: list[Any], index: int) -> int:
        family = (self.find_block_spec_key(ancestors[0]) or "").partition(".")[0]
        config = next(module.config for module in ancestors if hasattr(module, "config"))
        has_registers = family in ("dinov2_with_registers", "dinov3_vit")
        return _CLASS_TOKEN_COUNTS.get(family, 1) + (config.num_register_tokens if has_registers else 0)

    def describe_block(self, backbone: nn.Module, path: str, index: int) -> BlockInfo:
        info = super().describe_block(backbone, path, index)
        mask_argument = self.find_mask_argument(info.module, "attention_mask")
        return replace(info, mask_argument=mask_argument, is_mask_optional=True)

    def find_drop_rate(self, layer: Any) -> float | None:
        return layer.drop_prob if type(layer).__module__.startswith(f"{self.package}.") else None

    def has_idle_hooks(self, layer: Any) -> bool:
        # The first call with output_hidden_states=True adds a permanent hook to each attention layer. It
        # records the attention weights, which scaled_dot_product_attention does not return.
        config = getattr(layer, "config", None)
        return getattr(config, "_attn_implementation", None) == "sdpa" and all(
            getattr(hook, "__module__", None) == _CAPTURING_MODULE for hook in get_hooks(layer)
        )

    def find_checkpointed_layer(self, backbone: nn.Module) -> nn.Module | None:
        modules = iterate_base_modules(backbone.get_submodule(self.get_tower_path(backbone)))
        return next(
            (module for _, module in modules if hasattr(type(module), "gradient_checkpointing")), None
        )

    def uses_reentrant_checkpointing(self, checkpointed_layer: Any) -> bool:
        if not getattr(checkpointed_layer, "gradient_checkpointing", False):
            return False
        options = getattr(checkpointed_layer._gradient_checkpointing_func, "keywords", {})
        return options.get("use_reentrant") is not False

    def get_head_attributes(self, model: Any) -> dict[str, Any]:
        attributes = super().get_head_attributes(model)
        if "num_labels" in attributes:
            attributes |= {name: getattr(model.config, name) for name in _LABEL_ATTRIBUTES}
        return attributes

    def set_head_attributes(self, model: Any, attributes: dict[str, Any]) -> None:
        for name, value in attributes.items():
            vars(model.config if name in _LABEL_ATTRIBUTES else model)[name] = value

    def set_class_count(self, attributes: dict[str, Any], class_count: int) -> None:
        if "num_labels" not in attributes or self.has_decoder:
            return
        attributes["num_labels"] = class_count
        if len(attributes["id2label"]) != class_count:
            labels = {index: f"LABEL_{index}" for index in range(class_count)}
            indices = {label: index for index, label in labels.items()}
            attributes.update(id2label=labels, label2id=indices, problem_type=None)

    def update_config(self, model: nn.Module, class_count: int) -> None:
        attributes = self.get_head_attributes(model)
        self.set_class_count(attributes, class_count)
        self.set_head_attributes(model, attributes)

    def detach_config(self, model: nn.Module) -> None:
        if "num_labels" in vars(model):
            vars(model)["config"] = copy.copy(model.config)

    def prepare_selected_call(
        self, model: Any, attributes: list[dict[str, Any]], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        labels = kwargs.get("labels", args[1] if len(args) > 1 and "num_labels" in vars(model) else None)
        if isinstance(labels, Tensor):
            problem_types = {each.get("problem_type") for each in attributes} - {None}
            class_counts = set(map(self.get_class_count, attributes))
            # Only the cross-entropy ignores the logits of -inf after a row's own class count.
            is_cross_entropy = not labels.is_floating_point() and problem_types <= {_SINGLE_LABEL}
            allows_padding = is_cross_entropy and 1 not in class_counts
            if len(problem_types) > 1 or (len(class_counts) > 1 and not allows_padding):
                raise ValueError(
                    "the selected heads differ in their class counts or problem types, so the model cannot "
                    "compute one loss for them. Omit `labels`, and compute the loss from the logits."
                )
        # A model adds its recording hooks once, and stores that in an attribute. A copy would lose it.
        options = (kwargs.get(name, getattr(model.config, name, None)) for name in _RECORDING_OPTIONS)
        is_recording = any(each is not None and each is not False for each in options)
        if is_recording and _records_outputs(next(iter(self.get_classes(model).values()))):
            sys.modules[_CAPTURING_MODULE].maybe_install_capturing_hooks(model)

    def is_feature_extractor(self, model: nn.Module) -> bool:
        return not any(re.search(r"For[A-Z]", key) for key in self.get_classes(model))

    def normalize_key(self, key: str) -> str:
        return _BASE_PREFIX_PATTERN.sub("", key)

    def get_patch_stride(self, backbone: Any) -> tuple[int, int]:
        if any(key.startswith("vit_mae.") for key in self.get_classes(backbone)):
            raise ValueError("MAE shuffles its patches")
        return super().get_patch_stride(backbone)


def _records_outputs(model_class: type[nn.Module]) -> bool:
    """Whether the forward of `model_class` has the decorator `capture_outputs`."""

    def is_decorator(function: Any) -> bool:
        return function.__globals__["__name__"] == _CAPTURING_MODULE

    return is_decorator(inspect.unwrap(model_class.forward, stop=is_decorator))


class PoolerLibrary(TransformersLibrary):
    """Bare models with a dense `pooler`. A classifier's checkpoint lacks it, so its weights may be random.

    As a head without a classifier, it stays frozen, and an adapter file restores it.
    """

    model_pattern = r"vit\.ViTModel|deit\.DeiTModel|dpt\.DPTModel"
    head_names = ("pooler",)

    def get_classifier(self, head: nn.Module) -> nn.Module:
        return nn.Identity() if self.get_classes(head) else head


class DecoderLibrary(TransformersLibrary):
    """Dense prediction. The decoder is the head, so it trains, and each adapter name has its own."""

    model_pattern = r"(beit|depth_anything|dpt)\.\w+For(DepthEstimation|SemanticSegmentation)"
    head_names = ("head", "neck", "fpn", "decode_head", "auxiliary_head")
    has_decoder = True
