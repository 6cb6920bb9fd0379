"""Puts sharded tables into a SavedModel's variables, and leaves them out again, without holding one whole.

The model is saved with an empty variable for each table. TensorFlow's files can hold a tensor in slices, so the
rows are then added block by block. The result is an ordinary variable to whoever loads it.
"""

import json
import os
import shutil
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tensorkiln.model.saved_model.manifest import TABLES
from tensorkiln.storage import TemporaryFolder
from tensorkiln.storage.table_rows import StoredRows, Stripe, TableRows, bytes_of

ReadRows = Callable[[int, int, int], np.ndarray]
"""Takes a weight's number, and the first row and the end of a block."""
_SLICE_BYTES = 32 << 20
_PREFIX = "variables/variables"


def empty_table(layer: Any) -> Any:
    shape = [None, layer.output_dim]
    return tf.Variable(tf.zeros([0, layer.output_dim], layer.table.dtype), shape=shape, name=layer.name)


def add_tables(files: TemporaryFolder, tables: Mapping[int, TableRows], read: ReadRows) -> None:
    """Fills the empty variables of the weights with these numbers."""
    work = TemporaryFolder(within=files.path.parent)
    prefixes = [_saved_without(files.path, set(map(_key, tables)), {}, work.path / "rest")]
    blocks = []
    for number, table in tables.items():
        for first, stop in table.spans(table.shape[0], _SLICE_BYTES):
            rows, prefix = read(number, first, stop), str(work.path / str(len(prefixes)))
            place = f"{table.shape[0]} {table.shape[1]} {first},{stop - first}:-"
            tf.raw_ops.SaveV2(
                prefix=prefix, tensor_names=[_key(number)], shape_and_slices=[place], tensors=[rows]
            )
            # The file holds just these rows' bytes. Merging renames it.
            inode = os.stat(f"{prefix}.data-00000-of-00001").st_ino
            blocks.append((number, inode, Stripe("", 0, first, 1, stop - first, zlib.crc32(bytes_of(rows)))))
            prefixes.append(prefix)
    shutil.rmtree(files.path / "variables")
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=prefixes, destination_prefix=str(files.path / _PREFIX), delete_old_dirs=False
    )
    (files.path / "fingerprint.pb").unlink(missing_ok=True)  # it is optional, and was taken of the empty ones
    names = {path.stat().st_ino: name for name, path in files.items()}
    stripes: dict[int, list[Stripe]] = {number: [] for number in tables}
    for number, inode, stripe in blocks:
        stripes[number].append(stripe._replace(file=names[inode]))
    index = {n: StoredRows(table.shape, table.dtype, stripes[n]).to_json() for n, table in tables.items()}
    files.append(TABLES, json.dumps(index).encode())


def with_empty_tables(files: TemporaryFolder, tables: Mapping[int, TableRows]) -> TemporaryFolder:
    """Returns a copy of an export that loads without the rows of its tables, whose files need not be there."""
    copy = TemporaryFolder(within=files.path.parent)
    files.copy_into(copy.path)
    shutil.rmtree(copy.path / "variables")
    empty = {_key(number): np.zeros((0, *table.shape[1:]), table.dtype) for number, table in tables.items()}
    _saved_without(files.path, set(empty), empty, copy.path / _PREFIX)
    return copy


def stored_weights(files: TemporaryFolder, numbers: Sequence[int]) -> dict[int, np.ndarray]:
    tensors = _restored(files.path, list(map(_key, numbers))) if numbers else []
    return {number: np.array(each.numpy(), copy=None) for number, each in zip(numbers, tensors, strict=True)}


def _key(number: int) -> str:
    return f"keras_weights/{number}/.ATTRIBUTES/VARIABLE_VALUE"


def _dtypes(model: Path) -> dict[str, Any]:
    return dict(tf.train.load_checkpoint(str(model / _PREFIX)).get_variable_to_dtype_map())


def _restored(model: Path, names: list[str]) -> list[Any]:
    dtypes = list(map(_dtypes(model).__getitem__, names))
    prefix, whole = str(model / _PREFIX), [""] * len(names)
    return list(
        tf.raw_ops.RestoreV2(prefix=prefix, tensor_names=names, shape_and_slices=whole, dtypes=dtypes)
    )


def _saved_without(model: Path, left_out: set[str], added: Mapping[str, Any], prefix: Path) -> str:
    assert left_out <= _dtypes(model).keys()
    names = sorted(_dtypes(model).keys() - left_out)
    tensors = _restored(model, names)
    names, tensors = [*names, *added], [*tensors, *map(tf.constant, added.values())]
    tf.raw_ops.SaveV2(
        prefix=str(prefix), tensor_names=names, shape_and_slices=[""] * len(names), tensors=tensors
    )
    return str(prefix)
