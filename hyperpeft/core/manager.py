"""Query and modify the adapters of one backbone."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

from torch import Tensor, nn

from .._utils.module_tree import iterate_base_modules
from .._utils.patching import has_wrapped_forward
from .._utils.tensors import is_sharded, set_requires_grad
from .._utils.torch_internals import get_children, set_child
from ..backbones.discovery import unwrap_model
from .autocast import clear_casts
from .baseline import get_base_tensors
from .block import AdaptedBlock, patch_block
from .builder import BuiltAdapters, get_shared_modules
from .execution import Site
from .fingerprint import compute_digest
from .freezing import unfreeze_backbone
from .heads import Head, link_composite_heads
from .inactive import freeze_inactive_parameter
from .lock import get_backbone_lock
from .proxy import patch_intercepted_modules
from .sites import SiteAdapters, get_adapter_parameters
from .snapshot import AdapterSnapshot
from .state import STATE_ATTRIBUTE, AdapterEntry, AdapterState

_MAX_LISTED_NAMES = 20


class AdapterManager:
    """A view of an adapted backbone. Its mutating methods do not fail, so callers validate first."""

    def __init__(self, root: nn.Module, backbone: nn.Module) -> None:
        self.root, self.backbone = root, backbone  # `root` is the backbone, or the user's module around it.
        self.state = cast(AdapterState, get_children(backbone)[STATE_ATTRIBUTE])

    @property
    def entries(self) -> Mapping[str, AdapterEntry]:
        return cast(dict[str, AdapterEntry], get_children(self.state.tasks))

    @classmethod
    def find(cls, model: nn.Module) -> AdapterManager | None:
        root = unwrap_model(model)
        modules = dict(iterate_base_modules(root, "model", is_leaf=_has_adapter_state))
        backbones = {path: module for path, module in modules.items() if _has_adapter_state(module)}
        if len(backbones) > 1:
            raise ValueError(f"{' and '.join(backbones)} each have adapters: pass one of them")
        if backbones:
            return cls(root, *backbones.values())
        if any(isinstance(module, AdaptedBlock) for module in modules.values()):
            raise ValueError("this is only a part of an adapted model: pass the model that inject was given")
        return None

    @classmethod
    def require(cls, model: nn.Module, action: str) -> AdapterManager:
        if (manager := cls.find(model)) is None:
            raise ValueError(
                f"cannot {action}: the model has no adapters. Call inject or load_adapter first."
            )
        return manager

    @classmethod
    @contextmanager
    def lock(cls, model: nn.Module, action: str, *, may_switch: bool = True) -> Iterator[AdapterManager]:
        """`require`, while holding the backbone's lock. Pass `may_switch=False` to only read the model."""
        lock = get_backbone_lock(cls.require(model, action).backbone)
        with lock.acquire_for_switch(action) if may_switch else lock.mutex:
            yield cls.require(model, action)  # Another thread may have removed the adapters meanwhile.

    def get_entry(self, name: str) -> AdapterEntry:
        if name not in self.entries:
            raise ValueError(f"the model has no adapter {name!r}, only {self.format_names()}")
        return self.entries[name]

    def format_names(self) -> str:
        names = [repr(name) for name in self.entries]
        omitted = [f"and {len(names) - _MAX_LISTED_NAMES} more"] if len(names) > _MAX_LISTED_NAMES else []
        return ", ".join(names[:_MAX_LISTED_NAMES] + omitted)

    def get_blocks(self) -> list[AdaptedBlock]:
        modules = iterate_base_modules(self.backbone, is_leaf=lambda module: isinstance(module, AdaptedBlock))
        return [module for _, module in modules if isinstance(module, AdaptedBlock)]

    def get_site_adapters(self, name: str) -> dict[AdaptedBlock, SiteAdapters]:
        """The adapters of `name`, by block. Blocks that the user has pruned are absent."""
        by_block = {block: block.get_site_adapters(name) for block in self.get_blocks()}
        return {block: adapters for block, adapters in by_block.items() if adapters is not None}

    def get_sites(self, name: str) -> list[tuple[Site, AdaptedBlock, nn.Module]]:
        """Each adapted site, with its block and its adapter."""
        by_block = self.get_site_adapters(name)
        return [
            (site, block, adapters[site.key])
            for block, adapters in by_block.items()
            for site in adapters.sites
        ]

    def get_used_shared_modules(self, name: str) -> dict[str, nn.Module]:
        used = {
            module
            for adapters in self.get_site_adapters(name).values()
            for module in get_shared_modules(adapters)
        }
        return {key: module for key, module in self.entries[name].shared.items() if module in used}

    def get_head(self, name: str | None) -> Head:
        if name == self.state.active_name:
            return Head.from_backbone(self.backbone)
        return self.state.base_head.get_module() if name is None else cast(Head, self.entries[name].parked)

    def get_base_tensors(self) -> dict[str, Tensor]:
        return get_base_tensors(self.root, self.backbone)

    def get_adapter_parameters(self, name: str) -> dict[str, nn.Parameter]:
        return get_adapter_parameters(self.entries[name].shared, self.get_site_adapters(name).values())

    def create_snapshots(self, names: list[str | None], blocks: list[nn.Module]) -> list[AdapterSnapshot]:
        """Call this while holding `commit_mutex`."""
        tables = {block: get_children(block.adapters) for block in blocks if isinstance(block, AdaptedBlock)}
        snapshots = []
        for name in names:
            entry = None if name is None else self.get_entry(name)
            by_block: Any = {block: table[name] for block, table in tables.items() if name in table}
            head = self.get_head(name)
            if name == self.state.active_name:  # `reset_classifier` modifies an installed composite head.
                head = head.copy_containers()
            snapshots.append(AdapterSnapshot(name, entry, by_block, head))
        return snapshots

    def _get_owned_parameters(self, name: str) -> dict[str, nn.Parameter]:
        return self.get_adapter_parameters(name) | dict(self.get_head(name).named_parameters("head"))

    def compute_digest(self, name: str) -> str:
        """A hash of the parameters of an adapter and its head."""
        parameters = self._get_owned_parameters(name).values()
        return "".join(
            compute_digest(parameter) for parameter in parameters if not nn.parameter.is_lazy(parameter)
        )

    def add(self, name: str, built: BuiltAdapters, head: Head, activate: bool) -> None:
        """Attach new adapters and their head under `name`. Replacing the active name keeps it active."""
        head.make_trainable(self.backbone)
        entry = built.entry
        entry.parked = head.train(self.backbone.training)
        entry.training = entry.shared.training = self.backbone.training
        with get_backbone_lock(self.backbone).commit_mutex:
            if name == self.state.active_name:
                self.switch(None)
                activate = True
            if name in self.entries:
                self._delete_site_adapters(name)
            for block, adapters in built.by_block.items():
                set_child(patch_block(block).adapters, name, adapters)
                for site in adapters.sites:
                    patch_intercepted_modules(block, site.source)
                    patch_intercepted_modules(block, site.target)
            set_child(self.state.tasks, name, entry)
            self._record_frozen_keys(name)
            if activate:
                self.switch(name)
            else:
                self._freeze_inactive(name)

    def switch(self, name: str | None) -> None:
        """Activate `name`, or with None the base model. The installed head goes to the previous name."""
        if name != self.state.active_name:
            lock = get_backbone_lock(self.backbone)
            with lock.commit_mutex:
                lock.record_switch()
                self._switch(self.state.active_name, name)

    def _switch(self, previous_name: str | None, name: str | None) -> None:
        self.state.head_assignment = None
        previous_head, head = self.get_head(previous_name), self.get_head(name)
        if previous_name is None:
            self.state.base_head.set_module(previous_head.freeze())
        else:
            self._record_frozen_keys(previous_name)
            self._freeze_inactive(previous_name)
            self.entries[previous_name].parked = previous_head
        head.assign_to(self.backbone)
        link_composite_heads(self.backbone)
        self.state.active_name = name
        for block in self.get_blocks():
            block.active_adapter = name
        if name is not None:
            self.entries[name].parked = None
            self.restore_requires_grad(name)

    def _freeze_inactive(self, name: str) -> None:
        for parameter in self._get_owned_parameters(name).values():
            freeze_inactive_parameter(parameter)

    def _record_frozen_keys(self, name: str) -> None:
        entry = self.entries[name]
        unused_prefixes = tuple(f"shared.{key}." for key in entry.unused_shared_keys)
        parameters = self._get_owned_parameters(name).items()
        entry.frozen_keys = {
            key
            for key, parameter in parameters
            if not parameter.requires_grad and not key.startswith(unused_prefixes)
        }

    def restore_requires_grad(self, name: str) -> None:
        """Unfreeze the parameters of the active adapter `name`, except those that the user had frozen."""
        entry = self.entries[name]
        for key, parameter in self._get_owned_parameters(name).items():
            set_requires_grad(parameter, key not in entry.frozen_keys)
        entry.unused_shared_keys = set()
        self.freeze_unused_shared_modules(name)

    def freeze_unused_shared_modules(self, name: str) -> None:
        """Freeze the shared modules whose blocks were all pruned. DDP rejects unused parameters."""
        entry = self.entries[name]
        if not entry.shared:
            return
        unused_keys = set(entry.shared) - set(self.get_used_shared_modules(name))
        for key in unused_keys ^ entry.unused_shared_keys:
            for parameter in entry.shared[key].parameters():
                set_requires_grad(parameter, key not in unused_keys)
        entry.unused_shared_keys = unused_keys

    def delete(self, name: str) -> None:
        """Delete an adapter. After the last one, the model is unmodified, with the head that is installed."""
        with get_backbone_lock(self.backbone).commit_mutex:
            set_child(self.state.tasks, name, None)
            self._delete_site_adapters(name)
            self.detach_if_unused()

    def _delete_site_adapters(self, name: str) -> None:
        for block in self.get_site_adapters(name):
            set_child(block.adapters, name, None)

    def detach_if_unused(self) -> None:
        """Restore the unmodified model once it has no adapters, and no selection runs a removed one."""
        lock = get_backbone_lock(self.backbone)
        with lock.commit_mutex:
            is_attached = get_children(self.backbone).get(STATE_ATTRIBUTE) is self.state
            if self.entries or lock.selection_count or not is_attached:
                return
            lock.record_switch()
            unfreeze_backbone(self.backbone, self.state.frozen_keys)
            delattr(self.backbone, STATE_ATTRIBUTE)
            clear_casts(self.backbone)
            if self.state.execution_mode is not None:
                self.state.execution_mode.release(self.backbone)


def _has_adapter_state(module: nn.Module) -> bool:
    return isinstance(get_children(module).get(STATE_ATTRIBUTE), AdapterState)


def check_modifiable(backbone: nn.Module, action: str) -> None:
    """Refuse a backbone whose parameters are managed by FSDP or by accelerate's offloading."""
    for path, module in iterate_base_modules(backbone):
        for parameter in module.parameters(recurse=False):
            if is_sharded(parameter):
                raise ValueError(
                    f"cannot {action}: FSDP has sharded the model. Do it before fully_shard, "
                    "or call save_adapter and load the file into an unsharded model."
                )
            if parameter.is_meta and has_wrapped_forward(module):
                raise ValueError(
                    f"cannot {action}: the parameters of {path or 'the model'} are offloaded. Do it before "
                    "offloading, or call accelerate.hooks.remove_hook_from_submodules(model) first."
                )
