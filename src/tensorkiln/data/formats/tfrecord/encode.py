"""Encodes Arrow columns as Examples or, if a column is a list of lists, as SequenceExamples."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorkiln.data.columns.nesting import Level, unnest
from tensorkiln.data.formats.tfrecord import wire
from tensorkiln.data.formats.tfrecord.framing import LIMIT, MAX_RECORD_BYTES, framed
from tensorkiln.data.formats.tfrecord.kinds import FeatureKind, depth_of, stored_kind, to_stored
from tensorkiln.data.formats.tfrecord.precision import misfits, unfit_columns
from tensorkiln.data.formats.tfrecord.wire import FIRST, SECOND, delimited
from tensorkiln.errors import DataError

_NULL = pa.scalar(None, pa.large_binary())
_EMPTY = pa.scalar(b"", pa.large_binary())


def encode(batch: pa.RecordBatch, schema: pa.Schema) -> memoryview:
    """Encodes and frames records that will have no schema beside them. Raises if an id or a time would round."""
    for name in unfit_columns(schema, misfits(batch, schema)):
        raise DataError(
            f"Column {name!r} holds doubles, such as ids or times, whose whole part the 32-bit floats of "
            "TFRecords would change. Write another format, or store the column as integers."
        )
    return framed(serialised(batch, schema))


def serialised(batch: pa.RecordBatch, schema: pa.Schema) -> pa.Array:
    """Serialises each row as a message. `schema` has the columns' types as `column_type` gives them."""
    sections: dict[int, list[pa.Array]] = {FIRST: [], SECOND: []}
    for field, column in zip(schema, batch.columns, strict=True):
        key = delimited(FIRST, pa.array([field.name.encode()], pa.large_binary()))[0].as_py()
        entry = delimited(FIRST, delimited(SECOND, _features(field, column), before=key))
        sections[SECOND if depth_of(field.type) == 2 else FIRST].append(entry)
    messages = wire.joined(
        *(
            delimited(tag, wire.joined(*entries, nulls="replace"))
            for tag, entries in sections.items()
            if entries
        )
    )
    if (largest := pc.max(pc.binary_length(messages)).as_py()) > MAX_RECORD_BYTES:
        raise DataError(f"A row makes a record of {largest:,} bytes, and {LIMIT}. Split or drop such rows.")
    return messages


def _features(field: pa.Field, column: pa.Array) -> pa.Array:
    """Encodes each row's cell as a Feature or a FeatureList, or as null."""
    levels, values = _levels(column)
    if values.null_count:
        raise DataError(
            f"Column {field.name!r} has a null inside a list, which TFRecords cannot hold. Replace or remove "
            "those items, e.g. with Spark's array_compact."
        )
    kind = stored_kind(field)
    features = _or_null(
        delimited(kind.value, _lists(field.name, kind, values, levels[-1].lengths)), levels[-1]
    )
    if len(levels) == 1:
        return features
    return _or_null(wire.grouped(delimited(FIRST, features.fill_null(_EMPTY)), levels[0].lengths), levels[0])


def _levels(column: pa.Array) -> tuple[list[Level], pa.Array]:
    """Takes a column apart as `unnest` does, but a single value counts as a list of one."""
    levels, values = unnest(column)
    if levels:
        return levels, values
    nulls = values.is_null().to_numpy(zero_copy_only=False)
    return [Level((~nulls).astype(np.int64), nulls if nulls.any() else None)], values.drop_null()


def _lists(name: str, kind: FeatureKind, values: pa.Array, counts: np.ndarray) -> pa.Array:
    if not len(values):
        return pa.repeat(_EMPTY, len(counts))
    stored = to_stored(values, kind)
    if kind is FeatureKind.BYTES:
        return wire.grouped(delimited(FIRST, stored), counts)
    if kind is FeatureKind.INT64:
        packed = wire.grouped(wire.to_varints(stored.to_numpy()), counts)
    else:
        _require_range(name, values, stored)
        packed = wire.binary(stored.to_numpy(), 4 * wire.offsets_of(counts))
    lists = delimited(FIRST, packed)
    return lists if counts.all() else pc.if_else(counts > 0, lists, _EMPTY)


def _require_range(name: str, values: pa.Array, stored: pa.Array) -> None:
    if (infinite := np.isinf(stored.to_numpy())).any():
        sources = values.filter(infinite).to_numpy(zero_copy_only=False)
        if len(lost := sources[np.isfinite(sources)]):
            raise DataError(
                f"Column {name!r} holds {lost[0]}, which is beyond the 32-bit floats of TFRecords. Scale or "
                "clip the column."
            )


def _or_null(messages: pa.Array, level: Level) -> pa.Array:
    return messages if level.nulls is None else pc.if_else(level.nulls, _NULL, messages)
