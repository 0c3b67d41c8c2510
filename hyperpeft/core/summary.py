"""Report which sites are adapted and which parameters are trainable."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from torch import nn

from ..backbones.discovery import find_backbone, get_library, get_model_name, unwrap_model
from .builder import SHAPE_CHANGE_REASON
from .execution import Site
from .heads import Head
from .manager import AdapterManager

_PARAMETER_GROUPS = ("adapter", "head", "other", "frozen")


class SiteSummary(NamedTuple):
    block: int
    path: str
    site: str
    placement: str
    adapter: nn.Module | None  # None if the site was skipped, with the reason in `note`.
    note: str


@dataclass(repr=False)
class Summary:
    """The active adapter's sites, and the model's parameters in four disjoint groups. Prints as a table."""

    title: str
    adapter_parameters: int  # Of the active adapter.
    head_parameters: int  # Trainable, in the head.
    other_parameters: int  # Trainable elsewhere: the user's own layers, and any that the user unfroze.
    frozen_parameters: int
    sites: list[SiteSummary] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        counts = [
            f"{group + ' parameters':<20}{getattr(self, group + '_parameters'):>14,}"
            for group in _PARAMETER_GROUPS
        ]
        return "\n".join([self.title, *_format_site_table(self.sites), *self.notes, *counts])


def _format_site_table(sites: list[SiteSummary]) -> list[str]:
    """One line for each run of sites that differ only in their block."""

    def get_cells(site: SiteSummary) -> tuple[str, ...]:
        parameter_count = sum(p.numel() for p in site.adapter.parameters()) if site.adapter else 0
        return site.site, site.placement, f"{parameter_count:,}", site.note

    rows: list[tuple[str, ...]] = [("blocks", "site", "placement", "parameters each", "")] if sites else []
    for cells, group in groupby(sorted(sites, key=lambda site: site.site), get_cells):
        indices = sorted({site.block for site in group})
        is_range = len(indices) > 1 and indices[-1] - indices[0] == len(indices) - 1
        rows.append((f"{indices[0]}-{indices[-1]}" if is_range else ",".join(map(str, indices)), *cells))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]


def summary(model: nn.Module) -> Summary:
    """Describe the active adapter, site by site, and count the parameters. `print` it for a table."""
    manager = AdapterManager.find(model)
    backbone = manager.backbone if manager else find_backbone(model)
    name = manager.state.active_name if manager else None
    adapter_parameters = set(manager.get_adapter_parameters(name).values()) if manager and name else set()
    head_parameters = set(Head.from_backbone(backbone).parameters())
    counts: Counter[str] = Counter()
    for parameter in unwrap_model(model).parameters():
        if parameter in adapter_parameters:
            group = "adapter"
        elif parameter.requires_grad:
            group = "head" if parameter in head_parameters else "other"
        else:
            group = "frozen"
        counts[group] += parameter.numel()
    title = f"{get_model_name(backbone)}: no active adapter"
    report = Summary(title, counts["adapter"], counts["head"], counts["other"], counts["frozen"])
    if manager is None:
        return report
    if name is not None:
        _describe_active_adapter(report, manager, name)
    if manager.state.execution_mode is not None:
        report.notes += manager.state.execution_mode.describe(manager.get_blocks())
    if inactive_names := [repr(other_name) for other_name in manager.entries if other_name != name]:
        report.notes.append(f"inactive: {', '.join(inactive_names)}")
    return report


def _describe_active_adapter(report: Summary, manager: AdapterManager, name: str) -> None:
    entry = manager.entries[name]
    spec = entry.spec
    options = ", ".join(f"{key}={value!r}" for key, value in spec.options.items())
    report.title = f"{get_model_name(manager.backbone)}: {name!r} is {spec.kind}({options})"
    for site, _, adapter in manager.get_sites(name):
        note = _get_site_note(site, has_bias=bool(spec.options.get("bias")))
        report.sites.append(
            SiteSummary(site.block_index, site.block_path, site.branch, spec.placement, adapter, note)
        )
    for skipped_site in entry.skipped_sites:
        report.sites.append(
            SiteSummary(*skipped_site, spec.placement, None, f"skipped: {SHAPE_CHANGE_REASON}")
        )
    report.sites.sort(key=lambda site: (site.block, site.site))
    if shared_count := sum(parameter.numel() for parameter in entry.shared.parameters()):
        report.notes.append(
            f"shared projections: {len(entry.shared)}, with {shared_count:,} parameters in all"
        )
    if paths := get_library(manager.backbone).find_class_token_blocks(manager.backbone):
        report.notes.append(f"not adapted, since they update only the class token: {', '.join(paths)}")


def _get_site_note(site: Site, has_bias: bool) -> str:
    plan = site.merge_plan
    if plan is not None and plan.unsupported_reason:
        return f"cannot merge: {plan.unsupported_reason}"
    if plan is not None and plan.bias_target is None and has_bias:
        return "no bias: no stored tensor could absorb it"
    return ""
