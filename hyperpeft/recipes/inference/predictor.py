"""`Predictor`: a trained adapter that is loaded once, for predictions and embeddings in memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NotRequired, TypedDict, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from hyperpeft._utils.validation import validate_float, validate_integer

from ..errors import raise_data_errors
from ..files import PathLike
from ..settings import Settings
from ..training.devices import resolve_device
from ..training.trained_model import load_trained_model
from .batches import ImageInput, ImageStatus, iterate_batches, iterate_sources

DEFAULT_BATCH_SIZE = 32
DEFAULT_THRESHOLD = 0.5

type Images = ImageInput | Iterable[ImageInput]


class Prediction(TypedDict):
    """An unreadable image has only `path` and `error`."""

    path: str | None  # None for an image in memory.
    labels: NotRequired[list[str]]  # The most probable first.
    probabilities: NotRequired[list[float]]
    class_probabilities: NotRequired[dict[str, float]]  # Of every class of a multi-label task.
    values: NotRequired[dict[str, float]]  # Of every regression target.
    error: NotRequired[str]


class Predictor:
    """Applies an adapter file, a run directory or "hf-hub:owner/repo". Several threads may share it.

    An image is a path, a PIL image, or a tensor [C, H, W] of uint8 or of floats from 0 to 1. The methods take
    one image, a directory, a tensor [B, C, H, W], or an iterable of those, and preprocess as the run did.

    Attributes:
        task: "single-label", "multi-label" or "regression".
        classes: The names of the classes, or of the regression targets.
        feature_count: D, the length of an embedding.
        model: The adapted timm model, in eval mode.
    """

    def __init__(self, adapter: PathLike, *, backbone: PathLike | None = None, device: str = "auto") -> None:
        self.device = resolve_device(device)
        self._trained = load_trained_model(adapter, backbone)
        self._normalize = self._trained.preprocessing.create_normalizer(self.device)
        self.task, self.classes = self._trained.task, self._trained.classes
        self.model = self._trained.model.requires_grad_(False).to(self.device)
        self.feature_count = cast(int, self.model.head_hidden_size)

    def predict(
        self,
        images: Images,
        *,
        top_k: int | None = None,
        threshold: float | None = None,
        batch_size: int = DEFAULT_BATCH_SIZE,
    ) -> list[Prediction]:
        """One prediction for each image, in order. That of an unreadable image has an "error".

        Args:
            top_k: The most labels per image. The default is 1, and no limit for a multi-label task.
            threshold: For a multi-label task, the least probability of a label. The default is 0.5.
        """
        return list(self.iterate_predictions(images, top_k=top_k, threshold=threshold, batch_size=batch_size))

    def embed(
        self, images: Images, *, normalize: bool = False, batch_size: int = DEFAULT_BATCH_SIZE
    ) -> Tensor:
        """The features that the classifier receives: float32 [N, D] on the CPU, of length 1 if `normalize`.

        Raises ValueError, naming the unreadable images, if there are any.
        """
        rows, errors = [], []
        embeddings = self.iterate_embeddings(images, normalize=normalize, batch_size=batch_size)
        for index, (status, features) in enumerate(embeddings):
            if features is None:
                errors.append(f"{status.path or f'image {index}'}: {status.error}")
            else:
                rows.append(features)
        raise_data_errors(errors)
        return torch.stack(rows) if rows else torch.empty(0, self.feature_count)

    def iterate_predictions(
        self,
        images: Images,
        *,
        top_k: int | None = None,
        threshold: float | None = None,
        batch_size: int = DEFAULT_BATCH_SIZE,
    ) -> Iterator[Prediction]:
        """`predict`, one image at a time, in bounded memory."""
        top_k, threshold = self._resolve_options(top_k, threshold)
        return (
            Prediction(path=status.path, error=status.error or "")
            if outputs is None
            else self._create_prediction(status.path, outputs, top_k, threshold)
            for status, outputs in self._iterate_outputs(images, self.model, batch_size)
        )

    def iterate_embeddings(
        self, images: Images, *, normalize: bool = False, batch_size: int = DEFAULT_BATCH_SIZE
    ) -> Iterator[tuple[ImageStatus, Tensor | None]]:
        """Yield ((path, error), features [D]) in bounded memory. An unreadable image has no features."""

        def compute_embeddings(inputs: Tensor) -> Tensor:
            features = self._compute_features(inputs)
            return F.normalize(features) if normalize else features

        return self._iterate_outputs(images, compute_embeddings, batch_size)

    def _compute_features(self, inputs: Tensor) -> Tensor:
        model = cast(Any, self.model)
        return model.forward_head(model.forward_features(inputs), pre_logits=True).flatten(1)

    def _resolve_options(self, top_k: int | None, threshold: float | None) -> tuple[int, float]:
        self._trained.require_classifier()
        if top_k is not None and self.task == "regression":
            raise ValueError("top_k does not apply to a regression adapter. Omit it.")
        if threshold is not None and self.task != "multi-label":
            raise ValueError(
                f"threshold applies only to a multi-label adapter, not a {self.task} one. Omit it."
            )
        if top_k is None:
            top_k = 1 if self.task == "single-label" else len(self.classes)
        threshold = DEFAULT_THRESHOLD if threshold is None else validate_float("threshold", threshold)
        if not 0 <= threshold <= 1:
            raise ValueError(f"threshold must be from 0 to 1, got {threshold!r}")
        return min(validate_integer("top_k", top_k, 1), len(self.classes)), threshold

    def _iterate_outputs(
        self, images: Images, forward: Callable[[Tensor], Tensor], batch_size: int
    ) -> Iterator[tuple[ImageStatus, Tensor | None]]:
        batch_size = Settings(batch_size=batch_size).batch_size
        for statuses, pixels in iterate_batches(iterate_sources(images), self._trained, batch_size):
            rows: Iterator[Tensor] = iter(())
            if pixels is not None:
                # Always in float32, so that all commands agree.
                with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                    outputs = forward(self._normalize(pixels.to(self.device)))
                # A pooled class token is a view, which would keep all the tokens in memory.
                rows = iter(outputs.to("cpu", copy=True))
            for status in statuses:
                yield status, None if status.error else next(rows)

    def _create_prediction(
        self, path: str | None, outputs: Tensor, top_k: int, threshold: float
    ) -> Prediction:
        if self.task == "regression":
            return Prediction(path=path, values=dict(zip(self.classes, outputs.tolist(), strict=True)))
        is_multi_label = self.task == "multi-label"
        probabilities = outputs.sigmoid() if is_multi_label else outputs.softmax(0)
        if is_multi_label:
            top_k = min(top_k, int((probabilities >= threshold).sum()))
        labels = outputs.topk(top_k).indices
        prediction = Prediction(
            path=path,
            labels=[self.classes[label] for label in labels.tolist()],
            probabilities=probabilities[labels].tolist(),
        )
        if is_multi_label:
            prediction["class_probabilities"] = dict(zip(self.classes, probabilities.tolist(), strict=True))
        return prediction
