"""Load an adapter file. Everything is built and validated before the model is modified."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .._utils.module_tree import copy_module
from .._utils.patching import ModuleMixin
from .._utils.random_state import PrivateGeneratorMode
from .._utils.tensors import copy_values, set_requires_grad
from .._utils.validation import validate_bool
from ..backbones.discovery import get_library, get_model_name, get_stem_layer
from ..core.adapter_spec import ADAPTER_CLASSES, create_adapter_spec, is_adapter_class
from ..core.baseline import get_base_tensors
from ..core.builder import BuiltAdapters, build_adapters, move_adapters_to_block_devices
from ..core.head_assignment import find_replaced_head, restore_head
from ..core.heads import Head
from ..core.injection import InjectionTarget, attach_adapter, lock_for_new_adapter
from .backbone_fingerprint import BackboneFingerprint
from .compatibility import BackboneChecker
from .format import AdapterFile, Source, locate_adapter_file, open_adapter_file
from .head_matching import SavedHead, build_matching_head
from .tensor_keys import (
    ADAPTER_PREFIXES,
    BASE_PREFIXES,
    KeyResolver,
    find_shape_mismatch,
    get_adapter_tensors,
)
from .values import validate_values


def load_adapter[Model: nn.Module](
    model: Model,
    source: Source,
    *,
    name: str = "default",
    check_backbone: bool = True,
    head: nn.Module | None = None,
    activate: bool = True,
    replace: bool = False,
) -> Model:
    """Add a saved adapter and its head to a model, in place. It is trainable while it is active.

    Other threads may run the model meanwhile. Each forward pass uses the old adapter or the new one.

    Args:
        model: The backbone that the adapter was trained on, with a classifier of any size. A model with
            `num_classes=0` or `features_only=True` gets the adapter without the head.
        source: A file, a directory, or "hf-hub:owner/repo[/file][@revision]". The file name defaults to
            adapter.safetensors.
        name: The adapter's name in this model.
        check_backbone: False accepts other backbone weights of the same shapes.
        head: For a file that was trained with a custom `model.head`: such a module, which is copied.
        activate: False leaves the active name as it is.
        replace: Whether an existing adapter called `name` may be replaced.
    """
    validate_bool("activate", activate)
    validate_bool("replace", replace)
    if head is not None and not isinstance(head, nn.Module):
        raise TypeError(f"head must be an nn.Module or None, got {type(head).__name__}")
    path = locate_adapter_file(source)
    with lock_for_new_adapter(model, name, replace) as target:
        with open_adapter_file(path, source) as file, PrivateGeneratorMode():
            loader = _AdapterLoader(file, target, check_backbone, head)
        loader.attach(name, activate)
    return model


class _AdapterLoader:
    """The constructor reads and validates the file, and `attach` then modifies the model."""

    def __init__(
        self, file: AdapterFile, target: InjectionTarget, check_backbone: bool, custom_head: nn.Module | None
    ) -> None:
        self.description, self.target, self.custom_head = file.description, target, custom_head
        self.head_to_restore: Head | None = None  # The active adapter's, if the user assigned a template.
        self.fingerprint = None
        if self.description["format"] > 1:
            self.fingerprint = BackboneFingerprint.from_json(self.description["fingerprint"])
        self.current_head = Head.from_backbone(target.backbone)
        self.omits_head = self._should_omit_head()
        base_tensors = get_base_tensors(target.root, target.backbone)
        self.resolver = KeyResolver(target.backbone, base_tensors, may_be_truncated=self.omits_head)
        # The file's key for each of its tensors that the model needs, by the model's key.
        self.file_keys = {self._resolve_key(key): key for key in file.shapes if self._is_needed(key)}
        self.shapes = {key: file.shapes[file_key] for key, file_key in self.file_keys.items()}
        self.base_tensors = {key: tensor for key, tensor in base_tensors.items() if key in self.shapes}
        self.baseline = target.get_baseline()
        if check_backbone:
            self._check_backbone(base_tensors)

        # Build on the meta device first, so that an invalid rank allocates no memory.
        with torch.device("meta"):
            self._check_adapter_shapes(self._build_adapters())
        self.built = self._build_adapters()
        move_adapters_to_block_devices(self.built)
        self.head = self._build_head(check_backbone)
        head_tensors = self.head.get_tensors()
        if self.omits_head:  # The layers in front of the classifier may have been trained.
            head_tensors = {key: tensor for key, tensor in head_tensors.items() if key in self.shapes}
        self.tensors = self._get_adapter_tensors(self.built) | head_tensors | self.base_tensors
        if mismatch := find_shape_mismatch(self.tensors, self.shapes, ("",)):
            raise ValueError(
                f"{mismatch}. If the model was resized, or layers such as peft's were added to it, "
                "do the same before loading."
            )
        self.values = {key: file.reader.get_tensor(self.file_keys[key]) for key in self.tensors}
        for key, tensor in self.tensors.items():
            validate_values(key, self.values[key], tensor)
        for key in file.shapes.keys() - self.file_keys.values():
            validate_values(key, file.reader.get_tensor(key), None)
        self._check_other_adapters_unaffected()

    def attach(self, name: str, activate: bool) -> None:
        if self.target.manager is not None and self.head_to_restore is not None:
            restore_head(self.target.manager, self.head_to_restore)
        for key, tensor in self.tensors.items():
            if self.target.manager is None or key not in self.base_tensors:  # Otherwise they are equal.
                copy_values(tensor, self.values[key])
        attach_adapter(self.target, self.baseline, name, self.built, self.head, activate)
        if self.target.manager is not None:  # Training a shared tensor would change the other adapters.
            return
        for key, tensor in self.base_tensors.items():
            if self.file_keys[key] in self.description["unfrozen"] and tensor.is_floating_point():
                set_requires_grad(tensor, True)

    def _should_omit_head(self) -> bool:
        """Whether the model is meant to return features, so that it must not get the file's classifier."""
        backbone, library = self.target.backbone, get_library(self.target.backbone)
        if library.is_feature_extractor(backbone):
            return True
        base_head = self.target.manager.get_head(None) if self.target.manager else self.current_head
        if self.custom_head is not None or self.current_head.has_classifier() or base_head.has_classifier():
            return False
        # The classifier may have been added to such a model after `inject`. Format 1 does not record that.
        if self.fingerprint is None or not self.fingerprint.base_has_classifier:
            return False
        return self.target.root is not backbone or not library.is_headless_by_default(backbone)

    def _resolve_key(self, key: str) -> str:
        return self.resolver.resolve(key) if key.startswith(BASE_PREFIXES) else key

    def _is_needed(self, key: str) -> bool:
        if not self.omits_head:
            return True
        if key.startswith("head."):
            return key in self.current_head.get_tensors()
        if key.startswith("adapter."):
            return int(key.split(".")[1]) < len(self.target.blocks)
        return not self.resolver.is_pruned(key)

    def _check_backbone(self, base_tensors: dict[str, Tensor]) -> None:
        backbone, manager = self.target.backbone, self.target.manager
        modified_keys = self.baseline.find_modified_keys(base_tensors) if manager else set()
        remaining = {key: tensor for key, tensor in base_tensors.items() if key not in self.shapes}
        checker = BackboneChecker(
            self.target.root, backbone, remaining, self.baseline, modified_keys, self.resolver
        )
        if self.fingerprint is None:
            mismatch = checker.find_format_1_mismatch(self.description["fingerprint"])
        else:
            mismatch = checker.find_mismatch(self.fingerprint)
        expected_pool = self.description["global_pool"]
        accepted_pools = (
            expected_pool,
            self.fingerprint.base_global_pool if self.fingerprint else expected_pool,
        )
        if not self.omits_head and all(
            head.get_global_pool() not in accepted_pools for head in self._get_templates()
        ):
            mismatch = f"it needs global_pool={expected_pool!r}, not {self.current_head.get_global_pool()!r}"
        if mismatch and self.fingerprint is not None and self.fingerprint.modifications:
            raise ValueError(
                f"{mismatch}. The saved model was modified after inject: "
                f"{', '.join(self.fingerprint.modifications)}. Make the same modifications before loading."
            )
        if mismatch:
            raise ValueError(
                f"it was trained on {self.description['backbone']}, and this {get_model_name(backbone)} is "
                f"another backbone: {mismatch}. Create the model with the same pretrained weights, arguments "
                "and modifications, or pass check_backbone=False."
            )

    def _build_adapters(self) -> BuiltAdapters:
        description, blocks = self.description, self.target.blocks
        indices = description["blocks"]
        if indices and self.omits_head:
            indices = [index for index in indices if index < len(blocks)]
            if not indices:
                raise ValueError(
                    f"it adapts blocks {description['blocks']}, and the model has only {len(blocks)}"
                )
        adapter = _find_adapter_class(description["adapter"])
        placement, sites, options = description["placement"], description["sites"], description["options"]
        spec = create_adapter_spec(adapter, placement, sites, indices, options, len(blocks))
        return build_adapters(spec, blocks, allow_skipping=True, bias_targets=description.get("bias_targets"))

    def _get_adapter_tensors(self, built: BuiltAdapters) -> dict[str, Tensor]:
        by_index = {adapters.sites[0].block_index: adapters for adapters in built.by_block.values()}
        return get_adapter_tensors(dict(built.entry.shared.items()), by_index)

    def _check_adapter_shapes(self, built: BuiltAdapters) -> None:
        tensors = self._get_adapter_tensors(built)
        if self.omits_head:  # The model may lack the stages that use some of the shared modules.
            for key in [key for key in self.shapes if key.startswith("shared.") and key not in tensors]:
                del self.shapes[key], self.file_keys[key]
        if mismatch := find_shape_mismatch(tensors, self.shapes, ADAPTER_PREFIXES):
            raise ValueError(f"{mismatch}. The file is damaged, or was saved from another architecture.")

    def _get_templates(self) -> list[Head]:
        """The heads from which the file's head may be built: the given one, or the model's own."""
        manager = self.target.manager
        if self.custom_head is not None:
            template = self.current_head.copy_containers()
            stem_weight = get_stem_layer(self.target.backbone).weight
            custom_head = copy_module(self.custom_head).to(stem_weight.device, stem_weight.dtype)
            names = [*template.get_modules(), *template.library.head_names]
            if not names:
                raise ValueError(
                    f"{get_model_name(self.target.backbone)} has no head to replace: omit `head`"
                )
            template.add_module(names[0], custom_head)
            return [template]
        return [self.current_head, manager.get_head(None)] if manager else [self.current_head]

    def _build_head(self, check_structure: bool) -> Head:
        if self.omits_head:
            return self.current_head.copy()
        structure = self.fingerprint.structure if self.fingerprint and check_structure else {}
        head_structure = {path: layer for path, layer in structure.items() if path.startswith("head.")}
        global_pool = self.description["global_pool"] if check_structure else None
        saved = SavedHead(self.shapes, self.description["num_classes"], head_structure, global_pool)
        replaced_head = find_replaced_head(self.target.manager) if self.target.manager else None
        if replaced_head is not None and self.custom_head is None:
            needs_assigned_head = saved.find_mismatch(replaced_head) and not saved.find_mismatch(
                self.current_head
            )
            self.head_to_restore = replaced_head if needs_assigned_head else None
        head = build_matching_head(self.target.backbone, self._get_templates(), saved)
        head.make_trainable(self.target.backbone)  # This determines the dtype that the values must fit.
        return head

    def _check_other_adapters_unaffected(self) -> None:
        if self.target.manager is None:
            return
        for key, tensor in self.base_tensors.items():
            if not torch.equal(tensor, self.values[key].to(tensor)):
                raise ValueError(
                    f"it also changes {key}, which the model's other adapters rely on. "
                    "Load it into a model of its own."
                )


def _find_adapter_class(kind: str) -> str | type:
    """Find a user's class among those that are already defined. A file must not cause an import."""
    if kind in ADAPTER_CLASSES:
        return kind
    module_name, _, class_name = kind.rpartition(":")
    classes = [
        cls
        for cls in _iterate_subclasses(nn.Module)
        if cls.__qualname__ == class_name and is_adapter_class(cls) and not issubclass(cls, ModuleMixin)
    ]
    if not classes:
        raise ValueError(f"its adapter class {kind!r} is unknown. Define or import it before loading.")
    return max(reversed(classes), key=lambda cls: cls.__module__ == module_name)


def _iterate_subclasses(cls: type) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield subclass
        yield from _iterate_subclasses(subclass)
