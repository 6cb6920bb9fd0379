"""Casts numbers to another type, in which a fraction may round but an id never does.

An id is any whole number but a float beyond the 64-bit integers. It is no id if the model
is shown to take it as a quantity: see `model.analysis.quantities`.
"""

from decimal import Decimal
from typing import Literal

import numpy as np
import pyarrow as pa

from tensorkiln.errors import DataError

Rounding = Literal["fractions", "floats", "numbers"]
"""What may round: only fractions; also whole numbers that arrive as floats or decimals; or integers too."""

_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
LARGEST_ID = 2.0**64


def is_float(dtype: str) -> bool:
    return dtype in _SIGNIFICANT_BITS


def exact_up_to(dtype: str) -> int:
    """Returns the number up to which the float type holds every whole number."""
    return 1 << _SIGNIFICANT_BITS[dtype]


def holds(dtype: str, low: float, high: float) -> bool:
    """Returns whether the type holds every whole number from `low` to `high`."""
    if is_float(dtype):
        return max(-low, high) <= exact_up_to(dtype)
    least, most = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return least <= low and high <= most


def is_rounded_id(number: int | float | Decimal, narrowed: float) -> bool:
    """Returns whether `number` is an id, and differs from `narrowed`, its cast to a float type."""
    if isinstance(number, float) and not abs(number) <= LARGEST_ID:
        return False
    return narrowed != number and number == int(number)


def rounded_id(values: np.ndarray, narrowed: np.ndarray) -> int | None:
    """Returns the first id among the integers or floats `values` that differs in `narrowed`, their cast to floats."""
    if is_small(narrowed):
        return None
    wide = narrowed.astype(np.float64, copy=False)
    with np.errstate(invalid="ignore"):
        if values.dtype.kind in "iu":
            beyond = (wide >= float(np.iinfo(values.dtype).max + 1)) | np.isinf(wide)
            changed = beyond | (wide.astype(values.dtype) != values)
        else:
            values = values.astype(np.float64, copy=False)
            changed = (wide != values) & (values == np.floor(values)) & (np.abs(values) <= LARGEST_ID)
    return int(values[changed][0]) if changed.any() else None


def doubles_of(decimals: pa.Array) -> pa.Array:
    # Arrow's direct cast can be off in the last bit; through text it is the nearest double.
    return decimals.cast(pa.string()).cast(pa.float64())


def cast_numbers(numbers: pa.Array, dtype: str, rounding: Rounding, column: str) -> np.ndarray | None:
    """Casts numbers without nulls to `dtype`, or returns None if there is a NaN. Raises if one may not change so."""
    if pa.types.is_decimal(numbers.type):
        return _cast_decimals(numbers, dtype, rounding, column)
    values = numbers.to_numpy(zero_copy_only=False)
    if values.dtype.kind == "f" and is_float(dtype) and np.can_cast(values.dtype, dtype):
        return None if np.isnan(values.min()) else values.astype(dtype, copy=False)
    if values.dtype.kind == "b" or values.dtype == dtype:
        return values.astype(dtype, copy=False)
    if is_float(dtype):
        return _to_floats(values, dtype, rounding, column)
    low, high = values.min().item(), values.max().item()
    if low != low:
        return None
    if values.dtype.kind == "f":
        _require_whole(values, low, high, dtype, column)
    require_integers(low, high, dtype, column)
    return values.astype(dtype)


def require_integers(low: int, high: int, dtype: str, column: str) -> None:
    """Refuses integers that the integer type would wrap."""
    if not holds(dtype, low, high):
        worst = high if holds(dtype, low, low) else low
        raise DataError(
            f"Column {column!r} has integers such as {worst}, which {dtype} cannot hold. Give it an input of its "
            "own with a wider dtype, scale it in `transform`, or leave it out with `features`."
        )


def is_small(floats: np.ndarray) -> bool:
    """Returns whether all floats lie where their type holds every whole number. NaN does not."""
    limit = exact_up_to(floats.dtype.type.__name__)
    return not floats.size or (-limit < float(floats.min()) and float(floats.max()) < limit)


def _to_floats(values: np.ndarray, dtype: str, rounding: Rounding, column: str) -> np.ndarray | None:
    with np.errstate(over="ignore", invalid="ignore"):
        narrowed = values.astype(dtype)
        if is_small(narrowed):
            return narrowed
        if not np.isfinite(narrowed).all():
            if np.isnan(narrowed).any():
                return None
            if (np.isinf(narrowed) & np.isfinite(values)).any():
                raise DataError(f"Column {column!r} has values too large for {dtype}. Scale it.")
        are_floats = values.dtype.kind == "f"
        may_round = rounding == "numbers" or (rounding == "floats" and are_floats)
        if not may_round and (lost := rounded_id(values, narrowed)) is not None:
            raise _rounded(column, "whole numbers" if are_floats else "integers", lost, dtype)
    return narrowed


def _require_whole(values: np.ndarray, low: float, high: float, dtype: str, column: str) -> None:
    if not (holds(dtype, low, high) and (values == np.floor(values)).all()):
        raise _not_whole(column, dtype)
    if max(-low, high) >= (limit := exact_up_to(values.dtype.name)):
        raise DataError(
            f"Column {column!r} is {values.dtype} and reaches {limit}, from where that type merges neighbouring "
            "ids, so they may have changed already. Read the column as integers, e.g. with pandas's dtype 'Int64'."
        )


def _cast_decimals(decimals: pa.Array, dtype: str, rounding: Rounding, column: str) -> np.ndarray | None:
    if not is_float(dtype):
        try:
            wide = decimals if decimals.type.bit_width > 64 else decimals.cast(pa.decimal128(38, 0))
            integers = wide.cast(pa.uint64() if dtype == "uint64" else pa.int64())
        except pa.ArrowInvalid:
            raise _not_whole(column, dtype) from None
        return cast_numbers(integers, dtype, rounding, column)
    doubles = doubles_of(decimals).to_numpy()
    narrowed = _to_floats(doubles, dtype, "numbers", column)
    assert narrowed is not None
    if rounding == "fractions" and not is_small(narrowed):
        suspect = (np.abs(doubles) >= exact_up_to(dtype)) & (doubles == np.floor(doubles))
        for number, result in zip(decimals.filter(suspect), narrowed[suspect].tolist(), strict=True):
            if is_rounded_id(number.as_py(), result):
                raise _rounded(column, "whole numbers", int(number.as_py()), dtype)
    return narrowed


def _not_whole(column: str, dtype: str) -> DataError:
    return DataError(
        f"Column {column!r} has fractions or out-of-range values, but the model takes {dtype}. Round the column, "
        "or give the input a float dtype."
    )


def _rounded(column: str, what: str, example: int, dtype: str) -> DataError:
    return DataError(
        f"Column {column!r} has {what} such as {example}, which {dtype} cannot hold exactly, so ids would merge. "
        "Give it an input of its own with dtype='int64', scale it in `transform`, leave it out with `features`, or "
        f"cast the column to {'float32' if dtype != 'float64' else 'a double'} if rounding is fine."
    )
