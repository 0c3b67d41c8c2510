"""Inject adapters into the models of transformers, torchvision and open_clip, and tabulate the result.

Models are built on the meta device: nothing is downloaded or allocated, and no image is run.

    python benchmarks/library_census.py    # rewrites that table of docs/backbones.md
"""

import importlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import open_clip
import torch
import torchvision
import transformers
from census import format_table, iterate_limits, update_page
from torch import nn

import hyperpeft
from hyperpeft.backbones.discovery import find_backbone, get_library, iterate_blocks
from hyperpeft.backbones.transformers import BLOCK_SPECS

TRANSFORMERS_FAMILIES = sorted({key.partition(".")[0] for key in BLOCK_SPECS} | {"depth_anything"})
SMALL_TEXT_TOWER = {"vocab_size": 8, "width": 8, "heads": 1, "layers": 1}


@dataclass
class Row:
    model_names: list[str] = field(default_factory=list)
    limits: set[str] = field(default_factory=set)


def iterate_transformers_models() -> Iterator[tuple[str, nn.Module]]:
    for family in TRANSFORMERS_FAMILIES:
        module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        for name in sorted(module.__all__):
            if "PreTrained" not in name and "Text" not in name:
                model_class = getattr(module, name)
                needs_four_stages = name == "BeitForSemanticSegmentation"
                config = model_class.config_class(
                    **{"out_indices": [3, 5, 7, 11]} if needs_four_stages else {}
                )
                yield name, model_class(config)


def iterate_torchvision_models() -> Iterator[tuple[str, nn.Module]]:
    for name in torchvision.models.list_models(torchvision.models, include=["vit_*", "swin_*"]):
        yield name, torchvision.models.get_model(name)


def iterate_open_clip_models() -> Iterator[tuple[str, nn.Module]]:
    for name in sorted(open_clip.list_models()):
        config = open_clip.get_model_config(name)
        vision_config = config.get("vision_cfg", {})
        if isinstance(vision_config.get("layers"), int) and not vision_config.get("timm_model_name"):
            yield name, open_clip.CLIP(config["embed_dim"], vision_config, SMALL_TEXT_TOWER)
    yield "CLIPVisionCfg(qk_norm=True)", open_clip.CLIP(512, {"qk_norm": True}, SMALL_TEXT_TOWER)


def tabulate_models(library_name: str, models: Iterator[tuple[str, nn.Module]]) -> list[tuple[str, ...]]:
    """One row for each block class."""
    rows: dict[str, Row] = defaultdict(Row)
    for name, model in models:
        backbone = find_backbone(model)
        _, block = next(iterate_blocks(backbone))
        row = rows[get_library(block).find_block_spec_key(block)]
        row.limits.update(iterate_limits(model))
        row.model_names.append(f"`{name}`" + (" †" if hyperpeft.summary(model).other_parameters else ""))
    return [
        (library_name, f"`{key}`", format_names(row.model_names), "<br>".join(sorted(row.limits)))
        for key, row in rows.items()
    ]


def format_names(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 8 else f"{', '.join(names[:3])} and {len(names) - 3} more"


def main() -> None:
    with torch.device("meta"):
        rows = tabulate_models("transformers", iterate_transformers_models())
        rows += tabulate_models("torchvision", iterate_torchvision_models())
        rows += tabulate_models("open_clip", iterate_open_clip_models())
    modules = transformers, torchvision, open_clip
    versions = ", ".join(f"{module.__name__} {module.__version__.partition('+')[0]}" for module in modules)
    report = f"With {versions}:\n\n" + format_table(("Library", "Block class", "Models", "Limits"), rows)
    print(report)
    update_page(report, "library census")


if __name__ == "__main__":
    main()
