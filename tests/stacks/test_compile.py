"""torch.compile(fullgraph=True).

Inductor takes several seconds per graph, so it compiles one model per adapter kind. The other tests run only
Dynamo and AOTAutograd, the stages that trace hyperpeft's code.
"""

import pytest
import torch
from models import compute_relative_error, create_images
from stacks.common import (
    assert_logits_and_gradients_close,
    create_base_model,
    create_shallow_model,
    inject_random_adapter,
    parametrize_family,
    parametrize_kind,
    run_forward_backward,
    run_training_steps,
)

import hyperpeft


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()
    with torch._inductor.config.patch(compile_threads=1):  # Avoids starting a worker pool.
        yield
    torch.compiler.reset()


def compile_full_graph(model, backend="aot_eager", **options):
    return torch.compile(model, fullgraph=True, backend=backend, **options)


def create_recording_backend(graphs):
    """A compiler backend that appends each graph to `graphs`, and runs it unoptimized."""

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    return record_graph


@parametrize_kind
def test_inductor_preserves_logits_and_gradients(kind):
    model = inject_random_adapter(create_shallow_model("vit"), kind).train()
    expected = run_forward_backward(model)
    assert_logits_and_gradients_close(run_forward_backward(torch.compile(model, fullgraph=True)), expected)


@pytest.mark.parametrize(("family", "kind"), [("swin", "hyper"), ("vit", "arc")])
def test_compiled_checkpointing_preserves_gradients(family, kind):
    model = inject_random_adapter(create_shallow_model(family, depth=2), kind).train()
    expected = run_forward_backward(model)
    model.set_grad_checkpointing()
    assert_logits_and_gradients_close(run_forward_backward(compile_full_graph(model)), expected)


@pytest.mark.parametrize("select_checkpointing", [True], indirect=True)
def test_compiled_reentrant_checkpointing_trains_adapter_in_last_block(select_checkpointing):
    model = create_shallow_model("vit", depth=2)
    inject_random_adapter(model, "token", placement="post", blocks=[-1]).train()
    expected = run_forward_backward(model)
    model.set_grad_checkpointing()
    assert_logits_and_gradients_close(run_forward_backward(compile_full_graph(model)), expected)


def test_compiled_half_backbone_preserves_gradients():
    model = inject_random_adapter(create_shallow_model("vit").bfloat16(), "hyper").train()
    x = create_images(4).bfloat16()
    actual = run_forward_backward(compile_full_graph(model), x)
    assert_logits_and_gradients_close(actual, run_forward_backward(model, x), 0.05)


@torch.no_grad()
def test_compiled_model_follows_inject_activate_and_merge():
    """Dynamo must not reuse the graph of an unmodified model, or of this model before a change."""
    model = create_shallow_model("vit")
    base_logits = compile_full_graph(create_shallow_model("vit"), "eager")(create_images())
    compiled = compile_full_graph(model, "eager")
    outputs = {None: base_logits}
    assert torch.equal(compiled(create_images()), base_logits)
    for seed, kind in enumerate(("hyper", "arc")):
        outputs[kind] = inject_random_adapter(model, kind, seed, name=kind)(create_images())
        assert compute_relative_error(outputs[kind], base_logits) > 0.1
        assert compute_relative_error(compiled(create_images()), outputs[kind]) < 1e-5
    for name in ("hyper", None, "arc"):
        hyperpeft.activate(compiled, name)
        assert compute_relative_error(compiled(create_images()), outputs[name]) < 1e-5
    hyperpeft.merge_arc(hyperpeft.remove(compiled, "hyper"))
    assert compute_relative_error(compiled(create_images()), outputs["arc"]) < 1e-5


def test_training_steps_share_one_graph():
    graphs = []
    model = inject_random_adapter(create_shallow_model("vit"), "hyper")
    compiled = compile_full_graph(model, create_recording_backend(graphs))
    run_training_steps(compiled, steps=3)
    assert len(graphs) == 1


@parametrize_family
def test_individually_compiled_blocks_share_graphs(family):
    """Dynamo allows 8 graphs for a function, so one per block would fail on a full-size model."""
    model = inject_random_adapter(create_shallow_model(family, depth=10), "arc").train()
    expected = run_forward_backward(model)
    graphs = []
    backend = create_recording_backend(graphs)
    for path in {site.path for site in hyperpeft.summary(model).sites}:
        model.get_submodule(path).compile(fullgraph=True, backend=backend)
    assert_logits_and_gradients_close(run_forward_backward(model), expected)
    # The first block's input requires no gradient, and Swin shifts the windows of every second block.
    assert 0 < len(graphs) <= 3


@torch.no_grad()
def test_dynamic_batch_size_does_not_recompile():
    model = inject_random_adapter(create_shallow_model("vit"), "hyper")
    compiled = compile_full_graph(model, "eager")
    torch._dynamo.mark_dynamic(example_input := create_images(5), 0)
    compiled(example_input)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compute_relative_error(compiled(create_images(7)), model(create_images(7))) < 1e-5


@parametrize_family
@parametrize_kind
def test_compiled_model_saves_identical_file(family, kind, tmp_path):
    model = inject_random_adapter(create_base_model(family), kind)
    hyperpeft.save_adapter(model, eager_path := tmp_path / "eager.safetensors")
    hyperpeft.save_adapter(torch.compile(model), compiled_model_path := tmp_path / "model.safetensors")
    blocks = model.blocks if family == "vit" else model.layers[0].blocks
    blocks[1] = torch.compile(blocks[1])
    hyperpeft.save_adapter(model, compiled_block_path := tmp_path / "block.safetensors")
    assert compiled_model_path.read_bytes() == eager_path.read_bytes()
    assert compiled_block_path.read_bytes() == eager_path.read_bytes()
    loaded = hyperpeft.load_adapter(torch.compile(create_base_model(family)), compiled_model_path)
    expected = inject_random_adapter(create_base_model(family), kind)(create_images())
    assert torch.equal(loaded._orig_mod(create_images()), expected)
