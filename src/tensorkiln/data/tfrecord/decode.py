"""Records to Arrow columns of known types."""

import bisect

import numpy as np
import pyarrow as pa

from tensorkiln.data.tfrecord.features import Entries, Lists, Parsed, parsing
from tensorkiln.data.tfrecord.framing import BadRecord, Records
from tensorkiln.data.tfrecord.kinds import depth_of, from_stored, kind_of, leaf_of
from tensorkiln.data.tfrecord.wire import offsets_of


def decode(schema: pa.Schema, records: Records) -> pa.RecordBatch:
    if not schema.names:  # The batch must still tell how many rows there are.
        return pa.record_batch([pa.nulls(len(records))], [""]).select([])
    return parsing(
        lambda parsed: pa.record_batch([_column(parsed, f) for f in schema], schema=schema), records
    )


def _column(parsed: Parsed, field: pa.Field) -> pa.Array:
    depth = depth_of(field.type)
    section, other = parsed.context, parsed.feature_lists
    if depth == 2:
        section, other = other, section
    entries = section.get(field.name)
    if field.name in other:
        astray = np.setdiff1d(other[field.name].rows, entries.rows if entries else [])
        if len(astray):
            form = "a plain feature" if depth == 2 else "a feature list, which is a list of lists,"
            raise _misfit(astray[0], field, form)
    if entries is None:
        return pa.nulls(parsed.count, field.type)
    if depth == 2:
        return _spread(_feature_lists(entries, field), entries.rows, parsed.count)
    lists = entries.lists()
    values = _values(lists, field)
    if depth == 1:
        return _spread(_nested(values, lists.counts, lists.rows, field.type, field), lists.rows, parsed.count)
    if (several := lists.counts > 1).any():
        raise _misfit(lists.rows[several.argmax()], field, f"{lists.counts[several.argmax()]} values")
    rows = lists.rows if len(values) == len(lists.rows) else lists.rows[lists.counts == 1]
    return _spread(values, rows, parsed.count)


def _feature_lists(entries: Entries, field: pa.Field) -> pa.Array:
    counts, steps = entries.steps()
    lists = steps.lists()
    inner = _nested(_values(lists, field), lists.counts, lists.rows, field.type.value_type, field)
    inner = _spread(inner, np.flatnonzero(lists.has_kind), len(lists.has_kind))
    return _nested(inner, counts, entries.rows, field.type, field)


def _values(lists: Lists, field: pa.Field) -> pa.Array:
    leaf, values = leaf_of(field.type), lists.values
    if lists.kind and len(values) and lists.kind is not kind_of(leaf):
        raise _misfit(lists.row_of(0), field, lists.kind.label)
    try:
        return from_stored(values, leaf)
    except pa.ArrowInvalid:
        first = bisect.bisect(range(len(values)), False, key=lambda last: _fails(values[: last + 1], leaf))
        raise _misfit(lists.row_of(first), field, f"the value {values[first].as_py()!r:.60}") from None


def _fails(values: pa.Array, leaf: pa.DataType) -> bool:
    try:
        from_stored(values, leaf)
    except pa.ArrowInvalid:
        return True
    return False


def _nested(
    items: pa.Array, counts: np.ndarray, rows: np.ndarray, kind: pa.DataType, field: pa.Field
) -> pa.Array:
    if not pa.types.is_fixed_size_list(kind):
        return pa.ListArray.from_arrays(offsets_of(counts).astype(np.int32), items, kind)
    if (wrong := counts != kind.list_size).any():
        raise _misfit(rows[wrong.argmax()], field, f"a list of {counts[wrong.argmax()]}")
    return pa.Array.from_buffers(kind, len(counts), [None], children=[items])


def _spread(items: pa.Array, places: np.ndarray, count: int) -> pa.Array:
    """The items at their places, and nulls between them."""
    if len(items) == count:
        return items
    indices = np.full(count, -1)
    indices[places] = np.arange(len(items))
    return items.take(pa.array(indices, mask=indices < 0))


def _misfit(row: int, field: pa.Field, found: str) -> BadRecord:
    return BadRecord(
        row, f"has {found} for {field.name!r}, but the schema says {field.type}. Pass a `schema` that fits."
    )
