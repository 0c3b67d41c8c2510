"""List the subdirectories and image files of a directory, in the same order on every system."""

import os
import unicodedata
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from PIL import Image

_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir")
# Pillow identifies these formats, but has no decoder of its own for them.
_UNDECODABLE_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
# Pillow reads .mpo files as JPEG. The others need a plugin: they are reported as unreadable, not skipped.
_EXTRA_SUFFIXES = {".mpo", ".heic", ".heif", ".jxl"}


def normalize_unicode(name: str) -> str:
    """Convert `name` to NFC. macOS stores file names in NFD."""
    return unicodedata.normalize("NFC", name)


def list_subdirectories(directory: Path) -> list[Path]:
    paths = [directory / name for name in _sort_visible_names(os.listdir(directory))]
    return [path for path in paths if path.is_dir()]


def find_images(directory: Path) -> list[str]:
    """List the images in and below `directory`. timm's search would include hidden files (._cat.jpg)."""
    paths, visited = [], set()

    def raise_error(error: OSError) -> None:
        raise error

    for parent, subdirectories, filenames in os.walk(directory, onerror=raise_error, followlinks=True):
        visited.add(os.path.realpath(parent))
        subdirectories[:] = [
            name
            for name in _sort_visible_names(subdirectories)
            if os.path.realpath(Path(parent, name)) not in visited
        ]
        paths += [os.path.join(parent, name) for name in _sort_visible_names(filenames)]
    return [path for path in paths if _is_image(path)]


def _sort_visible_names(names: Iterable[str]) -> list[str]:
    visible = (name for name in names if not name.startswith(".") and name not in _SYSTEM_DIRECTORIES)
    return sorted(visible, key=normalize_unicode)


@cache
def _get_image_suffixes() -> set[str]:
    formats = Image.registered_extensions()
    decodable = Image.OPEN.keys() - _UNDECODABLE_FORMATS
    return {suffix for suffix, name in formats.items() if name in decodable} | _EXTRA_SUFFIXES


def has_image_suffix(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in _get_image_suffixes()


def _is_image(path: str) -> bool:
    """Decide by the suffix, or by the file's header if the suffix is empty or a number."""
    suffix = os.path.splitext(path)[1].lower()
    if any(character.isalpha() for character in suffix):
        return has_image_suffix(path)
    if not os.path.isfile(path):
        return False
    try:
        with Image.open(path) as image:
            return image.format not in _UNDECODABLE_FORMATS
    except Image.UnidentifiedImageError, ValueError:
        return False
    except Image.DecompressionBombError, OSError:  # Reported as unreadable, like a file with a suffix.
        return True
