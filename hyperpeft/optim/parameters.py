"""Sort a model's parameters into sets, each of which has one default learning rate."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import nn

from .._utils.module_tree import get_named_tensors
from ..backbones.discovery import find_backbone, unwrap_model
from ..core.freezing import get_peft_tensors
from ..core.heads import Head
from ..core.manager import AdapterManager


@dataclass
class ParameterSet:
    method: str  # An adapter's kind, "lora" or "full". It selects the defaults.
    parameters: set[nn.Parameter]
    # "method": what the method trains. "unfrozen": pretrained weights. "outer": layers around the backbone.
    role: Literal["method", "unfrozen", "outer"] = "method"


class ModelParameters(NamedTuple):
    backbone: nn.Module
    ordered: list[nn.Parameter]  # All of the model's, frozen ones included.
    sets: list[ParameterSet]  # Disjoint. The adapters come first, in the order of their creation.
    lookup_parameters: set[nn.Parameter]  # Of classifiers and embeddings, whose rows are independent.


def classify_parameters(model: nn.Module) -> ModelParameters:
    """The trainable parameters, and those of inactive adapters, which become trainable on activation."""
    root = unwrap_model(model)
    manager = AdapterManager.find(root)
    backbone = manager.backbone if manager else find_backbone(root)
    ordered = list(root.parameters())
    trainable = {parameter for parameter in ordered if parameter.requires_grad}

    sets: list[ParameterSet] = []
    classifier_parameters = _get_classifier_parameters(Head.from_backbone(backbone))
    unassigned_head = classifier_parameters & trainable
    active_method = "none"
    if manager is not None:
        for name, entry in manager.entries.items():
            head_parameters = _get_classifier_parameters(manager.get_head(name))
            classifier_parameters |= head_parameters
            owned = head_parameters | set(manager.get_adapter_parameters(name).values())
            if name == manager.state.active_name:
                owned, unassigned_head, active_method = owned & trainable, set(), entry.spec.kind
            sets.append(ParameterSet(entry.spec.kind, owned))
    if unassigned_head or not sets:
        sets.append(ParameterSet("none", unassigned_head))

    peft_parameters = trainable & set(get_peft_tensors(backbone, "").values())
    base_parameters = set(ordered) & set(get_named_tensors(backbone, "").values())
    pretrained = base_parameters - classifier_parameters - peft_parameters
    if [parameter_set.method for parameter_set in sets] == ["none"]:
        # LoRA and full fine-tuning are a linear probe with more trainable parameters.
        if pretrained <= trainable:
            sets = [ParameterSet("full", trainable & set(backbone.parameters()))]
        elif peft_parameters:
            sets = [ParameterSet("lora", sets[0].parameters | peft_parameters)]
        active_method = sets[0].method

    remaining = trainable.difference(*(parameter_set.parameters for parameter_set in sets))
    extra_sets = [
        ParameterSet("lora", remaining & peft_parameters),
        ParameterSet("full", remaining & pretrained, "unfrozen"),
        ParameterSet(active_method, remaining - peft_parameters - pretrained, "outer"),
    ]
    sets += [parameter_set for parameter_set in extra_sets if parameter_set.parameters]
    return ModelParameters(backbone, ordered, sets, classifier_parameters | _get_embedding_parameters(root))


def _get_classifier_parameters(head: Head) -> set[nn.Parameter]:
    return {parameter for classifier in head.get_classifiers() for parameter in classifier.parameters()}


def _get_embedding_parameters(root: nn.Module) -> set[nn.Parameter]:
    embeddings = [module for module in root.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    return {parameter for embedding in embeddings for parameter in embedding.parameters()}
