"""Finds the files that a path, a glob or a list of them names."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeAlias

import pyarrow as pa

from tensorkiln.errors import StorageError
from tensorkiln.storage.failures import MissingError
from tensorkiln.storage.folder import Folder

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_WILDCARD = re.compile(r"[*?\[]")
_PHOTO = re.compile(r"(^|/)_(?=[^/]*\.(jpe?g|png|webp|bmp|gif)$)", re.I)  # Cameras write _DSC0001.JPG.


@dataclass(frozen=True)
class InputFile:
    folder: Folder
    """The folder that was named, or else the one that holds the file or the pattern's first wildcard."""
    name: str
    """Relative to `folder`."""
    size: int

    @property
    def shown(self) -> str:
        return (self.folder / self.name).shown

    def open(self) -> AbstractContextManager[pa.NativeFile]:
        return self.folder.open(self.name)

    def head(self, count: int) -> bytes:
        with self.open() as file:
            return file.read(min(count, self.size))


def is_paths(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return bool(data) and all(isinstance(each, str | os.PathLike) for each in data)
    return isinstance(data, str | os.PathLike)


def is_hidden(name: str) -> bool:
    """Markers, checksums and work in progress, by Hadoop's rule. `_day=3` is a partition and not hidden."""
    return any(
        part.startswith(".")
        or (part.startswith("_") and "=" not in part)
        or part.endswith((".crc", "_$folder$"))
        for part in _PHOTO.sub(r"\1photo", name).split("/")
    )


def find_files(paths: Paths, hides: Callable[[str], bool] = is_hidden) -> list[InputFile]:
    """Every file once: in the order of `paths`, and by name within each. A path that gives none is an error."""
    found: dict[Folder, InputFile] = {}
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        for file in _files_of(Folder(path), hides):
            found.setdefault(file.folder / file.name, file)
    return list(found.values())


def _files_of(place: Folder, hides: Callable[[str], bool]) -> list[InputFile]:
    if (size := place.size()) is not None:
        return [InputFile(place.parent, place.name, size)]
    if place.exists():
        if files := list(_below(place, hides)):
            return files
        raise StorageError(
            f"{place.shown} holds no data files. Names that start with '.' or '_' are skipped."
        )
    root = place
    pattern: list[str] = []
    while _WILDCARD.search(root.path) and not root.exists():
        pattern.insert(0, root.name)
        root = root.parent
    if not pattern:
        raise MissingError(f"There is no file or folder at {place.shown}. Check the path.")
    if files := sorted(_matching(root, "", pattern, hides), key=lambda file: file.name):
        return files
    raise MissingError(f"No file matches {place.shown.replace('%3F', '?')}. Check the pattern.")


def _below(folder: Folder, hides: Callable[[str], bool]) -> Iterator[InputFile]:
    return (InputFile(folder, name, size) for name, size in folder.sizes().items() if not hides(name))


def _matching(
    root: Folder, prefix: str, pattern: list[str], hides: Callable[[str], bool]
) -> Iterator[InputFile]:
    """Walks one level for each part of the pattern, so that only matching folders are listed."""
    here = root / prefix if prefix else root
    if not pattern:
        if (size := here.size()) is not None:
            yield InputFile(root, prefix, size)
        else:
            yield from (
                InputFile(root, f"{prefix}/{file.name}".lstrip("/"), file.size)
                for file in _below(here, hides)
            )
        return
    if pattern[0] == "**":
        yield from _matching(root, prefix, pattern[1:], hides)
        if not pattern[1:]:
            return
    for name in here.names():
        is_offered = not hides(name) or pattern[0].startswith((".", "_"))
        if is_offered and (name == pattern[0] or fnmatch.fnmatchcase(name, pattern[0])):
            rest = pattern if pattern[0] == "**" else pattern[1:]
            yield from _matching(root, f"{prefix}/{name}".lstrip("/"), rest, hides)
