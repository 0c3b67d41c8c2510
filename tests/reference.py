"""The papers' equations, computed one token at a time. Imports nothing from hyperpeft."""

import torch
from torch.nn.functional import gelu


def compute_bottleneck(parameters, vector):
    hidden = gelu(parameters["down.weight"] @ vector + parameters.get("down.bias", 0))
    return parameters["up.weight"] @ hidden + parameters.get("up.bias", 0)


def apply_token_adapter(parameters, x):
    outputs = []
    for tokens in x:
        updates = torch.stack([compute_bottleneck(parameters, token) for token in tokens])
        outputs.append(tokens + parameters["scale"] * updates)
    return torch.stack(outputs)


def compute_routing_weights(prototypes, token, temperature):
    cosines = torch.stack([token @ prototype / (token.norm() * prototype.norm()) for prototype in prototypes])
    exponentials = (cosines / temperature).exp()
    return exponentials / exponentials.sum()


def apply_hyper_adapter(parameters, x, temperature, prefix_tokens, cls_update, self_loop, mask=None):
    prototypes, scale = parameters["prototypes"], parameters["scale"]
    outputs = []
    for image_index, tokens in enumerate(x):
        unmasked_indices = [i for i in range(len(tokens)) if mask is None or mask[image_index, i]]
        patch_indices = [i for i in unmasked_indices if i >= prefix_tokens]
        routing = {i: compute_routing_weights(prototypes, tokens[i], temperature) for i in patch_indices}
        hyperedge_updates = []
        for k in range(len(prototypes)):
            weighted_sum = sum(routing[i][k] * tokens[i] for i in patch_indices)
            total_weight = sum(routing[i][k] for i in patch_indices)
            hyperedge_updates.append(compute_bottleneck(parameters, weighted_sum / total_weight))
        output_tokens = list(tokens)
        for i in patch_indices:
            update = sum(routing[i][k] * hyperedge_updates[k] for k in range(len(prototypes)))
            output_tokens[i] = output_tokens[i] + scale * update
        if cls_update == "mean":
            for i in range(prefix_tokens):
                output_tokens[i] = output_tokens[i] + scale * sum(hyperedge_updates) / len(prototypes)
        if self_loop:
            for i in unmasked_indices:
                output_tokens[i] = output_tokens[i] + scale * compute_bottleneck(parameters, tokens[i])
        outputs.append(torch.stack(output_tokens))
    return torch.stack(outputs)


def apply_arc_adapter(parameters, x, bias_first):
    down = parameters["projection"]
    up = parameters.get("up", down)
    bias = parameters.get("bias", 0)
    matrix = torch.eye(len(down), dtype=x.dtype) + down @ torch.diag(parameters["coefficients"]) @ up.t()
    return (x + bias) @ matrix if bias_first else x @ matrix + bias
