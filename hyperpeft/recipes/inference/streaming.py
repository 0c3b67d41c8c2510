"""What `predict` and `embed` share when they stream to a file: validation, progress and the summary."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from ..files import check_output_available
from ..reporting.text import escape_control_characters
from ..training.distributed import is_distributed_launch, log_on_main_process

_MAX_LOGGED_ERRORS = 20


class StreamSummary(TypedDict):
    path: str | None  # Of the output file.
    images: int
    errors: int  # The number of those images that were unreadable.


def validate_output_file(path: Path, suffixes: Sequence[str], overwrite: bool) -> None:
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"--output must end in {' or '.join(suffixes)}, got {str(path)!r}")
    if path.is_dir():
        raise IsADirectoryError(f"--output {path} is a directory. Pass the name of a file.")
    if is_distributed_launch():
        raise ValueError(f"every process of torchrun would write {path}. Run the command in one process.")
    check_output_available(path, overwrite)


def record_image(summary: StreamSummary, path: str | None, error: str | None) -> None:
    summary["images"] += 1
    if error:
        summary["errors"] += 1
        if summary["errors"] <= _MAX_LOGGED_ERRORS:
            log_on_main_process(escape_control_characters(f"{path}: {error}"))
