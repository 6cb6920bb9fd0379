"""Describes tensors that tell where in the batch a row's items are: indices and row splits."""

from dataclasses import dataclass, replace
from typing import Literal

from tensorkiln.model.analysis.axes import ROWS, Axis, refilled
from tensorkiln.model.analysis.call import Call
from tensorkiln.model.analysis.extents import Extent
from tensorkiln.model.analysis.values import Form, Kind, Unproven, Value, with_axes

Part = Literal["all", "count", "starts", "ends", "after", "before", "between"]
"""All splits or only their number. Or for each list its start, its end, a place that is not before its start,
one that is not after its end, or one that is neither."""


@dataclass(frozen=True)
class Indices(Form):
    """Positions along an axis that begins with the rows. Each points to an item of the row that it belongs to.

    They may be the first of several coordinates. The others depend on their row alone.
    """

    targets: tuple[Axis | None, ...]
    """For each coordinate, the axis into whose real items it is known to point."""
    columns: int | None = None
    """The tensor's axis that runs over the coordinates, if there are several."""

    @property
    def target(self) -> Axis:
        return self.targets[0] or ()

    @property
    def reach(self) -> tuple[Axis, ...]:
        return (self.target,)


@dataclass(frozen=True)
class Splits(Form):
    """The row splits of a ragged tensor, which divide the axis of its values among the items of an outer one."""

    outer: Axis
    inner: Axis
    part: Part
    origin: object
    """The same for parts of the same splits."""

    @property
    def reach(self) -> tuple[Axis, ...]:
        return self.outer, self.inner


def indices(call: Call, axes: tuple[Axis, ...], *targets: Axis | None, columns: int = -1) -> Value:
    """Makes a result that has the form of Indices."""
    if with_axes(axes).kind is not Kind.ROWS or not targets[0] or targets[0][0] != ROWS:
        raise Unproven
    return call.with_form(Indices(targets, columns % len(axes) if len(targets) > 1 else None), refilled(axes))


def splits(call: Call, outer: Axis, inner: Axis, part: Part = "all") -> Value:
    if outer[:1] != (ROWS,) or inner[:1] != (ROWS,):
        raise Unproven
    return call.with_form(Splits(refilled([outer])[0], refilled([inner])[0], part, object()))


def within_rows(value: Value) -> Value:
    """Treats indices as if each were counted from the start of its row."""
    return replace(value, kind=Kind.ROWS, form=None, reason="")


def coordinates(call: Call, number: int) -> tuple[Indices, Axis]:
    """Claims an input that is the indices of a sparse tensor. Returns its form, and the axis of its entries."""
    form = call.formed(number, Indices)
    entries, columns = call.inputs[number].shape
    if Extent.of(columns) != len(form.targets) or entries[:1] != (ROWS,):
        raise Unproven
    return form, entries


def row_splits(call: Call, number: int) -> Splits:
    form = call.formed(number, Splits)
    if form.part != "all":
        raise Unproven
    return form


def values_along(call: Call, number: int, entries: Axis) -> tuple[Axis, ...]:
    """Claims an input that has an item for each of these entries. Returns the axes of an item."""
    first, *rest = call.operand(number).shape
    call.match(first, entries)
    return refilled(rest)
