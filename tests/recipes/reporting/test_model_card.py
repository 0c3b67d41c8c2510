import json

import pytest
from huggingface_hub import ModelCard
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import hyperpeft
from hyperpeft import recipes
from hyperpeft.recipes.reporting.model_card import write_model_card
from hyperpeft.recipes.settings import TASKS

MARKUP = [
    "`",
    "```",
    "~~~",
    "\n",
    "\r",
    "\u2028",
    "---",
    "# ",
    "<img src=x>",
    "![a](b)",
    "license: x",
    " ",
    "{{a}}",
]


def read_run(directory):
    metadata = hyperpeft.adapter_info(directory / "adapter.safetensors")["metadata"]
    return json.loads((directory / "result.json").read_text()), metadata


@pytest.mark.parametrize("task", TASKS)
def test_card_describes_the_run_without_a_local_path(task_run, tmp_path_factory, task):
    card = ModelCard.load(task_run(task) / "README.md")
    assert (card.data.library_name, card.data.base_model) == ("hyperpeft", None)
    assert task in card.data.tags
    assert "\n".join(read_run(task_run(task))[1]["classes"]) in card.text
    assert "| test | 8 |" in card.text
    assert tmp_path_factory.getbasetemp().name not in card.content


@given(names=st.lists(st.lists(st.sampled_from(MARKUP), min_size=1).map("".join), min_size=1, max_size=3))
@example(names=["```", "<script>"])
def test_class_names_add_no_markup(task_run, tmp_path_factory, names):
    result, metadata = read_run(task_run("single-label"))
    metadata["backbone"] = {"model": "test_vit.r160_in1k", "checkpoint": None}
    structures = []
    for classes in (["plain"], names):
        path = tmp_path_factory.mktemp("card") / "README.md"
        write_model_card(path, result, metadata | {"classes": classes})
        card = ModelCard.load(path)
        tokens = MarkdownIt().parse(card.text)
        structures.append((card.data.to_dict(), [token.type for token in tokens]))
        assert len(tokens[-2].content.splitlines()) == len(classes)
    assert structures[0] == structures[1]
    assert card.data.base_model == "timm/test_vit.r160_in1k"


def test_only_an_unedited_card_is_replaced(data, tiny, tmp_path):
    path = tmp_path / "README.md"
    recipes.train(data, tmp_path, **tiny)
    recipes.train(data, tmp_path, **tiny | {"epochs": 1}, overwrite=True)
    card = path.read_text()
    assert "epoch: 1 of 1" in card
    for text in (card.replace("## Use", "## My notes"), card + "More notes\n", ""):
        path.write_text(text)
        recipes.train(data, tmp_path, **tiny | {"epochs": 1}, overwrite=True)
        assert path.read_text() == text
