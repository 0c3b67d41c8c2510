"""The block table: for each timm block class, its residual branches and their adjacent layers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..branches import make_post_norm
from ..library import BlockSpec
from ..spec import BranchSpec, after, before


def define_attention(
    norm: str = "norm1", layer: str = "attn", drop_path: str = "drop_path1", **overrides: Any
) -> BranchSpec:
    input_layers, output_layers = ("attn.qkv", "attn.gate"), ("attn.proj",)
    spec = BranchSpec("attn", norm, after(norm), after(layer), before(drop_path), input_layers, output_layers)
    return replace(spec, **overrides)


def define_mlp(norm: str = "norm2", drop_path: str = "drop_path2", **overrides: Any) -> BranchSpec:
    input_layers, output_layers = ("mlp.fc1|mlp.fc1_g|mlp.w0", "mlp.fc1_x|mlp.w1"), ("mlp.fc2|mlp.w2",)
    spec = BranchSpec("mlp", norm, after(norm), after("mlp"), before(drop_path), input_layers, output_layers)
    return replace(spec, **overrides)


def get_vit_branches(block: Any) -> tuple[BranchSpec, ...]:
    is_vitamin = hasattr(block.mlp, "w0")  # ViTamin's MLP begins with a norm of its own.
    return ATTN, define_mlp("mlp.norm") if is_vitamin else MLP


def get_parallel_things_branches(block: Any) -> tuple[BranchSpec, ...]:
    attention_branches = [_nest_branch(ATTN, f"attns.{index}") for index in range(len(block.attns))]
    mlp_branches = [_nest_branch(MLP, f"ffns.{index}") for index in range(len(block.ffns))]
    return *attention_branches, *mlp_branches


def _nest_branch(branch: BranchSpec, prefix: str) -> BranchSpec:
    """`branch` inside the nn.Sequential at `prefix`, which has its own norm and drop_path."""

    def add_prefix(paths: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(f"{prefix}.{path}".replace("|", f"|{prefix}.") for path in paths)

    return BranchSpec(
        branch.site,
        f"{prefix}.norm",
        input=after(f"{prefix}.norm"),
        output=after(f"{prefix}.{branch.site}"),
        scaled_output=before(f"{prefix}.drop_path"),
        input_layers=add_prefix(branch.input_layers),
        output_layers=add_prefix(branch.output_layers),
    )


ATTN, MLP = define_attention(), define_mlp()
STANDARD = ATTN, MLP
SHARED_DROP_PATH = define_attention(drop_path="drop_path"), define_mlp(drop_path="drop_path")
SPLIT_QKV = define_attention(input_layers=("attn.qkv|attn.q_proj", "attn.k_proj", "attn.v_proj", "attn.gate"))
SUBSAMPLED = define_attention(input_layers=("attn.qkv|attn.q", "attn.sr|attn.kv"))
INLINE_WINDOWS = define_attention(output=before("ls1|drop_path1"), pads_input=True)
FUSED_BRANCHES = define_attention(
    "in_norm",
    drop_path="drop_path",
    site="attn+mlp",
    output=before("ls"),
    input_layers=("in_proj",),
    output_layers=("out_proj|attn_out_proj", "mlp_out_proj"),
)

# Keyed by the class's path under timm.models, so that no entry needs an import.
BLOCK_SPECS: dict[str, BlockSpec] = {
    "beit.Block": STANDARD,
    "cait.LayerScaleBlock": SHARED_DROP_PATH,
    "convit.Block": (
        define_attention(drop_path="drop_path", input_layers=("attn.qkv|attn.qk", "attn.v")),
        SHARED_DROP_PATH[1],
    ),
    "davit.ChannelBlock": STANDARD,
    "davit.SpatialBlock": (INLINE_WINDOWS, MLP),
    "deepseek_vit.DeepseekVitBlock": (SPLIT_QKV, MLP),
    "eva.EvaBlock": (SPLIT_QKV, MLP),
    "eva.EvaBlockPostNorm": (make_post_norm(SPLIT_QKV), make_post_norm(MLP)),
    "gcvit.GlobalContextVitBlock": (define_attention(layer="_window_attn"), MLP),
    "gemma4_vit.Gemma4Block": (
        define_attention(
            drop_path="drop_path",
            input_layers=("attn.q_proj.linear", "attn.k_proj.linear", "attn.v_proj.linear"),
            output_layers=("attn.o_proj.linear",),
        ),
        define_mlp(
            "norm3",
            "drop_path",
            input_layers=("mlp.gate_proj.linear", "mlp.up_proj.linear"),
            output_layers=("mlp.down_proj.linear",),
        ),
    ),
    "hiera.HieraBlock": (
        define_attention(
            output=before("ls1"),
            input_layers=("attn.qkv", "proj"),
            changes_shape=lambda block: block.do_expand,
        ),
        MLP,
    ),
    "hieradet_sam2.MultiScaleBlock": (
        replace(
            INLINE_WINDOWS,
            input_layers=("attn.qkv", "proj"),
            changes_shape=lambda block: block.dim != block.dim_out,
        ),
        MLP,
    ),
    "maxxvit.ParallelPartitionAttention": (
        define_attention(
            layer="_partition_attn", input_layers=("attn_block.qkv", "attn_grid.qkv"), output_layers=()
        ),
        MLP,
    ),
    "maxxvit.PartitionAttentionCl": (define_attention(layer="_partition_attn"), MLP),
    "mvitv2.MultiScaleBlock": (
        define_attention(
            output=before("drop_path1"),
            input_layers=("attn.qkv", "shortcut_proj_attn"),
            changes_shape=lambda block: bool(block.shortcut_pool_attn or block.shortcut_proj_attn),
        ),
        define_mlp(
            input_layers=("mlp.fc1", "shortcut_proj_mlp"),
            changes_shape=lambda block: bool(block.shortcut_proj_mlp),
        ),
    ),
    "nest.TransformerLayer": STANDARD,
    "pvt_v2.Block": (SUBSAMPLED, MLP),
    "swin_transformer.SwinTransformerBlock": (define_attention(layer="_attn", pads_input=True), MLP),
    "swin_transformer_v2.SwinTransformerV2Block": (
        make_post_norm(define_attention(layer="_attn", pads_input=True)),
        make_post_norm(MLP),
    ),
    "swin_transformer_v2_cr.SwinTransformerV2CrBlock": (
        make_post_norm(define_attention(layer="_shifted_window_attn", pads_input=True)),
        make_post_norm(MLP),
    ),
    "tiny_vit.TinyVitBlock": (
        define_attention(
            "attn.norm", input=after("attn.norm", is_windowed=True), output=before("drop_path1")
        ),
        define_mlp("mlp.norm"),
    ),
    "tnt.Block": (
        define_attention(
            "norm_out",
            "attn_out",
            "drop_path",
            input_layers=("attn_out.qk", "attn_out.v"),
            output_layers=("attn_out.proj",),
        ),
        define_mlp("norm_mlp", "drop_path"),
    ),
    "twins.Block": (replace(SUBSAMPLED, pads_input=True), MLP),
    "vision_transformer.Block": get_vit_branches,
    "vision_transformer.DiffParallelScalingBlock": (FUSED_BRANCHES,),
    "vision_transformer.ParallelScalingBlock": (FUSED_BRANCHES,),
    "vision_transformer.ParallelThingsBlock": get_parallel_things_branches,
    "vision_transformer.ResPostBlock": (make_post_norm(ATTN), make_post_norm(MLP)),
    "vision_transformer_relpos.RelPosBlock": STANDARD,
    "vision_transformer_relpos.ResPostRelPosBlock": (make_post_norm(ATTN), make_post_norm(MLP)),
    "vision_transformer_sam.Block": (
        replace(
            ATTN,
            output=after("attn", is_windowed=True),
            scaled_output=before("drop_path1", is_windowed=True),
            pads_input=True,
        ),
        MLP,
    ),
    "volo.Outlooker": (define_attention(input_layers=("attn.v", "attn.attn")), MLP),
    "volo.Transformer": STANDARD,
    "xcit.XCABlock": STANDARD,
}

# Blocks that update only the class token. They are not adapted, and `summary` lists them.
CLASS_TOKEN_BLOCKS = {
    "cait.LayerScaleBlockClassAttn",
    "crossvit.CrossAttentionBlock",
    "volo.ClassBlock",
    "xcit.ClassAttentionBlock",
}

# The number of prefix tokens in a block, by the class of an ancestor that has no valid `num_prefix_tokens`.
# None: the ancestor runs ViT blocks on parts of an image, so they cannot be adapted.
PREFIX_TOKEN_COUNTS: dict[str, Callable[[Any, int], int | None]] = {
    "cait.Cait": lambda model, index: 0,
    "convit.ConVit": lambda model, index: int(
        index >= model.local_up_to_layer and model.cls_token is not None
    ),
    "crossvit.CrossVit": lambda model, index: 1,
    "mobilevit.MobileVitBlock": lambda model, index: None,
    "mvitv2.MultiScaleBlock": lambda block, index: int(block.has_cls_token),
    "pit.PoolingVisionTransformer": lambda model, index: model.cls_token.shape[1],
    "xcit.Xcit": lambda model, index: 0,
}

# Models whose `attn_mask` marks padding tokens. In other models it is an arbitrary mask from the user.
PADDING_MASK_MODELS = ("gemma4_vit.Gemma4VitEncoder", "naflexvit.NaFlexVit")
