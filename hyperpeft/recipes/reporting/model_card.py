"""The README.md beside a run's adapter: a model card for the Hugging Face Hub."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from timm.models import parse_model_name

from hyperpeft._utils.atomic_write import write_atomically

from ..training.metrics import SUMMARY_METRICS
from .text import escape_control_characters, format_metric

_MAX_LISTED_CLASSES = 100
_REPOSITORY_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def write_model_card(path: Path, result: Mapping[str, Any], metadata: Mapping[str, Any]) -> bool:
    """Describe the run of `result` and of its adapter's `metadata`. False if `path` is the user's file."""
    if path.is_symlink() or (path.exists() and not _is_unedited_card(path)):
        return False
    is_regression = metadata["task"] == "regression"
    card_data = ModelCardData(
        library_name="hyperpeft",
        pipeline_tag=None if is_regression else "image-classification",
        tags=["timm", "adapter", metadata["task"]],
        base_model=_get_base_repository(metadata["backbone"]),
    )
    if card_data.base_model:
        card_data["base_model_relation"] = "adapter"
    card = ModelCard(f"---\n{card_data.to_yaml()}\n---\n")
    card.text = _format_body(result, metadata)
    content = str(card).encode()
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content + _format_signature(content))
    return True


def _format_signature(content: bytes) -> bytes:
    digest = hashlib.sha256(content).hexdigest()[:16]
    return f"<!-- hyperpeft train replaces this file only if it is unedited: {digest} -->\n".encode()


def _is_unedited_card(path: Path) -> bool:
    *lines, last_line = (path.read_bytes() if path.is_file() else b"").splitlines(keepends=True) or [b""]
    return last_line == _format_signature(b"".join(lines))


def _get_base_repository(backbone: Mapping[str, Any]) -> str | None:
    scheme, identifier = parse_model_name(backbone["model"])
    if backbone["checkpoint"] or scheme == "local-dir":
        return None
    repository = identifier.partition("@")[0] if scheme else f"timm/{identifier}"
    return repository if _REPOSITORY_ID.fullmatch(repository) else None


def _format_body(result: Mapping[str, Any], metadata: Mapping[str, Any]) -> str:
    task, names, backbone = metadata["task"], metadata["classes"], metadata["backbone"]
    height, width = metadata["preprocessing"]["img_size"]
    facts = [
        f"backbone: {backbone['model']}",
        *([f"weights: {backbone['checkpoint']}"] if backbone["checkpoint"] else []),
        f"adapter: {result['settings']['adapter']}, {result['trainable_parameters']:,} trained parameters",
        f"input: {height} x {width} pixels",
        f"training: {result['images']['train']:,} images",
        f"epoch: {result['saved_epoch']} of {len(result['curves'])}",
    ]
    metric_rows = [
        f"| {split} | {result['images'][split]:,} | "
        + " | ".join(format_metric(name, result[f"{split}_{name}"]) for name in SUMMARY_METRICS[task])
        + " |"
        for split in ("val", "test")
        if split in result["images"]
    ]
    listed_names = list(names[:_MAX_LISTED_CLASSES])
    if len(names) > _MAX_LISTED_CLASSES:
        listed_names.append(f"... and {len(names) - _MAX_LISTED_CLASSES:,} more")
    needs_backbone = backbone["checkpoint"] or parse_model_name(backbone["model"])[0]
    command = "hyperpeft predict adapter.safetensors IMAGES" + (
        " --backbone BACKBONE" if needs_backbone else ""
    )
    sections = [
        f"# A {task} image model",
        "An adapter and a head for a timm vision transformer, trained with hyperpeft.",
        _format_code_block(facts),
        "## Use",
        f"```sh\n{command}\n```",
    ]
    if metric_rows:
        header = f"| Split | Images | {' | '.join(SUMMARY_METRICS[task])} |\n|---|--:|--:|--:|--:|"
        sections += ["## Scores", "\n".join([header, *metric_rows])]
    sections += [f"## {'Targets' if task == 'regression' else 'Classes'}", _format_code_block(listed_names)]
    return "\n" + "\n\n".join(sections) + "\n\n"


def _format_code_block(lines: list[str]) -> str:
    """Markdown interprets nothing inside a fence, which only as many backticks can close."""
    text = "\n".join(map(escape_control_characters, lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
