"""Adapt a pretrained ViT-Tiny to handwritten digits; save and reload one adapter, and merge another.

Needs `pip install ".[demo]"`. The digits (E. Alpaydin and C. Kaynak, UCI repository) come with scikit-learn.
"""

from pathlib import Path

import timm
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import hyperpeft

BACKBONE = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
IMAGE_SIZE, EPOCH_COUNT, BATCH_SIZE = 64, 6, 32
# Title: (adapter, peak learning rate)
METHODS = {"linear probe": ("none", 1e-2), "HyperAdapter": ("hyper", 3e-3), "ARC": ("arc", 1e-2)}


def create_backbone() -> nn.Module:
    return timm.create_model(BACKBONE, pretrained=True, num_classes=10, img_size=IMAGE_SIZE)


def load_digit_splits() -> list[Tensor]:
    """Training images, test images, and their labels. Pixels are in [-1, 1], as the backbone expects."""
    dataset = load_digits()
    images = torch.tensor(dataset.images, dtype=torch.float32)[:, None] / 8 - 1
    images = nn.functional.interpolate(images, IMAGE_SIZE, mode="bilinear").expand(-1, 3, -1, -1)
    labels = torch.tensor(dataset.target)
    return train_test_split(images, labels, test_size=500, stratify=dataset.target, random_state=0)


def train_model(model: nn.Module, images: Tensor, labels: Tensor, learning_rate: float, title: str) -> None:
    """A standard training loop, with no call to hyperpeft."""
    loader = DataLoader(TensorDataset(images, labels), BATCH_SIZE, shuffle=True, drop_last=True)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rate, EPOCH_COUNT * len(loader), pct_start=0.1
    )
    model.train()
    batches = (batch for _ in range(EPOCH_COUNT) for batch in loader)
    progress = tqdm(batches, title, total=scheduler.total_steps)
    for batch_images, batch_labels in progress:
        loss = nn.functional.cross_entropy(model(batch_images), batch_labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        progress.set_postfix(loss=loss.item(), refresh=False)


@torch.no_grad()
def compute_logits(model: nn.Module, images: Tensor) -> Tensor:
    return torch.cat([model.eval()(batch) for batch in images.split(100)])


def print_logit_comparison(title: str, logits: Tensor, expected: Tensor) -> None:
    match_count = (logits.argmax(1) == expected.argmax(1)).sum()
    relative_error = (logits - expected).norm() / expected.norm()
    print(
        f"{title}: {match_count} of {len(logits)} predictions are the same, "
        f"relative logit error {relative_error:.1e}"
    )


def main() -> None:
    train_images, test_images, train_labels, test_labels = load_digit_splits()
    models, logits = {}, {}
    for title, (adapter, learning_rate) in METHODS.items():
        torch.manual_seed(0)
        models[title] = hyperpeft.inject(create_backbone(), adapter=adapter)
        train_model(models[title], train_images, train_labels, learning_rate, title)
        logits[title] = compute_logits(models[title], test_images)

    print(f"\n{'':14}{'test accuracy':>14}{'trainable parameters':>23}")
    for title, model in models.items():
        accuracy = (logits[title].argmax(1) == test_labels).float().mean()
        trainable_count = sum(p.numel() for p in model.parameters() if p.requires_grad)
        print(f"{title:14}{accuracy:14.1%}{trainable_count:23,}")

    path = Path("runs/demo/digits.safetensors")
    hyperpeft.save_adapter(models["HyperAdapter"], path)
    print(f"\nSaved the HyperAdapter and its head to {path} ({path.stat().st_size / 1e3:.0f} kB).")
    reloaded_model = hyperpeft.load_adapter(create_backbone(), path)
    print_logit_comparison(
        "HyperAdapter, reloaded", compute_logits(reloaded_model, test_images), logits["HyperAdapter"]
    )

    base_model = create_backbone()
    base_model.load_state_dict(hyperpeft.merge_arc(models["ARC"]).state_dict())
    print_logit_comparison(
        "ARC, merged into an unmodified timm model", compute_logits(base_model, test_images), logits["ARC"]
    )


if __name__ == "__main__":
    main()
