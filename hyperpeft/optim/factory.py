"""Build the optimizer of the default recipe, with its parameter groups."""

from fnmatch import fnmatch
from typing import Any

import torch
from torch import nn

from .._utils.optimizer_defaults import (
    ALGORITHMS,
    DEFAULT_WEIGHT_DECAY,
    get_default_head_lr,
    get_optimizer_defaults,
)
from .._utils.validation import validate_choice, validate_non_negative
from .adamw import AdamW
from .muon import Muon
from .parameters import ModelParameters, ParameterSet, classify_parameters

# The options of a matrix under Muon, by the role of its set. Without an option, its shape decides.
_MATRIX_OPTIONS = {"method": {"use_muon": True}, "unfrozen": {"use_fallback": True}, "outer": {}}


def create_optimizer(
    model: nn.Module,
    lr: float | None = None,
    weight_decay: float | None = None,
    *,
    algorithm: str | None = None,
    head_lr: float | None = None,
) -> torch.optim.Optimizer:
    """The optimizer of `hyperpeft train`, for the trainable parameters and those of inactive adapters.

    Args:
        model: An adapted model, a wrapper of it, or a module that holds it.
        lr: The learning rate. By default each adapter has the rate of its kind, and unfrozen backbone
            weights have that of full fine-tuning.
        weight_decay: Decoupled, on matrices only. The default is 1e-4.
        algorithm: "muon", which uses NAdamW for heads and vectors, or "adamw". The default is "muon",
            except for linear probes and full fine-tuning.
        head_lr: Under "muon", the learning rate of the classifier's weight. The default is `lr`, but
            at most 2.5e-3 beside an adapter or LoRA.
    """
    head_lr = None if head_lr is None else validate_non_negative("head_lr", head_lr)
    lr = None if lr is None else validate_non_negative("lr", lr)
    weight_decay = validate_non_negative(
        "weight_decay", DEFAULT_WEIGHT_DECAY if weight_decay is None else weight_decay
    )
    if algorithm is not None:
        validate_choice("algorithm", algorithm, ALGORITHMS)
    parameters = classify_parameters(model)
    if not any(parameter_set.parameters for parameter_set in parameters.sets):
        raise ValueError("model has no trainable parameters. Call inject or load_adapter first.")
    if algorithm is None:
        algorithms = {get_optimizer_defaults(item.method).algorithm for item in parameters.sets}
        algorithm = "muon" if "muon" in algorithms else "adamw"
    if head_lr is not None and algorithm != "muon":
        raise ValueError(f"head_lr={head_lr} needs algorithm='muon'. Under {algorithm!r}, the head has lr.")

    groups = []
    for parameter_set in parameters.sets:
        set_lr = get_optimizer_defaults(parameter_set.method, algorithm).lr if lr is None else lr
        if algorithm == "muon":
            set_head_lr = get_default_head_lr(parameter_set.method, set_lr) if head_lr is None else head_lr
            set_groups = _build_muon_groups(parameter_set, parameters, weight_decay, set_head_lr)
        else:
            set_groups = _build_adamw_groups(parameter_set, parameters, weight_decay)
        groups += [{"lr": set_lr} | group for group in set_groups]
    optimizer_class = Muon if algorithm == "muon" else AdamW
    return optimizer_class(groups, groups[0]["lr"], weight_decay)


# A stored optimizer state refers to parameters by index, so the order of the groups is part of resume.pt.


def _build_muon_groups(
    parameter_set: ParameterSet, parameters: ModelParameters, weight_decay: float, head_lr: float
) -> list[dict[str, Any]]:
    members = [parameter for parameter in parameters.ordered if parameter in parameter_set.parameters]
    matrices = [parameter for parameter in members if parameter.ndim > 1]
    hidden_matrices = [matrix for matrix in matrices if matrix not in parameters.lookup_parameters]
    lookup_matrices = [matrix for matrix in matrices if matrix in parameters.lookup_parameters]
    vectors = [parameter for parameter in members if parameter.ndim <= 1]
    # In the other sets, the lookup matrices are embeddings.
    lookup_options = {"lr": head_lr} if parameter_set.role == "method" else {}
    return [
        {"params": hidden_matrices, "weight_decay": weight_decay, **_MATRIX_OPTIONS[parameter_set.role]},
        {"params": lookup_matrices, "weight_decay": weight_decay, "use_fallback": True, **lookup_options},
        {"params": vectors, "weight_decay": 0.0, "use_fallback": True},
    ]


def _build_adamw_groups(
    parameter_set: ParameterSet, parameters: ModelParameters, weight_decay: float
) -> list[dict[str, Any]]:
    """Vectors, biases and the parameters that the backbone lists, such as `pos_embed`, do not decay."""
    patterns = ["*.bias", *getattr(parameters.backbone, "no_weight_decay", set)()]
    exempt_parameters = {
        parameter
        for name, parameter in parameters.backbone.named_parameters()
        if any(fnmatch(name, pattern) for pattern in patterns)
    }
    undecayed: list[nn.Parameter] = []
    decayed: list[nn.Parameter] = []
    for parameter in parameters.ordered:
        if parameter in parameter_set.parameters:
            has_decay = weight_decay > 0 and parameter.ndim > 1 and parameter not in exempt_parameters
            (decayed if has_decay else undecayed).append(parameter)
    groups = [{"params": undecayed, "weight_decay": 0.0}, {"params": decayed, "weight_decay": weight_decay}]
    return [group for group in groups if group["params"]]
