"""The format of one checkpoint: a manifest, the arrays' raw bytes in one file, and the parts of sharded tables."""

import contextlib
import json
import math
import os
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import zip_longest
from typing import Any

import numpy as np

from tensorkiln.dtypes import dtype_name, dtype_named
from tensorkiln.errors import ArgumentError, StorageError
from tensorkiln.storage import (
    CHUNK_BYTES,
    Content,
    DamagedError,
    Files,
    Folder,
    MissingError,
    TemporaryFolder,
)
from tensorkiln.storage.table_rows import ReadRange, StoredRows, TableRows, sizes_of_files

FORMAT_VERSION = 2
"""Version 2 adds the parts, and keeps vocabularies in arrays."""
MANIFEST = "manifest.json"
ARRAYS = "arrays.bin"
OpenRows = Callable[[StoredRows], TableRows]

# Every version keeps this envelope: that is how a newer format is told from a flipped digit.
_ENVELOPE = re.compile(rb'\{"crc32": "([0-9a-f]{8})", "checkpoint": (.*)\}\n', re.DOTALL)


@dataclass(frozen=True)
class Checkpoint:
    run: str
    step: int
    state: dict[str, Any]
    arrays: Mapping[str, Any]
    """NumPy's, or the TableRows of sharded tables."""
    # The commit's number in its run folder. Only `RunFolder` sets it.
    sequence: int | None = field(default=None, compare=False)


class ArrayFile(Mapping[str, Any]):
    """The arrays of a checkpoint on this machine's disk. Each is read when it is asked for, and is not kept."""

    def __init__(self, files: TemporaryFolder, manifest: dict[str, Any], opened: OpenRows | None) -> None:
        self.files, self.manifest, self._places = files, manifest, _places(manifest)
        self._tables = tables_in(manifest, files.read_range)
        self._opened = opened or (lambda rows: rows)

    def __getitem__(self, name: str) -> Any:
        if name in self._tables:
            return self._opened(self._tables[name])
        dtype, shape, offset, size = self._places[name]
        return np.fromfile(self.files[ARRAYS], np.uint8, size, offset=offset).view(dtype).reshape(shape)

    def __contains__(self, name: object) -> bool:
        return name in self._places or name in self._tables

    def __iter__(self) -> Iterator[str]:
        return iter([*self._places, *self._tables])

    def __len__(self) -> int:
        return len(self._places) + len(self._tables)

    def holds(self, other: "ArrayFile") -> bool:
        """Whether every array of `other` is here too, byte for byte."""
        return all(
            name in self and all(a == b for a, b in zip_longest(self._chunks(name), other._chunks(name)))
            for name in other
        )

    def _chunks(self, name: str) -> Iterator[bytes]:
        if rows := self._tables.get(name):
            yield from (rows.between(*span).tobytes() for span in rows.spans(rows.shape[0]))
            return
        _, _, offset, size = self._places[name]
        with self.files[ARRAYS].open("rb") as file:
            file.seek(offset)
            yield from (file.read(min(left, CHUNK_BYTES)) for left in range(size, 0, -CHUNK_BYTES))


@dataclass(frozen=True)
class CheckpointCopy(Checkpoint):
    """A checkpoint whose arrays stay in a temporary folder, so that it takes no memory."""

    arrays: ArrayFile

    @classmethod
    def open(cls, files: TemporaryFolder, opened: OpenRows | None = None) -> "CheckpointCopy":
        """`opened` gives access to a sharded table whose parts are not among the files."""
        manifest = read_manifest(Folder(files.path))
        return cls(manifest["run"], manifest["step"], manifest["state"], ArrayFile(files, manifest, opened))


def write_checkpoint(folder: Folder | str | os.PathLike[str], checkpoint: Checkpoint) -> None:
    """Publishes `folder`. The arrays are not copied, so they must not change until this returns."""
    _as_folder(folder).publish(checkpoint_files(checkpoint), last=MANIFEST)


def checkpoint_files(checkpoint: Checkpoint) -> Files:
    """Returns the files of a checkpoint's folder. They refer to its arrays, and copy none.

    Parts that workers have written elsewhere are named by the manifest, and are not among them.
    """
    content, index = _laid_out(checkpoint.arrays)
    held = checkpoint.arrays.files if isinstance(checkpoint.arrays, ArrayFile) else {}
    parts = {name: held[name] for name in part_sizes(index) if name in held}
    head = {"version": FORMAT_VERSION, "run": checkpoint.run, "step": checkpoint.step, "time": timestamp()}
    body = json.dumps(head | index | {"state": checkpoint.state}, default=_plain).encode()
    manifest = b'{"crc32": "%08x", "checkpoint": %b}\n' % (zlib.crc32(body), body)
    return {**parts, ARRAYS: content, MANIFEST: manifest}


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
    with _reading_parts(folder):
        arrays |= {name: np.asarray(rows) for name, rows in tables_in(manifest, folder.read_range).items()}
    return Checkpoint(manifest["run"], manifest["step"], manifest["state"], arrays)


def copy_checkpoint(folder: Folder) -> CheckpointCopy:
    """Brings a checkpoint to this machine's disk. It raises as `read_checkpoint` does."""
    manifest = read_manifest(folder)
    files = TemporaryFolder({MANIFEST: _read(folder, MANIFEST)})
    files.write(ARRAYS, checked_chunks(folder, manifest))
    with _reading_parts(folder):
        for name in part_sizes(manifest):
            files.take(folder, name)
    check_parts(folder, manifest, files.read_range)
    return CheckpointCopy.open(files)


def part_name(rank: int) -> str:
    return f"part-{rank:05d}.bin"


def tables_in(manifest: Mapping[str, Any], read: ReadRange | None) -> dict[str, StoredRows]:
    return {name: StoredRows.from_json(entry, read) for name, entry in manifest.get("tables", {}).items()}


def part_sizes(manifest: Mapping[str, Any]) -> dict[str, int]:
    """Returns the size of each part. A worker that has no row has none."""
    return sizes_of_files(tables_in(manifest, None).values())


def check_parts(folder: Folder, manifest: Mapping[str, Any], read: ReadRange) -> None:
    """Reads every part, and raises DamagedError for one that is not as it was written."""
    with _reading_parts(folder):
        for rows in tables_in(manifest, read).values():
            deque(rows.blocks(), maxlen=0)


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
    check_sizes(folder, {ARRAYS: manifest["size"]}, {ARRAYS: size})
    if f"{checksum:08x}" != manifest["crc32"]:
        raise _damaged(folder, f"{ARRAYS} fails its checksum")


def check_sizes(folder: Folder, expected: Mapping[str, int], found: Mapping[str, int]) -> None:
    for name, size in expected.items():
        if name not in found:
            raise _damaged(folder, f"{name} is missing")
        if found[name] != size:
            raise _damaged(folder, f"{name} has {found[name]} bytes instead of {size}")


def file_sizes(manifest: Mapping[str, Any]) -> dict[str, int]:
    return {ARRAYS: manifest["size"], **part_sizes(manifest)}


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _laid_out(arrays: Mapping[str, Any]) -> tuple[Content, dict[str, Any]]:
    """Returns the arrays' bytes end to end, and what the manifest says of them."""
    if isinstance(arrays, ArrayFile):
        keys = {"size", "crc32", "arrays", "tables"} & arrays.manifest.keys()
        return arrays.files[ARRAYS], {key: arrays.manifest[key] for key in sorted(keys)}
    entries, views, tables, checksum = [], [], {}, 0
    for name, value in arrays.items():
        if isinstance(value, StoredRows):
            tables[name] = value.to_json()
            continue
        array = np.asarray(value)
        entries.append({"name": name, "dtype": _dtype_name(name, array.dtype), "shape": array.shape})
        views.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        checksum = zlib.crc32(views[-1], checksum)
    size = sum(view.nbytes for view in views)
    return views, {"size": size, "crc32": f"{checksum:08x}", "arrays": entries, "tables": tables}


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


@contextlib.contextmanager
def _reading_parts(folder: Folder) -> Iterator[None]:
    try:
        yield
    except MissingError:
        raise _damaged(folder, "a part is missing") from None
    except DamagedError as error:
        raise _damaged(folder, str(error)) from None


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
