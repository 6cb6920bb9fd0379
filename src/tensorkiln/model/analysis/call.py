"""Gives a rule one operation with what is known of its inputs, and keeps track of their axes."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tensorkiln.model.analysis.axes import (
    ROWS,
    Axis,
    Entries,
    Length,
    Symbol,
    axis_of,
    entries_in,
    leaks_of,
    lengths_in,
    refilled,
)
from tensorkiln.model.analysis.extents import Extent, as_axis
from tensorkiln.model.analysis.nodes import GraphNode
from tensorkiln.model.analysis.values import Form, Kind, Unproven, Value, with_axes

if TYPE_CHECKING:
    from tensorkiln.model.analysis.interpreter import Scope

F = TypeVar("F", bound=Form)
Labels = Sequence[Hashable]
Fills = Callable[[list[Any]], Any]
"""Takes the value that each operand has in the padding, or None where that is unknown."""


def unknown(fills: list[Any]) -> None:
    return None


def common(fills: list[Any]) -> Any:
    """Returns the fill that all operands share, if any. It is for operations that only move items."""
    return fills[0] if all(fill is not None and fill == fills[0] for fill in fills) else None


class Call:
    """An operation as a rule sees it. Inputs that the rule does not ask for must be shared, so overlooking is safe."""

    def __init__(self, node: GraphNode, inputs: list[Value], scope: "Scope") -> None:
        self.node, self.inputs, self.scope = node, inputs, scope
        self.unclaimed = set(range(len(inputs)))
        self.data = set(self.unclaimed)
        """The inputs whose items reach the result, and with them their leaks."""
        self.leaks: dict[Symbol, str] = {}
        self.is_drawn = False

    def operand(self, number: int) -> Value:
        if self.inputs[number].kind not in (Kind.SHARED, Kind.ROWS):
            raise Unproven
        self.unclaimed.discard(number % len(self.inputs))
        return self.inputs[number]

    def handled(self, number: int) -> Value:
        """Claims an input whose kind and leaks the rule answers for."""
        self.unclaimed.discard(number % len(self.inputs))
        self.data.discard(number % len(self.inputs))
        return self.inputs[number]

    def formed(self, number: int, kind: type[F]) -> F:
        """Claims an input that must have this form, and returns the form."""
        form = self.inputs[number].form
        if not isinstance(form, kind):
            raise Unproven
        self.unclaimed.discard(number % len(self.inputs))
        return form

    def with_form(self, form: Form, axes: tuple[Axis, ...] | None = None) -> Value:
        reason = next((each.reason for each in self.inputs if each.form), str(self.node))
        return Value(Kind.MIXED, axes, reason=reason, form=form)

    def source(self, number: int, *ops: str) -> GraphNode:
        """Returns the operation that makes an input, which must be one of `ops`."""
        node = self.scope.source(self.node.inputs[number], *ops)
        if node is None:
            raise Unproven
        return node

    def constant(self, number: int) -> np.ndarray:
        value = self.inputs[number]
        if value.content is None or value.is_symbolic:
            raise Unproven
        return value.content

    def axes(self, number: int, rank: int) -> list[int]:
        """Reads an input that names axes."""
        return [int(axis) % max(rank, 1) for axis in self.constant(number).flat]

    def extents(self, number: int) -> list[Any]:
        """Reads an input that gives lengths, as numbers and Extents."""
        content = as_extents(self.inputs[number])
        if content is None:
            raise Unproven
        self.is_drawn |= self.handled(number).is_drawn
        return [item if isinstance(item, Extent) else int(item) for item in content.flat]

    def length(self, number: int) -> Axis:
        """Reads an input that gives one length."""
        (size,) = self.extents(number)
        return as_axis(size)

    def consume(self, *axes: Axis) -> None:
        """Notes that the operation combines or picks the items along these axes."""
        if ROWS in lengths_in(axes):
            raise Unproven
        self.leaks |= leaks_of(axes, str(self.node))

    def regroup(self, *axes: Axis, ignores: Callable[[Any], bool] = lambda fill: False) -> None:
        """Notes that the operation combines items along these axes, but only those of one row.

        `ignores` tells whether padding of a value changes nothing.
        """
        if any(each.is_distinct for each in entries_in(axes)):
            raise Unproven
        for length in lengths_in(axes):
            if isinstance(length.symbol, Entries) or (length.symbol.is_padded and ignores(length.fill)):
                self.leaks |= length.symbol.leaks
            elif length != ROWS:
                self.consume((length,))

    def new_entries(self, **traits: bool) -> Entries:
        """Makes Entries whose number follows from the inputs. Call it after `regroup`."""
        leaks = {symbol: reason for n in self.data for symbol, reason in self.inputs[n].leaks.items()}
        return Entries(leaks | self.leaks, **traits)

    def match(self, first: Axis, second: Axis) -> None:
        """Demands that two axes have their rows and items in the same places."""
        if not paired(first, second):
            raise Unproven

    def fresh(self, position: int, output: int = 0) -> Axis:
        """Makes an axis of the result that is none of the inputs'."""
        shape = self.node.shape(output)
        size = shape[position] if shape else None
        if size is not None:
            return axis_of([size])
        leaks: dict[Symbol, str] = {}
        for each in self.inputs:
            leaks |= leaks_of(each.axes, str(self.node)) | dict(each.leaks)
        return (Length(Symbol(leaks=leaks)),)

    def fresh_axes(self, output: int = 0) -> tuple[Axis, ...] | None:
        shape = self.node.shape(output)
        return None if shape is None else tuple(self.fresh(n, output) for n in range(len(shape)))

    def combine(
        self,
        operands: Sequence[tuple[Value, Labels]],
        result: Labels,
        fill: Fills = unknown,
        *,
        ignores: Callable[[list[Any]], bool] = lambda fills: False,
        adds: bool = False,
        broadcasts: bool = True,
        output: int = 0,
    ) -> Value:
        """Returns the result of an operation whose axes are labelled as for einsum.

        Args:
            operands: Each value with a label for each of its axes.
            result: The result's labels. Along a label that it lacks, items are combined or picked.
            fill: Gives the result's value in the padding.
            ignores: Tells whether such padding leaves unchanged what is combined.
            adds: Whether items are combined by adding, so that combined rows give a total.
            broadcasts: Whether an axis of length 1 meets any other.
            output: Which of the operation's results this is.
        """
        if any(value.rank != len(labels) for value, labels in operands):
            raise Unproven
        axes: dict[Hashable, Axis] = {}
        is_total = False
        for label in dict.fromkeys(label for _, labels in operands for label in labels):
            met = [
                value.shape[labels.index(label)] if label in labels else None for value, labels in operands
            ]
            axis, fills = self._meet(met, [value for value, _ in operands], broadcasts)
            if label in result:
                axes[label] = tuple(
                    replace(factor, fill=fill(fills[n])) if n in fills else factor
                    for n, factor in enumerate(axis)
                )
                continue
            for n, factor in enumerate(axis):
                if factor == ROWS and adds and not is_total:
                    is_total = True
                elif adds and entries_in([(factor,)]):
                    self.regroup((factor,))
                elif not (n in fills and ignores(fills[n])):
                    self.consume((factor,))
        value = with_axes(
            axes[each] if each in axes else self.fresh(n, output) for n, each in enumerate(result)
        )
        if is_total and value.kind is Kind.ROWS:
            raise Unproven
        return replace(value, kind=Kind.TOTAL) if is_total else value

    def along(self, value: Value, axes: Sequence[int], fill: Fills = unknown, output: int = 0) -> Value:
        """Returns the result of an operation that works along some axes, and keeps the others."""
        kept = range(value.rank)
        return self.combine(
            [(value, kept)], [("new", n) if n in axes else n for n in kept], fill, output=output
        )

    def _meet(
        self, met: list[Axis | None], values: list[Value], broadcasts: bool
    ) -> tuple[Any, dict[int, list[Any]]]:
        """Returns the axis that several share, and the operands' fills for each of its padded factors."""
        present = [axis for axis in met if axis is not None and (axis or not broadcasts)]
        if not present:
            return (), {}
        first = present[0]
        if not all(paired(first, other) for other in present[1:]):
            # Axes that begin with the rows and are equally long have each row's items in the same places.
            if any(ROWS in axis for axis in present) and not all(axis[:1] == (ROWS,) for axis in present):
                raise Unproven
            self.leaks |= leaks_of(present, str(self.node))
            if ROWS in first:
                return refilled([first])[0], {}
            # An open length may be 1, and then the other decides.
            fixed = [axis for axis in present if not any(lengths_in([axis]))]
            return fixed[0] if fixed else (Length(Symbol(leaks=dict(self.leaks))),), {}
        fills = {
            n: [_fill(axis[n]) if axis else value.uniform for axis, value in zip(met, values, strict=True)]
            for n, factor in enumerate(first)
            if isinstance(factor, Length) and factor.symbol.is_padded
        }
        return first, fills


Rule = Callable[[Call], Value | list[Value]]


def as_extents(value: Value) -> np.ndarray | None:
    """Returns a shape vector's items. Those of a shared one that is computed as the graph runs become new symbols."""
    if value.content is not None or value.kind is not Kind.SHARED or value.axes is None:
        return value.content
    shape: list[Any] = [Extent.of(axis) for axis in value.axes]
    if len(shape) > 1 or not all(isinstance(size, int) and size <= 16 for size in shape):
        return None
    items = [Extent(1, [Length(Symbol(leaks=value.leaks))]) for _ in range(shape[0] if shape else 1)]
    return np.array(items, object).reshape(shape)


def _fill(factor: Any) -> Any:
    return factor.fill


def paired(first: Axis, second: Axis) -> bool:
    """Returns whether two axes have the same factors, given that lists which meet item by item are equally long."""
    if len(first) != len(second):
        return False
    pairs: list[Any] = [pair for pair in zip(first, second, strict=True) if pair[0] != pair[1]]
    if not all(isinstance(each, Length) and each.symbol.origin for pair in pairs for each in pair):
        return False
    for one, other in pairs:
        one.symbol.pair_with(other.symbol)
    return True
