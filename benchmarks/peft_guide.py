"""The test accuracy of peft's LoRA, with the settings of peft's image classification guide.

    python benchmarks/peft_guide.py TASK_DIRECTORY ... --img-size 96

Each task is in the VTAB-1k layout. The guide's settings are rank 16 on the queries and values, dropout 0.1,
AdamW at 5e-3 with linear decay, 5 epochs of 512 images a step, and random crops and flips.
"""

import argparse
import json
import tempfile
from pathlib import Path

import peft
import timm
import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from torchvision import transforms

MAX_MICRO_BATCH_SIZE = 128


class SeparateProjections(nn.Module):
    """timm's `qkv` as three layers, since the guide leaves the keys unadapted."""

    def __init__(self, qkv: nn.Linear) -> None:
        super().__init__()
        for name, weight, bias in zip(
            ("query", "key", "value"), qkv.weight.chunk(3), qkv.bias.chunk(3), strict=True
        ):
            layer = nn.Linear(qkv.in_features, qkv.in_features)
            layer.load_state_dict({"weight": weight, "bias": bias})
            self.add_module(name, layer)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([layer(x) for layer in self.children()], -1)


class Classifier(nn.Module):
    """A timm model with the signature that the transformers Trainer calls."""

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, pixel_values: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = self.backbone(pixel_values)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


class ListDataset(torch.utils.data.Dataset):
    def __init__(self, list_path: Path, transform: transforms.Compose) -> None:
        rows = [line.rsplit(" ", 1) for line in list_path.read_text(encoding="utf-8").splitlines()]
        self.paths = [list_path.parent / path for path, _ in rows]
        self.labels = [int(label) for _, label in rows]
        self.transform = transform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, object]:
        with Image.open(self.paths[index]) as image:
            return {"pixel_values": self.transform(image.convert("RGB")), "labels": self.labels[index]}


def create_lora_model(name: str, img_size: int, class_count: int) -> nn.Module:
    backbone = timm.create_model(name, pretrained=True, img_size=img_size, num_classes=class_count)
    for block in backbone.blocks:
        block.attn.qkv = SeparateProjections(block.attn.qkv)
    config = peft.LoraConfig(
        r=16, lora_alpha=16, target_modules=["query", "value"], lora_dropout=0.1, modules_to_save=["head"]
    )
    return peft.get_peft_model(Classifier(backbone), config)


def measure_accuracy(task: Path, seed: int, arguments: argparse.Namespace) -> float:
    transformers.set_seed(seed)
    size, config = arguments.img_size, timm.get_pretrained_cfg(arguments.model)
    normalization = [transforms.ToTensor(), transforms.Normalize(config.mean, config.std)]
    resizing = [transforms.Resize(size), transforms.CenterCrop(size)]
    augmentation = [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip()]
    train_steps = augmentation if arguments.augment else resizing
    train_images = ListDataset(task / "train800val200.txt", transforms.Compose(train_steps + normalization))
    test_images = ListDataset(task / "test.txt", transforms.Compose(resizing + normalization))
    model = create_lora_model(arguments.model, size, 1 + max(train_images.labels + test_images.labels))
    micro_batch_size = min(arguments.batch_size, MAX_MICRO_BATCH_SIZE)
    with tempfile.TemporaryDirectory() as output_directory:
        training_arguments = transformers.TrainingArguments(
            output_directory,
            learning_rate=5e-3,
            num_train_epochs=arguments.epochs,
            per_device_train_batch_size=micro_batch_size,
            gradient_accumulation_steps=arguments.batch_size // micro_batch_size,
            per_device_eval_batch_size=MAX_MICRO_BATCH_SIZE,
            remove_unused_columns=False,
            label_names=["labels"],
            save_strategy="no",
            report_to="none",
            seed=seed,
        )
        trainer = transformers.Trainer(model, training_arguments, train_dataset=train_images)
        trainer.train()
        logits, labels, _ = trainer.predict(test_images)
    return round(100 * float((logits.argmax(1) == labels).mean()), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="+", type=Path)
    parser.add_argument("--model", default="vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    parser.add_argument("--img-size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--augment", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    for task in arguments.tasks:
        for seed in arguments.seeds:
            accuracy = measure_accuracy(task, seed, arguments)
            print(json.dumps({"task": task.name, "seed": seed, "test_accuracy": accuracy}), flush=True)


if __name__ == "__main__":
    main()
