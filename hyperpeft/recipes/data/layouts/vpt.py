"""VPT's layout: one JSON object of {path: class id} for each split."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from ...errors import raise_data_errors
from ..discovery import normalize_unicode
from ..samples import Dataset
from .list_files import ListEntry, find_list_files, get_image_directories, read_text, resolve_entries

FILENAMES = {split: [f"{split}.json"] for split in ("train", "val", "test")}
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"(?P<colon>\s*:)?')
_EXPECTED_STRUCTURE = 'The file must contain {"path": class id, ...}.'


def read_vpt_lists(root: Path, requested_splits: Sequence[str]) -> Dataset:
    """Class ids are renumbered in sorted order, and serve as the class names."""
    errors: list[str] = []
    splits = {}
    for split, file in find_list_files(root, FILENAMES, requested_splits).items():
        # A JSON object is unordered, so the order of its keys must not affect the run.
        entries = sorted(
            read_json_entries(file), key=lambda entry: normalize_unicode(entry.path).replace("\\", "/")
        )
        splits[split] = resolve_entries(file, entries, get_image_directories(root), None, errors)
    raise_data_errors(errors)
    class_ids = sorted({sample.label for samples in splits.values() for sample in samples})
    labels = {class_id: label for label, class_id in enumerate(class_ids)}
    for split, samples in splits.items():
        splits[split] = [sample._replace(label=labels[sample.label]) for sample in samples]
    return Dataset([str(class_id) for class_id in class_ids], splits)


def read_json_entries(file: Path) -> list[ListEntry]:
    text = read_text(file)
    try:
        pairs = json.loads(text, object_pairs_hook=tuple)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{file}:{error.lineno}: {error.msg} (column {error.colno}). {_EXPECTED_STRUCTURE}"
        ) from None
    if not isinstance(pairs, tuple) or any(isinstance(label, tuple | list) for _, label in pairs):
        raise ValueError(f"{file}:1: unexpected JSON structure. {_EXPECTED_STRUCTURE}")

    # The json module reports no positions, so find each key in the text for its line number.
    key_offsets = [match.start() for match in _JSON_STRING.finditer(text) if match["colon"]]
    entries, line_number, previous_offset = [], 1, 0
    for offset, (path, label) in zip(key_offsets, pairs, strict=True):
        line_number += text.count("\n", previous_offset, offset)
        previous_offset = offset
        entries.append(ListEntry(line_number, path, str(label)))
    return entries
