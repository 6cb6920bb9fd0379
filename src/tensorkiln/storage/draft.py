"""A folder that many processes fill, and one publishes."""

import secrets
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from tensorkiln.errors import StorageError
from tensorkiln.storage.content import temporary_name
from tensorkiln.storage.folder import Folder

SUCCESS = "_SUCCESS"
_OPEN = "open"
_MOVERS = 8


class Part(NamedTuple):
    name: str
    size: int


@dataclass(frozen=True)
class Draft:
    """It can be pickled. Parts wait in a hidden folder, each under a name that no other attempt has."""

    folder: Folder
    hidden: str
    overwrite: bool

    def add(self, blocks: Iterable[memoryview]) -> Part:
        """From any process. A part that `publish` is not given is thrown away."""
        if not self.folder.has(f"{self.hidden}/{_OPEN}"):
            raise StorageError(
                f"A task does not find the write that began in {self.folder.shown}. Either another write has "
                "finished there, or this machine has a disk of its own: then use a URI or a shared mount."
            )
        name = f"{self.hidden}/{secrets.token_hex(8)}"
        return Part(name, self.folder.stream(name, blocks))

    def publish(self, parts: Mapping[str, Part], manifest_name: str, manifest: bytes) -> None:
        """Replaces what the folder holds. From the first change on, the manifest is there without _SUCCESS.

        A kill can leave it so, and readers must then refuse the folder.
        """
        _require_free(self.folder, self.overwrite)
        waiting = (self.folder / self.hidden).sizes()
        if any(waiting.get(part.name.rpartition("/")[2]) != part.size for part in parts.values()):
            raise StorageError(
                f"Parts that were written for {self.folder.shown} are gone. Let one job at a time write there."
            )
        self.folder.remove(SUCCESS)
        self.folder.write(manifest_name, manifest)
        with ThreadPoolExecutor(_MOVERS) as pool:
            list(pool.map(self.folder.remove, set(self.folder.names()) - {manifest_name}))
            list(pool.map(self.folder.move, (part.name for part in parts.values()), parts))
        with suppress(StorageError):  # An attempt that lost may still be writing. What it leaves is hidden.
            self.folder.sweep()
        self.folder.write(SUCCESS, b"")


@contextmanager
def drafting(folder: Folder, overwrite: bool) -> Iterator[Draft]:
    """What the folder holds is untouched until `publish`, so it may be what is being read."""
    _require_free(folder, overwrite)
    draft = Draft(folder, temporary_name(), overwrite)
    try:
        folder.write(f"{draft.hidden}/{_OPEN}", b"")
        yield draft
    except BaseException:
        with suppress(StorageError):  # The error to report is the one that led here.
            folder.remove(draft.hidden)
        raise


def _require_free(folder: Folder, overwrite: bool) -> None:
    if folder.size() is not None:
        raise StorageError(f"{folder.shown} is a file, and the data needs a folder. Use another path.")
    # The empty folders of an object store are only markers.
    if not overwrite and (folder.names() if folder.renames else folder.sizes()):
        raise StorageError(
            f"{folder.shown} is not empty. Use another path, or pass overwrite=True to replace all that it holds."
        )
