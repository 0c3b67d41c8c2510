"""The torchrun worker of test_distributed.py. Each rank trains every case on half of the batch."""

import os
import runpy
import sys
import traceback
from pathlib import Path

import timm
import torch
from lean_training.common import count_quantized_tensors, record_saved_tensors
from models import KINDS, create_images
from stacks.common import FAMILIES, create_base_model, get_trainable_parameters, inject_random_adapter
from stacks.example_support import EXAMPLES_DIRECTORY, create_tiny_model
from timm.layers import set_reentrant_ckpt
from torch import distributed
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import hyperpeft

STACKS = ("ddp", "fsdp_blocks", "fsdp_root", "fsdp_mixed")
CASES = [(stack, family, kind, "default") for stack in STACKS[:2] for family in FAMILIES for kind in KINDS]
CASES += [
    (stack, "vit", kind, variant)
    for stack in STACKS[:2]
    for kind, variant in [
        ("arc", "second"),
        ("hyper", "class_token"),
        ("arc", "late"),
        ("arc", "checkpointing"),
        ("hyper", "reentrant"),
        ("arc", "reentrant"),
        ("arc", "unfrozen"),
        ("hyper", "bfloat16"),
        ("hyper", "lean"),
    ]
]
CASES += [(stack, "vit", kind, "default") for stack in STACKS[2:] for kind in ("hyper", "arc")]


def build_model(family, kind, variant):
    # With class-token pooling, the last block's HyperAdapters cannot reach the logits.
    model = create_base_model(family, global_pool="token" if variant == "class_token" else "avg")
    if variant == "bfloat16":
        model.bfloat16()
    if variant == "second":
        inject_random_adapter(model, "arc", seed=2, name="inactive")
    inject_random_adapter(model, kind, blocks=[-2, -1] if variant == "late" else None)
    if variant == "unfrozen":
        model.blocks[0].norm1.requires_grad_(True)
    if variant == "lean":
        hyperpeft.lean(model)
    model.set_grad_checkpointing(variant in ("checkpointing", "reentrant"))
    return model


def train_model(model, rank=0, world_size=1):
    """Three steps of SGD. Adam would hide a gradient with the wrong scale."""
    optimizer = torch.optim.SGD(get_trainable_parameters(model).values(), lr=0.1, momentum=0.9)
    images, labels = create_images(4).to(next(model.parameters()).dtype), torch.arange(4)
    for _ in range(3):
        optimizer.zero_grad()
        logits = model.train()(images[rank::world_size])
        F.cross_entropy(logits.float(), labels[rank::world_size]).backward()
        optimizer.step()
    with torch.no_grad():  # A validation pass leaves FSDP's root gathered, and its blocks sharded.
        model.eval()(images)
    return model


def distribute_model(model, stack, static_graph=False):
    if stack == "ddp":
        return DistributedDataParallel(model, find_unused_parameters=False, static_graph=static_graph)
    options = {"mesh": init_device_mesh("cpu", (2,))}
    if stack == "fsdp_mixed":
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    if stack != "fsdp_root":
        for block in [module for module in model.modules() if hasattr(module, "attn")]:
            fully_shard(block, **options)
    fully_shard(model, **options)
    return model


def run_case(output_directory, rank, stack, family, kind, variant):
    set_reentrant_ckpt(variant == "reentrant")
    # With reentrant checkpoints, each block marks ARC's shared projection as ready, which needs static_graph.
    static_graph = (kind, variant) == ("arc", "reentrant")
    model = distribute_model(build_model(family, kind, variant), stack, static_graph)
    case_name = "-".join((stack, family, kind, variant))
    hyperpeft.save_adapter(model, output_directory / f"{case_name}.untrained")
    hyperpeft.save_adapter(train_model(model, rank, 2), output_directory / f"{case_name}.{rank}")
    if variant == "lean":
        with record_saved_tensors() as saved_tensors:
            model.train()(create_images()).sum().backward()
        quantized_count = count_quantized_tensors(saved_tensors)
        if rank == 0:
            (output_directory / f"{case_name}.quantized_count").write_text(str(quantized_count))
    if variant == "second":
        hyperpeft.save_adapter(model, output_directory / f"{case_name}.inactive", name="inactive")


def record_rejected_calls(output_directory, rank):
    """Record the error of each call that would modify a sharded model, and then train that model."""
    model = distribute_model(build_model("vit", "arc", "default"), "fsdp_blocks")
    calls = {
        "inject": lambda: hyperpeft.inject(model, name="late"),
        "load_adapter": lambda: hyperpeft.load_adapter(
            model, output_directory / "ddp-vit-arc-default.0", name="late"
        ),
        "merge_arc": lambda: hyperpeft.merge_arc(model),
        "remove": lambda: hyperpeft.remove(model),
    }
    for name, call in calls.items():
        try:
            call()
        except ValueError as error:
            (output_directory / f"{name}.rejection").write_text(str(error))
    hyperpeft.save_adapter(train_model(model, rank, 2), output_directory / "after_rejections")
    (output_directory / "summary").write_text(str(hyperpeft.summary(model)))


def restore_sharded_checkpoint(output_directory):
    """Save and load with torch.distributed.checkpoint, which must store ARC's shared projection once."""
    trained = distribute_model(inject_random_adapter(create_base_model("vit"), "arc", seed=3), "fsdp_blocks")
    checkpoint.save(get_model_state_dict(trained), checkpoint_id=output_directory / "sharded")
    model = distribute_model(build_model("vit", "arc", "default"), "fsdp_blocks")
    checkpoint.load(state := get_model_state_dict(model), checkpoint_id=output_directory / "sharded")
    set_model_state_dict(model, state)
    hyperpeft.save_adapter(model, output_directory / "restored")


def run_ddp_example(output_directory):
    os.chdir(output_directory)
    timm.create_model = create_tiny_model
    runpy.run_path(EXAMPLES_DIRECTORY / "distributed.py")["train_model"]("data", False, torch.device("cpu"))


def create_single_threaded_gloo(store, rank, world_size, timeout):
    """The gloo backend with one worker thread instead of two.

    In torch 2.11 and 2.14, each worker thread assigns the name of a completed collective to a shared C++
    string without a lock. For a name as long as that of DTensor's ALLGATHER_COALESCED, two simultaneous
    assignments free the same buffer, and glibc aborts the process. torch 2.16 has no such assignment.
    """
    options = distributed.ProcessGroupGloo._Options()
    options._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._threads = 1
    options._timeout = timeout
    return distributed.ProcessGroupGloo(store, rank, world_size, options)


if __name__ == "__main__":
    distributed.Backend.register_backend("single_threaded_gloo", create_single_threaded_gloo, devices=["cpu"])
    distributed.init_process_group("single_threaded_gloo")
    output_directory, rank = Path(sys.argv[1]), distributed.get_rank()
    for case in CASES:
        try:
            run_case(output_directory, rank, *case)
        except Exception:  # Both ranks raise the same error, so the remaining cases can still run.
            (output_directory / f"{'-'.join(case)}.error").write_text(traceback.format_exc())
    set_reentrant_ckpt(False)
    record_rejected_calls(output_directory, rank)
    restore_sharded_checkpoint(output_directory)
    run_ddp_example(output_directory)
    distributed.destroy_process_group()
