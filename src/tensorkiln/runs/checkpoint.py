"""The format of one checkpoint: the arrays' raw bytes in one file, and a manifest."""

import json
import math
import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import field
from datetime import UTC, datetime
from typing import Any

import numpy as np

from tensorkiln.dtypes import dtype_name, dtype_named
from tensorkiln.errors import ArgumentError, StorageError
from tensorkiln.messages import message
from tensorkiln.storage import Folder, MissingError

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
ARRAYS = "arrays.bin"

# Every version keeps this envelope: that is how a newer format is told from a flipped digit.
_ENVELOPE = re.compile(rb'\{"crc32": "([0-9a-f]{8})", "checkpoint": (.*)\}\n', re.DOTALL)


class DamagedError(StorageError):
    """A checkpoint's files are missing, or are not what was written."""


@message
class Checkpoint:
    run: str
    step: int
    state: dict[str, Any]
    arrays: Mapping[str, np.ndarray]
    # The commit's number in its run folder. Only `RunFolder.latest` sets it.
    sequence: int | None = field(default=None, compare=False)


def write_checkpoint(folder: Folder | str | os.PathLike[str], checkpoint: Checkpoint) -> None:
    """Publishes `folder`. The arrays are not copied, so they must not change until this returns."""
    entries, views, checksum = [], [], 0
    for name, value in checkpoint.arrays.items():
        array = np.asarray(value)
        entries.append({"name": name, "dtype": _dtype_name(name, array.dtype), "shape": array.shape})
        views.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        checksum = zlib.crc32(views[-1], checksum)
    manifest = {
        "version": FORMAT_VERSION,
        "run": checkpoint.run,
        "step": checkpoint.step,
        "time": timestamp(),
        "size": sum(view.nbytes for view in views),
        "crc32": f"{checksum:08x}",
        "arrays": entries,
        "state": checkpoint.state,
    }
    body = json.dumps(manifest, default=_plain).encode()
    sealed = b'{"crc32": "%08x", "checkpoint": %b}\n' % (zlib.crc32(body), body)
    _as_folder(folder).publish({ARRAYS: views, MANIFEST: sealed}, last=MANIFEST)


def read_checkpoint(folder: Folder | str | os.PathLike[str]) -> Checkpoint:
    """Raises DamagedError for damage, and a plain StorageError for a newer format or a failed read."""
    folder = _as_folder(folder)
    manifest = read_manifest(folder)
    data = read_arrays(folder, manifest)
    arrays, offset = {}, 0
    for entry in manifest["arrays"]:
        flat = np.frombuffer(data, dtype_named(entry["dtype"]), math.prod(entry["shape"]), offset)
        arrays[entry["name"]] = flat.reshape(entry["shape"]).copy()  # Aligned and writable.
        offset += flat.nbytes
    return Checkpoint(manifest["run"], manifest["step"], manifest["state"], arrays)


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


def read_arrays(folder: Folder, manifest: dict[str, Any]) -> bytes:
    data = _read(folder, ARRAYS)
    check_size(folder, manifest, len(data))
    if f"{zlib.crc32(data):08x}" != manifest["crc32"]:
        raise _damaged(folder, f"{ARRAYS} fails its checksum")
    return data


def check_size(folder: Folder, manifest: dict[str, Any], size: int | None) -> None:
    if size is None:
        raise _damaged(folder, f"{ARRAYS} is missing")
    if size != manifest["size"]:
        raise _damaged(folder, f"{ARRAYS} has {size} bytes instead of {manifest['size']}")


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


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
