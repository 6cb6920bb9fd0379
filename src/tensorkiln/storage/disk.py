"""The local disk. It goes through `os` because pyarrow.fs cannot fsync."""

import errno
import os
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from tensorkiln.storage.backend import Kind


class Disk:
    def kind(self, path: str) -> Kind:
        try:
            return "folder" if stat.S_ISDIR(os.stat(path).st_mode) else "file"
        except (FileNotFoundError, NotADirectoryError):
            return None

    def names(self, path: str) -> list[str]:
        try:
            return os.listdir(path)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def sizes(self, path: str) -> dict[str, int]:
        found = {}
        for name in self.names(path):
            child = os.path.join(path, name)
            with suppress(FileNotFoundError):  # Removed since the listing.
                status = os.stat(child)
                if stat.S_ISDIR(status.st_mode):
                    found.update({f"{name}/{inner}": size for inner, size in self.sizes(child).items()})
                else:
                    found[name] = status.st_size
        return found

    def size(self, path: str) -> int | None:
        return os.path.getsize(path) if self.kind(path) == "file" else None

    def open(self, path: str) -> pa.NativeFile:
        return pa.OSFile(os.fsencode(path))

    def read(self, path: str) -> bytes:
        return Path(path).read_bytes()

    def put(self, path: str, pieces: Iterable[memoryview], mode: int = 0o666) -> None:
        _make_folder(os.path.dirname(path))
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        _sync_folder(os.path.dirname(path))

    def append(self, path: str, pieces: Iterable[memoryview]) -> None:
        _make_folder(os.path.dirname(path))
        with open(path, "ab", buffering=0) as file:
            size = file.tell()
            try:
                for piece in pieces:
                    while piece.nbytes:
                        piece = piece[file.write(piece) :]
            except BaseException:
                file.truncate(size)  # Half a record would hide every record after it.
                raise

    def rename(self, source: str, target: str) -> None:
        os.replace(source, target)
        _sync_folder(os.path.dirname(target))

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            if stat.S_ISDIR(os.lstat(path).st_mode):
                shutil.rmtree(path)
            else:
                os.unlink(path)


def _make_folder(path: str) -> None:
    if not os.path.isdir(path):
        _make_folder(os.path.dirname(path))
        Path(path).mkdir(exist_ok=True)
        _sync_folder(os.path.dirname(path))


def _sync_folder(path: str) -> None:
    """A new name survives a power cut only once its folder is synced."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Network and FUSE mounts may be unable to, and a folder may be writable but not readable.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EACCES):
            raise
