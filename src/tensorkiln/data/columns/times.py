"""Converts timestamps, dates and durations to the numbers that a model was trained on."""

from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from tensorkiln.errors import DataError

Meaning = Literal["numbers", "timestamps", "dates", "durations"]
UNITS: dict[Meaning, str] = {"timestamps": "microseconds", "dates": "days", "durations": "microseconds"}
_MICROSECONDS_A_DAY = 86_400_000_000


def meaning_of(kind: pa.DataType) -> Meaning | None:
    """Returns what values of this type count. None for text, and for nulls of no type."""
    types = pa.types
    if types.is_timestamp(kind):
        return "timestamps"
    if types.is_date(kind):
        return "dates"
    if types.is_duration(kind):
        return "durations"
    tests = (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean)
    return "numbers" if any(test(kind) for test in tests) else None


def counted(times: pa.Array, checked: bool = False) -> pa.Array:
    """Converts times to int64 in the unit of their own type. If `checked`, an overflow raises ArrowInvalid."""
    kind = times.type
    if pa.types.is_date32(kind):
        return times.cast(pa.int32()).cast(pa.int64())
    if pa.types.is_date64(kind):
        return pc.divide(times.cast(pa.int64()), _MICROSECONDS_A_DAY // 1000)
    unit = pa.timestamp("us", kind.tz) if pa.types.is_timestamp(kind) else pa.duration("us")
    options = pc.CastOptions(unit, allow_time_truncate=True, allow_time_overflow=not checked)
    return pc.cast(times, options=options).cast(pa.int64())


def counted_as(times: pa.Array, wanted: Meaning | None, column: str) -> pa.Array:
    """Converts times to int64 in the unit of the `wanted` type, or of their own if that is not known."""
    found = meaning_of(times.type)
    require_meaning(found, wanted, column)
    try:
        if (found, wanted) == ("dates", "timestamps"):
            return pc.multiply_checked(counted(times), _MICROSECONDS_A_DAY)
        if (found, wanted) != ("timestamps", "dates"):
            return counted(times, checked=True)
        on_the_clock = counted(pc.local_timestamp(times) if times.type.tz else times, checked=True)
    except pa.ArrowInvalid as error:
        raise DataError(
            f"Column {column!r} has {found} that cannot be counted in 64-bit microseconds ({error}). Drop those rows."
        ) from None
    days = pc.divide(on_the_clock, _MICROSECONDS_A_DAY)
    if not pc.multiply(days, _MICROSECONDS_A_DAY).equals(on_the_clock):
        raise DataError(
            f"Column {column!r} has timestamps with a time of day, but the model was trained on dates. Cast the "
            "column to dates."
        )
    return days


def require_meaning(found: Meaning | None, wanted: Meaning | None, column: str) -> None:
    """Raises unless the values can count what the model's did. Plain numbers can, and a date is its midnight."""
    if wanted is None or found in (None, "numbers", wanted) or {found, wanted} == {"dates", "timestamps"}:
        return
    raise DataError(
        f"Column {column!r} holds {found}, but the model was trained on {wanted}. Convert the column to what the "
        "training data held."
    )
