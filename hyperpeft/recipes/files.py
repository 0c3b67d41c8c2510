"""The files that the commands read and write: their names, overwrite protection and JSON."""

import json
import os
from pathlib import Path
from typing import Any

from hyperpeft._utils.atomic_write import write_atomically

type PathLike = str | os.PathLike[str]

# The files of a run directory.
ADAPTER_FILENAME = "adapter.safetensors"
RESULT_FILENAME = "result.json"
CHECKPOINT_FILENAME = "resume.pt"
CURVES_FILENAME = "curves.png"
MODEL_CARD_FILENAME = "README.md"
TENSORBOARD_DIRECTORY_NAME = "tensorboard"


def resolve_adapter_path(adapter: PathLike) -> str:
    """The adapter file of `adapter` if that is a run directory, otherwise `adapter` itself."""
    return str(Path(adapter, ADAPTER_FILENAME) if Path(adapter).is_dir() else adapter)


def check_output_available(path: Path, overwrite: bool) -> None:
    """Raise if `path` is a file or a non-empty directory, unless `overwrite` is set."""
    if overwrite or not path.exists():
        return
    is_empty_directory = path.is_dir() and not any(path.iterdir())
    if not is_empty_directory:
        raise FileExistsError(f"{path} exists. Choose another --output, or pass --overwrite to replace it.")


def write_json(path: Path, value: object) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=1, allow_nan=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in `path`, or {} if the file is missing or does not contain one."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError, RecursionError, ValueError:
        return {}
    return value if isinstance(value, dict) else {}
