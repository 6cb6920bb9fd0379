"""tf.map_fn over the rows. A loop that hands on nothing from row to row may do anything with each."""

from dataclasses import dataclass, replace

import numpy as np

from tensorkiln.model.analysis.call import Call, Rule
from tensorkiln.model.analysis.folding import constant
from tensorkiln.model.analysis.nodes import Function, Node, node_name
from tensorkiln.model.analysis.values import (
    ROWS,
    Axis,
    Extent,
    Form,
    Kind,
    Unproven,
    Value,
    as_axis,
    lengths_in,
    refilled,
    with_axes,
)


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
    return _row_list(call, as_axis(*call.extents(1)))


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


def _uncopied(function: Function, tensor: str) -> str:
    while (node := _maker(function, tensor)) and node.op == "Identity":
        tensor = node.inputs[0]
    return tensor


def _maker(function: Function, tensor: str) -> Node | None:
    return None if tensor in function.arguments else function.node(node_name(tensor))


def _limits(test: Function, tensor: str) -> list[tuple[int, int]]:
    """The arguments that a condition of the form `a < b and c < d` compares."""
    node = _maker(test, _uncopied(test, tensor))
    if node and node.op == "LogicalAnd":
        return [pair for each in node.inputs for pair in _limits(test, each)]
    if not node or node.op != "Less":
        raise Unproven
    counter, limit = (test.arguments.index(_uncopied(test, each)) for each in node.inputs)
    return [(counter, limit)]


def _loop(call: Call) -> list[Value]:
    scope, values = call.scope, call.inputs
    (axis, *others) = [each.form.axis for each in values if isinstance(each.form, RowList)]
    test, body = (scope.body.function(call.node.attribute(each).func.name) for each in ("cond", "body"))
    for other in others:
        call.match(axis, other)
    results = [_uncopied(body, each) for each in body.results]
    makers = [_maker(body, each) for each in results]
    kept = {n for n, each in enumerate(results) if each == body.arguments[n]}
    varying = Value(Kind.MIXED, reason=str(call.node))
    given = {name: values[n] if n in kept else varying for n, name in enumerate(body.arguments)}

    def is_update(n: int, *ops: str) -> bool:
        node = makers[n]
        return bool(node and node.op in ops and _uncopied(body, node.inputs[0]) == body.arguments[n])

    def is_counter(n: int) -> bool:
        node = makers[n]
        if not node or not is_update(n, "Add", "AddV2") or values[n].uniform != 0 or values[n].rank:
            return False
        step = _maker(body, node.inputs[1])
        return bool(step and step.op == "Const" and np.array_equal(constant(step), 1))  # type: ignore[arg-type]

    counters = {body.arguments[n] for n in range(len(values)) if is_counter(n)}
    for counter, limit in _limits(test, test.results[0]):
        is_counted = body.arguments[counter] in counters and limit in kept
        if not is_counted or call.extents(limit) != [Extent.of(axis)]:
            raise Unproven
    if any(test.node(name).is_stateful for name in test.names):
        raise Unproven

    # Within the loop, the row that is read takes the place of a constant.
    for node in map(body.node, body.names):
        if node.op == "TensorListGetItem" and _uncopied(body, node.inputs[1]) in counters:
            source = given.get(_uncopied(body, node.inputs[0]), varying)
            if isinstance(source.form, RowList) and source.form.item is not None:
                given[f"{node.name}:0"] = replace(source, kind=Kind.SHARED, axes=source.form.item, form=None)
    writes = len(scope.findings.writes)
    inner = scope.enter(body, given)

    outputs = []
    for n, node in enumerate(makers):
        call.handled(n)
        is_written = (
            node and is_update(n, "TensorListSetItem") and _uncopied(body, node.inputs[1]) in counters
        )
        if node and is_written and isinstance(values[n].form, RowList):
            item = inner.value(node.inputs[2])
            # An open length might be the row's own.
            if item.kind is not Kind.SHARED or not all(
                each.symbol.is_padded for each in lengths_in(item.shape)
            ):
                raise Unproven
            form = RowList(axis, item.shape)
            outputs.append(
                replace(item, kind=Kind.MIXED, axes=None, content=None, reason=str(call.node), form=form)
            )
        else:
            outputs.append(values[n] if n in kept else scope.mixed(call.node, values))
    if scope.findings.writes[writes:]:
        raise Unproven
    return outputs


PATTERNS: list[tuple[str, Rule]] = [
    ("TensorListReserve", _reserve),
    ("TensorListFromTensor", _unstack),
    ("TensorListStack", _stack),
    ("Identity", _same),
    ("While StatelessWhile", _loop),
]
