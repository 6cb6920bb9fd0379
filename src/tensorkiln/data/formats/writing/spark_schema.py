"""Carries Spark's own schema over to a Parquet footer. Only that tells it an ML vector from a struct."""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"
_NAMES = {
    "bool": "boolean",
    "int8": "byte",
    "int16": "short",
    "int32": "integer",
    "int64": "long",
    "uint8": "short",
    "uint16": "integer",
    "uint32": "long",
    "uint64": "decimal(20,0)",
    "float": "float",
    "double": "double",
    "string": "string",
    "large_string": "string",
    "binary": "binary",
    "large_binary": "binary",
    "date32[day]": "date",
}


def with_spark_types(schema: pa.Schema, stored: Sequence[pa.Schema]) -> pa.Schema:
    """Adds what Spark noted in the footers of the `stored` schemas, extended to all the columns of `schema`."""
    notes = [own.metadata for own in stored if _SCHEMA in (own.metadata or {})]
    if not notes:
        return schema
    kinds = dict(zip(schema.names, schema.types, strict=True))
    known: dict[str, Any] = {}
    for own in stored:
        own_kinds = dict(zip(own.names, own.types, strict=True))
        for entry in _entries(own):
            # Another file may have widened the column.
            if entry["name"] in kinds and own_kinds.get(entry["name"]) == kinds[entry["name"]]:
                known.setdefault(entry["name"], entry | {"nullable": True})
    try:
        fields = [known.get(field.name) or _entry(field) for field in schema]
    except KeyError:  # Spark has no such type, and takes a schema for all the columns or none.
        return schema
    # The other notes say in which calendar old dates are counted.
    shared = {k: v for k, v in notes[0].items() if all(k in each for each in notes)}
    return schema.with_metadata(shared | {_SCHEMA: json.dumps({"type": "struct", "fields": fields})})


def _entries(own: pa.Schema) -> list[dict[str, Any]]:
    try:
        return list(json.loads((own.metadata or {})[_SCHEMA])["fields"])
    except (KeyError, ValueError):  # Spark too goes by Parquet's types then.
        return []


def _entry(field: pa.Field) -> dict[str, Any]:
    return {"name": field.name, "type": _type(field.type), "nullable": True, "metadata": {}}


def _type(kind: pa.DataType) -> Any:
    """Returns what Spark infers from Parquet's type, in its JSON. PySpark need not be installed."""
    if pa.types.is_struct(kind):
        return {"type": "struct", "fields": [_entry(field) for field in kind]}
    if pa.types.is_map(kind):
        keys, items = _type(kind.key_type), _type(kind.item_type)
        return {"type": "map", "keyType": keys, "valueType": items, "valueContainsNull": True}
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return {"type": "array", "elementType": _type(kind.value_type), "containsNull": True}
    if pa.types.is_decimal(kind):
        return f"decimal({kind.precision},{kind.scale})"
    if pa.types.is_timestamp(kind) and kind.unit != "ns":
        return "timestamp" if kind.tz else "timestamp_ntz"
    return _NAMES[str(kind)]
