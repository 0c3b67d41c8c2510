"""A standard training loop. Only two lines call hyperpeft.

Run `python examples/plain_loop.py DIRECTORY`, where DIRECTORY has one subdirectory of images per class.
"""

import sys

import timm
import torch
from torchvision.datasets import ImageFolder

import hyperpeft

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
dataset = ImageFolder(sys.argv[1])
model = timm.create_model(
    "vit_base_patch16_224.augreg_in21k", pretrained=True, num_classes=len(dataset.classes)
)
dataset.transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
hyperpeft.inject(model).to(device).train()

optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3, weight_decay=1e-4)
for epoch in range(10):
    for images, labels in torch.utils.data.DataLoader(dataset, batch_size=32, shuffle=True):
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = torch.nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch + 1}: loss {loss.item():.3f}")

hyperpeft.save_adapter(model, "adapter.safetensors", metadata={"classes": dataset.classes})
