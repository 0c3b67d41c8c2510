"""The `ClassTokenShortcut` protocol for timm's VisionTransformer."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from timm import layers
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from ..._utils.module_tree import InjectedModule, has_call_overrides
from ..._utils.patching import get_original_class
from ..spec import InterceptionPoint, Interceptor, after, before

_FORWARD_METHODS = ("forward", "forward_features", "forward_head", "pool")
# Layers that are known to mix tokens only in attention.
_KNOWN_LAYERS = (
    *(layers.Attention, layers.Mlp, layers.GluMlp, layers.SwiGLU, layers.DropPath, layers.LayerScale),
    *(layers.LayerNorm, layers.RmsNorm, layers.GELU, layers.GELUTanh, layers.QuickGELU),
    *(nn.Linear, nn.LayerNorm, nn.GELU, nn.SiLU, nn.Dropout, nn.Identity),
)


def has_vit_forward(backbone: nn.Module) -> bool:
    cls = get_original_class(backbone)
    return all(getattr(cls, name, None) is getattr(VisionTransformer, name) for name in _FORWARD_METHODS)


class VisionTransformerShortcut:
    def get_last_block(self, backbone: Any) -> nn.Module | None:
        if backbone.global_pool != "token" or backbone.attn_pool is not None:
            return None
        if type(backbone.blocks) is not nn.Sequential or len(backbone.blocks) == 0:
            return None
        block = backbone.blocks[-1]
        if get_original_class(block) is not Block or any(
            name in backbone.__dict__ for name in _FORWARD_METHODS
        ):
            return None
        # A hook or an unknown layer may read the patch tokens, as Grad-CAM does.
        children = [child for child in block.children() if not isinstance(child, InjectedModule)]
        block_layers = [backbone.norm, *(layer for child in children for layer in child.modules())]
        if any(get_original_class(layer) not in _KNOWN_LAYERS for layer in block_layers):
            return None
        if any(has_call_overrides(module) for module in (backbone.blocks, block, *block_layers)):
            return None
        return block

    def forward(self, backbone: Any, *args: Any, **kwargs: Any) -> Tensor:
        features = VisionTransformer.forward_features(_ModelProxy(backbone, self), *args, **kwargs)  # type: ignore[arg-type]
        return backbone.forward_head(features)

    def create_interceptors(
        self, token_count: int, mixing_points: list[InterceptionPoint]
    ) -> tuple[list[Interceptor], bool]:
        mixing_paths = [point.path for point in mixing_points]
        if "mlp" in mixing_paths:
            return [], False
        needs_attention_output = "attn" in mixing_paths or "norm2" in mixing_paths
        interceptors = []
        for path in ("mlp",) if needs_attention_output else ("attn.proj", "mlp"):
            interceptors += [
                Interceptor(before(path), lambda x: x[:, :1]),
                Interceptor(after(path), lambda x: nn.functional.pad(x, (0, 0, 0, token_count - 1))),
            ]
        return interceptors, not needs_attention_output


class _ModelProxy:
    """A proxy for the model, whose last block is called with the keyword `shortcut`.

    That is an argument and not state, so the recomputation of a gradient checkpoint receives it too.
    """

    def __init__(self, model: VisionTransformer, shortcut: VisionTransformerShortcut) -> None:
        blocks = list(model.blocks)
        self.model = model
        self.blocks = _BlockSequence([*blocks[:-1], partial(blocks[-1], shortcut=shortcut)])

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)


class _BlockSequence:
    """The part of nn.Sequential that timm uses, for callables that are not modules."""

    def __init__(self, blocks: list[Callable[..., Tensor]]) -> None:
        self.blocks = blocks

    def __iter__(self) -> Iterator[Callable[..., Tensor]]:
        return iter(self.blocks)

    def __call__(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return x
