"""Adapters can be loaded, replaced and removed while other threads run the model."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from models import create_images, create_vit, randomize_trainable_parameters

import hyperpeft
from hyperpeft import load_adapter, select_adapters

VERSIONS = {"old": {"blocks": [0]}, "new": {"adapter": "arc", "rank": 4}, "other": {"blocks": [0]}}


def create_model(num_classes=5):
    return create_vit(global_pool="avg", num_classes=num_classes)


@pytest.fixture
def logits(tmp_path):
    """Saves each version to `tmp_path`, and returns its logits."""
    outputs = {None: create_model()(create_images())}
    for version, options in VERSIONS.items():
        model = hyperpeft.inject(create_model(), **options)
        model.reset_classifier(len(outputs) + 1)
        outputs[version] = randomize_trainable_parameters(model)(create_images())
        hyperpeft.save_adapter(model, tmp_path / version / "adapter.safetensors")
    return outputs


def run_in_other_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_loading_without_activating_leaves_outputs_and_trainable_parameters(logits, tmp_path):
    model = load_adapter(create_model(), tmp_path / "old", name="a", activate=False)
    torch.testing.assert_close(model(create_images()), logits[None])
    hyperpeft.activate(model, "a")
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    load_adapter(model, tmp_path / "new", name="b", activate=False)
    torch.testing.assert_close(model(create_images()), logits["old"])
    assert {parameter for parameter in model.parameters() if parameter.requires_grad} == set(trainable)
    hyperpeft.activate(model, "b")
    torch.testing.assert_close(model(create_images()), logits["new"])
    assert model.head.weight.requires_grad


def test_loading_neither_reads_nor_rewinds_the_global_generator(logits, tmp_path, monkeypatch):
    model, state = create_model(), torch.get_rng_state()
    monkeypatch.setattr(torch, "set_rng_state", None)  # Rewinding would repeat another thread's masks.
    for version in VERSIONS:
        load_adapter(model, tmp_path / version, name=version)
    assert torch.equal(torch.get_rng_state(), state)


def test_replacing_needs_the_option_and_a_valid_file(logits, tmp_path):
    model = load_adapter(create_model(), tmp_path / "new")
    with pytest.raises(ValueError, match="replace=True"):
        load_adapter(model, tmp_path / "old")
    (tmp_path / "damaged").write_bytes(b"damaged")
    with pytest.raises(ValueError, match="truncated"):
        load_adapter(model, tmp_path / "damaged", replace=True)
    torch.testing.assert_close(model(create_images()), logits["new"])
    load_adapter(model, tmp_path / "old", replace=True, activate=False)
    torch.testing.assert_close(model(create_images()), logits["old"])
    assert model.state_dict().keys() == load_adapter(create_model(), tmp_path / "old").state_dict().keys()


@pytest.mark.parametrize("use_selection", [True, False])
@pytest.mark.parametrize("change", ["replace", "remove"])
@torch.no_grad()
def test_change_during_a_forward_pass_gives_one_whole_version(change, use_selection, logits, tmp_path):
    model = load_adapter(create_model(), tmp_path / "old")
    changes = {
        "replace": lambda: load_adapter(model, tmp_path / "new", replace=True, activate=False),
        "remove": lambda: hyperpeft.remove(model, "default"),
    }

    def change_once(*args):
        handle.remove()
        run_in_other_thread(changes[change])

    handle = model.blocks[0].register_forward_hook(change_once)
    with select_adapters(model, "default") if use_selection else nullcontext():
        during = model(create_images())
    expected_after = logits["new" if change == "replace" else None]
    torch.testing.assert_close(during, logits["old"] if use_selection else expected_after)
    torch.testing.assert_close(model(create_images()), expected_after)
    assert (type(model) is type(create_model())) == (change == "remove")


def test_concurrent_requests_see_whole_versions(logits, tmp_path):
    model = load_adapter(create_model(), tmp_path / "old", name="changing")
    load_adapter(model, tmp_path / "other", name="stable", activate=False)
    images, observed = create_images(), set()

    def replace_repeatedly():
        for version in ["new", "old"] * 3:
            load_adapter(model, tmp_path / version, name="changing", replace=True, activate=False)
            hyperpeft.remove(load_adapter(model, tmp_path / version, name="third", activate=False), "third")

    @torch.no_grad()
    def send_requests(is_mixed):
        while not writer.done():
            with select_adapters(model, ["changing", "stable"]) if is_mixed else nullcontext():
                first, second = (row[row.isfinite()] for row in model(images))
            version = "old" if len(first) == logits["old"].shape[1] else "new"
            observed.add(version)
            expected = logits[version][0], logits["other" if is_mixed else version][1]
            torch.testing.assert_close((first, second), expected, rtol=1e-4, atol=1e-4)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            writer = pool.submit(replace_repeatedly)
            list(pool.map(send_requests, [True, False]))
    finally:
        sys.setswitchinterval(interval)
    writer.result()
    assert observed == {"old", "new"}


@torch.no_grad()
def test_compiled_blocks_serve_new_adapters_of_a_known_shape_without_recompiling(logits, tmp_path):
    torch.compiler.reset()
    model = load_adapter(create_model(), tmp_path / "old", name="a")
    hyperpeft.compile_blocks(model, fullgraph=True, backend="eager")
    for names in ("a", ["a", None]):
        with select_adapters(model, names):
            model(create_images())
    with torch.compiler.set_stance("fail_on_recompile"):
        for index in range(10):
            load_adapter(model, tmp_path / "old", name=f"task{index}", activate=False)
        load_adapter(model, tmp_path / "other", name="a", replace=True)
        torch.testing.assert_close(model(create_images()), logits["other"])
        with select_adapters(model, ["task9", "a"]):
            first, second = model(create_images())
    torch.testing.assert_close((first[:2], second), (logits["old"][0], logits["other"][1]))


def test_merging_is_refused_while_a_selection_is_open(logits, tmp_path):
    model = load_adapter(create_model(), tmp_path / "new")
    with select_adapters(model, None):
        with pytest.raises(ValueError, match=r"select_adapters\(...\)` block is open"):
            run_in_other_thread(lambda: hyperpeft.merge_arc(model))
        torch.testing.assert_close(model(create_images()), logits[None])
    torch.testing.assert_close(
        hyperpeft.merge_arc(model)(create_images()), logits["new"], rtol=1e-4, atol=1e-4
    )


def test_merging_after_a_deferred_removal_changes_nothing(logits, tmp_path):
    model = load_adapter(create_model(), tmp_path / "new")
    with select_adapters(model, "default"):
        assert hyperpeft.merge_arc(hyperpeft.remove(model)) is model
    torch.testing.assert_close(model(create_images()), logits[None])
