"""Train with Lightning. Call `inject` in `__init__`, so that `load_from_checkpoint` recreates the adapters.

Run `python examples/lightning_module.py DIRECTORY`, where DIRECTORY has one subdirectory of images per class.
"""

import sys

import lightning
import timm
import torch
from torchvision.datasets import ImageFolder

import hyperpeft


class Classifier(lightning.LightningModule):
    def __init__(self, num_classes, backbone="vit_base_patch16_224.augreg_in21k"):
        super().__init__()
        self.save_hyperparameters()
        self.model = timm.create_model(backbone, pretrained=True, num_classes=num_classes)
        hyperpeft.inject(self.model, adapter="arc")

    def training_step(self, batch):
        images, labels = batch
        loss = torch.nn.functional.cross_entropy(self.model(images), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 1e-3, weight_decay=1e-4)


if __name__ == "__main__":
    dataset = ImageFolder(sys.argv[1])
    module = Classifier(len(dataset.classes))
    dataset.transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module.model))
    trainer = lightning.Trainer(max_epochs=10)
    trainer.fit(module, torch.utils.data.DataLoader(dataset, batch_size=32, shuffle=True))
    hyperpeft.save_adapter(module.model, "adapter.safetensors", metadata={"classes": dataset.classes})
