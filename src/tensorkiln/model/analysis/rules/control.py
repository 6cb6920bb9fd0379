"""Rules for calls, branches and loops, which are analysed within, and for the lists that loops read and write."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tensorkiln.model.analysis.axes import ROWS, Axis, Length, Symbol, leaks_of, lengths_in, refilled
from tensorkiln.model.analysis.call import Call, Rule
from tensorkiln.model.analysis.extents import as_axis
from tensorkiln.model.analysis.nodes import node_name
from tensorkiln.model.analysis.values import Kind, Unproven, Value, with_axes

_MOST_ROUNDS = 8
_SWITCHES, _MERGES = ("Switch", "RefSwitch"), ("Merge", "RefMerge")


def _arguments(call: Call, first: int = 0) -> list[Value]:
    return [call.handled(n) for n in range(first, len(call.inputs))]


def _call(call: Call) -> list[Value]:
    return call.scope.apply(call.node.attribute("f").func.name, _arguments(call))


def _decided_by(call: Call, condition: Value, values: Sequence[Value]) -> list[Value]:
    """Makes the values of a branch or a loop depend on its condition."""
    if condition.kind is not Kind.SHARED:
        return [call.scope.mixed(call.node, [condition, value]) for value in values]
    return [
        replace(
            value, leaks={**value.leaks, **condition.leaks}, is_drawn=value.is_drawn or condition.is_drawn
        )
        for value in values
    ]


def _branch(call: Call) -> list[Value]:
    node, condition = call.node, call.handled(0)
    if node.op.endswith("Case"):
        names = [each.name for each in node.attribute("branches").list.func]
    else:
        names = [node.attribute(each).func.name for each in ("else_branch", "then_branch")]
        if condition.uniform is not None and not condition.rank:
            names = [names[bool(condition.uniform)]]
    arguments = _decided_by(call, condition, _arguments(call, 1))
    first, *others = (call.scope.apply(name, arguments) for name in names)
    for results in others:
        first = [_either(call, *pair) for pair in zip(first, results, strict=True)]
    return _decided_by(call, condition, first)


def _switch(call: Call) -> list[Value]:
    return _decided_by(call, call.handled(1), [call.handled(0)] * 2)


def _merge(call: Call) -> Value:
    """Ends a branch of TensorFlow 1. Even a constant in a branch depends on the condition."""
    live, conditions = [], []
    for tensor, value in zip(call.node.inputs, _arguments(call), strict=True):
        gates = list(_gates(call, tensor))
        if not any(is_shut for _, is_shut in gates):
            live.append(value)
            conditions += [condition for condition, _ in gates]
    if not live:
        raise Unproven
    result = functools.reduce(functools.partial(_either, call), live)
    for condition in conditions:
        (result,) = _decided_by(call, condition, [result])
    return result


def _gates(call: Call, tensor: str) -> Iterator[tuple[Value, bool]]:
    """Yields the condition of each Switch that a tensor comes through, and whether it surely blocks the tensor."""
    scope, waiting, seen = call.scope, [(tensor, True)], set()
    while waiting:
        tensor, is_needed = entry = waiting.pop()
        if entry in seen or tensor in scope.given:
            continue
        seen.add(entry)
        node = scope.body.node(node_name(tensor))
        if node.op == "NextIteration":
            raise Unproven
        if node.op in _SWITCHES:
            condition = scope.value(node.inputs[1])
            shut = None if condition.uniform is None else f"{node.name}:{int(not condition.uniform)}"
            yield condition, is_needed and tensor == shut
        else:
            before = [*node.inputs, *(f"{each}:" for each in node.controls)]
            waiting += [(each, is_needed and node.op not in _MERGES) for each in before]


def _loop(call: Call) -> list[Value]:
    test, body = (call.node.attribute(each).func.name for each in ("cond", "body"))

    def step(values: list[Value]) -> list[Value]:
        (condition,) = call.scope.apply(test, values)
        return _decided_by(call, condition, call.scope.apply(body, _decided_by(call, condition, values)))

    return settled(call, _arguments(call), step)


def settled(call: Call, values: list[Value], step: Callable[[list[Value]], list[Value]]) -> list[Value]:
    """Works out what is known of a loop's variables after any number of steps."""
    for _ in range(_MOST_ROUNDS):
        joined = [_either(call, *pair) for pair in zip(values, step(values), strict=True)]
        if all(_is_alike(*pair) for pair in zip(values, joined, strict=True)):
            return joined
        values = joined
    raise Unproven


def _either(call: Call, first: Value, second: Value) -> Value:
    """Works out what is known of a tensor that is one of two."""
    if _is_unwritten(first) or _is_unwritten(second):
        written = second if _is_unwritten(first) else first
        return replace(
            written, leaks={**first.leaks, **second.leaks}, is_drawn=first.is_drawn or second.is_drawn
        )
    leaks = {**first.leaks, **second.leaks}
    known = {"is_drawn": first.is_drawn or second.is_drawn, "is_stored": first.is_stored and second.is_stored}
    is_same = _same_content(first, second)
    if (first.kind, first.power) != (second.kind, second.power) or first.kind is Kind.MIXED:
        return call.scope.mixed(call.node, [first, second])
    if first.kind is Kind.COUNT and first.rank and not is_same:
        return call.scope.mixed(call.node, [first, second])
    axes = None
    if first.axes is not None and second.axes is not None and first.rank == second.rank:
        axes = tuple(_either_axis(call, *pair, leaks) for pair in zip(first.axes, second.axes, strict=True))
    else:
        leaks |= leaks_of([*(first.axes or ()), *(second.axes or ())], str(call.node))
    if first.kind is Kind.ROWS and ROWS not in lengths_in(axes):
        return call.scope.mixed(call.node, [first, second])
    return Value(first.kind, axes, first.power, first.content if is_same else None, leaks, **known)  # type: ignore[arg-type]


def _either_axis(call: Call, first: Axis, second: Axis, leaks: dict[Symbol, str]) -> Axis:
    if first == second:
        return refilled([first])[0]
    leaks |= leaks_of([first, second], str(call.node))
    return (Length(Symbol(leaks=dict(leaks))),)


def _same_content(first: Value, second: Value) -> bool:
    if first.content is None or second.content is None:
        return first.content is second.content
    return first.content.shape == second.content.shape and bool((first.content == second.content).all())


def _is_alike(first: Value, second: Value) -> bool:
    def traits(value: Value) -> tuple[object, ...]:
        fills = [each.fill is None for each in lengths_in(value.axes)]
        history = set(value.leaks), value.is_drawn, value.is_stored, _is_unwritten(value)
        return value.kind, value.power, value.axes, fills, value.form, history

    return traits(first) == traits(second) and _same_content(first, second)


# A list is described as the tensor that stacking it would give.
_UNWRITTEN = "a list with no item yet"


def _is_unwritten(value: Value) -> bool:
    return value.reason == _UNWRITTEN


def _still_unwritten(call: Call) -> Value:
    if not _is_unwritten(call.inputs[0]):
        raise Unproven
    return call.handled(0)


def _reserve(call: Call) -> Value:
    call.handled(0)
    return replace(_not_over_rows([as_axis(call.extents(1)[0])]), reason=_UNWRITTEN)


def _not_over_rows(axes: Sequence[Axis]) -> Value:
    if not axes or ROWS in axes[0]:
        raise Unproven
    return with_axes(refilled(axes))


def _restack(call: Call) -> Value:
    call.handled(1)
    if _is_unwritten(call.inputs[0]):
        raise Unproven
    return _not_over_rows(call.operand(0).shape)


def _get_item(call: Call) -> Value:
    call.handled(2)
    first, *rest = call.operand(0).shape
    if _is_unwritten(call.inputs[0]):
        raise Unproven
    call.consume(first)
    return with_axes(rest)


def _set_item(call: Call) -> Value:
    items, item = call.operand(0), call.operand(2)
    if call.node.attribute("resize_if_index_out_of_bounds").b:
        raise Unproven
    call.consume(items.shape[0])
    written = with_axes(refilled([items.shape[0], *item.shape]))
    return written if _is_unwritten(items) else _either(call, items, written)


RULES: dict[str, Rule] = {
    **dict.fromkeys(["PartitionedCall", "StatefulPartitionedCall"], _call),
    **dict.fromkeys(["If", "StatelessIf", "Case", "StatelessCase"], _branch),
    **dict.fromkeys(["While", "StatelessWhile"], _loop),
    **dict.fromkeys(_SWITCHES, _switch),
    **dict.fromkeys(_MERGES, _merge),
    "TensorListReserve": _reserve,
    **dict.fromkeys(["TensorListFromTensor", "TensorListStack"], _restack),
    "TensorListGetItem": _get_item,
    "TensorListSetItem": _set_item,
}
PATTERNS: list[tuple[str, Rule]] = [("Identity", _still_unwritten)]
CONTAINERS = {op for op, rule in RULES.items() if rule in (_call, _branch, _loop, _switch, _merge)}
