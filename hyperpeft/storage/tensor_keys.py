"""The keys of the tensors in an adapter file, and their counterparts in the model that loads it."""

import re
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from .._utils.module_tree import get_named_tensors, iterate_base_modules
from ..backbones.discovery import get_library, iterate_blocks
from ..core.sites import SiteAdapters

type Shapes = Mapping[str, list[int]]

ADAPTER_PREFIXES = ("adapter.", "shared.")
BASE_PREFIXES = ("backbone.", "outer.")
# Format 1 has the paths of peft's wrappers, and of those of a weight average, in its keys.
_WRAPPER_PATH_PATTERN = re.compile(r"^(module\.|base_model\.model\.)+|(base_layer|original_module)\.")


def get_adapter_tensors(
    shared_modules: Mapping[str, nn.Module], adapters_by_block_index: Mapping[int, SiteAdapters]
) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for key, module in shared_modules.items():
        tensors |= get_named_tensors(module, f"shared.{key}")
    for block_index, adapters in adapters_by_block_index.items():
        tensors |= get_named_tensors(adapters, f"adapter.{block_index}")
    return tensors


def find_shape_mismatch(
    tensors: Mapping[str, Tensor], shapes: Shapes, prefixes: tuple[str, ...]
) -> str | None:
    """Compare the model's `tensors` with those of the file's `shapes` whose keys have one of `prefixes`."""
    for key, tensor in tensors.items():
        if key not in shapes:
            return f"it lacks the tensor {key}"
        if list(tensor.shape) != shapes[key]:
            return f"its tensor {key} has shape {shapes[key]}, but the model's has shape {list(tensor.shape)}"
    for key, shape in shapes.items():
        if key.startswith(prefixes) and key not in tensors:
            return f"unexpected tensor {key} with shape {shape}: the model has no tensor of that name"
    return None


class KeyResolver:
    """Maps a file's `backbone.*` and `outer.*` keys to a model's, which may be a feature extractor."""

    def __init__(self, backbone: nn.Module, tensor_keys: Iterable[str], may_be_truncated: bool) -> None:
        self.library = get_library(backbone)
        self.may_be_truncated = may_be_truncated  # Whether the model may lack the file's last layers.
        self.is_feature_extractor = self.library.is_feature_extractor(backbone)
        modules = dict(iterate_base_modules(backbone, "backbone", canonical_paths=True))
        self.model_keys = {*tensor_keys, *modules}
        self.keys_by_normal_form = {self._normalize(key): key for key in sorted(self.model_keys)}
        self.layer_paths = {path for path, module in modules.items() if not isinstance(module, nn.Identity)}
        blocks = {block for _, block in iterate_blocks(backbone)}
        self.block_prefixes = tuple(
            f"{self._normalize(path)}." for path in modules if modules[path] in blocks
        )

    def resolve(self, key: str) -> str:
        """The model's key for a tensor, a layer or a `layer:attribute` of the file, or else `key` itself."""
        path, separator, attribute = key.partition(":")
        if path not in self.model_keys:
            path = self.keys_by_normal_form.get(self._normalize(path), path)
        return path + separator + attribute

    def is_pruned(self, key: str) -> bool:
        """Whether the tensor `key` belongs to a layer that was cut from the end of the model."""
        if (
            not self.may_be_truncated
            or not key.startswith("backbone.")
            or self.resolve(key) in self.model_keys
        ):
            return False
        if self._normalize(key).startswith(self.block_prefixes):
            return False
        owner_path = key.rpartition(".")[0]
        if owner_path == "backbone":  # Some extractors drop a class token that only later blocks read.
            return self.is_feature_extractor
        return self.resolve(owner_path) not in self.layer_paths

    def is_in_head(self, key: str) -> bool:
        """Whether a `backbone.*` key lies in the head, as it can in a feature extractor."""
        return self._normalize(key).split(".")[1] in self.library.head_names

    def _normalize(self, key: str) -> str:
        prefix, _, path = key.partition(".")
        return f"{prefix}.{self.library.normalize_key(_WRAPPER_PATH_PATTERN.sub('', path))}"
