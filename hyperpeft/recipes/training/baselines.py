"""The baselines that the adapters are compared with: peft's LoRA and full fine-tuning.

Both start from a linear probe and end as a linear probe with modified backbone weights, which an adapter
file can store.
"""

from typing import Any

import torch
from torch import Tensor, nn

import hyperpeft
from hyperpeft._utils.validation import validate_float, validate_integer, validate_non_negative

from ..dependencies import require_packages
from ..parsing import parse_list
from ..settings import Settings

# Each baseline's options, with their values in the paper's recipe. The default recipe overrides some.
OPTIONS: dict[str, dict[str, Any]] = {
    "lora": {"rank": 8, "scale": 1.0, "dropout": 0.0, "noise": 0.0, "targets": "qkv"},
    "full": {},
}
MAX_LORA_RANK = 4096


def prepare_baseline(model: nn.Module, settings: Settings) -> None:
    """Make the parameters of the baseline `settings.adapter` trainable, and freeze the others."""
    supported_options = OPTIONS[settings.adapter]
    given_options = set(settings.options)
    given_options |= {name for name in ("placement", "blocks") if getattr(settings, name) is not None}
    if set(settings.sites) != {"attn", "mlp"}:
        given_options.add("sites")
    if unsupported_options := given_options - supported_options.keys():
        raise ValueError(
            f"adapter {settings.adapter!r} has no option {min(unsupported_options)!r}. "
            f"It takes: {', '.join(supported_options) or 'none'}"
        )
    hyperpeft.inject(model, adapter="none")
    if settings.adapter == "full":
        model.requires_grad_(True)
    else:
        add_lora(model, **settings.options)


def add_lora(model: nn.Module, **options: object) -> None:
    """Add peft's LoRA in place. Parameters that were trainable stay trainable."""
    require_packages("peft", extra="bench")
    import peft

    options = OPTIONS["lora"] | options
    rank = validate_integer("rank", options["rank"], 1, MAX_LORA_RANK)
    scale = validate_float("scale", options["scale"])
    dropout = validate_float("dropout", options["dropout"])
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, got {dropout!r}")
    noise = validate_non_negative("noise", options["noise"])
    targets = parse_list(options["targets"])
    for target in targets:  # peft raises only if none of the targets exists.
        if not any(f".{path}".endswith(f".{target}") for path, _ in model.named_modules()):
            raise ValueError(
                f"the model has no layer {target!r} for LoRA. Select other layers with --option targets=A+B."
            )
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=scale * rank,  # type: ignore[arg-type]
        lora_dropout=dropout,
        target_modules=targets,
    )
    for module in model.modules():
        # Without this flag, BEiT, EVA and SwinV2 read qkv.weight directly, which bypasses LoRA.
        if hasattr(module, "qkv_bias_separate"):
            module.qkv_bias_separate = True  # type: ignore[assignment]
    trainable_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    peft.inject_adapter_in_model(config, model)
    for parameter in trainable_parameters:
        parameter.requires_grad_(True)
    for path, layer in list(model.named_modules()):
        if noise and path.endswith(".lora_B.default") and isinstance(layer, nn.Linear):
            model.set_submodule(path, _NoisyLinear(layer, noise))


class _NoisyLinear(nn.Linear):
    """LoRA's up-projection, with the adapters' `noise`: a random factor for each image and channel."""

    def __init__(self, layer: nn.Linear, noise: float) -> None:
        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        self.weight, self.noise = layer.weight, noise

    def forward(self, input: Tensor) -> Tensor:
        update = super().forward(input)
        if not self.training:
            return update
        shape = update.shape[0], *(1,) * (update.ndim - 2), self.out_features
        return update * update.new_empty(shape).normal_(1, self.noise)


@torch.enable_grad()
def check_lora_gradients(model: nn.Module, images: Tensor) -> None:
    """Raise if a LoRA layer receives no gradient, since the run would silently train without it."""
    factors = {name: parameter for name, parameter in model.named_parameters() if ".lora_B." in name}
    gradients = torch.autograd.grad(model(images).sum(), list(factors.values()), allow_unused=True)
    for name, gradient in zip(factors, gradients, strict=True):
        if gradient is None:
            raise ValueError(
                f"LoRA on {name.partition('.lora_B')[0]} would not train, since the model does not call "
                "that layer. Select other layers with --option targets=A+B."
            )


def merge_lora(model: nn.Module) -> None:
    """Merge each LoRA into its base layer, and mark that weight as trainable so that it is saved."""
    from peft.tuners.lora import LoraLayer

    for path, layer in list(model.named_modules()):
        if isinstance(layer, LoraLayer):
            layer.merge()
            layer.get_base_layer().weight.requires_grad_(True)
            model.set_submodule(path, layer.get_base_layer())
