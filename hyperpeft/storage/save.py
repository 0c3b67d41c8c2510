"""Write an adapter file."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from .._utils.module_tree import get_named_tensors, get_nested_attribute
from .._utils.tensors import gather_full_tensor
from ..backbones.discovery import get_library, get_model_name, iterate_blocks
from ..core.baseline import Baseline, describe_base_structure
from ..core.manager import AdapterManager
from ..core.peft_layers import find_temporary_peft_state, get_peft_tensors
from ..core.sites import SiteAdapters
from ..core.state import AdapterEntry
from ..core.structure import ATTRIBUTE_KIND, LayerDescription, find_structure_mismatch
from .backbone_fingerprint import BackboneFingerprint
from .format import FORMAT_VERSION, Description, Source, write_adapter_file
from .head_matching import describe_head_structure
from .tensor_keys import get_adapter_tensors

_BATCH_COUNTER = "num_batches_tracked"
_MAX_LISTED_MODIFICATIONS = 3


def save_adapter(
    model: nn.Module, path: Source, *, name: str | None = None, metadata: Mapping[str, Any] | None = None
) -> None:
    """Write the adapter, its head and every other tensor that changed since `inject` to one safetensors file.

    Args:
        model: The adapted model, also compiled or under DDP. Under FSDP2, every rank must make this call.
        path: The file, which is replaced atomically.
        name: The adapter to save. None is the active one.
        metadata: JSON values of your own, which `adapter_info` returns.
    """
    with AdapterManager.lock(model, "save an adapter", may_switch=False) as manager:
        name = manager.state.active_name if name is None else name
        if name is None:
            raise ValueError(f"no adapter is active: pass one of {manager.format_names()} as name")
        manager.get_entry(name)
        try:
            values, description = _collect_file_contents(manager, name, dict(metadata or {}))
        except ValueError as error:
            raise ValueError(f"cannot save {path}: {error}") from None
        write_adapter_file(path, values, description)
        if name == manager.state.active_name:
            manager.state.head_assignment = None  # The saved head is the adapter's own.


def _collect_file_contents(
    manager: AdapterManager, name: str, metadata: dict[str, Any]
) -> tuple[dict[str, Tensor], Description]:
    backbone, baseline, entry = manager.backbone, manager.state.baseline, manager.entries[name]
    head, base_tensors = manager.get_head(name), manager.get_base_tensors()
    block_indices = {block: index for index, (_, block) in enumerate(iterate_blocks(backbone))}
    # By the current block index, which differs from the one at injection if blocks were pruned.
    adapters = {block_indices[block]: each for block, each in manager.get_site_adapters(name).items()}
    _check_adapters_reproducible(entry, adapters)
    structure = describe_base_structure(manager.root, backbone)
    _check_backbone_reproducible(manager, base_tensors, structure)

    modified_keys = _find_modified_keys(manager, base_tensors)
    saved_base_tensors = _select_saved_tensors(manager, base_tensors, modified_keys)
    tensors = get_adapter_tensors(manager.get_used_shared_modules(name), adapters)
    tensors |= head.get_tensors() | saved_base_tensors
    values = {key: _read_values(key, tensor) for key, tensor in tensors.items()}
    for key, tensor in tensors.items():
        _check_finite(key, tensor, values[key], manager)

    fingerprint_keys = [
        key for key in base_tensors if key not in tensors and not key.endswith(_BATCH_COUNTER)
    ]
    fingerprint = BackboneFingerprint(
        tensors={key: baseline.fingerprints[key] for key in fingerprint_keys},
        structure=structure | describe_head_structure(head),
        input_size=get_library(backbone).get_input_size(backbone),
        base_has_classifier=baseline.has_classifier,
        base_global_pool=baseline.global_pool,
        modifications=_describe_modifications(baseline, base_tensors, structure),
    )
    has_all_blocks = entry.spec.blocks is None and (not adapters or len(adapters) == len(block_indices))
    description = Description(
        format=FORMAT_VERSION,
        backbone=get_model_name(backbone),
        adapter=entry.spec.kind,
        placement=entry.spec.placement,
        sites=list(entry.spec.sites),
        blocks=None if has_all_blocks else sorted(adapters),
        options=_read_options(entry, adapters),
        bias_targets=_get_bias_targets(adapters),
        num_classes=head.count_classes(),
        global_pool=head.get_global_pool(),
        unfrozen=sorted(key for key, tensor in saved_base_tensors.items() if tensor.requires_grad),
        fingerprint=fingerprint.to_json(),
        metadata=metadata,
    )
    return values, description


def _check_adapters_reproducible(entry: AdapterEntry, adapters: Mapping[int, SiteAdapters]) -> None:
    """`load_adapter` builds the adapters from their options, so they must still have the built tensors."""
    if entry.spec.adapter_class is not None and not adapters:
        raise ValueError("every block that had this adapter was removed from the model")
    for site_adapters in adapters.values():
        if different_keys := site_adapters.tensor_keys ^ set(get_named_tensors(site_adapters, "")):
            raise ValueError(
                f"the adapters of {site_adapters.sites[0].block_path} were wrapped or reparametrized "
                f"after inject, at {min(different_keys).lstrip('.')}. Undo that first."
            )


def _check_backbone_reproducible(
    manager: AdapterManager, tensors: Mapping[str, Tensor], structure: Mapping[str, LayerDescription]
) -> None:
    """Refuse the changes since `inject` that a file of tensors cannot apply to the original model."""
    baseline = manager.state.baseline
    if manager.root is manager.backbone and any(key.startswith("outer.") for key in baseline.fingerprints):
        raise ValueError(
            "saving the backbone alone would omit your layers around it: pass the module given to inject"
        )
    for key, tensor in tensors.items():
        _check_has_data(key, tensor)
    for key in baseline.fingerprints.keys() - tensors.keys():
        prefix, _, path = key.partition(".")
        if isinstance(
            get_nested_attribute(manager.backbone if prefix == "backbone" else manager.root, path), Tensor
        ):
            raise ValueError(
                f"{key} was reparametrized or tied after inject. Make it a plain parameter again, with "
                "torch.nn.utils.prune.remove or torch.nn.utils.parametrize.remove_parametrizations."
            )
    if state := find_temporary_peft_state(manager.root):
        raise ValueError(state)
    layers = {
        path: layer
        for path, layer in baseline.structure.items()
        if path.startswith("backbone") and layer.kind != ATTRIBUTE_KIND and not layer.kind.startswith("peft")
    }
    if mismatch := find_structure_mismatch(layers, structure, get_library(manager.backbone)):
        raise ValueError(
            f"a layer was replaced after inject: {mismatch}. Make that change to a new model before inject, "
            "and copy the trained weights with load_state_dict."
        )


def _describe_modifications(
    baseline: Baseline, tensors: Mapping[str, Tensor], structure: Mapping[str, LayerDescription]
) -> list[str]:
    """The first few removed tensors and changed attributes. The model that loads the file needs them too."""
    modifications = [f"{key} was removed" for key in baseline.fingerprints if key not in tensors]
    modifications += [
        f"{path.replace(':', '.')} was set to {layer.label}"
        for path, layer in structure.items()
        if layer.kind == ATTRIBUTE_KIND and not layer.matches(baseline.structure.get(path, layer))
    ]
    return modifications[:_MAX_LISTED_MODIFICATIONS]


def _find_modified_keys(manager: AdapterManager, tensors: Mapping[str, Tensor]) -> set[str]:
    keys = manager.state.baseline.find_modified_keys(tensors)
    # Lightning's weight averaging resets the batch counter of a frozen BatchNorm, which never reads it.
    return {
        key
        for key in keys
        if not key.endswith(_BATCH_COUNTER) or key.replace(_BATCH_COUNTER, "running_mean") in keys
    }


def _select_saved_tensors(
    manager: AdapterManager, tensors: Mapping[str, Tensor], modified_keys: set[str]
) -> dict[str, Tensor]:
    """The modified and the trainable tensors, those of peft, and the buffers of the user's own layers."""
    peft_keys = get_peft_tensors(manager.backbone, "backbone") | get_peft_tensors(manager.root, "outer")
    return {
        key: tensor
        for key, tensor in tensors.items()
        if key in modified_keys
        or key in peft_keys
        or tensor.requires_grad
        or (key.startswith("outer.") and not isinstance(tensor, nn.Parameter))
    }


def _check_has_data(key: str, tensor: Tensor) -> None:
    if tensor.is_meta:
        raise ValueError(
            f"{key} is on the meta device, so it has no values. If accelerate offloaded the model, "
            "call accelerate.hooks.remove_hook_from_submodules(model) first."
        )


def _read_values(key: str, tensor: Tensor) -> Tensor:
    _check_has_data(key, tensor)
    return gather_full_tensor(tensor).cpu()


def _check_finite(key: str, tensor: Tensor, values: Tensor, manager: AdapterManager) -> None:
    if not values.is_floating_point():
        return
    values = values if values.element_size() > 2 else values.float()
    if values.isfinite().all():
        return
    if not isinstance(tensor, nn.Parameter):  # A buffer, such as a mask, may be non-finite by design.
        versions = manager.state.baseline.fingerprints.get(key)
        if versions[0].norm is None if versions else values[~values.isfinite()].isneginf().all():
            return
    raise ValueError(f"{key} holds NaN or infinite values. Training diverged.")


def _read_options(entry: AdapterEntry, adapters: Mapping[int, SiteAdapters]) -> dict[str, Any]:
    """The options, with the current value of those that the user can change, such as `temperature`."""
    options = dict(entry.spec.options)
    modules = [adapter for site_adapters in adapters.values() for adapter in site_adapters.values()]
    for option in sorted(entry.option_attributes) if modules else ():
        values = [getattr(adapter, option) for adapter in modules]
        if any(value != values[0] for value in values):
            raise ValueError(f"the option {option!r} was changed at only some sites. A file holds one value.")
        if values[0] != options[option]:
            options[option] = values[0]
    return options


def _get_bias_targets(adapters: Mapping[int, SiteAdapters]) -> dict[str, str | None]:
    return {
        f"{block_index}.{site.key}": site.merge_plan.bias_target
        for block_index, site_adapters in adapters.items()
        for site in site_adapters.sites
        if site.merge_plan is not None and site.merge_plan.bias_target != "layers"
    }
