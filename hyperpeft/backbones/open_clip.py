"""The native vision tower of open_clip, alone or with its text tower. A timm tower belongs to timm."""

from typing import Any

from torch import nn

from .._utils.torch_internals import get_children
from .branches import define_branch
from .library import BlockSpec, ModelLibrary
from .spec import after, before

_ATTN = define_branch("attn", "ln_1", "attn", after("ls_1"), "in_proj", "out_proj")
_MLP = define_branch("mlp", "ln_2", "mlp", after("ls_2"), "c_fc", "c_proj")
BLOCK_SPECS: dict[str, BlockSpec] = {
    "transformer.CustomResidualAttentionBlock": (_ATTN, _MLP),
    "transformer.ResidualAttentionBlock": (
        define_branch("attn", "ln_1", "attn", after("ls_1"), "in_proj", "out_proj", output=before("ls_1")),
        _MLP,
    ),
}


class OpenClipLibrary(ModelLibrary):
    name = package = "open_clip"
    block_specs = BLOCK_SPECS
    image_methods = ("encode_image", "get_logits")
    model_keys = (
        *("transformer.VisionTransformer", "model.CLIP", "model.CustomTextCLIP"),
        *("coca_model.CoCa", "mammut_model.MaMMUT"),
    )

    def get_tower_path(self, model: nn.Module) -> str:
        return "visual" if "visual" in get_children(model) else ""

    def count_prefix_tokens(self, ancestors: list[Any], index: int) -> int:
        return 1
