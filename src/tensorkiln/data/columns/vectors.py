"""Handles Spark ML's vectors by their non-zeros, so that a wide one is never made dense."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorkiln.data.columns.nesting import (
    Level,
    is_list,
    is_vector,
    list_lengths,
    single,
    stored_places,
    unnest,
)
from tensorkiln.errors import DataError

_SPARSE, _DENSE = 0, 1
LOCAL_VECTOR = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int64(),
        "indices": pa.large_list(pa.int64()),
        "values": pa.large_list(pa.float64()),
    }
)
"""The type of the sparse vectors of data in memory. Spark's own has narrower integers."""


def part_names(column: str) -> tuple[str, str]:
    """The names of the two lists that stand for a vector."""
    return f"{column}.indices", f"{column}.values"


def non_zeros(array: pa.Array, width: int, column: str) -> tuple[pa.Array, pa.Array]:
    """Returns each row's indices and values. It takes vectors, and lists that hold every value."""
    if pa.types.is_null(array.type):
        array = array.cast(pa.list_(pa.float64()))
    if not is_vector(array.type) and not (is_list(array.type) and _is_number(array.type.value_type)):
        raise DataError(f"Column {column!r} has type {array.type}, but the model takes vectors of {width:,}.")
    is_null = array.is_null().to_numpy(zero_copy_only=False)
    if len(odd := (lengths := list_lengths(array))[(lengths != width) & ~is_null]):
        raise DataError(
            f"Column {column!r} has a vector of {odd[0]:,} values, but the model takes {width:,}. Give the "
            "input the vectors' size."
        )
    level, places, values = stored_values(array)
    is_kept = pc.not_equal(values.cast(pa.float64()), 0).fill_null(True).to_numpy(zero_copy_only=False)
    offsets = np.concatenate([[0], np.cumsum(is_kept)])[np.concatenate([[0], np.cumsum(level.lengths)])]

    def lists(items: pa.Array) -> pa.Array:
        return pa.LargeListArray.from_arrays(offsets, items.filter(is_kept), mask=pa.array(is_null))

    return lists(pa.array(places)), lists(values.cast(pa.float64()))


def stored_values(array: pa.Array) -> tuple[Level, np.ndarray, pa.Array]:
    """Returns how many values each vector or list stores, the place of each within its row, and the values."""
    stored = array.flatten()[-1] if is_vector(array.type) else array
    level = Level(list_lengths(stored), None)
    places = stored_places(array, level) if is_vector(array.type) else level.positions()
    return level, places, stored.flatten()


def vectors_of_matrix(matrix: Any) -> pa.Array:
    """Converts one of SciPy's sparse matrices."""
    rows = matrix.tocsr(copy=True)
    rows.sum_duplicates()
    count, width = rows.shape
    indices, values = (pa.LargeListArray.from_arrays(rows.indptr, each) for each in (rows.indices, rows.data))
    parts = [pa.repeat(_SPARSE, count), pa.repeat(width, count), indices, values]
    return pa.StructArray.from_arrays(parts, [field.name for field in LOCAL_VECTOR]).cast(LOCAL_VECTOR)


def as_lists(column: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Makes the sparse vectors of data in memory dense. Any other column stays as it is."""
    if column.type != LOCAL_VECTOR:
        return column
    (level,), values = unnest(single(column))
    offsets = np.concatenate([[0], np.cumsum(level.lengths)])
    return pa.LargeListArray.from_arrays(
        offsets, values, mask=None if level.nulls is None else pa.array(level.nulls)
    )


def is_sparse_cell(cell: Any) -> bool:
    return hasattr(cell, "toArray") and "indices" in getattr(cell, "__dict__", ())


def vectors_of_cells(cells: Sequence[Any]) -> pa.Array:
    """Converts PySpark's vectors, as a pandas column holds them."""

    def stored(cell: Any) -> tuple[Any, ...] | None:
        if cell is None or isinstance(cell, float):  # pandas marks a missing one with NaN
            return None
        if is_sparse_cell(cell):
            return _SPARSE, len(cell), cell.indices.tolist(), cell.values
        return _DENSE, None, None, np.asarray(cell.toArray() if hasattr(cell, "toArray") else cell, float)

    return pa.array(list(map(stored, cells)), LOCAL_VECTOR)


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)
