"""Chooses how a column of doubles or decimals is stored, since a record's floats have only 32 bits.

It is stored as floats, which other readers expect, unless that would change an id, a time or a decimal.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from tensorkiln.data.columns.nesting import leaf_type, unnest
from tensorkiln.data.columns.numbers import exact_up_to, rounded_id
from tensorkiln.data.formats.tfrecord.kinds import (
    FeatureKind,
    from_stored,
    stored_as,
    stored_kind,
    to_stored,
)

Misfit = tuple[str, str]
"""A column, and the name of a kind that cannot hold one of its values."""


def misfits(batch: pa.RecordBatch, schema: pa.Schema) -> set[Misfit]:
    found = set()
    for field, column in zip(schema, batch.columns, strict=True):
        leaf = leaf_type(field.type)
        if leaf == pa.float64():
            values = unnest(column)[1].drop_null().to_numpy(zero_copy_only=False)
            if rounded_double(values) is not None:
                found.add((field.name, FeatureKind.FLOAT.name))
            if not ((values == np.trunc(values)).all() and (np.abs(values) <= exact_up_to("float64")).all()):
                found.add((field.name, FeatureKind.INT64.name))
        is_narrowed = pa.types.is_decimal(leaf) and stored_kind(field) is FeatureKind.FLOAT
        if is_narrowed and not _survives_as_floats(unnest(column)[1].drop_null().cast(leaf)):
            found.add((field.name, FeatureKind.FLOAT.name))
    return found


def rounded_double(values: np.ndarray) -> int | None:
    """Finds the first whole part that 32 bits would change. A Unix time has a fraction, and would move by a minute."""
    whole = np.trunc(values)
    with np.errstate(over="ignore"):
        return rounded_id(whole, whole.astype(np.float32))


def unfit_columns(schema: pa.Schema, found: Iterable[Misfit]) -> list[str]:
    """Returns the columns that cannot be stored as `schema` says."""
    return sorted(name for name, kind in found if stored_kind(schema.field(name)).name == kind)


def with_kinds(schema: pa.Schema, found: set[Misfit]) -> pa.Schema:
    """Gives each column of doubles or decimals the first kind that holds it. Text holds any."""

    def chosen(field: pa.Field) -> pa.Field:
        leaf = leaf_type(field.type)
        if not (leaf == pa.float64() or pa.types.is_decimal(leaf)):
            return field
        kinds = [FeatureKind.FLOAT, FeatureKind.INT64] if leaf == pa.float64() else [FeatureKind.FLOAT]
        return stored_as(
            field, next((k for k in kinds if (field.name, k.name) not in found), FeatureKind.BYTES)
        )

    return pa.schema(map(chosen, schema))


def _survives_as_floats(decimals: pa.Array) -> bool:
    try:
        return from_stored(to_stored(decimals, FeatureKind.FLOAT), decimals.type).equals(decimals)
    except pa.ArrowInvalid:
        return False
