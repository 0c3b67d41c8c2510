"""The `predict` command: label images with a trained adapter."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from hyperpeft._utils.atomic_write import write_atomically

from ..errors import raise_data_errors
from ..files import PathLike
from ..inference.inputs import find_image_paths
from ..inference.predictor import DEFAULT_BATCH_SIZE, Prediction, Predictor
from ..inference.spreadsheet import Cell, open_csv_writer
from ..inference.streaming import StreamSummary, record_image, validate_output_file
from ..training.distributed import show_progress


def predict(
    adapter: PathLike,
    images: PathLike | Sequence[PathLike],
    *,
    output: PathLike | TextIO | None = None,
    overwrite: bool = False,
    top_k: int | None = None,
    threshold: float | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    device: str = "auto",
    backbone: str | None = None,
) -> list[Prediction] | StreamSummary:
    """Predict each image in the files or directories `images`, as `Predictor.predict` does.

    Without `output`, returns the predictions, and raises ValueError if no image is readable. Otherwise
    streams them to that .csv or .jsonl file, or as JSON lines to that text stream, and returns their counts.
    """
    destination = Path(output) if isinstance(output, str | os.PathLike) else output
    if isinstance(destination, Path):
        validate_output_file(destination, (".csv", ".jsonl"), overwrite)
    paths = find_image_paths(images)
    predictor = Predictor(adapter, backbone=backbone, device=device)
    predictions = predictor.iterate_predictions(
        paths, top_k=top_k, threshold=threshold, batch_size=batch_size
    )
    if destination is None or isinstance(destination, Path) or not destination.isatty():
        predictions = iter(show_progress(predictions, "predicting", len(paths)))
    if destination is None:
        rows = list(predictions)
        if all("error" in row for row in rows):
            raise_data_errors([f"{row['path']}: {row['error']}" for row in rows])
        return rows

    summary = StreamSummary(
        path=str(destination) if isinstance(destination, Path) else None, images=0, errors=0
    )
    with _open_writer(destination, predictor, paths, top_k or 1) as write_prediction:
        for prediction in predictions:
            write_prediction(prediction)
            record_image(summary, prediction["path"], prediction.get("error"))
    return summary


@contextmanager
def _open_writer(
    destination: Path | TextIO, predictor: Predictor, paths: Sequence[str], top_k: int
) -> Iterator[Callable[[Prediction], None]]:
    if not isinstance(destination, Path):
        yield lambda prediction: print(json.dumps(prediction), file=destination, flush=True)
    elif destination.suffix.lower() == ".jsonl":
        with (
            write_atomically(destination) as temporary_path,
            temporary_path.open("w", encoding="utf-8") as file,
        ):
            yield lambda prediction: print(json.dumps(prediction), file=file)
    else:
        header = _get_csv_columns(predictor, top_k)
        with open_csv_writer(destination, [*predictor.classes, *paths]) as write_row:
            write_row(["path", *header, "error"])

            def write_prediction(prediction: Prediction) -> None:
                cells = [None] * len(header) if "error" in prediction else _get_csv_cells(prediction)
                write_row([prediction["path"], *cells, prediction.get("error")])

            yield write_prediction


def _get_csv_columns(predictor: Predictor, top_k: int) -> list[str]:
    """The prefixes keep a class named "path" or "error" apart from those columns."""
    if predictor.task == "regression":
        return [f"predicted_{name}" for name in predictor.classes]
    if predictor.task == "multi-label":
        return ["labels", *(f"probability_{name}" for name in predictor.classes)]
    suffixes = ["", *(f"_{rank}" for rank in range(2, min(top_k, len(predictor.classes)) + 1))]
    return [f"{name}{suffix}" for suffix in suffixes for name in ("label", "probability")]


def _get_csv_cells(prediction: Prediction) -> Sequence[Cell]:
    if "values" in prediction:
        return list(prediction["values"].values())
    if "class_probabilities" in prediction:
        return ["|".join(prediction["labels"]), *prediction["class_probabilities"].values()]
    return [
        cell for pair in zip(prediction["labels"], prediction["probabilities"], strict=True) for cell in pair
    ]
