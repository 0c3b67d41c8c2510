"""The documentation's code runs, and its relative links resolve."""

import re
import shlex
import sys
import types
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import timm
import torch
from models import randomize_parameters

import hyperpeft
from hyperpeft import analysis
from hyperpeft.backbones.discovery import LIBRARIES
from hyperpeft.cli import main

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def list_anchors(page):
    """The headings, converted to URL fragments as GitHub does."""
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK_PATTERN.sub("", read_page(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def patch_create_model(page, monkeypatch):
    """Make timm create narrow, seeded random models with the architecture's image size."""
    create_model = timm.create_model

    def create_narrow_model(model_name, pretrained=False, **kwargs):
        size_kwargs = {"embed_dim": 16, "num_heads": (1, 1, 1, 1) if "swin" in model_name else 2}
        if page in ("docs/training.md", "docs/tutorial.md"):  # An ONNX export takes seconds per block.
            size_kwargs["depth"] = 1
        with torch.random.fork_rng(devices=[]):
            model = create_model(model_name, **size_kwargs | kwargs)
            torch.manual_seed(0)
            return randomize_parameters(model)

    monkeypatch.setattr(timm, "create_model", create_narrow_model)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/api.md",
        "docs/analysis.md",
        "docs/file-format.md",
        "docs/lean.md",
        "docs/training.md",
    ],
)
def test_python_blocks_run_in_order(page, patch_create_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = types.ModuleType("docs_example")
    monkeypatch.setitem(sys.modules, script.__name__, script)
    text = read_page(page)
    blocks = [block for block in CODE_BLOCK_PATTERN.finditer(text) if block[1] == "python"]
    assert blocks
    for block in blocks:
        padding = "\n" * text.count("\n", 0, block.start(2))  # Tracebacks get the page's line numbers.
        exec(compile(padding + block[2], ROOT / page, "exec"), vars(script))


@pytest.mark.parametrize("page", ["docs/tutorial.md"])
def test_tutorial_goes_from_a_table_to_predictions_and_onnx(page, patch_create_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for language, code in CODE_BLOCK_PATTERN.findall(read_page(page)):
        if language == "python":
            exec(code, namespace)
        elif language == "sh":
            for line in code.replace("\\\n", "").splitlines():
                program, *arguments = shlex.split(line)
                assert program == "hyperpeft"
                assert main(arguments + (["--epochs=1"] if arguments[0] == "train" else [])) == 0
    assert len((tmp_path / "predictions.csv").read_text().splitlines()) == 21
    assert (tmp_path / "digits.onnx").is_file()


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    prose = re.sub(r"`[^`]*`", "", CODE_BLOCK_PATTERN.sub("", read_page(page)))
    page_path = ROOT / page
    broken_links = []
    for link in re.findall(r"""(?:\]\(|(?:src|href)=")([^\s)"]+)""", prose):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = page_path.parent / unquote(url.path) if url.path else page_path
        has_anchor = url.fragment and target.suffix == ".md"
        if not target.exists() or (has_anchor and url.fragment not in list_anchors(target)):
            broken_links.append(link)
    assert not broken_links


@pytest.mark.parametrize(("page", "package"), [("docs/api.md", hyperpeft), ("docs/analysis.md", analysis)])
def test_every_public_name_is_documented(page, package):
    text = read_page(page)
    assert not [name for name in package.__all__ if not re.search(rf"`{name}[`(]", text)]


def test_backbones_page_lists_every_block_spec():
    text = read_page("docs/backbones.md")
    keys = [key for library in LIBRARIES for key in library.block_specs]
    assert not [key for key in keys if f"`{key}`" not in text], "run the census scripts in benchmarks/"
