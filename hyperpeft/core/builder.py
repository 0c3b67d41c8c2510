"""Build the adapters that an `AdapterSpec` describes, without modifying the model."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from .._utils.dtypes import promote_to_float32
from .._utils.module_tree import get_named_tensors
from .._utils.patching import patch
from ..adapters.base import Adapter
from ..adapters.custom import CustomAdapterMixin
from ..adapters.protocols import SupportsMerge, SupportsSharing
from ..backbones.branches import changes_shape, get_branch_dim
from ..backbones.merge_plan import MergePlan, plan_merge
from ..backbones.spec import BlockInfo, BranchSpec, InterceptionPoint
from .adapter_spec import AdapterSpec, get_constructor_parameters, supports_sharing
from .execution import Site
from .sites import SiteAdapters
from .state import AdapterEntry, SkippedSite

SHAPE_CHANGE_REASON = "the branch changes the shape of its input, so nothing can run parallel to it"


class BuiltAdapters(NamedTuple):
    entry: AdapterEntry
    by_block: dict[nn.Module, SiteAdapters]


def build_adapters(
    spec: AdapterSpec,
    blocks: list[BlockInfo],
    *,
    allow_skipping: bool = False,
    bias_targets: Mapping[str, Any] | None = None,
) -> BuiltAdapters:
    """Build the adapters on the default device.

    Args:
        spec: What to build.
        blocks: All blocks of the backbone.
        allow_skipping: Skip a site that cannot be adapted even if `spec.blocks` names its block.
        bias_targets: The `MergePlan.bias_target` that a saved adapter was built for, by `BLOCK.SITE_KEY`.
    """
    built = BuiltAdapters(AdapterEntry(spec), {})
    if spec.adapter_class is None:
        return built
    for block in blocks if spec.blocks is None else [blocks[index] for index in spec.blocks]:
        mask_argument = _get_mask_argument(spec.adapter_class, block)
        for branch in _select_branches(spec, block):
            if spec.placement == "parallel" and changes_shape(block.module, branch):
                if spec.blocks is not None and not allow_skipping:
                    raise ValueError(
                        f"cannot adapt {branch.site!r} in block {block.index} ({block.path}): "
                        f"{SHAPE_CHANGE_REASON}. Omit that block or site, or use placement='pre' or 'post'."
                    )
                built.entry.skipped_sites.append(SkippedSite(block.index, block.path, branch.site))
                continue
            adapters = built.by_block.setdefault(block.module, SiteAdapters())
            # The key includes the placement, so that a state dict cannot load into another placement.
            key = f"{spec.placement}_{branch.site.replace('+', '_')}"
            if key in adapters:
                key += f"_{len(adapters)}"
            merge_plan = None
            if issubclass(spec.adapter_class, SupportsMerge):
                merge_plan = plan_merge(block, branch, spec.placement)
                if bias_targets is not None:
                    merge_plan = _apply_bias_target(
                        merge_plan, bias_targets.get(f"{block.index}.{key}", "layers")
                    )
            adapters[key] = _build_site_adapter(built.entry, spec.adapter_class, block, branch, merge_plan)
            source, target = _get_interception_points(branch, spec.placement)
            site = Site(key, block.index, block.path, branch.site, source, target, mask_argument, merge_plan)
            adapters.sites += (site,)
            adapters.tensor_keys = frozenset(get_named_tensors(adapters, ""))
    if not built.by_block:
        raise ValueError(
            f"no block of this model has a branch for sites={spec.sites} and placement={spec.placement!r}"
        )
    return built


def move_adapters_to_block_devices(built: BuiltAdapters) -> None:
    """Give the adapters the device, the mode and the dtype of their blocks, but at least float32."""
    # In reverse, so that a shared module ends up on the device of the first block that uses it.
    for block, adapters in reversed(built.by_block.items()):
        reference = next(block.parameters())
        for module in (adapters, *get_shared_modules(adapters)):
            module.to(reference.device, promote_to_float32(reference.dtype)).train(block.training)


def get_shared_modules(adapters: SiteAdapters) -> list[nn.Module]:
    modules = (
        adapter.get_shared_module() for adapter in adapters.values() if isinstance(adapter, SupportsSharing)
    )
    return [module for module in modules if module is not None]


def _select_branches(spec: AdapterSpec, block: BlockInfo) -> list[BranchSpec]:
    branches = [branch for branch in block.branches if set(branch.site.split("+")) & set(spec.sites)]
    if len(spec.sites) == 1 and any("+" in branch.site for branch in branches):
        raise ValueError(
            f"cannot adapt only {spec.sites[0]!r} in {block.path}: one projection feeds its attention "
            "and its MLP, so one adapter applies to both. Pass sites=('attn', 'mlp')."
        )
    return branches


def _get_mask_argument(cls: Any, block: BlockInfo) -> tuple[int, str] | None:
    if block.mask_argument is None or "mask" in inspect.signature(cls.delta).parameters:
        return block.mask_argument
    if block.is_mask_optional:
        return None
    raise TypeError(f"this model pads its images, so {cls.__name__}.delta must take a `mask` argument")


def _get_interception_points(
    branch: BranchSpec, placement: str
) -> tuple[InterceptionPoint, InterceptionPoint]:
    """The tensor that the adapter reads, and the one that it updates."""
    return {
        "parallel": (branch.input, branch.scaled_output),
        "pre": (branch.input, branch.input),
        "post": (branch.output, branch.output),
    }[placement]


def _apply_bias_target(plan: MergePlan, bias_target: Any) -> MergePlan:
    """The bias target determines the adapter's equation, so a saved one overrides the model's own."""
    if bias_target == plan.bias_target:
        return plan
    reason = plan.unsupported_reason or "it was trained on a model whose adjacent layers were wrapped"
    return replace(plan, bias_target=bias_target, unsupported_reason=reason)


def _build_site_adapter(
    entry: AdapterEntry,
    cls: type[nn.Module],
    block: BlockInfo,
    branch: BranchSpec,
    merge_plan: MergePlan | None,
) -> nn.Module:
    parameters = get_constructor_parameters(cls)
    dim = get_branch_dim(block.module, branch, at_output=entry.spec.placement == "post")
    arguments = dict(entry.spec.options)
    if "prefix_tokens" in parameters:
        arguments["prefix_tokens"] = block.prefix_tokens
    if merge_plan is not None:
        if "bias_first" in parameters:
            arguments["bias_first"] = merge_plan.bias_target == "norm"
        if merge_plan.bias_target is None and arguments.get("bias") is True:
            arguments["bias"] = False
    sharing = arguments.pop("sharing") if supports_sharing(cls) else "none"
    # The width identifies a stage, and also separates the two streams of CrossViT.
    shared_key = f"{branch.site.replace('+', '_') if sharing == 'site' else 'all'}_{dim}"
    if shared_key in entry.shared:
        arguments["share"] = entry.shared[shared_key]
    try:
        adapter = cls(dim, **arguments)
    except TypeError as error:
        raise TypeError(
            f"cannot construct {cls.__name__} with the options {entry.spec.options}: {error}"
        ) from error
    if sharing != "none" and shared_key not in entry.shared:
        entry.shared[shared_key] = adapter.extract_shared_module()  # type: ignore[operator]
    if not isinstance(adapter, Adapter):
        patch(adapter, CustomAdapterMixin)
    entry.record_option_attributes(adapter)
    return adapter
