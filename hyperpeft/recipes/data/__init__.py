"""Dataset layouts, splits, image decoding and preprocessing."""

from .dataset import ImageDataset
from .discovery import find_images, list_subdirectories
from .evaluation_split import EvaluationSplit, select_evaluation_split
from .image_hashes import RunImageHashes, recover_image_hashes
from .inspection import inspect_images
from .intensity import validate_intensity_range
from .layouts import SPLIT_ALIASES, detect_list_protocol, normalize_class_name, read_dataset
from .pixels import PixelReader
from .preprocessing import Preprocessing
from .samples import Dataset, Sample, TableColumns, compute_samples_fingerprint, create_targets
from .splits import TrainingSplits, load_training_splits

__all__ = [
    "SPLIT_ALIASES",
    "Dataset",
    "EvaluationSplit",
    "ImageDataset",
    "PixelReader",
    "Preprocessing",
    "RunImageHashes",
    "Sample",
    "TableColumns",
    "TrainingSplits",
    "compute_samples_fingerprint",
    "create_targets",
    "detect_list_protocol",
    "find_images",
    "inspect_images",
    "list_subdirectories",
    "load_training_splits",
    "normalize_class_name",
    "read_dataset",
    "recover_image_hashes",
    "select_evaluation_split",
    "validate_intensity_range",
]
