"""Read and write the container: safetensors, with one JSON description in its metadata."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

import safetensors.torch
from huggingface_hub import hf_hub_download
from torch import Tensor

from .._utils.atomic_write import write_atomically

type Source = str | os.PathLike[str]

FORMAT_VERSION = 2
_READABLE_VERSIONS = (1, 2)


class Description(TypedDict):
    format: int
    backbone: str
    adapter: str
    placement: str
    sites: list[str]
    blocks: list[int] | None
    options: dict[str, Any]
    bias_targets: NotRequired[dict[str, str | None]]  # Since format 2.
    num_classes: int
    global_pool: str | None
    unfrozen: list[str]
    fingerprint: dict[str, Any]
    metadata: dict[str, Any]


_DEFAULT_FILENAME = "adapter.safetensors"
_FIELD_TYPES: dict[str, type | UnionType] = {
    "backbone": str,
    "adapter": str,
    "placement": str,
    "sites": list,
    "blocks": list | None,
    "options": dict,
    "num_classes": int,
    "global_pool": str | None,
    "unfrozen": list,
    "fingerprint": dict,
    "metadata": dict,
}


class AdapterFile(NamedTuple):
    description: Description
    shapes: dict[str, list[int]]
    reader: safetensors.safe_open


def adapter_info(source: Source) -> dict[str, Any]:
    """The description in an adapter file: its backbone's name, its options and the user's metadata."""
    with open_adapter_file(locate_adapter_file(source), source) as file:
        info: dict[str, Any] = dict(file.description)
    fingerprint = info.pop("fingerprint")
    return info | {"input_size": fingerprint.get("input_size") if info["format"] > 1 else None}


def locate_adapter_file(source: Source) -> Path:
    """The local path of `source`. A file on the Hugging Face Hub is downloaded to its cache."""
    if isinstance(source, str) and source.startswith("hf-hub:"):
        return _download(source)
    path = Path(source).expanduser()
    is_directory = path.is_dir()
    if is_directory:
        path /= _DEFAULT_FILENAME
    if not path.is_file():
        reason = f"it is a directory without {_DEFAULT_FILENAME}" if is_directory else "no such file"
        raise FileNotFoundError(f"cannot load {source}: {reason}")
    return path


def _download(source: str) -> Path:
    location, _, revision = source.removeprefix("hf-hub:").partition("@")
    parts = location.split("/", 2)
    filename = parts[2] if len(parts) > 2 else _DEFAULT_FILENAME
    try:
        return Path(hf_hub_download("/".join(parts[:2]), filename, revision=revision or None))
    except OSError, ValueError:
        raise
    except Exception as error:  # The HTTP client's transport errors have no built-in base class.
        raise ConnectionError(f"cannot download {source}: {type(error).__name__}: {error}") from error


@contextmanager
def open_adapter_file(path: Path, source: Source) -> Iterator[AdapterFile]:
    """Open a file and validate its description. An error inside the block becomes one that names `source`."""
    try:
        with safetensors.safe_open(path, "pt") as reader:
            description = _parse_description(reader.metadata() or {})
            shapes = {key: reader.get_slice(key).get_shape() for key in reader.keys()}  # noqa: SIM118
            yield AdapterFile(description, shapes, reader)
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"cannot load {source}: it is truncated, or not a safetensors file ({error})"
        ) from None
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"cannot load {source}: {error}") from error


def _parse_description(metadata: dict[str, str]) -> Description:
    if "hyperpeft" not in metadata:
        raise ValueError("it is not a hyperpeft adapter file: its metadata has no 'hyperpeft' key")
    try:
        text = metadata["hyperpeft"]
        description = dict(
            json.loads(text, parse_float=_parse_finite_float, parse_constant=_parse_finite_float)
        )
    except (ValueError, TypeError) as error:
        raise ValueError(f"its description is damaged: {error}") from None
    version = description.get("format")
    if version not in _READABLE_VERSIONS:
        raise ValueError(
            f"it has format {version!r}, and this hyperpeft reads formats up to {FORMAT_VERSION}. "
            "Upgrade hyperpeft to read a newer format."
        )
    field_types = _FIELD_TYPES if version == 1 else _FIELD_TYPES | {"bias_targets": dict}
    for field, field_type in field_types.items():
        if not isinstance(description.get(field, ...), field_type):
            raise ValueError(f"its description is damaged: {field!r} is missing or of the wrong type")
    return cast(Description, description)


def _parse_finite_float(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"the number {text[:40]} is not finite")
    return value


def write_adapter_file(path: Source, tensors: dict[str, Tensor], description: Description) -> None:
    try:
        text = json.dumps(description, default=_convert_scalar, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"cannot save {path}: options and metadata must be JSON values, but {error}"
        ) from None
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(
            f"cannot save {path}: it is a directory. Pass the path of a .safetensors file."
        )
    content = safetensors.torch.save(_separate_storages(tensors), {"hyperpeft": text})
    with write_atomically(target, shared=True) as temporary_path:  # Under FSDP2, every rank saves.
        temporary_path.write_bytes(content)


def _separate_storages(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copy the tensors that share storage with an earlier one, which safetensors rejects."""
    storage_addresses: set[int] = set()
    separated = {}
    for key, tensor in tensors.items():
        address = tensor.untyped_storage().data_ptr()
        separated[key] = (tensor.clone() if address in storage_addresses else tensor).contiguous()
        storage_addresses.add(address)
    return separated


def _convert_scalar(value: Any) -> object:
    if getattr(value, "ndim", None) == 0:  # A NumPy or torch scalar, such as a metric.
        return value.item()
    raise TypeError(f"one is a {type(value).__name__}")
