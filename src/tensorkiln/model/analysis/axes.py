"""Describes a tensor's axes as products of numbers and symbolic lengths, such as the number of rows."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any


class Symbol:
    """Stands for a length that is known only when the graph runs."""

    def __init__(
        self, origin: tuple[str, int] | None = None, *, is_local: bool = False, leaks: "Leaks | None" = None
    ) -> None:
        self.origin = origin
        """The input and the level of its lists, for a length that the caller pads to."""
        self.is_local = is_local
        """Whether the graph itself pads to the longest of the rows that it is given."""
        self.leaks: Leaks = leaks or {}
        """The padding from which this length is computed."""
        self.peers: list[Symbol] = [self]
        """Lengths of lists that meet item by item, and so must be equal."""

    @property
    def is_padded(self) -> bool:
        return self.is_local or self.origin is not None

    @functools.cached_property
    def if_empty(self) -> "Symbol":
        """Stands among leaks for padding that has altered only padding, which is all that an empty list has."""
        return Symbol()

    def pair_with(self, other: "Symbol") -> None:
        if other.peers is not self.peers:
            peers = self.peers + other.peers
            for each in peers:
                each.peers = peers


class Entries(Symbol):
    """Stands for the number of entries that each row has in the values of a ragged or sparse tensor.

    It differs from row to row, so it makes sense only as the factor that follows ROWS.
    """

    def __init__(self, leaks: "Leaks", *, is_full: bool = False, is_distinct: bool = False) -> None:
        super().__init__(is_local=True, leaks=leaks)
        self.is_full = is_full
        """Whether every row has an entry."""
        self.is_distinct = is_distinct
        """Whether rows share their equal entries, as after tf.unique. These can be mapped and picked, no more."""
        self.widest = Symbol(is_local=True, leaks=leaks)
        """The most that a row has."""

    @property
    def axis(self) -> "Axis":
        return (ROWS, Length(self))


Leaks = Mapping[Symbol, str]
"""The padding that may have altered a tensor's real items, and the operation that let it."""


@dataclass(frozen=True, eq=False)
class Length:
    symbol: Symbol
    fill: Any = None
    """The value that the tensor has wherever this length is padding, if that is known."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Length) and other.symbol.peers is self.symbol.peers


ROWS = Length(Symbol())
Axis = tuple[int | Length, ...]
"""The factors of an axis's length, outermost first: a reshape can merge rows and items. () is a length of 1."""


def axis_of(factors: Iterable[int | Length]) -> Axis:
    merged: list[int | Length] = []
    for factor in factors:
        if isinstance(factor, int) and merged and isinstance(merged[-1], int):
            merged[-1] *= factor
        elif factor != 1:
            merged.append(factor)
    return tuple(merged)


def lengths_in(axes: Iterable[Axis] | None) -> Iterator[Length]:
    return (factor for axis in axes or () for factor in axis if isinstance(factor, Length))


def entries_in(axes: Iterable[Axis] | None) -> list[Entries]:
    return [length.symbol for length in lengths_in(axes) if isinstance(length.symbol, Entries)]


def leaks_of(axes: Iterable[Axis] | None, reason: str) -> dict[Symbol, str]:
    """Returns the padding that leaks if the lengths of these axes are used as data."""
    leaks: dict[Symbol, str] = {}
    for length in lengths_in(axes):
        leaks |= length.symbol.leaks
        if length.symbol.is_padded:
            leaks[length.symbol] = reason
    return leaks


def refilled(axes: Iterable[Axis], fill: Any = None) -> tuple[Axis, ...]:
    return tuple(tuple(replace(f, fill=fill) if isinstance(f, Length) else f for f in axis) for axis in axes)
