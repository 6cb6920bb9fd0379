"""Converts between Spark's types and the Arrow types of TFRecord columns."""

from typing import Any

import pyarrow as pa

from tensorkiln.data.columns.nesting import is_list
from tensorkiln.data.formats.tfrecord.kinds import column_type, unfit

_FROM_SPARK = {
    "void": pa.null(),
    "boolean": pa.bool_(),
    "byte": pa.int8(),
    "short": pa.int16(),
    "integer": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    **dict.fromkeys(("string", "char", "varchar"), pa.string()),
    "binary": pa.binary(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us", "UTC"),
    "timestamp_ntz": pa.timestamp("us"),
    "daytimeinterval": pa.duration("us"),
}
_WIDENED = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20, 0),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
}


def from_spark(name: str, kind: Any) -> pa.DataType:
    def convert(part: Any) -> pa.DataType:
        if part.typeName() == "array":
            return pa.list_(convert(part.elementType))
        if part.typeName() == "decimal":
            return pa.decimal128(part.precision, part.scale)
        if part.simpleString() == "vector":
            return pa.list_(pa.float64())
        if part.typeName() not in _FROM_SPARK:
            raise unfit(name, kind.simpleString())
        return _FROM_SPARK[part.typeName()]

    return column_type(name, convert(kind))


def for_spark(kind: pa.DataType) -> pa.DataType:
    """Returns the nearest type that Spark has."""
    if is_list(kind):
        return pa.list_(for_spark(kind.value_type))
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz and "UTC")
    return pa.duration("us") if pa.types.is_duration(kind) else _WIDENED.get(kind, kind)
