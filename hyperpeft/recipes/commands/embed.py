"""The `embed` command: write the features of images, for retrieval or clustering."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hyperpeft._utils.atomic_write import write_atomically

from ..files import PathLike
from ..inference.inputs import find_image_paths
from ..inference.predictor import DEFAULT_BATCH_SIZE, Predictor
from ..inference.spreadsheet import open_csv_writer
from ..inference.streaming import StreamSummary, record_image, validate_output_file
from ..training.distributed import show_progress


class EmbeddingSummary(StreamSummary):
    index: str  # The path of the CSV file that names the image of each row.
    features: int


def embed(
    adapter: PathLike,
    images: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    overwrite: bool = False,
    normalize: bool = False,
    batch_size: int = DEFAULT_BATCH_SIZE,
    device: str = "auto",
    backbone: str | None = None,
) -> EmbeddingSummary:
    """Stream float32 [N, D] to `output`, NAME.npy, and each row's path and error to NAME.index.csv.

    The row of an unreadable image is zero, so that it has no similarity to any other.
    """
    array_path = Path(output)
    validate_output_file(array_path, (".npy",), overwrite)
    index_path = array_path.with_suffix(".index.csv")
    validate_output_file(index_path, (".csv",), overwrite)
    paths = find_image_paths(images)
    predictor = Predictor(adapter, backbone=backbone, device=device)
    feature_count = predictor.feature_count
    summary = EmbeddingSummary(
        path=str(array_path), index=str(index_path), images=0, errors=0, features=feature_count
    )
    embeddings = predictor.iterate_embeddings(paths, normalize=normalize, batch_size=batch_size)
    with (
        open_csv_writer(index_path, paths) as write_row,
        write_atomically(array_path) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        # A memory map would count the whole array as resident memory.
        header = {"descr": "<f4", "fortran_order": False, "shape": (len(paths), feature_count)}
        np.lib.format.write_array_header_1_0(file, header)
        write_row(["path", "error"])
        for status, features in show_progress(embeddings, "embedding", len(paths)):
            row = np.zeros(feature_count) if features is None else features.numpy().reshape(feature_count)
            file.write(row.astype("<f4").tobytes())
            write_row(status)
            record_image(summary, *status)
    return summary
