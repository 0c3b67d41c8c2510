"""Train adapters on a pretrained ViT-Tiny, and regenerate the figures of docs/analysis.md.

The task is to classify a handwritten digit at a random position on a photo. The position is known, so the
script also measures the fraction of each model's attribution inside the digit's bounding box.
Needs `pip install ".[demo,analysis]"`. The digits and the two photos come with scikit-learn, and
docs/analysis.md credits them.
"""

import argparse
import io
from pathlib import Path

import timm
import torch
from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import load_digits, load_sample_images
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms import v2
from tqdm import trange

import hyperpeft
from hyperpeft import analysis

BACKBONE = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
HEIGHT, WIDTH, DIGIT_SIZE, PATCH_SIZE = 128, 192, 48, 16
STEP_COUNT, BATCH_SIZE = 250, 16
METHODS = {
    "linear probe": {"adapter": "none"},
    "TokenAdapter": {"adapter": "token"},
    "HyperAdapter": {"adapter": "hyper", "cls_update": "mean"},
}
PHOTOS = [torch.tensor(photo).permute(2, 0, 1) for photo in load_sample_images().images]
normalize = v2.Normalize([0.5] * 3, [0.5] * 3)


def compose_images(digits: Tensor) -> tuple[Tensor, Tensor]:
    """digits [B, 8, 8] in [0, 16] -> images [B, 3, H, W] in [0, 1], and bounding-box masks [B, H, W]."""
    crop = v2.RandomResizedCrop((HEIGHT, WIDTH), scale=(0.4, 1), ratio=(1.5, 1.5))
    images = torch.stack([crop(PHOTOS[i % len(PHOTOS)]) for i in range(len(digits))]) / 255
    digit_opacity = ((F.interpolate(digits[:, None], DIGIT_SIZE, mode="bicubic") - 7) * 1.5).sigmoid()
    outline_opacity = F.max_pool2d(digit_opacity, 5, stride=1, padding=2)
    box_masks = torch.zeros(len(digits), HEIGHT, WIDTH)
    for i in range(len(digits)):
        top, left = (int(torch.randint(side - DIGIT_SIZE + 1, ())) for side in (HEIGHT, WIDTH))
        box = i, ..., slice(top, top + DIGIT_SIZE), slice(left, left + DIGIT_SIZE)
        images[box] = images[box] * (1 - outline_opacity[i]) + digit_opacity[i]
        box_masks[box] = 1
    return images, box_masks


def load_or_train_model(name: str, digits: Tensor, labels: Tensor, adapter_directory: Path) -> nn.Module:
    """The model for the method `name`. Loads its adapter from `adapter_directory`, or trains and saves it."""
    torch.manual_seed(0)
    model = timm.create_model(BACKBONE, pretrained=True, num_classes=10, img_size=(HEIGHT, WIDTH))
    path = adapter_directory / f"{name}.safetensors"
    if path.exists():
        return hyperpeft.load_adapter(model, path).eval()
    hyperpeft.inject(model, **METHODS[name]).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=STEP_COUNT, pct_start=0.1)
    torch.manual_seed(0)  # Use the same batches for every method.
    progress = trange(STEP_COUNT, desc=name)
    for _ in progress:
        batch = torch.randint(len(digits), (BATCH_SIZE,))
        images, _ = compose_images(digits[batch])
        loss = F.cross_entropy(model(normalize(images)), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        progress.set_postfix(loss=loss.item(), refresh=False)
    hyperpeft.save_adapter(model, path)
    return model.eval()


def save_figure(figure: Figure, path: Path) -> None:
    """Write a PNG with a palette, which reduces the file to a third of its size."""
    buffer = io.BytesIO()
    figure.savefig(buffer, bbox_inches="tight", dpi=100)
    image = Image.open(buffer).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=3)
    image.save(path, optimize=True)


def main(output_directory: Path, adapter_directory: Path) -> None:
    dataset = load_digits()
    digits, labels = torch.tensor(dataset.images).float(), torch.tensor(dataset.target)
    train_indices, test_indices = train_test_split(range(len(digits)), test_size=200, random_state=0)
    models = {
        name: load_or_train_model(name, digits[train_indices], labels[train_indices], adapter_directory)
        for name in METHODS
    }

    torch.manual_seed(1)
    images, box_masks = compose_images(digits[test_indices])
    labels = labels[test_indices]
    inputs, patch_coverage = normalize(images), F.avg_pool2d(box_masks, PATCH_SIZE)
    print(f"The digit's box covers {box_masks.mean():.1%} of an image.")
    for name, model in models.items():
        with torch.no_grad():
            predictions = torch.cat([model(batch).argmax(1) for batch in inputs.split(BATCH_SIZE)])
        attribution_maps = analysis.daam(model, inputs)[:, -1]
        box_fraction = ((attribution_maps * patch_coverage).sum((1, 2)) / attribution_maps.sum((1, 2))).mean()
        accuracy = (predictions == labels).float().mean()
        print(f"{name}: accuracy {accuracy:.1%}, attribution in the box {box_fraction:.1%}")

    hyper_model = models["HyperAdapter"]
    with analysis.record_routing(hyper_model) as routing, torch.no_grad():
        for batch in inputs.split(BATCH_SIZE):
            hyper_model(batch)
    # Plot the first two test images, without selecting them by their results.
    plot_arguments = {
        "inputs": inputs[:2],
        "pictures": images[:2],
        "titles": [f"digit {n}" for n in labels[:2]],
    }
    blocks = [0, 4, 8, 11]
    output_directory.mkdir(parents=True, exist_ok=True)
    save_figure(analysis.plot_entropy(routing), output_directory / "entropy.png")
    save_figure(analysis.plot_usage(routing), output_directory / "usage.png")
    save_figure(analysis.plot_routing(routing, blocks=blocks), output_directory / "routing.png")
    save_figure(
        analysis.plot_patch_grid(hyper_model, **plot_arguments, blocks=blocks),
        output_directory / "patches.png",
    )
    save_figure(analysis.plot_daam(models, **plot_arguments, blocks=blocks), output_directory / "daam.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="runs/figures", help="directory for the figures")
    parser.add_argument(
        "--adapters", type=Path, default="runs/figures", help="directory for the trained adapters"
    )
    args = parser.parse_args()
    main(args.output, args.adapters)
