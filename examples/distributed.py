"""Train with DDP, or with FSDP2 if --fsdp is given. Both save a standard adapter file.

Run `torchrun --nproc-per-node=2 examples/distributed.py DIRECTORY [--fsdp]`, where DIRECTORY has one
subdirectory of images per class.
"""

import os
import sys

import timm
import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torchvision.datasets import ImageFolder

import hyperpeft


def train_model(data_directory, use_fsdp, device):
    dataset = ImageFolder(data_directory)
    torch.manual_seed(0)  # FSDP does not broadcast, so every rank must build the same head and adapters.
    model_name = "vit_base_patch16_224.augreg_in21k"
    model = timm.create_model(model_name, pretrained=True, num_classes=len(dataset.classes))
    dataset.transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    hyperpeft.inject(model, adapter="arc").train()  # Before the model is wrapped or sharded.
    torch.manual_seed(distributed.get_rank())  # Use different dropout masks on each rank.

    if use_fsdp:
        mesh = distributed.init_device_mesh(device.type, (distributed.get_world_size(),))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model.to(device))

    sampler = torch.utils.data.DistributedSampler(dataset)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3, weight_decay=1e-4)
    for epoch in range(10):
        sampler.set_epoch(epoch)
        for images, labels in torch.utils.data.DataLoader(dataset, batch_size=32, sampler=sampler):
            loss = torch.nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if distributed.get_rank() == 0:
            print(f"epoch {epoch + 1}: loss {loss.item():.3f}")

    # Every rank must call this, because FSDP's shards must be gathered.
    hyperpeft.save_adapter(model, "adapter.safetensors", metadata={"classes": dataset.classes})


if __name__ == "__main__":
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train_model(sys.argv[1], "--fsdp" in sys.argv[2:], device)
    distributed.destroy_process_group()
