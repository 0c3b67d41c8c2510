"""Train a transformers model with the transformers Trainer. A `timm/...` checkpoint works too.

Run `python examples/hf_trainer.py DIRECTORY [CHECKPOINT]`, where DIRECTORY has one subdirectory of images
per class.
"""

import sys

import torch
from torchvision.datasets import ImageFolder
from transformers import AutoImageProcessor, AutoModelForImageClassification, Trainer, TrainingArguments

import hyperpeft


def collate(samples):
    images, labels = torch.utils.data.default_collate(samples)
    return {"pixel_values": images, "labels": labels}


checkpoint = sys.argv[2] if len(sys.argv) > 2 else "facebook/dinov2-small"
processor = AutoImageProcessor.from_pretrained(checkpoint)
data = ImageFolder(sys.argv[1], lambda image: processor(image, return_tensors="pt")["pixel_values"][0])
model = AutoModelForImageClassification.from_pretrained(
    checkpoint, num_labels=len(data.classes), ignore_mismatched_sizes=True
)
hyperpeft.inject(model)

arguments = TrainingArguments(
    "checkpoints",
    num_train_epochs=10,
    learning_rate=1e-3,
    per_device_train_batch_size=32,
    activation_checkpointing=True,
    save_total_limit=1,
    report_to="none",
)
trainer = Trainer(model, arguments, data_collator=collate, train_dataset=data)
trainer.train()
hyperpeft.save_adapter(model, "adapter.safetensors", metadata={"classes": data.classes})
