"""Rules for loops that count along an axis: tf.map_fn over the rows, and recurrent layers over steps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tensorkiln.model.analysis.axes import ROWS, Axis, Length, leaks_of, lengths_in, refilled
from tensorkiln.model.analysis.call import Call, Rule
from tensorkiln.model.analysis.extents import Extent
from tensorkiln.model.analysis.folding import constant
from tensorkiln.model.analysis.nodes import Function, GraphNode, node_name
from tensorkiln.model.analysis.rules import control
from tensorkiln.model.analysis.rules.elementwise import is_zero
from tensorkiln.model.analysis.values import Form, Kind, Unproven, Value, with_axes


def _before(function: Function, tensor: str, *ops: str) -> str:
    """Traces a tensor back through copies and through these operations."""
    while tensor not in function.arguments and (node := function.node(node_name(tensor))).op in (
        "Identity",
        *ops,
    ):
        tensor = node.inputs[0]
    return tensor


def _maker(function: Function, tensor: str, *ops: str) -> GraphNode | None:
    tensor = _before(function, tensor)
    node = None if tensor in function.arguments else function.node(node_name(tensor))
    return node if node and node.op in ops else None


def _comparisons(test: Function, tensor: str) -> list[tuple[int, int]]:
    """Returns the arguments that a condition of the form `a < b and c < d` compares."""
    node = _maker(test, tensor, "LogicalAnd", "Less")
    if node is None:
        raise Unproven
    if node.op == "LogicalAnd":
        return [pair for each in node.inputs for pair in _comparisons(test, each)]
    counter, limit = (test.arguments.index(_before(test, each)) for each in node.inputs)
    return [(counter, limit)]


class CountingLoop:
    """A loop whose counters go from 0 up to one length."""

    def __init__(self, call: Call) -> None:
        test, body = (
            call.scope.body.function(call.node.attribute(each).func.name) for each in ("cond", "body")
        )
        self.body: Function = body
        self.values = [call.handled(n) for n in range(len(call.inputs))]
        self.kept = {n for n, each in enumerate(body.results) if self.argument(each) == n}
        self.counters = {n for n in range(len(self.values)) if self._counts(n)}
        pairs = _comparisons(test, test.results[0])
        if not all(counter in self.counters and limit in self.kept for counter, limit in pairs):
            raise Unproven
        first, *others = (call.length(limit) for _, limit in pairs)
        if any(each != first for each in others) or any(test.node(name).is_stateful for name in test.names):
            raise Unproven
        self.axis = first

    def argument(self, tensor: str) -> int | None:
        tensor = _before(self.body, tensor)
        return self.body.arguments.index(tensor) if tensor in self.body.arguments else None

    def update(self, number: int, *ops: str) -> GraphNode | None:
        """Returns the operation that makes a variable's next value from its last, if it is one of `ops`."""
        node = _maker(self.body, self.body.results[number], *ops)
        return node if node and self.argument(node.inputs[0]) == number else None

    def reads(self) -> Iterator[tuple[str, int]]:
        """Yields each tensor that is the current item of an unchanging list, and that list."""
        for node in map(self.body.node, self.body.names):
            if node.op == "TensorListGetItem" and self.argument(node.inputs[1]) in self.counters:
                source = self.argument(node.inputs[0])
                if source is not None and source in self.kept:
                    yield f"{node.name}:0", source

    def written(self, number: int) -> str | None:
        """Returns the tensor that becomes a list's current item."""
        node = self.update(number, "TensorListSetItem")
        return node.inputs[2] if node and self.argument(node.inputs[1]) in self.counters else None

    def _counts(self, number: int) -> bool:
        node, start = self.update(number, "Add", "AddV2"), self.values[number]
        step = node and _maker(self.body, node.inputs[1], "Const")
        size = constant(step) if step else None
        return size is not None and size.tolist() == 1 and start.axes == () and is_zero(start.uniform)


@dataclass(frozen=True)
class RowList(Form):
    """A list with an item for each row."""

    axis: Axis
    item: tuple[Axis, ...] | None = None
    """The axes of an item, once they are written."""

    @property
    def reach(self) -> tuple[Axis, ...]:
        return self.axis, *(self.item or ())


def _row_list(call: Call, axis: Axis, item: tuple[Axis, ...] | None = None) -> Value:
    if ROWS not in axis:
        raise Unproven
    return call.with_form(RowList(refilled([axis])[0], item))


def _reserve(call: Call) -> Value:
    call.handled(0)
    return _row_list(call, call.length(1))


def _unstack(call: Call) -> Value:
    call.handled(1)
    first, *rest = call.operand(0).shape
    return _row_list(call, first, tuple(rest))


def _stack(call: Call) -> Value:
    call.handled(1)
    form = call.formed(0, RowList)
    if form.item is None:
        raise Unproven
    return with_axes([form.axis, *form.item])


def _same(call: Call) -> Value:
    return call.with_form(call.formed(0, RowList))


def _over_rows(call: Call) -> list[Value]:
    """Handles a loop over the rows. If it hands on nothing from row to row, it may do anything with each."""
    lists = {n: each.form for n, each in enumerate(call.inputs) if isinstance(each.form, RowList)}
    axis, loop = next(iter(lists.values())).axis, CountingLoop(call)
    if Extent.of(loop.axis) != Extent.of(axis):
        raise Unproven
    for each in lists.values():
        call.match(axis, each.axis)
    varying = call.scope.mixed(call.node, [*loop.values, Value(Kind.SHARED, (axis,))])
    results = [value if n in loop.kept else varying for n, value in enumerate(loop.values)]
    given = dict(zip(loop.body.arguments, results, strict=True))
    for tensor, n in loop.reads():  # within the loop, the current row takes the place of a constant
        if n in lists and lists[n].item is not None:
            given[tensor] = replace(loop.values[n], kind=Kind.SHARED, axes=lists[n].item, form=None)
    inner = call.scope.enter(loop.body, given, may_write=False)
    for n in lists:
        if written := loop.written(n):
            item = inner.value(written)
            # Any other open length might be the row's own.
            if item.kind is not Kind.SHARED or not all(
                each.symbol.is_padded for each in lengths_in(item.shape)
            ):
                raise Unproven
            made = call.with_form(RowList(axis, item.shape))
            results[n] = replace(made, leaks=item.leaks, is_drawn=item.is_drawn)
    return results


def _steps_of(call: Call, number: int) -> tuple[Value, bool]:
    """Returns the tensor whose steps a list holds, and whether they are reversed."""
    tensor = call.source(number, "TensorListFromTensor").inputs[0]
    reverse = call.scope.source(tensor, "ReverseV2")
    if reverse and is_zero(call.scope.value(reverse.inputs[1]).uniform):
        return call.scope.value(reverse.inputs[0]), True
    return call.scope.value(tensor), False


def _is_idle(loop: CountingLoop, number: int, masks: set[str]) -> bool:
    """Returns whether a variable keeps its value in a step that is padding."""
    choice = _maker(loop.body, loop.body.results[number], "Select", "SelectV2")
    if choice is None or loop.argument(choice.inputs[2]) != number:
        return False
    return _before(loop.body, choice.inputs[0], "Tile", "ExpandDims", "Reshape") in masks


def _holds_only(loop: CountingLoop, number: int, variables: set[int]) -> bool:
    """Returns whether a list has one item, which is a copy of one of these variables."""
    node, body = loop.update(number, "TensorListSetItem"), loop.body
    if node is None or loop.values[number].axes != ((),) or not _maker(body, node.inputs[1], "Const"):
        return False
    return any(_before(body, node.inputs[2]) == _before(body, body.results[n]) for n in variables)


def _over_steps(call: Call) -> list[Value]:
    """Handles a loop over steps. Padding comes last, so it can alter only the last state, unless that is masked."""
    loop = CountingLoop(call)
    (steps,) = loop.axis
    if not isinstance(steps, Length) or not steps.symbol.is_padded or steps == ROWS:
        raise Unproven
    items, masks, directions = {}, set(), set()
    for tensor, n in loop.reads():
        source, is_reversed = _steps_of(call, n)
        if source.kind not in (Kind.ROWS, Kind.SHARED):
            raise Unproven
        call.match(source.shape[0], loop.axis)
        items[tensor] = replace(source, axes=source.shape[1:], content=None)
        masks |= {tensor for each in lengths_in(source.shape[:1]) if is_zero(each.fill)}
        directions.add(is_reversed)
    (is_reversed,) = directions
    numbers, leaks = range(len(loop.values)), leaks_of([loop.axis], str(call.node))
    idle = {n for n in numbers if _is_idle(loop, n, masks)}
    unaltered = loop.kept | idle | {n for n in numbers if _holds_only(loop, n, idle)}
    sequences = {n for n in numbers if loop.written(n) and loop.values[n].axes == (loop.axis,)}

    def altered(values: list[Value], spared: set[int]) -> list[Value]:
        return [
            each if n in spared else replace(each, leaks={**each.leaks, **leaks})
            for n, each in enumerate(values)
        ]

    def step(values: list[Value]) -> list[Value]:
        given = dict(
            zip(loop.body.arguments, altered(values, unaltered) if is_reversed else values, strict=True)
        )
        inner = call.scope.enter(loop.body, given | items, may_write=False)
        results = [inner.value((n in sequences and loop.written(n)) or loop.body.results[n]) for n in numbers]
        if any(results[n].kind not in (Kind.ROWS, Kind.SHARED) for n in sequences):
            raise Unproven
        return [
            replace(each, axes=refilled([loop.axis, *each.shape]), content=None) if n in sequences else each
            for n, each in enumerate(results)
        ]

    return altered(
        control.settled(call, loop.values, step), unaltered if is_reversed else unaltered | sequences
    )


PATTERNS: list[tuple[str, Rule]] = [
    ("TensorListReserve", _reserve),
    ("TensorListFromTensor", _unstack),
    ("TensorListStack", _stack),
    ("Identity", _same),
    ("While StatelessWhile", _over_rows),
    ("While StatelessWhile", _over_steps),
]
