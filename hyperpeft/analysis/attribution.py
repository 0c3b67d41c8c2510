"""DAAM, the dynamic accumulated attention map (arXiv 2503.14640)."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from einops import reduce
from torch import Tensor, nn

from ..backbones import discovery
from ..backbones.spec import AttentionLayers, ClassTokenAttention
from .inspection import (
    compute_patch_layout,
    iterate_batches,
    raise_as_not_applicable,
    use_eval_mode,
    validate_images,
)

type Target = int | Sequence[int] | Tensor | None


class Attribution(NamedTuple):
    block_maps: Tensor  # [B, blocks, rows, columns], not accumulated.
    classes: Tensor  # [B], the class that each image's maps explain.


def daam(model: nn.Module, inputs: Tensor, target: Target = None, *, accumulate: bool = True) -> Tensor:
    """Attribute a class score to patches, block by block: inputs [B, C, H, W] -> [B, blocks, rows, columns].

    A block's class token receives o = sum_i a_i v_i (heads concatenated). With g = d score / d o, patch i
    scores relu(relu(g) . a_i v_i), min-max scaled to 0..1 within the image. Map l is the sum of the scores
    up to block l, or those of block l alone with `accumulate=False`. `target` is one class, one per image,
    or None for the predicted class.
    """
    block_maps = compute_attribution(model, inputs, target).block_maps
    return block_maps.cumsum(1) if accumulate else block_maps


def compute_attribution(model: nn.Module, inputs: Tensor, target: Target) -> Attribution:
    validate_images(inputs)
    attention = get_class_token_attention(model)
    batch_scores = []
    classes: list[int] = []
    with (
        use_eval_mode(model, *attention.fused_attention_flags),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        target_classes = _expand_target(target, len(inputs), attention.class_count)
        for batch in iterate_batches(model, inputs):
            start = len(classes)
            batch_targets = None if target_classes is None else target_classes[start : start + len(batch)]
            scores, batch_classes = _score_batch(model, attention.layers, batch, batch_targets)
            batch_scores.append(scores)
            classes += batch_classes
    patch_scores = torch.cat(batch_scores)[..., attention.prefix_tokens :].relu()
    patch_scores = patch_scores - patch_scores.amin(-1, keepdim=True)
    patch_scores = patch_scores / patch_scores.amax(-1, keepdim=True).clamp_min(torch.finfo().tiny)
    layout = compute_patch_layout(model, inputs, patch_scores.shape[-1])
    return Attribution(patch_scores.unflatten(-1, layout.grid_shape), torch.tensor(classes))


def get_class_token_attention(model: nn.Module) -> ClassTokenAttention:
    """The attention layers of the backbone in `model`. Raises NotApplicableError if DAAM is undefined."""
    with raise_as_not_applicable(
        "DAAM does not apply: {reason}. DAAM needs a ViT that classifies its class token."
    ):
        backbone = discovery.find_backbone(model)
        return discovery.get_library(backbone).find_class_token_attention(backbone)


def _expand_target(target: Target, image_count: int, class_count: int) -> list[int] | None:
    """One class index per image, or None if `target` is None."""
    if target is None:
        return None
    classes = torch.as_tensor(target).flatten().tolist()
    are_valid_indices = all(type(index) is int and 0 <= index < class_count for index in classes)
    if len(classes) not in (1, image_count) or not are_valid_indices:
        raise ValueError(
            f"target must be one class from 0 to {class_count - 1}, "
            f"or one for each of {image_count} images, got {target}"
        )
    return classes * (image_count // len(classes))


def _score_batch(
    model: nn.Module, layers: list[AttentionLayers], batch: Tensor, classes: list[int] | None
) -> tuple[Tensor, list[int]]:
    """The token scores [B, blocks, N], and the classes that they explain: `classes`, or the predictions."""
    # The input requires a gradient, so that a fully frozen model builds a graph too.
    logits, weights, outputs = _record_attention(model, layers, batch.clone().requires_grad_())
    if classes is None:
        classes = logits.argmax(1).tolist()
    class_score = logits[range(len(batch)), classes].sum()
    gradients = torch.autograd.grad(class_score, outputs, retain_graph=True)
    block_scores = list(map(_compute_token_scores, weights, outputs, gradients, strict=True))
    return torch.stack(block_scores, 1), classes


def _record_attention(
    model: nn.Module, layers: list[AttentionLayers], batch: Tensor
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """The logits, and each block's attention weights [B, heads, N, N] and weighted values [B, N, D]."""
    weights: list[Tensor] = []
    outputs: list[Tensor] = []
    with ExitStack() as stack:
        for weights_consumer, values_consumer in layers:
            stack.enter_context(
                weights_consumer.register_forward_pre_hook(lambda _, args: weights.append(args[0]))
            )
            stack.enter_context(
                values_consumer.register_forward_pre_hook(lambda _, args: outputs.append(args[0]))
            )
        return model(batch), weights, outputs


def _compute_token_scores(weights: Tensor, output: Tensor, gradient: Tensor) -> Tensor:
    """relu(g) . a_i v_i for each token i: [B, N].

    o is linear in a, so backpropagating relu(g) from o to a_i gives relu(g) . v_i. This is independent of
    how the model computes q, k and v (rotary embeddings, relative positions, q/k norms, separate biases).
    """
    (weight_gradients,) = torch.autograd.grad(output[:, 0], weights, gradient[:, 0].relu(), retain_graph=True)
    head_scores = weights.detach()[:, :, 0].float() * weight_gradients[:, :, 0]  # Query 0 is the class token.
    return reduce(head_scores, "b heads n -> b n", "sum").cpu()
