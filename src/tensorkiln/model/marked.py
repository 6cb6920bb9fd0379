"""Reads the markers in padded columns (see `data.markers`), and makes ragged tensors by them."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tensorkiln.data.columns.convert import ColumnSpec, Shape
from tensorkiln.data.columns.markers import marker


def at_full_length(column: Any, spec: ColumnSpec) -> Any:
    """Pads lists of a fixed length that a caller of the export has left shorter."""
    if not spec.marked or len(spec.shape) != 1 or spec.varies or column.shape[1] is not None:
        return column
    lacking = spec.shape[0] - tf.shape(column)[1]
    message = f"Column {spec.column!r} has lists longer than {spec.shape[0]}, the most that the model takes."
    with tf.control_dependencies([tf.debugging.Assert(lacking >= 0, [message])]):
        padded = tf.pad(column, [[0, 0], [0, lacking]], constant_values=_marker(column))
    return tf.ensure_shape(padded, (column.shape[0], *spec.shape))


def unmarked(column: Any, spec: ColumnSpec) -> Any:
    """Replaces a column's padding markers by its `pad` value."""
    for level in range(len(spec.shape) if spec.marked else 0):
        column = tf.where(
            tf.equal(column, _marker(column, level)), tf.constant(spec.pad, column.dtype), column
        )
    return column


def marked_like(values: Any, columns: Sequence[Any]) -> Any:
    """Puts a marker into `values` wherever all of the columns have one."""
    if not columns:
        return values
    return tf.where(gaps(values, columns) > 0, _marker(values), values)


def gaps(values: Any, columns: Sequence[Any]) -> Any:
    """Locates the padding in `values`: 0 where a column has an item, else 1 + the level of the list that ended."""

    def of_column(column: Any) -> Any:
        levels = range(column.shape.rank - 1)
        return sum(tf.where(tf.equal(column, _marker(column, level)), level + 1, 0) for level in levels)

    return (
        functools.reduce(tf.minimum, map(of_column, columns)) if columns else tf.zeros_like(values, tf.int32)
    )


def ragged(values: Any, gaps: Any, shape: Shape) -> Any:
    """Makes a ragged tensor of `values` by dropping the `gaps`. Axes after the last open one of `shape` stay dense."""
    depth = max((axis + 1 for axis, size in enumerate(shape) if size is None), default=1)
    lengths = []
    for level in range(depth):
        has_ended, inner = (gaps > 0) & (gaps <= level + 1), list(range(2, gaps.shape.rank))
        is_kept = ~(
            tf.reduce_all(has_ended, inner) & tf.reduce_any(has_ended, inner)
        )  # it may have no values
        lengths.append(tf.math.count_nonzero(is_kept, axis=1))
        places = tf.where(is_kept)
        values, gaps = tf.gather_nd(values, places), tf.gather_nd(gaps, places)
    return tf.RaggedTensor.from_nested_row_lengths(values, lengths, validate=False)


def _marker(like: Any, level: int = 0) -> Any:
    return tf.constant(marker(like.dtype.name, level), like.dtype)
