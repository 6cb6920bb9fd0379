"""Reads and writes one worker's rows of a sharded table, without a copy of them all."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from tensorkiln.errors import ModelError
from tensorkiln.layers.sharding import RowShare
from tensorkiln.storage.table_rows import Block, TableRows, bytes_of


@dataclass(frozen=True)
class LocalRows(TableRows):
    """A view of a variable, an array or a file that holds a share of the rows."""

    shape: tuple[int, ...]
    dtype: np.dtype
    share: RowShare
    holder: Any

    @classmethod
    def of(cls, layer: Any, holder: Any = None) -> "LocalRows":
        """`holder` has a row for each of the layer's own. By default it is the table."""
        holder = layer.table if holder is None else holder
        dtype = np.dtype(tf.as_dtype(holder.dtype).as_numpy_dtype)
        return cls((layer.input_dim, *holder.shape[1:]), dtype, layer.share, holder)

    @classmethod
    def whole(cls, array: np.ndarray) -> "LocalRows":
        return cls(array.shape, array.dtype, RowShare(), array)

    @property
    def count(self) -> int:
        return self.share.count(self.shape[0])

    def at(self, first: int, stop: int) -> np.ndarray:
        """Reads rows by their places in this worker."""
        if isinstance(self.holder, tf.Variable):  # any other read copies the whole variable
            return np.asarray(self.holder.sparse_read(tf.range(first, stop, dtype=tf.int64)))
        if isinstance(self.holder, np.ndarray):
            return self.holder[first:stop]
        self.holder.seek(first * self.row_bytes)
        data = self.holder.read((stop - first) * self.row_bytes)
        return np.frombuffer(data, self.dtype).reshape(-1, *self.shape[1:])

    def blocks(self) -> Iterator[Block]:
        if self.count < self.shape[0]:
            raise ModelError("A sharded table is needed whole, but this worker has only a part of it.")
        return self.own_blocks()

    def own_blocks(self) -> Iterator[Block]:
        for first, stop in self.spans(self.count):
            yield self.share.rank + self.share.size * np.arange(first, stop), self.at(first, stop)

    def assign(self, source: Any) -> None:
        """Copies this worker's rows from other TableRows, or from a whole array."""
        if self.share.is_hollow:
            return
        if not isinstance(source, TableRows):
            source = self.whole(np.asarray(source))
        for ids, rows in source.own_blocks():
            places, owners = np.divmod(ids, self.share.size)
            if not (is_own := owners == self.share.rank).all():
                places, rows = places[is_own], rows[is_own]
            if len(places):
                self._put(places, rows.astype(self.dtype, copy=False))

    def on_disk(self, source: Any = None) -> "LocalRows":
        """Returns a copy, of these rows or of this worker's in `source`, that takes no memory."""
        copy = replace(self, holder=tempfile.TemporaryFile())  # noqa: SIM115  (it lives as long as the copy)
        copy.assign(self if source is None else source)
        return copy

    def in_memory(self, source: Any) -> np.ndarray:
        """Returns this worker's rows of `source`."""
        rows = np.empty((self.count, *self.shape[1:]), self.dtype)
        replace(self, holder=rows).assign(source)
        return rows

    def _put(self, places: np.ndarray, rows: np.ndarray) -> None:
        if isinstance(self.holder, tf.Variable):
            self.holder.scatter_update(tf.IndexedSlices(tf.constant(rows), tf.constant(places)))
        elif isinstance(self.holder, np.ndarray):
            self.holder[places] = rows
        else:
            # Rows that another number of workers stored arrive with gaps, which later blocks fill.
            first, stop = int(places.min()), int(places.max()) + 1
            block = np.zeros((stop - first, *self.shape[1:]), self.dtype)
            known = self.at(first, stop)
            block[: len(known)], block[places - first] = known, rows
            self.holder.seek(first * self.row_bytes)
            self.holder.write(bytes_of(block))
