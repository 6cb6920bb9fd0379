"""Says which Arrow types a feature can hold, and converts their values to its integers, floats or bytes."""

import enum

import pyarrow as pa
import pyarrow.compute as pc

from tensorkiln.data.columns.nesting import is_list, is_vector, leaf_type
from tensorkiln.data.columns.numbers import exact_up_to
from tensorkiln.data.columns.times import UNITS, meaning_of
from tensorkiln.data.formats.tfrecord import wire
from tensorkiln.errors import DataError

types = pa.types
_CHOSEN = b"tensorkiln.kind"
_WIDE_DECIMAL = pa.decimal256(76, 37)  # no float32 has over 39 digits before the point


class FeatureKind(enum.IntEnum):
    """The three lists of a Feature, by their tags."""

    BYTES = wire.FIRST
    FLOAT = wire.SECOND
    INT64 = wire.THIRD

    @property
    def label(self) -> str:
        return f"{self.name.lower()}_list"


def depth_of(kind: pa.DataType) -> int:
    return 1 + depth_of(kind.value_type) if is_list(kind) else 0


def with_leaf(kind: pa.DataType, leaf: pa.DataType) -> pa.DataType:
    if not is_list(kind):
        return leaf
    return pa.list_(with_leaf(kind.value_type, leaf), getattr(kind, "list_size", -1))


def kind_of(leaf: pa.DataType) -> FeatureKind | None:
    if types.is_floating(leaf):
        return FeatureKind.FLOAT
    if types.is_integer(leaf) or types.is_boolean(leaf) or meaning_of(leaf) in UNITS:
        return FeatureKind.INT64
    return FeatureKind.BYTES if leaf in (pa.string(), pa.binary()) or types.is_decimal(leaf) else None


def can_read(leaf: pa.DataType, kind: FeatureKind) -> bool:
    """Returns whether the type can be read from this kind. Doubles and decimals may be stored as any."""
    return kind is kind_of(leaf) or leaf == pa.float64() or types.is_decimal(leaf)


def stored_as(field: pa.Field, kind: FeatureKind) -> pa.Field:
    return field.with_metadata({_CHOSEN: kind.name})


def stored_kind(field: pa.Field) -> FeatureKind:
    if chosen := (field.metadata or {}).get(_CHOSEN):
        return FeatureKind[chosen.decode()]
    # A list of no type is always empty, but needs some kind to be told from a null.
    return kind_of(leaf_type(field.type)) or FeatureKind.BYTES


def column_type(name: str, kind: pa.DataType) -> pa.DataType:
    """Returns the type with which such a column is read back. Raises if no feature can hold it."""
    plain = _plain(kind)
    leaf = leaf_type(plain)
    if depth_of(plain) > 2 or not (kind_of(leaf) or types.is_null(leaf)):
        raise unfit(name, str(kind))
    return plain


def unfit(name: str, kind: str) -> DataError:
    return DataError(
        f"Column {name!r} is a {kind}, which TFRecords cannot hold. They take numbers, booleans, text, bytes, "
        "dates and timestamps, in lists up to two deep. Flatten, convert or drop the column."
    )


def _plain(kind: pa.DataType) -> pa.DataType:
    if is_list(kind):
        return pa.list_(_plain(kind.value_type), getattr(kind, "list_size", -1))
    if is_vector(kind):
        return pa.list_(pa.float64())
    if types.is_dictionary(kind):
        return _plain(kind.value_type)
    if types.is_decimal(kind):
        return decimal_type(kind.precision, kind.scale)
    if types.is_large_string(kind) or types.is_string_view(kind):
        return pa.string()
    if types.is_large_binary(kind) or types.is_binary_view(kind) or types.is_fixed_size_binary(kind):
        return pa.binary()
    return kind


def decimal_type(precision: int, scale: int) -> pa.DataType:
    return (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale)


def to_stored(values: pa.Array, kind: FeatureKind) -> pa.Array:
    """Casts values to the kind's own type: int64, float32 or large_binary."""
    leaf = values.type
    if types.is_decimal(leaf) or (types.is_floating(leaf) and kind is FeatureKind.BYTES):
        values = values.cast(pa.string())
    if kind is not FeatureKind.INT64:
        return values.cast(pa.float32() if kind is FeatureKind.FLOAT else pa.large_binary())
    if leaf == pa.uint64():
        return values.view(pa.int64())
    return (values.view(pa.int32()) if leaf == pa.date32() else values).cast(pa.int64())


def from_stored(values: pa.Array, leaf: pa.DataType) -> pa.Array:
    """Raises ArrowInvalid if the type cannot hold a value."""
    if not len(values):
        return pa.array([], leaf)
    if leaf == pa.uint64():
        return values.view(leaf)
    if leaf == pa.bool_() and not values.cast(leaf).cast(pa.int64()).equals(values):
        raise pa.ArrowInvalid("Only 0 and 1 are booleans")
    if leaf == pa.date32():
        values = values.cast(pa.int32())
    if types.is_decimal(leaf):
        values = _as_decimals(values, leaf.scale) if values.type == pa.float32() else values.cast(pa.string())
    return values.cast(leaf)


def _as_decimals(floats: pa.Array, scale: int) -> pa.Array:
    """Converts floats to decimals. A fraction counts as its shortest digits (19.99), and a large number exactly."""
    digits = floats.cast(pa.string()).cast(_WIDE_DECIMAL, safe=False)
    if (is_large := pc.greater(pc.abs(floats), exact_up_to("float32"))).true_count:
        digits = pc.if_else(is_large, floats.cast(pa.decimal256(39, 0)).cast(_WIDE_DECIMAL), digits)
    return pc.round(digits, scale)
