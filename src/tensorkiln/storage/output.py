"""One file of any size, which appears whole or not at all."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress

from tensorkiln.errors import StorageError
from tensorkiln.storage.content import temporary_name
from tensorkiln.storage.folder import Folder

_MOST_S3_BYTES = 5 << 30  # S3 publishes by copying, and copies no more than this in one request.


class OutputFile:
    """Making one checks that it can be written, so that no work is done in vain."""

    def __init__(self, path: Folder, overwrite: bool) -> None:
        self._place = Folder(os.path.realpath(path.path)) if path.is_local else path
        self._overwrite = overwrite
        self._require_free()
        self._place.parent.check_writable()

    def publish(self, blocks: Iterable[memoryview]) -> None:
        """What is there is untouched until the last block, so it may be what is being read.

        A kill leaves a hidden sibling, which the parent's `sweep` removes.
        """
        folder, hidden = self._place.parent, temporary_name()
        try:
            folder.stream(hidden, self._as_private(folder / hidden, self._within_limit(blocks)))
            self._require_free()
            if self._overwrite or not self._link(folder / hidden):
                folder.move(hidden, self._place.name)
        finally:
            with suppress(StorageError):  # The error to report is the one that led here.
                folder.remove(hidden)

    def _as_private(self, hidden: Folder, blocks: Iterable[memoryview]) -> Iterator[memoryview]:
        """Once the hidden file is open and before it holds anything, it takes the mode of the one to replace."""
        if self._place.is_local:
            with suppress(OSError):  # There may be none, and not every disk has modes.
                shutil.copymode(self._place.path, hidden.path)
        yield from blocks

    def _link(self, source: Folder) -> bool:
        """Unlike a rename, a link cannot replace a file that has only just appeared. Not every disk has them."""
        if self._place.is_local:
            try:
                os.link(source.path, self._place.path)
                return True
            except OSError:
                self._require_free()
        return False

    def _require_free(self) -> None:
        if not self._place.exists():
            return
        if self._place.size() is None:
            raise StorageError(
                f"{self._place.shown} is a folder, and the output is one file. Use another path."
            )
        if not self._overwrite:
            raise StorageError(
                f"{self._place.shown} exists. Use another path, or pass overwrite=True to replace it."
            )

    def _within_limit(self, blocks: Iterable[memoryview]) -> Iterator[memoryview]:
        size = 0
        for block in blocks:
            size += block.nbytes
            if size > _MOST_S3_BYTES and self._place.shown.startswith("s3"):
                raise StorageError(
                    f"{self._place.shown} would be larger than {_MOST_S3_BYTES >> 30} GB, the most that can be "
                    "published on S3. Divide the input, or write to a disk and upload the file."
                )
            yield block
