"""Reads a shard as NumPy arrays: large chunks, and the batches that are views of them."""

import dataclasses
import math
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from tensorkiln.data.columns.convert import ColumnSpec, to_numpy
from tensorkiln.data.columns.nesting import STRING, longest_lists
from tensorkiln.data.columns.profile import Profile
from tensorkiln.data.shards.shard import Shard

CHUNK_BYTES = 4 << 20


def rows_per_chunk(specs: Mapping[str, ColumnSpec], profile: Profile) -> int:
    """Returns how many rows fit in a chunk, even if each is padded to its column's longest list."""
    size = 0
    for spec in specs.values():
        column = profile.columns[spec.column]
        values = max(column.padded_size, math.prod(length or 1 for length in spec.shape))
        # A string costs its bytes, and a Python object.
        size += values * 64 + column.size // profile.rows if spec.dtype == STRING else values * 4
    return max(1, CHUNK_BYTES // max(size, 1))


def batch_widths(array: pa.Array, spec: ColumnSpec, sizes: np.ndarray) -> np.ndarray:
    """Returns the row shape that each of several batches needs, as [batch, axis]. `sizes` are their row counts."""
    longest = longest_lists(array, np.repeat(np.arange(len(sizes)), sizes), len(sizes))
    widths = np.ones((len(sizes), len(spec.shape)), np.int64)
    for axis, size in enumerate(spec.shape):
        if size is not None or axis < longest.shape[1]:
            widths[:, axis] = np.maximum(longest[:, axis], 1) if size is None else size
    return widths


def padded_to(array: pa.Array, spec: ColumnSpec, widths: np.ndarray) -> np.ndarray:
    return to_numpy(array, dataclasses.replace(spec, shape=tuple(widths.max(axis=0).tolist())))


def chunks(
    shard: Shard, specs: Mapping[str, ColumnSpec], batch_size: int, seed: tuple[int, ...] | None
) -> Iterator[dict[str, pa.Array]]:
    """Yields one epoch, in pieces that hold whole batches."""
    if not shard.rows:
        return
    cursor = shard.cursor((spec.column for spec in specs.values()), seed)
    step = max(1, rows_per_chunk(specs, shard.profile) // batch_size) * batch_size
    for first in range(0, shard.rows, step):
        yield cursor.take(min(step, shard.rows - first))


def batches(
    shard: Shard, specs: Mapping[str, ColumnSpec], batch_size: int, seed: tuple[int, ...] | None
) -> Iterator[dict[str, np.ndarray]]:
    """Yields one epoch's batches. Lists of varying length are padded to the longest of their batch."""
    for chunk in chunks(shard, specs, batch_size, seed):
        rows = len(next(iter(chunk.values())))
        starts = range(0, rows, batch_size)
        columns = []
        for spec in specs.values():
            # Views of the mapped file are read-only, and users expect to change a batch in place.
            values = np.require(to_numpy(chunk[spec.column], spec), requirements="W")
            pieces = [values[first : first + batch_size] for first in starts]
            if spec.varies:
                widths = batch_widths(chunk[spec.column], spec, np.diff([*starts, rows]))
                pieces = [piece[:, *map(slice, width)] for piece, width in zip(pieces, widths, strict=True)]
            columns.append(pieces)
        for batch in zip(*columns, strict=True):
            yield dict(zip(specs, batch, strict=True))
