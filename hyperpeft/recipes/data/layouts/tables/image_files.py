"""Find the image file that a table's cell names: a path, or an id without an extension."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ...discovery import find_images, has_image_suffix, list_subdirectories, normalize_unicode
from ..list_files import find_file
from .cells import parse_split, remove_zero_fraction

_MAX_SEARCHED_DIRECTORIES = 200
_IMAGE_WORDS = {"image", "images", "img", "imgs"}

type FileIndex = dict[str, list[str]]  # Paths, by normalized file name with and without its extension.


class ImageReference(NamedTuple):
    name: str
    split_name: str = ""  # The row's split as it is spelled, which may name a subdirectory.


class ImageLocator:
    """Resolves references against one directory. With `is_recursive`, also by name in its subdirectories."""

    def __init__(self, directory: Path, is_recursive: bool = False) -> None:
        self.directory, self.is_recursive = directory, is_recursive
        self._index_by_directory: dict[str, FileIndex] = {}

    def find_matches(self, reference: ImageReference) -> list[str]:
        name = reference.name.replace("\\", "/")
        if not name:
            return []
        relative_paths = [name, f"{reference.split_name}/{name}"] if reference.split_name else [name]
        for relative_path in relative_paths:
            if path := find_file(self.directory, relative_path):
                return [path]
            parent, filename = os.path.split(relative_path)
            if matches := _look_up(self._get_index(parent), filename):
                return matches
        return _look_up(self._recursive_index, name) if self.is_recursive else []

    def locate(self, reference: ImageReference) -> str:
        matches = self.find_matches(reference)
        if not reference.name:
            raise ValueError("the image cell is empty")
        if not matches:
            raise ValueError(f"there is no image {reference.name[:200]!r} in {self.directory}")
        if len(matches) > 1:
            raise ValueError(
                f"{reference.name!r} matches both {matches[0]} and {matches[1]}; write the path with its "
                "extension, or pass another --image-directory"
            )
        return matches[0]

    def count_matches(self, references: Sequence[ImageReference]) -> int:
        return sum(bool(self.find_matches(reference)) for reference in references)

    def _get_index(self, relative_directory: str) -> FileIndex:
        if relative_directory not in self._index_by_directory:
            directory, paths = os.path.join(self.directory, relative_directory), []
            with suppress(OSError, ValueError):  # The cell may be any text.
                paths = [os.path.join(directory, name) for name in sorted(os.listdir(directory))]
            self._index_by_directory[relative_directory] = _create_index(
                list(filter(has_image_suffix, paths))
            )
        return self._index_by_directory[relative_directory]

    @cached_property
    def _recursive_index(self) -> FileIndex:
        return _create_index(find_images(self.directory))


def _create_index(paths: Sequence[str]) -> FileIndex:
    index = defaultdict(list)
    for path in paths:
        filename = os.path.basename(path)
        for key in {_normalize_filename(filename), _normalize_filename(os.path.splitext(filename)[0])}:
            index[key].append(path)
    return dict(index)


def _normalize_filename(name: str) -> str:
    """Windows ignores the case of a name, and a spreadsheet saves the id 007 as 7 or 7.0."""
    name = remove_zero_fraction(name)
    return name.lstrip("0") or "0" if name.isdecimal() else normalize_unicode(name.casefold())


def _look_up(index: FileIndex, name: str) -> list[str]:
    matches = index.get(_normalize_filename(name), [])
    return [path for path in matches if Path(path).stem == name] or matches


class ImageDirectorySearch:
    """Chooses a table's image directory: the given one, the table's own, or one up to two levels below."""

    def __init__(self, table_path: Path, image_directory: str | None) -> None:
        if image_directory is not None and not os.path.isdir(image_directory):
            raise FileNotFoundError(f"{image_directory} is not a directory. Correct --image-directory.")
        self.table_path, self.is_given = table_path, image_directory is not None
        self.root_locator = ImageLocator(Path(image_directory or table_path.parent), self.is_given)

    def find_locators(self, references: Sequence[ImageReference]) -> list[ImageLocator]:
        """The locators that resolve `references` best. There are several if the choice is ambiguous."""
        root_count = self.root_locator.count_matches(references)
        if self.is_given or root_count > len(references) / 2:
            return [self.root_locator] if root_count else []
        locators = [self.root_locator, *self._subdirectory_locators]
        counts = {locator: locator.count_matches(references) for locator in locators}
        best_count = max(counts.values())
        candidates = [locator for locator in locators if counts[locator] > best_count / 2]
        # With a split column, images/ resolves every row, and images/train/ only some.
        directories = {locator.directory for locator in candidates}
        candidates = [each for each in candidates if directories.isdisjoint(each.directory.parents)]
        # Kaggle numbers the files of train/ and of test/ alike, and masks/ repeats the names of images/.
        table_split = next(filter(None, map(parse_split, _split_words(self.table_path.stem))), "train")
        of_table_split = [
            each for each in candidates if table_split in map(parse_split, self._get_words(each))
        ]
        candidates = of_table_split or candidates
        return [each for each in candidates if _IMAGE_WORDS & set(self._get_words(each))] or candidates

    def _get_words(self, locator: ImageLocator) -> list[str]:
        return _split_words(str(locator.directory.relative_to(self.root_locator.directory)))

    @cached_property
    def _subdirectory_locators(self) -> list[ImageLocator]:
        children = _list_readable_subdirectories(self.root_locator.directory)
        grandchildren = (path for child in children for path in _list_readable_subdirectories(child))
        directories = [*children, *islice(grandchildren, _MAX_SEARCHED_DIRECTORIES)]
        return [ImageLocator(directory) for directory in directories[:_MAX_SEARCHED_DIRECTORIES]]


def _list_readable_subdirectories(directory: Path) -> list[Path]:
    try:
        return list_subdirectories(directory)
    except PermissionError:
        return []


def _split_words(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)]
