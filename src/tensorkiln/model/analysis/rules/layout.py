"""Rules for operations that move items without changing them."""

import math
from collections.abc import Callable
from typing import Any

from tensorkiln.model.analysis.axes import ROWS, Axis, Length, axis_of, lengths_in, refilled
from tensorkiln.model.analysis.call import Call, Labels, Rule, common
from tensorkiln.model.analysis.extents import Extent, as_axis, quotient
from tensorkiln.model.analysis.folding import slice_index
from tensorkiln.model.analysis.rules.elementwise import broadcast, common_power, is_number
from tensorkiln.model.analysis.rules.sources import variable_axes
from tensorkiln.model.analysis.values import Kind, Unproven, Value, with_axes


def _rearranging(arrange: Callable[[Call, tuple[Axis, ...]], list[Axis]]) -> Rule:
    """Makes the rule of an operation that gives its first input other axes. A total stays one."""

    def rule(call: Call) -> Value:
        source = call.inputs[0]
        if source.kind is Kind.TOTAL or (source.kind is Kind.COUNT and not source.rank):
            call.unclaimed.discard(0)
            return Value(source.kind, tuple(arrange(call, source.shape)), source.power)
        return with_axes(arrange(call, call.operand(0).shape))

    return rule


def _transpose(call: Call, axes: tuple[Axis, ...]) -> list[Axis]:
    return [axes[n] for n in call.axes(1, len(axes))]


def _expand(call: Call, axes: tuple[Axis, ...]) -> list[Axis]:
    (position,) = call.axes(1, len(axes) + 1)
    return [*axes[:position], (), *axes[position:]]


def _squeeze(call: Call, axes: tuple[Axis, ...]) -> list[Axis]:
    named = [n % len(axes) for n in call.node.attribute("squeeze_dims").list.i]
    if not named and any(lengths_in(axes)):
        raise Unproven  # a batch of one row would lose its axis
    call.consume(*(axes[n] for n in named))
    return [axis for n, axis in enumerate(axes) if (n not in named if named else axis)]


def _reshape(call: Call, axes: tuple[Axis, ...]) -> list[Axis]:
    factors, wanted = list(axis_of(factor for axis in axes for factor in axis)), call.extents(1)
    try:
        known = math.prod(size for size in wanted if size != -1)
        rest = quotient(Extent.of(tuple(factors)), known) if -1 in wanted else 1
        left = list(factors)
        regrouped = [_take(left, rest if size == -1 else size) for size in wanted]
        if not left:
            return regrouped
    except (ArithmeticError, IndexError):
        pass
    # However the rest is divided, each row's items stay together while the rows come first.
    if factors[:1] != [ROWS] or not wanted or as_axis(wanted[0]) != (ROWS,):
        raise Unproven
    call.consume(tuple(factors[1:]), *map(as_axis, wanted[1:]))
    return [(ROWS,), *(call.fresh(n) for n in range(1, len(wanted)))]


def _take(factors: list[int | Length], size: Any) -> Axis:
    """Removes the outermost factors whose product is `size`."""
    taken: list[int | Length] = []
    while size != 1:
        factor = factors.pop(0)
        if isinstance(factor, int) and not isinstance(size, Extent) and factor > size:
            factors[:0] = as_axis(quotient(factor, size))
            factor = size
        size = quotient(size, Extent.of((factor,)))
        taken.append(factor)
    return axis_of(taken)


def _sliced(call: Call, axis: Axis, part: slice, position: int) -> Axis:
    starts_first = part.start in (None, 0) and part.step == 1
    if starts_first and (part.stop is None or part.stop == Extent.of(axis)):
        return axis
    stop = as_axis(part.stop) if starts_first else ()
    if (
        len(stop) == 1
        and isinstance(stop[0], Length)
        and stop[0].symbol.is_padded
        and not any(lengths_in([axis]))
        and call.inputs[0].kind is Kind.SHARED
    ):
        return stop  # a table of positions, cut to the length of the lists
    call.consume(axis, *(as_axis(each) for each in (part.start, part.stop, part.step) if each is not None))
    return call.fresh(position)


def _has_firm_start(value: Value, axis: Axis) -> bool:
    """Returns whether more padding leaves the first item as it is. An empty list is padded to one item at least."""
    peers = [peer for each in lengths_in([axis]) for peer in each.symbol.peers]
    return ROWS not in axis and not any(peer.if_empty in value.leaks for peer in peers)


def _strided_slice(call: Call) -> Value:
    value = call.operand(0)
    index = slice_index(call.node, call.extents(1), call.extents(2), call.extents(3))
    unnamed = [slice(None, None, 1)] * (value.rank - sum(each not in (None, ...) for each in index))
    at = index.index(...) if ... in index else len(index)
    source, axes = iter(value.shape), list[Axis]()
    for each in [*index[:at], *unnamed, *index[at + 1 :]]:
        if each is None:
            axes.append(())
        elif isinstance(each, slice):
            axes.append(_sliced(call, next(source), each, len(axes)))
        elif (axis := next(source)) and not (each == 0 and _has_firm_start(value, axis)):
            call.consume(axis, as_axis(each))
    return with_axes(axes)


def _slice(call: Call) -> Value:
    spans = zip(call.operand(0).shape, call.extents(1), call.extents(2), strict=True)
    return with_axes(
        _sliced(call, axis, slice(first, None if size == -1 else size, 1), n)
        for n, (axis, first, size) in enumerate(spans)
    )


def _tile(call: Call) -> Value:
    axes = []
    for n, (axis, times) in enumerate(zip(call.operand(0).shape, call.extents(1), strict=True)):
        if times == 1 or not any(lengths_in([axis])):
            axes.append(axis_of([*as_axis(times), *axis]))
        else:
            call.consume(axis, as_axis(times))
            axes.append(call.fresh(n))
    return with_axes(axes)


def _broadcast_to(call: Call) -> Value:
    target = with_axes(map(as_axis, call.extents(1)))
    return call.combine(*broadcast([call.operand(0), target]), lambda fills: fills[0])


def _pad(call: Call) -> Value:
    value, amounts = call.operand(0), call.extents(1)
    call.consume(*map(as_axis, amounts))
    return call.along(value, [n for n in range(value.rank) if amounts[2 * n : 2 * n + 2] != [0, 0]])


def _reverse(call: Call) -> Value:
    value = call.operand(0)
    call.consume(*(value.shape[n] for n in call.axes(-1, value.rank)))
    return with_axes(refilled(value.shape))


def _reverse_sequences(call: Call) -> Value:
    value = call.operand(0)
    rows, steps = (call.node.attribute(each).i for each in ("batch_dim", "seq_dim"))
    call.match(value.shape[rows], *call.operand(1).shape)
    call.consume(value.shape[steps])
    return with_axes(refilled(value.shape))


def _concat(call: Call) -> Value:
    values = [call.operand(n) for n in range(len(call.inputs) - 1)]
    (axis,), labels = call.axes(-1, values[0].rank), range(values[0].rank)
    operands = [(value, [("own", k) if n == axis else n for n in labels]) for k, value in enumerate(values)]
    return call.combine(operands, labels, common, broadcasts=False)


def _pack(call: Call) -> Value:
    kinds = {value.kind for value in call.inputs}
    is_total = kinds - {Kind.SHARED} == {Kind.TOTAL}
    if is_total:
        call.unclaimed.clear()
    values = call.inputs if is_total else [call.operand(n) for n in range(len(call.inputs))]
    labels = range(values[0].rank)
    axes = list(call.combine([(value, labels) for value in values], labels, common, broadcasts=False).shape)
    axes.insert(call.node.attribute("axis").i % (len(axes) + 1), axis_of([len(values)]))
    return Value(Kind.TOTAL, tuple(axes), common_power(values)) if is_total else with_axes(axes)


def _unpack(call: Call) -> list[Value]:
    axes = list(call.operand(0).shape)
    call.consume(axes.pop(call.node.attribute("axis").i))
    return [with_axes(axes)] * call.node.attribute("num").i


def _split(call: Call) -> list[Value]:
    source, axis = (1, 0) if call.node.op == "Split" else (0, 2)
    value = call.operand(source)
    axes = call.axes(axis, value.rank)
    return [call.along(value, axes, common, n) for n in range(call.node.attribute("num_split").i)]


def _gather(call: Call) -> Value:
    items, indices = call.operand(0), call.operand(1)
    is_new = call.node.op == "GatherV2"
    axis = call.axes(2, items.rank)[0] if is_new else 0
    shared = call.node.attribute("batch_dims").i if is_new else 0
    shared += indices.rank if shared < 0 else 0
    picks: Labels = [("pick", n) for n in range(shared, indices.rank)]
    return call.combine(
        [(items, range(items.rank)), (indices, [*range(shared), *picks])],
        [*range(axis), *picks, *range(axis + 1, items.rank)],
        broadcasts=False,
    )


def _look_up(call: Call) -> Value:
    """Handles a lookup, in which each index or key of the second input picks from something shared."""
    node, keys = call.node, call.operand(1)
    shape, kept = node.shape(), keys.rank - (node.op == "GatherNd")
    if node.op == "ResourceGather" and node.attribute("batch_dims").i:
        raise Unproven
    if shape is None and node.op == "ResourceGather":
        _, *item = variable_axes(call.source(0, "VarHandleOp"))
        return with_axes([*refilled(keys.shape), *item])
    if shape is None and node.op != "LookupTableFindV2":
        raise Unproven
    added = [("new", n) for n in range(kept, kept if shape is None else len(shape))]
    return call.combine([(keys, range(keys.rank))], [*range(kept), *added])


def _one_hot(call: Call) -> Value:
    value = call.operand(0)
    labels, depth, off = range(value.rank), call.inputs[1].uniform, call.inputs[3].uniform

    def fill(fills: list[Any]) -> Any:
        is_outside = is_number(fills[0]) and (fills[0] < 0 or (depth is not None and fills[0] >= depth))
        return off if is_outside else None

    axes = list(call.combine([(value, labels)], labels, fill).shape)
    position = call.node.attribute("axis").i % (value.rank + 1)
    axes.insert(position, call.fresh(position) if depth is None else as_axis(depth))
    return with_axes(axes)


def _same(call: Call) -> list[Value]:
    return [call.handled(n) for n in range(len(call.inputs))]


RULES: dict[str, Rule] = {
    "Transpose": _rearranging(_transpose),
    "ExpandDims": _rearranging(_expand),
    "Squeeze": _rearranging(_squeeze),
    "Reshape": _rearranging(_reshape),
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "Tile": _tile,
    "BroadcastTo": _broadcast_to,
    **dict.fromkeys(["Pad", "PadV2", "MirrorPad"], _pad),
    **dict.fromkeys(["ReverseV2", "Roll"], _reverse),
    "ReverseSequence": _reverse_sequences,
    "ConcatV2": _concat,
    "Pack": _pack,
    "Unpack": _unpack,
    **dict.fromkeys(["Split", "SplitV"], _split),
    **dict.fromkeys(["Gather", "GatherV2"], _gather),
    **dict.fromkeys(["ResourceGather", "GatherNd", "LookupTableFindV2"], _look_up),
    "OneHot": _one_hot,
    "IdentityN": _same,
}
