"""Writes a column's values as text or as JSON, from which they can be read back exactly."""

import base64
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorkiln.data.sources.tables import roomy

TEXT = pa.large_string()
types = pa.types


def as_text(column: pa.Array) -> pa.Array:
    """Converts a column to text. Nulls stay null, what is nested becomes JSON, and bytes become base64."""
    column = _plain(column)
    kind = column.type
    if types.is_nested(kind):
        return _nested(column)
    if types.is_floating(kind):
        return _floats(column)
    if types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        return _each(column, lambda content: base64.b64encode(content).decode())
    if types.is_timestamp(kind):
        return pc.replace_substring(column.cast(TEXT), " ", "T")
    return joined(column.cast(TEXT), kind.unit) if types.is_duration(kind) else column.cast(TEXT)


def as_json(column: pa.Array) -> pa.Array:
    column = _plain(column)
    bare = (types.is_nested, types.is_floating, types.is_integer, types.is_decimal, types.is_boolean)
    text = as_text(column)
    return (text if any(test(column.type) for test in bare) else _quoted(text)).fill_null("null")


def key(name: str) -> str:
    return json.dumps(name, ensure_ascii=False) + ":"


def joined(*parts: pa.Array | str, between: str = "", nulls: str = "emit_null") -> pa.Array:
    typed = [pa.scalar(part, TEXT) if isinstance(part, str) else part for part in (*parts, between)]
    return pc.binary_join_element_wise(*typed, null_handling=nulls)


def _plain(column: pa.Array) -> pa.Array:
    if isinstance(column, pa.ExtensionArray):
        is_uuid = column.type.extension_name == "arrow.uuid"
        return _each(column, str) if is_uuid else _plain(column.storage)
    return column if types.is_nested(column.type) else column.cast(roomy(column.type))


def _each(column: pa.Array, spell: Callable[[Any], str]) -> pa.Array:
    return pa.array([None if value is None else spell(value) for value in column.to_pylist()], TEXT)


def _floats(column: pa.Array) -> pa.Array:
    """Writes the fewest digits that give the same float back. A whole one keeps a point, and so its type."""
    column = column.cast(pa.float32()) if types.is_float16(column.type) else column
    text = column.cast(TEXT)
    if pc.equal(pc.floor(column), column).true_count:
        text = pc.if_else(pc.ascii_is_decimal(pc.ascii_ltrim(text, "-")), joined(text, ".0"), text)
    if pc.is_finite(column).false_count:
        text = pc.replace_substring(pc.replace_substring_regex(text, "-?nan", "NaN"), "inf", "Infinity")
    return text


def _quoted(text: pa.Array) -> pa.Array:
    if pc.match_substring_regex(text, r'[\x00-\x1f"\\]').true_count:
        return _each(text, json.JSONEncoder(ensure_ascii=False).encode)
    return joined('"', text, '"')


def _nested(column: pa.Array) -> pa.Array:
    if types.is_struct(column.type):
        pairs = zip(column.type, column.flatten(), strict=True)
        members = [joined(key(field.name), as_json(values)) for field, values in pairs]
        text = joined("{", joined(*members, between=",") if members else "", "}")
    elif types.is_map(column.type):
        entries = column.cast(pa.list_(pa.struct([column.type.key_field, column.type.item_field])))
        keys, items = entries.flatten().flatten()
        text = joined("{", _grouped(joined(_quoted(as_text(keys)), ":", as_json(items)), entries), "}")
    else:
        text = joined("[", _grouped(as_json(column.flatten()), column), "]")
    return pc.if_else(column.is_valid(), text, pa.scalar(None, TEXT))


def _grouped(items: pa.Array, lists: pa.Array) -> pa.Array:
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    return pc.binary_join(pa.LargeListArray.from_arrays(offsets, items), pa.scalar(",", TEXT))
