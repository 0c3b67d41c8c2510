"""Run a model's blocks in `LeanMode` while it trains."""

import warnings

import torch
from torch import Tensor, nn

from .._utils.module_tree import get_nested_attribute, iterate_base_modules
from .._utils.patching import ModuleMixin, get_original_class, patch
from .._utils.validation import validate_bool
from ..backbones.discovery import describe_blocks, get_head_modules, get_library, get_stem_layer
from ..core.block import AdaptedBlock, patch_block
from ..core.execution import is_training_call
from ..core.manager import AdapterManager, check_modifiable
from .int8 import clear_weight_cache, get_int8_unsupported_reason, supports_int8
from .mode import LeanMode, can_intercept_multi_head_attention

_NORM_CLASSES = (nn.LayerNorm, nn.RMSNorm)
# For `summary`, by class name: the layers that save quantized activations, and those that save none.
_QUANTIZED_LAYERS = {
    *("Linear", "LayerNorm", "RMSNorm", "RmsNorm", "GELU", "GELUTanh", "QuickGELU", "SiLU", "Softmax"),
    *("NonDynamicallyQuantizableLinear", "GELUActivation", "QuickGELUActivation", "SiLUActivation"),
}
_SUFFIXES_WITHOUT_ACTIVATIONS = (
    *("Identity", "Dropout", "DropPath", "StochasticDepth", "LayerScale", "RelativePositionBias"),
)


def lean[Model: nn.Module](model: Model, *, int8: bool = False) -> Model:
    """Make training cheaper, in place: the activations that backward needs are saved in 8 bits.

    It applies in train mode while gradients are enabled. Evaluation, saving, merging and export are exact.
    Call it after `inject` or `load_adapter`; `remove` and `merge_arc` undo it.

    Args:
        model: A model with adapters.
        int8: Also multiply by the frozen weights in 8 bits, forward and backward.
    """
    validate_bool("int8", int8)
    manager = AdapterManager.require(model, "call lean")
    backbone = manager.backbone
    check_modifiable(backbone, "call lean")
    library, stem = get_library(backbone), get_stem_layer(backbone)
    blocks = [block.module for block in describe_blocks(backbone)]
    unsupported_reason = get_int8_unsupported_reason(stem.weight.device) if int8 else None
    if unsupported_reason:
        message = f"lean saves memory, but multiplies in floating point: {unsupported_reason}"
        warnings.warn(message, stacklevel=2)
    settings = LeanSettings(int8, unsupported_reason)
    clear_weight_cache(backbone)
    manager.state.execution_mode = settings
    for block in blocks:
        patch_block(block).execution_mode = settings
    skipped_modules = {*blocks, *get_head_modules(backbone, library).values()}
    for _, module in iterate_base_modules(backbone, is_leaf=skipped_modules.__contains__):
        if isinstance(module, _NORM_CLASSES) and module not in skipped_modules:
            patch(module, LeanLayerMixin)
    # torch.compile fails if the first TorchFunctionMode of a graph is entered inside a checkpoint.
    patch(stem, LeanLayerMixin)
    return model


class LeanSettings:
    """The `ExecutionMode` that `lean` sets on a model."""

    def __init__(self, int8: bool, int8_unsupported_reason: str | None) -> None:
        self.int8 = int8 and int8_unsupported_reason is None
        self.int8_unsupported_reason = int8_unsupported_reason

    @property
    def reads_original_weights(self) -> bool:
        return self.int8

    def create_operator_mode(self, query_count: int | None) -> LeanMode:
        return LeanMode(self.int8, query_count)

    def release(self, backbone: nn.Module) -> None:
        clear_weight_cache(backbone)

    def describe(self, blocks: list[AdaptedBlock]) -> list[str]:
        modules = (module for block in blocks for _, module in iterate_base_modules(block))
        layers = [module for module in modules if next(module.children(), None) is None]
        exceptions = _find_unquantized_layers(blocks, layers)
        suffix = f", except in {', '.join(exceptions)}" if exceptions else ""
        notes = [f"lean: activations are kept in 8 bits{suffix}"]
        if not any(block.is_in_train_mode() for block in blocks):
            notes.append("lean: idle until the model is in train mode")
        if self.int8:
            linear_layers = [layer for layer in layers if isinstance(layer, nn.Linear)]
            int8_count = sum(supports_int8(layer.weight, layer.bias) for layer in linear_layers)
            notes.append(
                f"lean: int8 matmuls in {int8_count} of the blocks' {len(linear_layers)} linear layers"
            )
        if self.int8_unsupported_reason:
            notes.append(f"lean: no int8 matmuls, since {self.int8_unsupported_reason}")
        return notes


def _find_unquantized_layers(blocks: list[AdaptedBlock], layers: list[nn.Module]) -> list[str]:
    class_names = {type(layer).__name__ for layer in layers} - _QUANTIZED_LAYERS
    names = sorted(name for name in class_names if not name.endswith(_SUFFIXES_WITHOUT_ACTIVATIONS))
    norms = [layer for layer in layers if isinstance(layer, _NORM_CLASSES)]
    if any(parameter.requires_grad for norm in norms for parameter in norm.parameters()):
        names.append("unfrozen norms")
    if any(get_nested_attribute(block, "attn.attn_drop.p") for block in blocks):
        names.append("fused attention with dropout")
    for block in blocks:
        is_intercepted = block.block_runner is None and can_intercept_multi_head_attention()
        if not is_intercepted and any(isinstance(child, nn.MultiheadAttention) for child in block.children()):
            names.append("MultiheadAttention")
            break
    if any(parameter.dtype == torch.float64 for layer in layers for parameter in layer.parameters()):
        names.append("float64 layers")
    return names


class LeanLayerMixin(ModuleMixin):
    """A layer outside the blocks, such as the final norm or the one in Swin's patch merging."""

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(self, LeanLayerMixin) or not is_training_call(self.training, x):
            return get_original_class(self).forward(self, x)
        with LeanMode():
            return get_original_class(self).forward(self, x)
