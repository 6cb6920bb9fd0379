"""Decodes records into Arrow columns of known types."""

import bisect
import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorkiln.data.columns.nesting import leaf_type
from tensorkiln.data.formats.tfrecord.features import FeatureLists, MapEntries, ParsedRecords, parsing
from tensorkiln.data.formats.tfrecord.framing import BadRecord, Records
from tensorkiln.data.formats.tfrecord.kinds import can_read, depth_of, from_stored
from tensorkiln.data.formats.tfrecord.messages import NO_EXAMPLE, is_example
from tensorkiln.data.formats.tfrecord.wire import Irregular, gather, offsets_of

_FEW = 16  # records that protobuf may as well parse one by one
_NO_FEATURES = b"\n\0"


def decode(schema: pa.Schema, records: Records) -> pa.RecordBatch:
    if not schema.names:  # The batch must still tell how many rows there are.
        return pa.record_batch([pa.nulls(len(records))], [""]).select([])

    def work(parsed: ParsedRecords) -> pa.RecordBatch:
        batch = pa.record_batch([_column(parsed, field) for field in schema], schema=schema)
        _require_examples(records, _without_values(parsed, batch))
        return batch

    return parsing(work, records)


def _without_values(parsed: ParsedRecords, batch: pa.RecordBatch) -> np.ndarray:
    """Finds the rows that have no value. Usually the first column shows that there are none."""
    lacking = np.ones(parsed.count, bool)
    for column in batch.columns:
        if depth_of(column.type) == 2:
            lacking &= pc.list_value_length(column).fill_null(0).to_numpy() == 0
        elif not column.null_count:
            lacking[:] = False
        else:
            lacking &= column.is_null().to_numpy(zero_copy_only=False)
        if not lacking.any():
            break
    for entries in parsed.context.values():
        if np.count_nonzero(lacking) < _FEW:
            break
        with contextlib.suppress(Irregular, BadRecord):  # A column that is not read may be of any form.
            lacking[entries.pick(lacking[entries.rows]).lists().rows] = False
    return np.flatnonzero(lacking)


def _require_examples(records: Records, rows: np.ndarray) -> None:
    if not len(rows):
        return
    messages = gather(records.data, records.spans.pick(rows))
    for message in messages.unique():
        if message.as_py() != _NO_FEATURES and not is_example(message.as_py()):
            raise BadRecord(rows[messages.index(message).as_py()], NO_EXAMPLE)


def _column(parsed: ParsedRecords, field: pa.Field) -> pa.Array:
    depth = depth_of(field.type)
    plain, stepped = parsed.context.get(field.name), parsed.feature_lists.get(field.name)
    wanted, other = (stepped, plain) if depth == 2 else (plain, stepped)
    if other and len(astray := np.setdiff1d(other.rows, wanted.rows if wanted else [])):
        if depth != 1:
            raise _misfit(astray[0], field, "a plain feature" if depth else "a feature list")
        # Spark's connector reads a feature list of single values as one list.
        lists = _feature_lists(other.pick(np.isin(other.rows, astray)), field, parsed.count)
        return pc.coalesce(_features(plain, field, parsed.count), lists) if plain else lists
    if wanted is None:
        return pa.nulls(parsed.count, field.type)
    if depth == 2:
        return _feature_lists(wanted, field, parsed.count)
    return _features(wanted, field, parsed.count)


def _features(entries: MapEntries, field: pa.Field, count: int) -> pa.Array:
    lists = entries.lists()
    return _cells(lists, field, field.type, lists.rows, count)


def _feature_lists(entries: MapEntries, field: pa.Field, count: int) -> pa.Array:
    counts, steps = entries.steps()
    lists = steps.lists()
    inner = _cells(lists, field, field.type.value_type, np.flatnonzero(lists.has_kind), len(lists.has_kind))
    return _spread(_nested(inner, counts, entries.rows, field.type, field), entries.rows, count)


def _cells(
    lists: FeatureLists, field: pa.Field, kind: pa.DataType, places: np.ndarray, count: int
) -> pa.Array:
    """Puts each list at its place, as a list or a single value, as `kind` says."""
    values = _values(lists, field)
    if depth_of(kind):
        return _spread(_nested(values, lists.counts, lists.rows, kind, field), places, count)
    if (several := lists.counts > 1).any():
        raise _misfit(lists.rows[several.argmax()], field, f"{lists.counts[several.argmax()]} values")
    return _spread(values, places if len(values) == len(places) else places[lists.counts == 1], count)


def _values(lists: FeatureLists, field: pa.Field) -> pa.Array:
    leaf, values = leaf_type(field.type), lists.values
    if lists.kind and len(values) and not can_read(leaf, lists.kind):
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
    """Puts the items at their places, with nulls between them."""
    if len(items) == count:
        return items
    indices = np.full(count, -1)
    indices[places] = np.arange(len(items))
    return items.take(pa.array(indices, mask=indices < 0))


def _misfit(row: int, field: pa.Field, found: str) -> BadRecord:
    return BadRecord(
        row, f"has {found} for {field.name!r}, but the schema says {field.type}. Pass a `schema` that fits."
    )
