"""Does arithmetic on the items of shape vectors, which may be symbolic."""

import math
from collections.abc import Iterable
from typing import Any

from tensorkiln.model.analysis.axes import ROWS, Axis, Entries, Length, axis_of, lengths_in


class Extent:
    """A length as an item of a shape vector: a product of a number and symbols."""

    def __init__(self, number: int, lengths: Iterable[Length]) -> None:
        self.number = number
        self.lengths = sorted(
            (Length(each.symbol) for each in lengths),
            key=lambda each: (each != ROWS, not isinstance(each.symbol, Entries)),
        )

    @staticmethod
    def of(axis: Axis) -> "int | Extent":
        number, lengths = math.prod(f for f in axis if isinstance(f, int)), list(lengths_in([axis]))
        return Extent(number, lengths) if lengths else number

    def __mul__(self, other: Any) -> "int | Extent":
        return Extent.of(as_axis(self) + as_axis(other))

    __rmul__ = __mul__

    def __floordiv__(self, other: Any) -> "int | Extent":
        return quotient(self, other)

    def __eq__(self, other: object) -> bool:
        try:
            return isinstance(other, Extent) and isinstance(rest := quotient(self, other), int) and rest == 1
        except ArithmeticError:
            return False


def as_axis(extent: Any) -> Axis:
    return axis_of([*extent.lengths, extent.number] if isinstance(extent, Extent) else [int(extent)])


def quotient(whole: Any, part: Any) -> "int | Extent":
    """Raises ArithmeticError unless `part` divides `whole` for any values of the symbols."""
    whole, part = (each if isinstance(each, Extent) else Extent(int(each), []) for each in (whole, part))
    left = list(whole.lengths)
    for length in part.lengths:
        if length not in left:
            raise ArithmeticError
        left.remove(length)
    if whole.number % part.number:
        raise ArithmeticError
    return Extent.of((whole.number // part.number, *left))
