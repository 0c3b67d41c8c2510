"""Find the backbone in the module that the user passes, and the backbone's blocks and heads."""

from collections import Counter
from collections.abc import Iterator

from torch import nn
from torch.optim.swa_utils import AveragedModel

from .._utils.module_tree import iterate_base_modules
from .._utils.patching import get_original_class, has_wrapped_forward
from .._utils.torch_internals import COMPILED_MODULE_ATTRIBUTE, get_children
from .library import ModelLibrary
from .open_clip import OpenClipLibrary
from .registration import RegisteredLibrary
from .spec import BlockInfo
from .timm import TimmLibrary, is_ema_wrapper
from .torchvision import TorchvisionLibrary
from .transformers import DecoderLibrary, PoolerLibrary, TransformersLibrary

_REGISTERED, _TIMM = RegisteredLibrary(), TimmLibrary()
# A module belongs to the first that claims it.
LIBRARIES: tuple[ModelLibrary, ...] = (
    *(_REGISTERED, _TIMM, PoolerLibrary(), DecoderLibrary(), TransformersLibrary()),
    *(TorchvisionLibrary(), OpenClipLibrary()),
)
_MODULE_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel, AveragedModel)


def find_library(module: nn.Module) -> ModelLibrary | None:
    """The library of a model or a block."""
    return next(
        (library for library in LIBRARIES if library.is_model(module) or library.find_block_spec_key(module)),
        None,
    )


def get_library(backbone: nn.Module) -> ModelLibrary:
    """The library of a module that `find_backbone` or `iterate_blocks` returned."""
    library = find_library(backbone)
    if library is None:
        raise ValueError(f"{type(backbone).__name__} is not a model of a supported library")
    return library


def unwrap_model(model: nn.Module) -> nn.Module:
    """The module inside torch.compile, data parallelism, a weight average or peft's PeftModel."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if isinstance(model, _MODULE_WRAPPERS) or is_ema_wrapper(model):
        return unwrap_model(model.get_submodule("module"))
    if (compiled_module := get_children(model).get(COMPILED_MODULE_ATTRIBUTE)) is not None:
        return unwrap_model(compiled_module)
    if type(model).__module__.startswith("peft.") and hasattr(type(model), "get_base_model"):
        return unwrap_model(model.get_base_model())  # type: ignore[operator]
    return model


def get_model_name(model: nn.Module) -> str:
    library = find_library(model)
    return library.get_model_name(model) if library and library.is_model(model) else type(model).__name__


def find_backbone(model: nn.Module) -> nn.Module:
    """The outermost library model in `model` that has supported blocks.

    There must be exactly one, or exactly one of timm, in which case the others count as the user's layers.
    """
    root = unwrap_model(model)
    modules = dict(iterate_base_modules(root, "model", is_leaf=_is_backbone))
    backbones = {path: module for path, module in modules.items() if _is_backbone(module)}
    backbones = {path: module for path, module in backbones.items() if _TIMM.is_model(module)} or backbones
    if len(backbones) > 1:
        raise ValueError(
            f"the model holds several transformers ({', '.join(backbones)}): pass the one to adapt"
        )
    if not backbones:
        name = get_model_name(next(filter(_TIMM.is_model, modules.values()), root))
        raise ValueError(
            f"cannot adapt {name}: it is not a vision model with supported transformer blocks"
            f"{_list_block_classes(root)}. docs/backbones.md lists the supported families, and shows how to "
            "add one with register_block."
        )
    return next(iter(backbones.values()))


def _is_backbone(module: nn.Module) -> bool:
    library = find_library(module)
    if library is None or not library.is_model(module):
        return False
    return any(block is not module for _, block in iterate_blocks(module))


def _list_block_classes(root: nn.Module) -> str:
    """For an error message: the classes that the model repeats most often in a sequence of layers."""
    containers = (module for module in root.modules() if isinstance(module, nn.ModuleList | nn.Sequential))
    layers = (layer for container in containers for layer in container.children() if get_children(layer))
    counts = Counter(type(layer).__name__ for layer in layers if type(layer) is not nn.Sequential)
    return f" (it has {', '.join(name for name, _ in counts.most_common(3))})" if counts else ""


def get_tower(backbone: nn.Module) -> nn.Module:
    """The part of `backbone` that encodes images. It is all of it, unless there is also a text tower."""
    return backbone.get_submodule(get_library(backbone).get_tower_path(backbone))


def iterate_blocks(backbone: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The path and module of each supported block, in forward order."""
    library = get_library(backbone)

    def is_block(module: nn.Module) -> bool:
        return bool(library.find_block_spec_key(module) or _REGISTERED.find_block_spec_key(module))

    modules = iterate_base_modules(get_tower(backbone), library.get_tower_path(backbone), is_leaf=is_block)
    return ((path, module) for path, module in modules if is_block(module))


def describe_blocks(backbone: nn.Module) -> list[BlockInfo]:
    """Describe the supported blocks, in forward order. Raises ValueError if one cannot be adapted."""
    blocks: list[BlockInfo] = []
    for index, (path, block) in enumerate(iterate_blocks(backbone)):
        library = get_library(block)
        try:
            if reason := find_forward_override(library, block):
                raise ValueError(f"{path} {reason}")
            blocks.append(library.describe_block(backbone, path, index))
        except ValueError as error:
            raise ValueError(f"cannot adapt {get_model_name(backbone)}: {error}") from None
    return blocks


def find_forward_override(library: ModelLibrary, block: nn.Module) -> str | None:
    """A description of what replaces the `forward` that the block table describes, if anything does."""
    if has_wrapped_forward(block):
        return (
            "has a `forward` attribute that replaces the method of its class, as accelerate's offloading "
            "sets. Remove it first: accelerate.hooks.remove_hook_from_submodules(model) does that."
        )
    block_class = library.get_block_class(block)
    if get_original_class(block).forward is not block_class.forward:
        return (
            f"({type(block).__name__}) replaces the forward of the {library.name} block "
            f"{block_class.__name__}, so its branches are unknown. Describe them with register_block."
        )
    return None


def get_head_modules(model: nn.Module, library: ModelLibrary) -> dict[str, nn.Module]:
    """The children of `model` that map features to logits."""
    children = get_children(model)
    return {name: head for name in library.head_names if (head := children.get(name)) is not None}


def get_stem_layer(backbone: nn.Module) -> nn.Conv2d | nn.Linear:
    """The first layer that is applied to an image."""
    modules = (module for _, module in iterate_base_modules(get_tower(backbone)))
    return next(module for module in modules if isinstance(module, nn.Conv2d | nn.Linear))
