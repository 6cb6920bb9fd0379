"""Describes what is known of a tensor: how it depends on the batch, and where its rows and padding lie."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorkiln.model.analysis.axes import ROWS, Axis, Leaks, axis_of, entries_in, leaks_of, lengths_in
from tensorkiln.model.analysis.extents import Extent, as_axis


class Unproven(Exception):
    """Raised when a rule cannot show that its operation keeps the rows apart."""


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


class Form:
    """Describes a tensor that depends on the rows' places in the batch, such as the indices of a sparse tensor.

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
        return len(self.shape)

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
    def has_rows_first(self) -> bool:
        return self.kind is Kind.ROWS and not self.mixing and self.shape[0] == (ROWS,)


def with_axes(axes: Iterable[Axis], **known: Any) -> Value:
    """Returns the value of a tensor whose every item depends on one row at most."""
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
