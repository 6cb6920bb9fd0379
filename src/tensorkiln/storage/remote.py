"""Object stores and HDFS, through pyarrow.fs."""

import errno
import posixpath
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

import pyarrow as pa
from pyarrow import fs

from tensorkiln.storage.backend import Kind
from tensorkiln.storage.clients import connect
from tensorkiln.storage.failures import explained
from tensorkiln.storage.location import Location

_PIECES_IN_FLIGHT = 16


class Remote:
    """Connects on first use."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._is_hdfs = location.scheme == "hdfs"

    @cached_property
    def _client(self) -> tuple[fs.FileSystem, str]:
        with explained("open", self._location):  # Arrow repeats a URI that it cannot parse
            return connect(self._location)

    @property
    def _fs(self) -> fs.FileSystem:
        return self._client[0]

    def _key(self, path: str) -> str:
        return path if self._is_hdfs else (self._client[1] + path).strip("/")

    def _list(self, path: str, recursive: bool) -> list[fs.FileInfo]:
        selector = fs.FileSelector(self._key(path), allow_not_found=True, recursive=recursive)
        try:
            return self._fs.get_file_info(selector)
        except NotADirectoryError:
            return []

    def kind(self, path: str) -> Kind:
        found = self._fs.get_file_info(self._key(path)).type
        if found == fs.FileType.NotFound:
            return None
        return "folder" if found == fs.FileType.Directory else "file"

    def names(self, path: str) -> list[str]:
        return [info.base_name for info in self._list(path, recursive=False)]

    def sizes(self, path: str) -> dict[str, int]:
        start = len(self._key(path).rstrip("/")) + 1
        return {info.path[start:]: info.size for info in self._list(path, recursive=True) if info.is_file}

    def size(self, path: str) -> int | None:
        info = self._fs.get_file_info(self._key(path))
        return info.size if info.is_file else None

    def open(self, path: str) -> pa.NativeFile:
        return self._fs.open_input_file(self._key(path))

    def read(self, path: str) -> bytes:
        with self.open(path) as file:
            return file.read()

    def put(self, path: str, pieces: Iterable[memoryview]) -> None:
        if self._is_hdfs:
            self._fs.create_dir(posixpath.dirname(path))
        # By default pyarrow would compress a file whose name ends in .gz.
        with self._fs.open_output_stream(self._key(path), compression=None) as stream:
            for count, piece in enumerate(pieces, 1):
                stream.write(piece)
                # Arrow uploads to S3 in the background, and queues without limit what it has not sent.
                if self._location.scheme == "s3" and count % _PIECES_IN_FLIGHT == 0:
                    stream.flush()

    def append(self, path: str, pieces: Iterable[memoryview]) -> None:
        if self.kind(path) is None:
            self.put(path, [memoryview(b"".join(pieces))])
        elif self._is_hdfs:
            with self._fs.open_append_stream(path, compression=None) as stream:
                stream.write(b"".join(pieces))
        else:  # An object can only be replaced.
            self.put(path, [memoryview(b"".join([self.read(path), *pieces]))])

    def rename(self, source: str, target: str) -> None:
        if self.kind(target) == "folder":  # HDFS would move the source into it.
            if self.kind(source) == "file" or self.names(target):
                raise OSError(errno.EEXIST, "A folder has that name")
            self.remove(target)
        self._fs.move(self._key(source), self._key(target))

    def remove(self, path: str) -> None:
        kind = self.kind(path)
        with suppress(FileNotFoundError):
            if kind == "folder":
                self._fs.delete_dir(self._key(path))
            elif kind == "file":
                self._fs.delete_file(self._key(path))
