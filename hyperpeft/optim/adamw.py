"""AdamW, for linear probes and full fine-tuning."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from .base import ADAM_STATE_KEYS, MultiTensorOptimizer, ParameterGroup, TensorLists


class AdamW(MultiTensorOptimizer):
    """torch's fused AdamW kernel, with torch's default `betas` and `eps`."""

    def __init__(self, params: ParamsT, lr: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "betas": (0.9, 0.999), "eps": 1e-8})

    def get_state_keys(self, parameter: Tensor, group: Mapping[str, Any]) -> tuple[str, ...]:
        return ADAM_STATE_KEYS

    def update_parameters(self, tensors: TensorLists, group: ParameterGroup) -> None:
        beta1, beta2 = group["betas"]
        adamw(
            tensors.parameters,
            tensors.gradients,
            tensors.state["exp_avg"],
            tensors.state["exp_avg_sq"],
            max_exp_avg_sqs=[],
            state_steps=tensors.state["step"],
            fused=True,
            capturable=True,
            amsgrad=False,
            maximize=False,
            beta1=beta1,
            beta2=beta2,
            lr=group["lr"] if tensors.lr.is_cpu else tensors.lr,  # The CPU kernel takes it in float64.
            weight_decay=group["weight_decay"],
            eps=group["eps"],
        )
        increment_version(tensors.parameters)  # The fused kernel hides its writes from autograd.
