"""Inject adapters into each of timm's transformer architectures, and tabulate which are supported.

Models are built on the meta device: nothing is downloaded or allocated, and no image is run.

    python benchmarks/census.py              # all families; rewrites the tables of docs/backbones.md
    python benchmarks/census.py beit eva     # some families; only prints
"""

import argparse
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import timm
import torch
from tqdm import tqdm

import hyperpeft
from hyperpeft.backbones.timm import TimmLibrary
from hyperpeft.backbones.timm.blocks import BLOCK_SPECS

PAGE_PATH = Path(__file__).parents[1] / "docs" / "backbones.md"

# A family is a module of timm.models. These are the candidates: the run determines which are supported.
VIT_AND_SWIN_FAMILIES = """
beit deepseek_vit deit eva naflexvit qwen3_vit swin_transformer swin_transformer_v2
swin_transformer_v2_cr vision_transformer vision_transformer_hybrid vision_transformer_relpos
vision_transformer_sam vitamin"""
OTHER_FAMILIES = """
byoanet cait coat convit cpubone crossvit csatv2 davit edgenext efficientformer efficientformer_v2
efficientvit_mit efficientvit_msra emo fastvit gcvit gemma4_vit hiera hieradet_sam2 iformer levit lowformer
maxxvit metaformer mobilevit mvitv2 nest nextvit pit pvt_v2 shvit swiftformer tiny_vit tinynext tnt twins
visformer volo xcit"""
FAMILY_GROUPS = {
    "ViT and Swin families": VIT_AND_SWIN_FAMILIES.split(),
    "Other families": OTHER_FAMILIES.split(),
}

REJECTION_REASONS = {
    "coat": "Its parallel blocks mix several scales, and share one MLP among them.",
    "maxxvit": "CoAtNet: channels-first blocks, with convolutions as projections. MaxViT is supported.",
    "metaformer": "Most mix tokens without attention, and one block class serves every mixer and layout.",
    "mobilevit": "v1 spreads an image over four batch rows, so no block sees it whole. v2 is channels-first.",
    "visformer": "Channels-first blocks, with convolutions as projections.",
}
DEFAULT_REJECTION_REASON = "Mainly convolutional, with blocks of their own design."


@dataclass
class FamilyResult:
    supported_models: list[str] = field(default_factory=list)
    rejected_models: list[str] = field(default_factory=list)
    block_spec_keys: set[str] = field(default_factory=set)
    limit_counts: Counter[str] = field(default_factory=Counter)  # The number of models with each limit.


def iterate_limits(model: torch.nn.Module) -> Iterator[str]:
    """Inject an adapter at each placement, and yield a short form of each note in `summary`."""
    for adapter, placement in (("hyper", "parallel"), ("arc", "pre"), ("arc", "post")):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "merge_arc will not be able")
            hyperpeft.inject(model, placement, adapter=adapter, name=placement)
        label = placement if adapter == "hyper" else f"ARC {placement}"
        for row in hyperpeft.summary(model).sites:
            note = row.note.partition(":")[0]
            if note:
                yield f"{label} at `{row.site}`: {note}"
            if "+" in row.site:
                yield "one site for both branches"
    if TimmLibrary().find_class_token_blocks(model):
        yield "class-token blocks not adapted"


def record_model(model_name: str, result: FamilyResult) -> None:
    """Create the model, inject adapters, and add the outcome to `result`."""
    # Meta tensors have no values, but their truncated normal initialization would take half of the run time.
    with torch.device("meta"), mock.patch("timm.layers.weight_init._trunc_normal_", lambda x, *_: x):
        model = timm.create_model(model_name)
        try:
            limits = set(iterate_limits(model))
        except ValueError as error:
            if "docs/backbones.md" not in str(error):  # Only the error for an unsupported family is expected.
                raise
            result.rejected_models.append(model_name)
            return
    result.supported_models.append(model_name)
    result.block_spec_keys.update(filter(None, map(TimmLibrary().find_block_spec_key, model.modules())))
    result.limit_counts.update(limits)


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def format_supported_count(results: Collection[FamilyResult]) -> str:
    supported_count = sum(len(result.supported_models) for result in results)
    rejected_count = sum(len(result.rejected_models) for result in results)
    return f"{supported_count} of {supported_count + rejected_count}"


def format_supported_section(title: str, results: dict[str, FamilyResult]) -> str:
    rows = []
    for family, result in results.items():
        if result.supported_models:
            block_classes = "<br>".join(f"`{key}`" for key in BLOCK_SPECS if key in result.block_spec_keys)
            limits = "<br>".join(f"{limit} ({count})" for limit, count in sorted(result.limit_counts.items()))
            rows.append((f"`{family}`", format_supported_count([result]), block_classes, limits))
    table = format_table(("Family", "Supported", "Block classes", "Limits (architectures)"), rows)
    return f"### {title}: {format_supported_count(results.values())}\n\n{table}"


def format_rejected_section(results: dict[str, FamilyResult]) -> str:
    families_by_reason = defaultdict(list)
    for family, result in results.items():
        if result.rejected_models:
            reason = REJECTION_REASONS.get(family, DEFAULT_REJECTION_REASON)
            families_by_reason[reason].append(f"`{family}` ({len(result.rejected_models)})")
    rows = [(", ".join(families), reason) for reason, families in families_by_reason.items()]
    table = format_table(("Families (architectures)", "Why"), rows)
    rejected_count = sum(len(result.rejected_models) for result in results.values())
    return f"### Left out: {rejected_count}\n\n{table}"


def format_report(results: dict[str, FamilyResult]) -> str:
    supported_count = format_supported_count(results.values())
    sections = [f"With timm {timm.__version__}, `inject` accepts **{supported_count}** architectures.\n"]
    for title, families in FAMILY_GROUPS.items():
        group_results = {family: results[family] for family in families if family in results}
        sections.append(format_supported_section(title, group_results))
    sections.append(format_rejected_section(results))
    return "\n".join(sections)


def update_page(report: str, section: str = "census") -> None:
    """Replace the text between the two markers of `section` in docs/backbones.md."""
    start_marker, end_marker = f"<!-- {section}: start -->\n", f"<!-- {section}: end -->\n"
    page = PAGE_PATH.read_text(encoding="utf-8")
    prefix, _ = page.split(start_marker)
    _, suffix = page.split(end_marker)
    PAGE_PATH.write_text(f"{prefix}{start_marker}{report}{end_marker}{suffix}", encoding="utf-8")


def main() -> None:
    all_families = [family for families in FAMILY_GROUPS.values() for family in families]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("families", nargs="*", help="modules of timm.models (default: all)")
    requested_families = parser.parse_args().families
    if unknown_families := sorted(set(requested_families) - set(all_families)):
        parser.error(f"unknown families {unknown_families}: choose from {', '.join(all_families)}")
    selected_families = requested_families or all_families
    results = {family: FamilyResult() for family in all_families if family in selected_families}
    models = [(family, name) for family in results for name in timm.list_models(module=family)]
    for family, model_name in tqdm(models):
        record_model(model_name, results[family])
    report = format_report(results)
    print(report)
    if not requested_families:
        update_page(report)


if __name__ == "__main__":
    main()
