"""Semantic segmentation: the backbone is frozen, while its adapters and your decoder train.

Run `python examples/dense_prediction.py DIRECTORY CLASS_COUNT`. DIRECTORY has images/NAME.jpg and
masks/NAME.png. Each pixel of a mask is a class index from 0, or 255 if it is unlabeled.
"""

import sys
from pathlib import Path

import timm
import torch
from PIL import Image
from torch import nn
from torchvision.transforms.functional import pil_to_tensor

import hyperpeft

IMAGE_SIZE = (224, 224)


class Segmenter(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        model_name = "vit_base_patch16_224.augreg_in21k"
        self.backbone = timm.create_model(
            model_name, pretrained=True, features_only=True, img_size=IMAGE_SIZE
        )
        channel_count = sum(self.backbone.feature_info.channels())
        self.decoder = nn.Sequential(
            nn.Conv2d(channel_count, 128, 1, bias=False),
            nn.BatchNorm2d(128),
            nn.GELU(),
            nn.Conv2d(128, num_classes, 3, padding=1),
        )

    def forward(self, images):
        logits = self.decoder(torch.cat(self.backbone(images), dim=1))
        return nn.functional.interpolate(logits, images.shape[2:], mode="bilinear")


class SegmentationDataset(torch.utils.data.Dataset):
    def __init__(self, directory, backbone):
        self.directory = Path(directory)
        self.mask_paths = sorted(Path(directory, "masks").glob("*.png"))
        if not self.mask_paths:
            raise FileNotFoundError(f"no file matches masks/*.png in {directory}")
        config = timm.data.resolve_model_data_config(backbone) | {"input_size": IMAGE_SIZE}
        self.transform = timm.data.create_transform(**config | {"crop_pct": 1.0, "crop_mode": "squash"})

    def __len__(self):
        return len(self.mask_paths)

    def __getitem__(self, index):
        mask_path = self.mask_paths[index]
        image = Image.open(self.directory / "images" / f"{mask_path.stem}.jpg").convert("RGB")
        mask = Image.open(mask_path).resize(IMAGE_SIZE[::-1], Image.Resampling.NEAREST)
        return self.transform(image), pil_to_tensor(mask)[0].long()


if __name__ == "__main__":
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = hyperpeft.inject(Segmenter(int(sys.argv[2]))).to(device).train()
    data = SegmentationDataset(sys.argv[1], model.backbone)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3, weight_decay=1e-4)
    for epoch in range(10):
        for images, masks in torch.utils.data.DataLoader(data, batch_size=16, shuffle=True):
            loss = nn.functional.cross_entropy(model(images.to(device)), masks.to(device), ignore_index=255)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.3f}")
    hyperpeft.save_adapter(model, "adapter.safetensors")  # The file also contains the decoder.
