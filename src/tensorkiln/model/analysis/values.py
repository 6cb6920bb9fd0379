"""What the analysis knows of a tensor: how it depends on the batch, and where its rows and padding lie."""

import enum
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np


class Unproven(Exception):
    """A rule cannot show that its operation keeps the rows apart."""


class Kind(enum.Enum):
    SHARED = enum.auto()
    """The same for every batch, such as a weight."""
    ROWS = enum.auto()
    """Has a row axis, and each row's part depends on that row alone."""
    COUNT = enum.auto()
    """Depends on the number of rows only. A part of a batch gives `share ** power` times the batch's value."""
    TOTAL = enum.auto()
    """A sum or mean over rows. The batch's value is the sum of `share ** power` times each part's."""
    MIXED = enum.auto()
    """Anything else."""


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
    """What leaks if the lengths of these axes are used as data."""
    leaks: dict[Symbol, str] = {}
    for length in lengths_in(axes):
        leaks |= length.symbol.leaks
        if length.symbol.is_padded:
            leaks[length.symbol] = reason
    return leaks


def refilled(axes: Iterable[Axis], fill: Any = None) -> tuple[Axis, ...]:
    return tuple(tuple(replace(f, fill=fill) if isinstance(f, Length) else f for f in axis) for axis in axes)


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


class Form:
    """What a tensor is that depends on the rows' places in the batch, such as the indices of a sparse tensor.

    Its kind is MIXED, so only the rules that know its form can make use of it.
    """

    @property
    def reach(self) -> tuple[Axis, ...]:
        """The axes on whose lengths the tensor's numbers depend."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Value:
    kind: Kind
    axes: tuple[Axis, ...] | None = None
    """None if the rank is unknown."""
    power: int = 0
    content: np.ndarray | None = None
    """The items of a small constant, or of a shape vector, where they may be Extents."""
    leaks: Leaks = field(default_factory=dict)
    reason: str = ""
    """The first operation that mixed the rows."""
    is_drawn: bool = False
    """Whether it depends on random numbers, which differ between workers."""
    is_stored: bool = False
    """Whether it depends on a variable, and so may differ from call to call."""
    form: Form | None = None

    @property
    def rank(self) -> int:
        if self.axes is None:
            raise Unproven
        return len(self.axes)

    @property
    def shape(self) -> tuple[Axis, ...]:
        if self.axes is None:
            raise Unproven
        return self.axes

    @property
    def is_symbolic(self) -> bool:
        return self.content is not None and any(isinstance(item, Extent) for item in self.content.flat)

    @property
    def uniform(self) -> Any:
        """The value of all items, for a constant that has but one."""
        if self.content is None or not self.content.size or self.is_symbolic:
            return None
        first = self.content.reshape(-1)[:1].reshape(())
        return first if (self.content == first).all() else None

    @property
    def mixing(self) -> str | None:
        """Why it may depend on a batch in another way than its kind says."""
        if self.kind is Kind.MIXED:
            return self.reason
        return next((reason for symbol, reason in self.leaks.items() if symbol.is_local), None)

    @property
    def is_local(self) -> bool:
        """Whether it has an axis that differs between the parts of a batch, besides that of the rows."""
        return any(symbol.is_local for symbol in leaks_of(self.axes, ""))

    @property
    def is_by_row(self) -> bool:
        """Whether the parts' tensors, joined along the first axis, give the batch's. Rows may differ in their share."""
        if self.kind is not Kind.ROWS or self.mixing or self.shape[0][:1] != (ROWS,):
            return False
        found = entries_in(self.axes)
        local = {symbol for symbol in leaks_of(self.axes, "") if symbol.is_local}
        return local <= {each for each in found if not each.is_distinct}

    @property
    def has_rows_first(self) -> bool:
        return self.kind is Kind.ROWS and not self.mixing and self.shape[0] == (ROWS,)


def with_axes(axes: Iterable[Axis], **known: Any) -> Value:
    """The value of a tensor whose every item depends on one row at most."""
    axes = tuple(axes)
    count = list(lengths_in(axes)).count(ROWS)
    pairs = [pair for axis in axes for pair in zip((1, *axis), axis, strict=False)]
    if count > 1 or any(before != ROWS and entries_in([(factor,)]) for before, factor in pairs):
        raise Unproven
    return Value(Kind.ROWS if count else Kind.SHARED, axes, **known)


def from_content(content: np.ndarray, reason: str) -> Value:
    axes = tuple(axis_of([size]) for size in content.shape)
    extents = [as_axis(item) for item in content.flat if isinstance(item, Extent)]
    power = list(lengths_in(extents)).count(ROWS)
    return Value(Kind.COUNT if power else Kind.SHARED, axes, power, content, leaks_of(extents, reason))
