"""What hyperpeft needs to know about a library of models, with the answers that most libraries share."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from torch import nn

from .._utils.module_tree import iterate_base_modules
from .._utils.patching import get_original_class
from .._utils.torch_internals import get_children
from .branches import resolve_path
from .spec import BlockInfo, BranchSpec, ClassTokenAttention, ClassTokenShortcut, InterceptionPoint

type BlockSpec = tuple[BranchSpec, ...] | Callable[[Any], tuple[BranchSpec, ...]]


class ModelLibrary:
    """`discovery.find_library` finds the instance for a model or a block.

    Classes are identified by the key `family.Class`, so that no library has to be imported. The family is
    the subpackage or module of `package` that defines the class.
    """

    name: str
    package: str
    block_specs: Mapping[str, BlockSpec]  # The block table, by class key.
    model_keys: tuple[str, ...] = ()  # The classes that can be a backbone.
    image_methods: tuple[str, ...] = ()  # A model's methods that run its blocks, apart from `forward*`.
    head_names: tuple[str, ...] = ()  # The children of a model that map features to logits.
    head_attributes: tuple[str, ...] = ("num_classes",)  # Those that describe the head, class count first.
    has_decoder = False  # Whether the head is a dense decoder, which has no row of logits for each image.
    layer_attributes: tuple[str, ...] = ("num_heads", "scale", "window_size", "shift_size")
    size_dependent_attributes: tuple[str, ...] = ()  # Those of `layer_attributes` that follow the input size.
    position_table_pattern = "pos_embed|position"

    # Models.

    def get_classes(self, module: nn.Module) -> dict[str, type[nn.Module]]:
        """The module's classes that the library defines, by key, most derived first."""
        return _filter_classes(type(module), self.package)  # type: ignore[arg-type]

    def is_model(self, module: nn.Module) -> bool:
        """Whether `module` is frozen as a whole when it is adapted, as opposed to only a model inside it."""
        return any(key in self.model_keys for key in self.get_classes(module))

    def get_model_name(self, model: nn.Module) -> str:
        """The name from which the library creates `model`, or else the name of its class."""
        return type(model).__name__

    def get_tower_path(self, model: nn.Module) -> str:
        """The path of the submodule that encodes images. Blocks outside it are not adapted."""
        return ""

    # Blocks.

    def find_block_spec_key(self, module: nn.Module) -> str | None:
        """The key of the module's class in the block table, or None if it is no such block."""
        return next((key for key in self.get_classes(module) if key in self.block_specs), None)

    def get_block_class(self, block: nn.Module) -> type[nn.Module]:
        """The class whose `forward` the block table describes."""
        return self.get_classes(block)[self.find_block_spec_key(block) or ""]

    def get_branches(self, block: nn.Module) -> tuple[BranchSpec, ...]:
        spec = self.block_specs[self.find_block_spec_key(block) or ""]
        return spec(block) if callable(spec) else spec

    def count_prefix_tokens(self, ancestors: list[Any], index: int) -> int:
        """The number of leading tokens that are not patches. `ancestors` is from `get_ancestors`."""
        raise NotImplementedError

    def describe_block(self, backbone: nn.Module, path: str, index: int) -> BlockInfo:
        """Describe the supported block at `path`. Raises ValueError with the reason if it is unadaptable."""
        ancestors = get_ancestors(backbone, path)
        block = ancestors[0]
        for _, layer in iterate_base_modules(block):
            if isinstance(layer, nn.MultiheadAttention) and not layer.batch_first:
                raise ValueError(
                    f"{path} has an nn.MultiheadAttention with batch_first=False. An adapter needs "
                    "[batch, tokens, dim] inputs, and would otherwise mix the images of a batch."
                )
        branches = tuple(
            replace(
                branch,
                input=self._resolve_point(block, path, branch.input),
                output=self._resolve_point(block, path, branch.output),
                scaled_output=self._resolve_point(block, path, branch.scaled_output),
            )
            for branch in self.get_branches(block)
        )
        return BlockInfo(index, path, block, branches, self.count_prefix_tokens(ancestors, index))

    def _resolve_point(
        self, block: nn.Module, block_path: str, point: InterceptionPoint
    ) -> InterceptionPoint:
        path = resolve_path(block, point.path)
        if path is None:
            raise ValueError(
                f"{block_path} lacks a layer {point.path!r}, which {self.find_block_spec_key(block)} has in "
                f"the versions of {self.name} that docs/backbones.md lists."
            )
        return point._replace(path=path)

    def find_mask_argument(self, block: nn.Module, name: str) -> tuple[int, str] | None:
        """The `BlockInfo.mask_argument` for the parameter `name` of the block's forward, if it has one."""
        names = list(inspect.signature(self.get_block_class(block).forward).parameters)[1:]
        return (names.index(name), name) if name in names else None

    def find_class_token_blocks(self, backbone: nn.Module) -> list[str]:
        """The paths of the blocks that update only the class token, and are therefore not adapted."""
        return []

    def is_plain_layer(self, module: nn.Module) -> bool:
        """Whether `module` has a known forward, which applies its linear layers without modification."""
        return get_original_class(module).forward.__module__.startswith((f"{self.name}.", "torch.nn."))

    def supports_proxy(self, module: nn.Module) -> bool:
        """Whether the forward of a block's layer is known to work with a proxy as `self`."""
        return self.is_plain_layer(module)

    def get_drop_path_rates(self, block: nn.Module) -> dict[str, float]:
        """The current rate of each stochastic depth layer of `block`, by name. It is 0 in eval mode."""
        rates = {}
        for name in ("drop_path", "drop_path1", "drop_path2", "stochastic_depth"):
            if (layer := get_children(block).get(name)) is None:
                continue
            rate = 0.0 if type(layer) is nn.Identity else self.find_drop_rate(layer)
            if rate is not None:
                rates[name] = rate if layer.training else 0.0
        return rates

    def find_drop_rate(self, layer: Any) -> float | None:
        """The probability with which `layer` drops an image, if it is the library's stochastic depth."""
        return None

    def has_idle_hooks(self, layer: nn.Module) -> bool:
        """Whether the hooks of a block's layer are all the library's own, and can be skipped."""
        return False

    def find_checkpointed_layer(self, backbone: nn.Module) -> nn.Module | None:
        """The first layer that has its own setting for gradient checkpointing."""
        return None

    def uses_reentrant_checkpointing(self, checkpointed_layer: nn.Module | None) -> bool:
        return False

    # Heads.

    def get_classifier(self, head: nn.Module) -> nn.Module:
        """The trainable part of `head`. A head may have pretrained layers before its classifier."""
        return head

    def get_head_attributes(self, model: nn.Module) -> dict[str, Any]:
        return {name: value for name, value in vars(model).items() if name in self.head_attributes}

    def set_head_attributes(self, model: nn.Module, attributes: dict[str, Any]) -> None:
        vars(model).update(attributes)

    def get_class_count(self, attributes: dict[str, Any]) -> int:
        """The class count in a result of `get_head_attributes`."""
        return attributes.get(self.head_attributes[0], 0)

    def set_class_count(self, attributes: dict[str, Any], class_count: int) -> None:
        """Update a result of `get_head_attributes`."""
        if "num_classes" in attributes:
            attributes["num_classes"] = class_count

    def update_config(self, model: nn.Module, class_count: int) -> None:
        """React to the assignment of a head, if the model's forward pass depends on its class count."""

    def detach_config(self, model: nn.Module) -> None:
        """Make `set_head_attributes` on a shallow copy of a model leave the original unchanged."""

    def prepare_selected_call(
        self,
        model: nn.Module,
        attributes: list[dict[str, Any]],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        """Validate a call that will run on a shallow copy of `model`, with heads of these `attributes`."""

    def get_global_pool(self, attributes: dict[str, Any]) -> str | None:
        """The pooling type in a result of `get_head_attributes`."""
        return None

    def reset_classifier(self, model: nn.Module, class_count: int, global_pool: str | None) -> None:
        """Replace the classifier, if the model supports that. A `global_pool` of None keeps the pooling."""
        for name in self.head_names:
            head = get_children(model).get(name)
            if head is None or not isinstance(classifier := self.get_classifier(head), nn.Linear):
                continue
            has_bias = classifier.bias is not None
            layer = nn.Linear(classifier.in_features, class_count, has_bias) if class_count else nn.Identity()
            path = next(path for path, module in head.named_modules(prefix=name) if module is classifier)
            model.set_submodule(path, layer)

    def is_headless_by_default(self, model: nn.Module) -> bool:
        """Whether `model` lacks a classifier because its checkpoint has none, not at the user's request."""
        return False

    # Comparing a model with the one that an adapter file was trained on.

    def is_feature_extractor(self, model: nn.Module) -> bool:
        """Whether `model` returns features, and may lack the last layers of its architecture."""
        return False

    def normalize_key(self, key: str) -> str:
        """A form of a state dict key that is equal in a classifier and in its feature extractor."""
        return key

    def is_final_norm(self, path: str) -> bool:
        """Whether `path` is a norm after the last block, which a feature extractor may have removed."""
        return False

    def get_layer_attributes(self, module: nn.Module) -> dict[str, tuple[float, ...]]:
        """The attributes of `module` that affect its output but not its tensors' shapes, by name."""
        attributes = {name: vars(module)[name] for name in self.layer_attributes if name in vars(module)}
        if isinstance(module, nn.Conv2d):
            attributes = {"stride": module.stride, "kernel_size": module.kernel_size}
        sequences = {name: v if isinstance(v, tuple | list) else (v,) for name, v in attributes.items()}
        return {
            name: tuple(map(float, values if len(set(values)) > 1 else values[:1]))  # (7, 7) equals 7.
            for name, values in sequences.items()
            if values and all(isinstance(value, int | float) for value in values)
        }

    def get_input_size(self, model: nn.Module) -> list[int] | None:
        return find_size_attribute(model, "image_size")

    def is_position_table(self, key: str) -> bool:
        """Whether the tensor `key` may be resampled for another input size."""
        return re.search(self.position_table_pattern, key) is not None

    # Analysis. Both raise ValueError, with the reason, for a model that does not qualify.

    def get_patch_stride(self, backbone: nn.Module) -> tuple[int, int]:
        """The height and width of a patch in pixels, if the tokens are in row-major order."""
        if (size := find_size_attribute(backbone, "patch_size")) is None:
            stem = next(module for module in backbone.modules() if isinstance(module, nn.Conv2d))
            size = list(stem.stride)
        return size[0], size[1]

    def find_class_token_attention(self, backbone: nn.Module) -> ClassTokenAttention:
        raise ValueError("only timm's models pass their attention weights to a layer that can record them")

    def create_class_token_shortcut(self, backbone: nn.Module) -> ClassTokenShortcut | None:
        """For skipping the patch tokens in the last block."""
        return None


@cache
def _filter_classes(module_class: type[nn.Module], package: str) -> dict[str, type[nn.Module]]:
    # A patched class has the name and module of its original class, which follows it and so replaces it.
    return {
        f"{cls.__module__.removeprefix(f'{package}.').partition('.')[0]}.{cls.__name__}": cls
        for cls in module_class.__mro__
        if cls.__module__.startswith(f"{package}.")
    }


def get_ancestors(backbone: nn.Module, path: str) -> list[Any]:
    """The module at `path`, its parent, and so on up to `backbone`."""
    names = path.split(".")
    return [backbone.get_submodule(".".join(names[:depth])) for depth in range(len(names), -1, -1)]


def find_size_attribute(model: nn.Module, name: str) -> list[int] | None:
    """The height and width in the first attribute `name` of any of the model's modules."""
    sizes = (getattr(module, name, None) for _, module in iterate_base_modules(model))
    size = next((size for size in sizes if size is not None), None)
    if size is None:
        return None
    return [int(side) for side in size] if isinstance(size, tuple | list) else [int(size)] * 2
