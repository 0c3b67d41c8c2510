"""The ViT, Swin and SwinV2 of torchvision."""

from typing import Any

from torch import nn

from .._utils.torch_internals import get_children
from .branches import define_branch, make_post_norm
from .library import BlockSpec, ModelLibrary
from .spec import after, before

_SWIN = (
    define_branch("attn", "norm1", "attn", before("stochastic_depth"), "qkv", "proj", pads_input=True),
    define_branch("mlp", "norm2", "mlp", before("stochastic_depth"), "0", "3"),
)
BLOCK_SPECS: dict[str, BlockSpec] = {
    "swin_transformer.SwinTransformerBlock": _SWIN,
    "swin_transformer.SwinTransformerBlockV2": tuple(map(make_post_norm, _SWIN)),
    "vision_transformer.EncoderBlock": (
        define_branch("attn", "ln_1", "self_attention", after("dropout"), "in_proj", "out_proj"),
        define_branch("mlp", "ln_2", "mlp", None, "0", "3"),
    ),
}


class TorchvisionLibrary(ModelLibrary):
    name = "torchvision"
    package = "torchvision.models"
    block_specs = BLOCK_SPECS
    model_keys = ("swin_transformer.SwinTransformer", "vision_transformer.VisionTransformer")
    head_names = ("head", "heads")

    def count_prefix_tokens(self, ancestors: list[Any], index: int) -> int:
        return int(self.find_block_spec_key(ancestors[0]) == "vision_transformer.EncoderBlock")

    def find_drop_rate(self, layer: Any) -> float | None:
        is_stochastic_depth = type(layer).__module__ == "torchvision.ops.stochastic_depth"
        return layer.p if is_stochastic_depth and layer.mode == "row" else None

    def get_classifier(self, head: nn.Module) -> nn.Module:
        classifier = get_children(head).get("head") if isinstance(head, nn.Sequential) else None
        return head if classifier is None else classifier
