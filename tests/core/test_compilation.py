"""compile_blocks. Most tests run Dynamo's graphs unoptimized, since inductor takes seconds for each."""

import copy
import pickle

import pytest
import torch
from models import KINDS, compute_relative_error, create_images, create_swin, create_vit
from stacks.common import (
    assert_logits_and_gradients_close,
    create_base_model,
    inject_random_adapter,
    run_forward_backward,
    run_training_steps,
)
from variants import VARIANTS

import hyperpeft


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()
    with torch._inductor.config.patch(compile_threads=1):
        yield


def compile_and_record(model):
    """Returns the list that receives each graph."""
    graphs = []
    hyperpeft.compile_blocks(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    return graphs


def create_model(kind="token", depth=3, **kwargs):
    return inject_random_adapter(create_base_model("vit", depth=depth, **kwargs), kind).train()


@pytest.mark.parametrize("use_lean", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_all_blocks_and_names_share_one_graph(kind, use_lean):
    model = create_model(kind, depth=10)
    graphs = compile_and_record(hyperpeft.lean(model) if use_lean else model)
    for seed in range(2, 5):
        inject_random_adapter(model, kind, seed, name=f"task{seed}")
        reference = inject_random_adapter(create_base_model("vit", depth=10), kind, seed).train()
        tolerance = 0.03 if use_lean else 1e-4
        assert_logits_and_gradients_close(
            run_forward_backward(model), run_forward_backward(reference), tolerance
        )
    assert len(graphs) == 1


def test_class_token_shortcut_is_the_only_further_graph():
    model = create_model("hyper", global_pool="token")
    expected = model(create_images())
    graphs = compile_and_record(model)
    torch.testing.assert_close(model(create_images()), expected)
    assert len(graphs) == 2


def test_swin_has_one_graph_for_each_stage_and_shift():
    model = inject_random_adapter(create_swin(depths=(4, 4), drop_path_rate=0.0), "hyper").train()
    shifts = {(stage.blocks[0].dim, block.shift_size) for stage in model.layers for block in stage.blocks}
    expected = run_forward_backward(model)
    graphs = compile_and_record(model)
    assert_logits_and_gradients_close(run_forward_backward(model), expected)
    assert len(graphs) == len(shifts)


def test_blocks_with_different_drop_path_rates_share_a_graph_and_keep_their_rates():
    model = create_model(drop_path_rate=0.8)
    images = create_images(1).expand(2000, -1, -1, -1)
    with torch.no_grad():
        expected, expected_in_eval = model(images), model.eval()(images[:2])
        graphs = compile_and_record(model.train())
        actual = model(images)
        assert len(graphs) == 1
        torch.testing.assert_close(model.eval()(images[:2]), expected_in_eval)
    assert compute_relative_error(actual.mean(0), expected.mean(0)) < 0.05
    assert compute_relative_error(actual.std(0), expected.std(0)) < 0.1


@pytest.mark.parametrize(("use_lean", "backend"), [(False, "aot_eager"), (True, "inductor")])
def test_compiled_gradients_are_accurate_under_autocast(use_lean, backend):
    model = create_model("hyper", drop_path_rate=1e-9)
    expected = run_forward_backward(model)
    hyperpeft.compile_blocks(hyperpeft.lean(model) if use_lean else model, fullgraph=True, backend=backend)
    with torch.autocast("cpu"):
        assert_logits_and_gradients_close(run_forward_backward(model), expected, 0.1)


@pytest.mark.parametrize("variant", ["eva02", "swinv2-padded", "xcit", "naflex", "cait"])
def test_other_families_compile_without_graph_breaks(variant):
    model, images = (
        inject_random_adapter(VARIANTS[variant].build(), "hyper"),
        VARIANTS[variant].create_images(),
    )
    expected = model(images)
    graphs = compile_and_record(model)
    torch.testing.assert_close(model(images), expected)
    assert graphs


def test_checkpointing_preserves_gradients(select_checkpointing):
    model = create_model()
    expected = run_forward_backward(model)
    model.set_grad_checkpointing()
    hyperpeft.compile_blocks(model, backend="aot_eager")
    assert_logits_and_gradients_close(run_forward_backward(model), expected)


def test_hook_that_is_added_after_compiling_runs():
    model, outputs = create_model(), []
    compile_and_record(model)
    model(create_images())
    model.blocks[1].mlp.fc1.register_forward_hook(lambda module, args, output: outputs.append(output))
    hyperpeft.summary(model).sites[-1].adapter.register_forward_hook(lambda *args: outputs.append(None))
    model(create_images())
    assert len(outputs) == 2


def test_option_that_is_changed_after_compiling_takes_effect():
    model = create_model("hyper")
    reference = copy.deepcopy(model)
    compile_and_record(model)
    before = model(create_images())
    for each in (model, reference):
        hyperpeft.summary(each).sites[2].adapter.temperature = 5.0
    torch.testing.assert_close(model(create_images()), reference(create_images()))
    assert not torch.allclose(model(create_images()), before)


def test_keys_saving_copies_and_merging_work_as_before(tmp_path):
    reference = create_model("arc")
    model = hyperpeft.compile_blocks(copy.deepcopy(reference), backend="eager")
    expected = run_training_steps(reference)(create_images())
    assert list(run_training_steps(model).state_dict()) == list(reference.state_dict())
    hyperpeft.save_adapter(model, tmp_path / "adapter")
    loaded = hyperpeft.load_adapter(create_base_model("vit"), tmp_path / "adapter")
    exported = torch.export.export(model, (create_images(),)).module()
    for each in (loaded, exported, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(each(create_images()), expected)
    torch.testing.assert_close(hyperpeft.merge_arc(model)(create_images()), expected)
    assert type(model.blocks[0]) is type(create_vit().blocks[0])


def test_invalid_call_leaves_the_model_unchanged():
    with pytest.raises(ValueError, match="compile the blocks"):
        hyperpeft.compile_blocks(create_vit())
    model = create_model()
    with pytest.raises(RuntimeError, match="fastest"):
        hyperpeft.compile_blocks(model, mode="fastest")
    assert model.blocks[0].block_runner is None
