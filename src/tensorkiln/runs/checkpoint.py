"""The format of one checkpoint: the arrays' raw bytes in one file, and a manifest."""

import json
import math
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import zip_longest
from typing import Any

import numpy as np

from tensorkiln.dtypes import dtype_name, dtype_named
from tensorkiln.errors import ArgumentError, StorageError
from tensorkiln.storage import CHUNK_BYTES, Content, Files, Folder, MissingError, TemporaryFolder

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
ARRAYS = "arrays.bin"

# Every version keeps this envelope: that is how a newer format is told from a flipped digit.
_ENVELOPE = re.compile(rb'\{"crc32": "([0-9a-f]{8})", "checkpoint": (.*)\}\n', re.DOTALL)


class DamagedError(StorageError):
    """A checkpoint's files are missing, or are not what was written."""


@dataclass(frozen=True)
class Checkpoint:
    run: str
    step: int
    state: dict[str, Any]
    arrays: Mapping[str, np.ndarray]
    # The commit's number in its run folder. Only `RunFolder` sets it.
    sequence: int | None = field(default=None, compare=False)


class ArrayFile(Mapping[str, np.ndarray]):
    """The arrays of a checkpoint on this machine's disk. Each is read when it is asked for, and is not kept."""

    def __init__(self, files: TemporaryFolder, manifest: dict[str, Any]) -> None:
        self.files, self.manifest, self._places = files, manifest, _places(manifest)

    def __getitem__(self, name: str) -> np.ndarray:
        dtype, shape, offset, size = self._places[name]
        return np.fromfile(self.files[ARRAYS], np.uint8, size, offset=offset).view(dtype).reshape(shape)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def holds(self, other: "ArrayFile") -> bool:
        """Whether every array of `other` is here too, byte for byte."""
        return all(
            name in self and all(a == b for a, b in zip_longest(self._chunks(name), other._chunks(name)))
            for name in other
        )

    def _chunks(self, name: str) -> Iterator[bytes]:
        _, _, offset, size = self._places[name]
        with self.files[ARRAYS].open("rb") as file:
            file.seek(offset)
            yield from (file.read(min(left, CHUNK_BYTES)) for left in range(size, 0, -CHUNK_BYTES))


@dataclass(frozen=True)
class CheckpointCopy(Checkpoint):
    """A checkpoint whose arrays stay in a temporary folder, so that it takes no memory."""

    arrays: ArrayFile

    @classmethod
    def open(cls, files: TemporaryFolder) -> "CheckpointCopy":
        manifest = read_manifest(Folder(files.path))
        return cls(manifest["run"], manifest["step"], manifest["state"], ArrayFile(files, manifest))


def write_checkpoint(folder: Folder | str | os.PathLike[str], checkpoint: Checkpoint) -> None:
    """Publishes `folder`. The arrays are not copied, so they must not change until this returns."""
    _as_folder(folder).publish(checkpoint_files(checkpoint), last=MANIFEST)


def checkpoint_files(checkpoint: Checkpoint) -> Files:
    """Returns the files of a checkpoint's folder. They refer to its arrays, and copy none."""
    content, index = _laid_out(checkpoint.arrays)
    head = {"version": FORMAT_VERSION, "run": checkpoint.run, "step": checkpoint.step, "time": timestamp()}
    body = json.dumps(head | index | {"state": checkpoint.state}, default=_plain).encode()
    return {ARRAYS: content, MANIFEST: b'{"crc32": "%08x", "checkpoint": %b}\n' % (zlib.crc32(body), body)}


def read_checkpoint(folder: Folder | str | os.PathLike[str]) -> Checkpoint:
    """Raises DamagedError for damage, and a plain StorageError for a newer format or a failed read."""
    folder = _as_folder(folder)
    manifest = read_manifest(folder)
    data = b"".join(checked_chunks(folder, manifest))
    arrays = {
        name: np.frombuffer(data, dtype, math.prod(shape), offset)
        .reshape(shape)
        .copy()  # Aligned and writable.
        for name, (dtype, shape, offset, _) in _places(manifest).items()
    }
    return Checkpoint(manifest["run"], manifest["step"], manifest["state"], arrays)


def copy_checkpoint(folder: Folder) -> CheckpointCopy:
    """Brings a checkpoint to this machine's disk. It raises as `read_checkpoint` does."""
    manifest = read_manifest(folder)
    files = TemporaryFolder({MANIFEST: _read(folder, MANIFEST)})
    files.write(ARRAYS, checked_chunks(folder, manifest))
    return CheckpointCopy.open(files)


def read_manifest(folder: Folder) -> dict[str, Any]:
    envelope = _ENVELOPE.fullmatch(_read(folder, MANIFEST))
    if envelope is None or int(envelope[1], 16) != zlib.crc32(envelope[2]):
        raise _damaged(folder, f"{MANIFEST} fails its checksum")
    manifest = json.loads(envelope[2])
    if manifest["version"] > FORMAT_VERSION:
        raise StorageError(
            f"The checkpoint {folder.shown} has format version {manifest['version']}, and this tensorkiln "
            f"reads up to version {FORMAT_VERSION}. Upgrade tensorkiln."
        )
    return manifest


def checked_chunks(folder: Folder, manifest: dict[str, Any]) -> Iterator[bytes]:
    """Yields the arrays' bytes. Damage shows as a DamagedError after the last."""
    size = checksum = 0
    try:
        for chunk in folder.chunks(ARRAYS):
            size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
            yield chunk
    except MissingError:
        raise _damaged(folder, f"{ARRAYS} is missing") from None
    check_size(folder, manifest, size)
    if f"{checksum:08x}" != manifest["crc32"]:
        raise _damaged(folder, f"{ARRAYS} fails its checksum")


def check_size(folder: Folder, manifest: dict[str, Any], size: int | None) -> None:
    if size is None:
        raise _damaged(folder, f"{ARRAYS} is missing")
    if size != manifest["size"]:
        raise _damaged(folder, f"{ARRAYS} has {size} bytes instead of {manifest['size']}")


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _laid_out(arrays: Mapping[str, np.ndarray]) -> tuple[Content, dict[str, Any]]:
    """Returns the arrays' bytes end to end, and what the manifest says of them."""
    if isinstance(arrays, ArrayFile):
        return arrays.files[ARRAYS], {key: arrays.manifest[key] for key in ("size", "crc32", "arrays")}
    entries, views, checksum = [], [], 0
    for name, value in arrays.items():
        array = np.asarray(value)
        entries.append({"name": name, "dtype": _dtype_name(name, array.dtype), "shape": array.shape})
        views.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        checksum = zlib.crc32(views[-1], checksum)
    return views, {"size": sum(view.nbytes for view in views), "crc32": f"{checksum:08x}", "arrays": entries}


def _places(manifest: dict[str, Any]) -> dict[str, tuple[np.dtype, list[int], int, int]]:
    """Returns each array's dtype and shape, and its offset and size in the file."""
    places, offset = {}, 0
    for entry in manifest["arrays"]:
        dtype = np.dtype(dtype_named(entry["dtype"]))
        size = dtype.itemsize * math.prod(entry["shape"])
        places[entry["name"]] = dtype, entry["shape"], offset, size
        offset += size
    return places


def _as_folder(folder: Folder | str | os.PathLike[str]) -> Folder:
    return folder if isinstance(folder, Folder) else Folder(folder)


def _read(folder: Folder, name: str) -> bytes:
    try:
        return folder.read(name)
    except MissingError:
        raise _damaged(folder, f"{name} is missing") from None


def _damaged(folder: Folder, reason: str) -> DamagedError:
    return DamagedError(f"The checkpoint {folder.shown} is damaged: {reason}.")


def _dtype_name(name: str, dtype: np.dtype) -> str:
    if stored := dtype_name(dtype, "biufc"):
        return stored
    raise ArgumentError(f"A checkpoint holds numeric and bool arrays, but {name!r} has dtype {dtype}.")


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufU":
        return value.tolist()
    raise ArgumentError(f"A checkpoint's state must be JSON, but it holds a {type(value).__name__}.")
