"""DDP and FSDP2 in two processes give the same results as one process. All tests share one torchrun."""

import pytest
import torch
from models import compute_relative_error
from safetensors.torch import load_file
from stacks import distributed_worker
from stacks.common import create_adapted_model
from stacks.distributed_worker import CASES, build_model, train_model
from stacks.example_support import assert_learned_classes, write_class_directories

import hyperpeft

pytestmark = pytest.mark.xdist_group("torchrun")


@pytest.fixture(scope="module")
def output_directory(torchrun, tmp_path_factory):
    directory = tmp_path_factory.mktemp("distributed")
    write_class_directories(directory / "data")
    torchrun(distributed_worker.__file__, directory)
    return directory


def load_concatenated_tensors(path):
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(path).items())])


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_two_processes_save_the_same_adapter_as_one(case, output_directory, tmp_path):
    stack, family, kind, variant = case
    case_path = output_directory / "-".join(case)
    error_path = case_path.with_suffix(".error")
    assert not error_path.exists(), error_path.read_text()
    initial_path, expected_path = tmp_path / "initial", tmp_path / "expected"
    actual_path = case_path.with_suffix(".0")
    model = build_model(family, kind, variant)
    hyperpeft.save_adapter(model, initial_path)
    hyperpeft.save_adapter(train_model(model), expected_path)
    assert case_path.with_suffix(".untrained").read_bytes() == initial_path.read_bytes()
    assert actual_path.read_bytes() == case_path.with_suffix(".1").read_bytes()
    assert hyperpeft.adapter_info(actual_path) == hyperpeft.adapter_info(expected_path)
    paths = initial_path, expected_path, actual_path
    initial, expected, actual = map(load_file, paths)
    assert actual.keys() == expected.keys()
    if stack == "fsdp_mixed" or variant in ("bfloat16", "lean"):
        initial, expected, actual = map(load_concatenated_tensors, paths)
        assert compute_relative_error(actual - initial, expected - initial) < 0.1
    else:
        for key in expected:  # Per tensor, or the head's update would hide that of ARC's shared projection.
            update_norm = (expected[key] - initial[key]).norm()
            assert update_norm > 0 or variant == "class_token"
            assert (actual[key] - expected[key]).norm() <= 1e-3 * update_norm + 1e-6, key
    if variant == "lean":
        assert int(case_path.with_suffix(".quantized_count").read_text()) > 0
    if variant == "second":
        hyperpeft.save_adapter(build_model(family, kind, variant), tmp_path / "inactive", name="inactive")
        assert case_path.with_suffix(".inactive").read_bytes() == (tmp_path / "inactive").read_bytes()


@pytest.mark.parametrize("call", ["inject", "load_adapter", "merge_arc", "remove"])
def test_sharded_model_rejects_modification_and_still_trains(call, output_directory):
    assert "before fully_shard" in (output_directory / f"{call}.rejection").read_text()
    expected = (output_directory / "fsdp_blocks-vit-arc-default.0").read_bytes()
    assert (output_directory / "after_rejections").read_bytes() == expected


def test_summary_counts_full_tensors_under_fsdp(output_directory):
    expected = hyperpeft.summary(build_model("vit", "arc", "default"))
    assert (output_directory / "summary").read_text() == str(expected)


def test_sharded_checkpoint_restores_the_shared_projection(output_directory, tmp_path):
    hyperpeft.save_adapter(create_adapted_model("vit", "arc", seed=3), expected := tmp_path / "expected")
    assert (output_directory / "restored").read_bytes() == expected.read_bytes()


def test_distributed_example_trains_with_ddp(output_directory):
    assert_learned_classes(output_directory / "adapter.safetensors", output_directory / "data")
