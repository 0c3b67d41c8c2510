"""The training step: static shapes, no host synchronization, data on the device, and graph replay."""

import json
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from operators import OperatorTrace
from optim.common import requires_meta_adamw
from recipes.helpers import train_until_interrupted
from safetensors.torch import load_file

import hyperpeft
from hyperpeft import recipes
from hyperpeft.recipes import Settings
from hyperpeft.recipes.commands import train as train_command
from hyperpeft.recipes.data import ImageDataset, load_training_splits
from hyperpeft.recipes.training import batches, graph
from hyperpeft.recipes.training.models import build_model, resolve_preprocessing
from hyperpeft.recipes.training.trainer import Trainer

IMAGE_BYTES = 3 * 32 * 32
TRAIN_IMAGE_COUNT = 18


@pytest.fixture
def open_trainer(data, tables, tiny):
    @contextmanager
    def open_trainer(device="cpu", **changes):
        settings = Settings().apply_changes(tiny | changes).resolve_defaults("vtab")
        dataset = load_training_splits(tables[settings.task] if settings.task else data, settings)
        samples, class_count = dataset.splits["train"][:TRAIN_IMAGE_COUNT], len(dataset.classes)
        model = build_model(settings, class_count, torch.device("cpu")).to(device)
        with ImageDataset(samples, resolve_preprocessing(model, settings), settings.augment) as images:
            yield Trainer(model, images, class_count, settings)

    return open_trainer


@pytest.fixture
def emulated_graph(monkeypatch):
    """Replaces the CUDA capture with an operator trace. Returns the list of replays."""
    replays = []

    def capture_graph(step, device):
        step()
        with OperatorTrace() as trace:
            step()
        return lambda: replays.append(trace.replay())

    monkeypatch.setattr(graph, "capture_graph", capture_graph)
    monkeypatch.setattr(train_command, "validate_cuda_graph_support", lambda *arguments: None)
    return replays


def set_resident_limit(monkeypatch, byte_count):
    monkeypatch.setattr(batches, "get_max_resident_bytes", lambda device: byte_count)


@pytest.mark.parametrize(
    "changes",
    [
        *({"adapter": adapter} for adapter in ("hyper", "token", "arc", "lora")),
        {"lean": "memory"},
        {"balance": True},
        {"task": "multi-label", "balance": True},
        {"task": "regression", "label_column": "level"},
        pytest.param({"adapter": "full"}, marks=requires_meta_adamw),
        pytest.param({"recipe": "paper"}, marks=requires_meta_adamw),
    ],
    ids=str,
)
def test_steps_have_static_shapes_and_no_host_transfer(open_trainer, monkeypatch, changes):
    set_resident_limit(monkeypatch, 2**20)
    with open_trainer("meta", **changes) as trainer:  # Reading a value from the meta device raises.
        shapes = []
        trainer.model.register_forward_pre_hook(lambda model, inputs: shapes.append(inputs[0].shape))
        trainer.run_steps(1)
        with OperatorTrace() as trace:
            trainer.run_steps(2)
    assert shapes == [(8, 3, 32, 32)] * 6
    assert trace.find_host_transfers() == [torch.ops.aten._to_copy.default] * 2  # Indices and labels.


@pytest.mark.parametrize(
    ("spare_bytes", "augment", "is_resident"), [(0, "none", True), (-1, "none", False), (0, "crop", False)]
)
def test_only_unaugmented_pixels_that_fit_are_resident(
    open_trainer, monkeypatch, spare_bytes, augment, is_resident
):
    set_resident_limit(monkeypatch, TRAIN_IMAGE_COUNT * IMAGE_BYTES + spare_bytes)
    with open_trainer(augment=augment) as trainer:
        assert (trainer.loader.resident_pixels is not None) == is_resident


def test_resident_pixels_give_the_same_run(data, tiny, outcome, tmp_path, monkeypatch):
    recipes.train(data, tmp_path / "streamed", **tiny)
    set_resident_limit(monkeypatch, 2**20)
    monkeypatch.setattr(batches, "_UPLOAD_BATCH_SIZE", 5)
    recipes.train(data, tmp_path / "resident", **tiny)
    assert outcome(tmp_path / "resident") == outcome(tmp_path / "streamed")


def test_padding_changes_neither_the_gradients_nor_the_metrics(open_trainer):
    results = []
    for min_batch_size in (0, 8):
        with open_trainer(clip_grad=0, noise=0) as trainer:
            for parameter in trainer.parameters:
                torch.nn.init.normal_(parameter, std=0.1)
            trainer.optimizer.zero_grad = lambda: None
            (batch,) = trainer.loader.iterate_batches([torch.tensor([2, 9, 17])], 0, min_batch_size)
            assert len(batch.inputs) == max(3, min_batch_size)
            metric_sums = trainer.train_step(batch, 3)
            results.append([metric_sums, *(parameter.grad for parameter in trainer.parameters)])
    torch.testing.assert_close(*results)


def test_cpu_batches_are_not_padded(open_trainer):
    with open_trainer() as trainer:
        sizes = []
        trainer.model.register_forward_pre_hook(lambda model, inputs: sizes.append(len(inputs[0])))
        trainer.run_steps(1)
    assert sizes == [8, 8, 2]


def assert_similar_runs(first_directory, second_directory):
    first, second = (
        (
            load_file(directory / "adapter.safetensors"),
            [
                point | {"seconds": 0}
                for point in json.loads((directory / "result.json").read_text())["curves"]
            ],
        )
        for directory in (first_directory, second_directory)
    )
    torch.testing.assert_close(first, second, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("adapter", ["hyper", "arc", "token", "lora"])
def test_replayed_run_equals_the_eager_run_and_resumes(data, tiny, tmp_path, emulated_graph, adapter):
    settings = tiny | {"adapter": adapter, "batch_size": 6, "dropout": 0.1, "val_every": 1}
    recipes.train(data, tmp_path / "eager", **settings)
    recipes.train(data, tmp_path / "graph", **settings, cuda_graph=True)
    assert len(emulated_graph) == 6
    assert_similar_runs(tmp_path / "graph", tmp_path / "eager")
    train_until_interrupted(data, tmp_path / "resumed", **settings)
    recipes.train(data, tmp_path / "resumed", **settings, cuda_graph=True)
    assert len(emulated_graph) == 9
    assert_similar_runs(tmp_path / "resumed", tmp_path / "eager")


def test_replay_of_a_padded_batch_averages_over_its_images(data, tiny, tmp_path, emulated_graph):
    settings = tiny | {"clip_grad": 0, "lr": 1e-4, "noise": 0}
    eager, replayed = (
        recipes.train(data, tmp_path / str(flag), **settings, cuda_graph=flag) for flag in (False, True)
    )
    assert len(emulated_graph) == 6
    assert replayed["test_loss"] == pytest.approx(eager["test_loss"], rel=1e-5)
    assert_similar_runs(tmp_path / "True", tmp_path / "False")


def test_replay_takes_padded_float_targets(tables, task_settings, tmp_path, emulated_graph):
    settings = task_settings("multi-label") | {"epochs": 1, "batch_size": 16, "lr": 1e-4, "noise": 0}
    for flag in (False, True):
        recipes.train(tables["multi-label"], tmp_path / str(flag), **settings, cuda_graph=flag)
    assert len(emulated_graph) == 3
    assert_similar_runs(tmp_path / "True", tmp_path / "False")


def test_trainable_batch_norm_sees_neither_padding_nor_the_warm_up(
    data, tiny, tmp_path, monkeypatch, emulated_graph
):
    def build_model_with_batch_norm(*arguments):
        model = build_model(*arguments)
        model.head = torch.nn.Sequential(torch.nn.BatchNorm1d(model.num_features), model.head)
        return model

    monkeypatch.setattr(train_command, "build_model", build_model_with_batch_norm)
    settings = tiny | {"epochs": 1}
    recipes.train(data, tmp_path / "eager", **settings)
    recipes.train(data, tmp_path / "graph", **settings, cuda_graph=True)
    assert len(emulated_graph) == 2  # The last batch runs eagerly.
    assert_similar_runs(tmp_path / "graph", tmp_path / "eager")


@pytest.mark.parametrize(
    ("precision", "process_count", "message"),
    [("float32", 1, "needs a CUDA device"), ("float16", 1, "float16"), ("float32", 2, "torchrun")],
)
def test_unsupported_cuda_graph_is_rejected_before_any_output(
    data, tiny, tmp_path, monkeypatch, precision, process_count, message
):
    monkeypatch.setattr(graph, "get_world_size", lambda: process_count)
    with pytest.raises(ValueError, match=f"--cuda-graph .*{message}"):
        recipes.train(data, tmp_path / "run", **tiny | {"precision": precision}, cuda_graph=True)
    assert not (tmp_path / "run").exists()


def test_execution_flags_do_not_identify_a_run_or_a_benchmark(data, tiny, tmp_path, emulated_graph):
    results = recipes.benchmark(data, tmp_path, **tiny, seeds=[0])
    assert not {"compile", "cuda_graph"} & results["plan"]["settings"].keys()
    assert recipes.benchmark(data, tmp_path, **tiny, seeds=[0], compile=True, cuda_graph=True) == results
    assert not emulated_graph


@pytest.mark.parametrize("adapter", ["hyper", "lora"])
def test_compile_applies_to_training_only_and_keeps_the_result(data, tiny, tmp_path, monkeypatch, adapter):
    gradient_modes = []

    def compile_with_recording(graph_module, example_inputs):
        gradient_modes.append(torch.is_grad_enabled())
        return graph_module.forward

    torch.compiler.reset()
    compile_blocks = partial(hyperpeft.compile_blocks, backend=compile_with_recording)
    monkeypatch.setattr(hyperpeft, "compile_blocks", compile_blocks)
    settings = tiny | {"adapter": adapter, "batch_size": 6, "val_every": 1, "optimizer": "adamw"}
    recipes.train(data, tmp_path / "eager", **settings)
    assert not gradient_modes
    recipes.train(data, tmp_path / "compiled", **settings, compile=True)
    assert set(gradient_modes) == {True}
    assert_similar_runs(tmp_path / "compiled", tmp_path / "eager")
