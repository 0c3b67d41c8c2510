"""Parsing and path resolution that the list layouts share."""

import json
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ...errors import raise_data_errors
from ...settings import MAX_CLASSES
from ..discovery import normalize_unicode
from ..samples import Dataset, Sample

_LABEL = re.compile(r"([0-9]{1,18})(\.0+)?")
_PROBED_ENTRY_COUNT = 100  # The entries that decide which base directory a list's paths are relative to.


class ListEntry(NamedTuple):
    line_number: int
    path: str
    label: str  # As written in the file; empty if it is missing.


def find_list_files(
    root: Path, filenames: Mapping[str, Sequence[str]], requested_splits: Sequence[str]
) -> dict[str, Path]:
    """For each requested split, the first of its `filenames` that exists."""
    files = {}
    for split in requested_splits:
        existing = [root / name for name in filenames.get(split, ()) if (root / name).is_file()]
        if existing:
            files[split] = existing[0]
    return files


def get_image_directories(root: Path) -> list[Path]:
    return [root / "images", root / "Images", root]


def read_text_lists(root: Path, files: Mapping[str, Path], base_directories: Sequence[Path]) -> Dataset:
    """Read one list file for each split, and the class names from classes.txt if `root` has one."""
    classes = []
    if (root / "classes.txt").is_file():
        classes = [normalize_unicode(line) for _, line in _read_lines(root / "classes.txt")]
        if not classes:
            raise ValueError(f"{root / 'classes.txt'} is empty. Write one class name per line, or delete it.")
    class_count = len(classes) or MAX_CLASSES
    errors: list[str] = []
    splits = {
        split: resolve_entries(file, _read_text_entries(file), base_directories, class_count, errors)
        for split, file in files.items()
    }
    raise_data_errors(errors)
    if not classes:
        max_label = max((sample.label for samples in splits.values() for sample in samples), default=-1)
        classes = [str(label) for label in range(max_label + 1)]
    return Dataset(classes, splits)


def resolve_entries(
    file: Path,
    entries: Sequence[ListEntry],
    base_directories: Sequence[Path],
    class_count: int | None,
    errors: list[str],
) -> list[Sample]:
    """Convert the `entries` of `file` to samples, and append a message to `errors` for each invalid one."""
    if not entries:
        errors.append(f"{file}: lists no images")
    base_directory = _choose_base_directory(entries, base_directories)
    samples = []
    for entry in entries:
        origin = f"{file}:{entry.line_number}: "
        if not (match := _LABEL.fullmatch(entry.label)):
            text = f"{entry.path} {entry.label}".strip()
            errors.append(f"{origin}expected a path and an integer label, found {text[:200]!r}")
            continue
        label = int(match[1])
        if class_count is not None and label >= class_count:
            errors.append(f"{origin}label {label} is outside the classes, which are 0 to {class_count - 1}")
        elif path := find_file(base_directory, entry.path):
            samples.append(Sample(path, label, origin))
        else:
            errors.append(f"{origin}{base_directory / entry.path} does not exist")
    return samples


def read_text(file: Path) -> str:
    """Decode UTF-8, or the UTF-16 that PowerShell writes, and normalize the line endings."""
    data = file.read_bytes()
    try:
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{file}:{line_number}: this is not UTF-8 text. Save the file as UTF-8.") from None


def _read_lines(file: Path) -> list[tuple[int, str]]:
    """The non-blank lines, stripped, each with its line number."""
    lines = enumerate(read_text(file).split("\n"), start=1)
    return [(line_number, line.strip()) for line_number, line in lines if line.strip()]


def _read_text_entries(file: Path) -> list[ListEntry]:
    entries = []
    for line_number, line in _read_lines(file):
        path, *label = line.rsplit(maxsplit=1)
        entries.append(ListEntry(line_number, path, label[0] if label else ""))
    return entries


def _choose_base_directory(entries: Sequence[ListEntry], candidates: Sequence[Path]) -> Path:
    for directory in candidates:
        if any(find_file(directory, entry.path) for entry in entries[:_PROBED_ENTRY_COUNT]):
            return directory
    return candidates[0]


def find_file(directory: Path, relative_path: str) -> str | None:
    """Find the file under either path separator and either Unicode normal form."""
    relative_path = relative_path.replace("\\", "/")
    for spelling in (
        relative_path,
        normalize_unicode(relative_path),
        unicodedata.normalize("NFD", relative_path),
    ):
        # File names are UTF-8 on disk even if the locale's encoding is not.
        path = os.path.join(directory, os.fsdecode(spelling.encode(errors="surrogatepass")))
        if os.path.isfile(path):
            return path
    return None
