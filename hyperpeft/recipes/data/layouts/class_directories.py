"""The layout with one directory for each class, optionally inside train/, val/ and test/."""

import re
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from ..discovery import find_images, list_subdirectories, normalize_unicode
from ..samples import Dataset, Sample

SPLIT_ALIASES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
# Also not classes, although they do not say which split they are.
_SPLIT_WORDS = (
    SPLIT_ALIASES | {"trainval": "train"} | dict.fromkeys(("dev", "eval", "evaluation", "holdout"), "other")
)
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_WORDS)})(?:set|data|images|imgs)?(?![a-z])")
_NUMBERED_SPLIT = re.compile(r"(fold|split)[\W_]*\d+", re.IGNORECASE)
# A class may be named "train" (the vehicle) or "valid" (beside "invalid").
_RESERVED_CLASS_NAMES = SPLIT_ALIASES.keys() - {"train", "valid"}
_LAYOUT_ADVICE = "Name the splits train/, val/ and test/, with one directory for each class directly inside."


class _SplitMention(NamedTuple):
    """A directory whose name contains a word for a split."""

    directory: Path
    split: str
    other_letters: str
    has_subdirectories: bool


def normalize_class_name(name: str) -> str:
    """The form in which two spellings of one class name are equal."""
    return normalize_unicode(name.strip().casefold())


def read_class_directories(root: Path, requested_splits: Sequence[str]) -> Dataset:
    split_directories = _find_split_directories(root)
    if split_directories:
        parents = {name: split_directories[name] for name in requested_splits if name in split_directories}
    else:
        parents = {"all": root}
    images = {split: _find_class_images(parent) for split, parent in parents.items()}

    # The first split that has a class, which is "train" in a run, gives its spelling.
    spellings: dict[str, str] = {}
    for class_images in images.values():
        for directory in class_images:
            spellings.setdefault(normalize_class_name(directory.name), normalize_unicode(directory.name))
    classes = sorted(spellings.values())
    labels = {normalize_class_name(name): label for label, name in enumerate(classes)}
    splits = {
        split: [
            Sample(path, labels[normalize_class_name(directory.name)])
            for directory, paths in class_images.items()
            for path in paths
        ]
        for split, class_images in images.items()
    }
    return Dataset(classes, splits)


def _find_split_directories(root: Path) -> dict[str, Path]:
    """The directories of `root` that have a split's name and contain class directories, by split."""
    directories = list_subdirectories(root)
    named_as_split = [directory for directory in directories if directory.name.lower() in SPLIT_ALIASES]
    candidates = [directory for directory in named_as_split if list_subdirectories(directory)]
    splits = {SPLIT_ALIASES[directory.name.lower()]: directory for directory in candidates}
    # A single candidate beside other image directories may be the class "train", with subdirectories.
    others = []
    if len(candidates) == 1:
        others = [path for path in directories if path not in named_as_split and find_images(path)]
    if others or len(splits) < len(candidates):
        names = ", ".join(directory.name for directory in candidates + others)
        raise ValueError(f"cannot distinguish splits from classes in {root} ({names}). {_LAYOUT_ADVICE}")
    return splits


def _find_class_images(parent: Path) -> dict[Path, list[str]]:
    """The image paths of each class directory in `parent` that has any."""
    images = {
        directory: paths for directory in list_subdirectories(parent) if (paths := find_images(directory))
    }
    if not images:
        raise ValueError(f"{parent} has no list files and no class directories with images.")
    _reject_split_names(list(images))
    _reject_ambiguous_spellings(list(images))
    return images


def _reject_split_names(class_directories: Sequence[Path]) -> None:
    """Raise ValueError for directories such as seg_train/ and seg_test/, which are not two classes."""
    mentions = filter(None, map(_find_split_mention, class_directories))
    for first, second in combinations(mentions, 2):
        # toy_train/ and test_tube/ are classes: they contain only images, and their other words differ.
        have_same_words = first.other_letters == second.other_letters
        have_subdirectories = first.has_subdirectories and second.has_subdirectories
        if first.split != second.split and (have_same_words or have_subdirectories):
            raise ValueError(
                f"{first.directory} and {second.directory} look like splits, not classes. {_LAYOUT_ADVICE}"
            )
    for directory in class_directories:
        is_numbered_split = _NUMBERED_SPLIT.fullmatch(directory.name) and list_subdirectories(directory)
        if is_numbered_split or directory.name.lower() in _RESERVED_CLASS_NAMES:
            raise ValueError(
                f"{directory} has the name of a split, where a class is expected. Rename or move it. "
                f"{_LAYOUT_ADVICE}"
            )
        subdirectory_names = {path.name.lower() for path in list_subdirectories(directory)}
        if len({SPLIT_ALIASES[name] for name in subdirectory_names & SPLIT_ALIASES.keys()}) > 1:
            raise ValueError(f"{directory} contains splits, where a class is expected. {_LAYOUT_ADVICE}")


def _find_split_mention(directory: Path) -> _SplitMention | None:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", directory.name).lower()  # Separates camelCase words.
    if match := _SPLIT_WORD.search(name):
        other_letters = filter(str.isalpha, name[: match.start()] + name[match.end() :])
        has_subdirectories = bool(list_subdirectories(directory))
        return _SplitMention(directory, _SPLIT_WORDS[match[1]], "".join(other_letters), has_subdirectories)
    return None


def _reject_ambiguous_spellings(class_directories: Sequence[Path]) -> None:
    """Cat/ beside cat/ may be one class or, like the letters A/ and a/, two."""
    directories: dict[str, Path] = {}
    for directory in class_directories:
        first = directories.setdefault(normalize_class_name(directory.name), directory)
        if first != directory:
            raise ValueError(
                f"the class directories {first} and {directory} differ only in case, surrounding spaces or "
                "Unicode form. Merge them if they are one class, or rename one of them."
            )
