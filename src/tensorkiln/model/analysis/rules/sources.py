"""Rules for operations that make tensors from shapes, and shapes from tensors."""

import math
from dataclasses import replace

import numpy as np

from tensorkiln.model.analysis.axes import ROWS, Axis, refilled
from tensorkiln.model.analysis.call import Call, Rule, paired
from tensorkiln.model.analysis.extents import Extent, as_axis
from tensorkiln.model.analysis.folding import MOST_ITEMS, constant, fold
from tensorkiln.model.analysis.nodes import GraphNode
from tensorkiln.model.analysis.values import Kind, Unproven, Value, from_content, with_axes

RANDOM = {"RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal"}
_SEEDED = [
    *("StatelessRandomUniformV2", "StatelessRandomUniformIntV2", "StatelessRandomNormalV2"),
    *("StatelessTruncatedNormalV2", "StatelessRandomUniform", "StatelessRandomNormal"),
]


def _constant(call: Call) -> Value:
    content = constant(call.node)
    if content is not None:
        return from_content(content, "")
    sizes = [dim.size for dim in call.node.attribute("value").tensor.tensor_shape.dim]
    return with_axes(map(as_axis, sizes))


def _shape(call: Call) -> list[Value]:
    results = []
    for number in range(len(call.inputs)):
        sizes = [Extent.of(axis) for axis in call.handled(number).shape]
        found = {"Size": math.prod(sizes), "Rank": len(sizes)}.get(call.node.op, sizes)
        is_known = call.node.op == "Rank" or not any(isinstance(size, Extent) for size in sizes)
        results.append(from_content(np.array(found, np.int64 if is_known else object), str(call.node)))
    return results


def variable_axes(node: GraphNode) -> list[Axis]:
    """Returns the axes that a variable states. Stored graphs may lack the shapes of other tensors."""
    shape = node.attribute("shape").shape
    if shape.unknown_rank or any(dim.size < 0 for dim in shape.dim):
        raise Unproven
    return [as_axis(dim.size) for dim in shape.dim]


def _variable(call: Call) -> Value:
    return with_axes(variable_axes(call.source(0, "VarHandleOp") if call.inputs else call.node))


def _compared(call: Call) -> Value:
    """Handles a comparison of two shapes with as many rows. Lists whose lengths are compared meet item by item."""
    first, second = (call.handled(n).content for n in range(2))
    if first is None or second is None or not any(each.is_symbolic for each in call.inputs):
        raise Unproven
    if fold(call.node, [first, second]):
        raise Unproven
    pairs = np.broadcast(first, second)
    for one, other in (map(as_axis, pair) for pair in pairs):
        if one.count(ROWS) != other.count(ROWS):
            raise Unproven
        if not paired(one, other):
            call.consume(*((each,) for each in (*one, *other) if each != ROWS))
    return with_axes(map(as_axis, pairs.shape), is_drawn=any(each.is_drawn for each in call.inputs))


def _fill(call: Call) -> Value:
    sizes, item = call.extents(0), call.inputs[1].uniform
    if item is not None and all(isinstance(size, int) for size in sizes) and math.prod(sizes) <= MOST_ITEMS:
        return from_content(np.full(sizes, item, item.dtype), "")
    return with_axes(refilled(map(as_axis, sizes), item))


def _range(call: Call) -> Value:
    """Handles the positions in a list. Those in the batch are no property of a row."""
    result = with_axes(map(as_axis, call.extents(1)))
    if call.constant(0) != 0 or call.constant(2) != 1 or result.kind is Kind.ROWS or len(result.shape[0]) > 1:
        raise Unproven
    return result


def _random(call: Call) -> Value:
    """Handles random numbers. Under a seed that never changes, a row's would depend on its place in the batch."""
    if call.node.op not in RANDOM and not (call.inputs[1].is_stored or call.inputs[1].is_drawn):
        raise Unproven
    return replace(with_axes(map(as_axis, call.extents(0))), is_drawn=True)


RULES: dict[str, Rule] = {
    "Const": _constant,
    **dict.fromkeys(["Shape", "ShapeN", "Size", "Rank"], _shape),
    **dict.fromkeys(["VariableV2", "ReadVariableOp"], _variable),
    "Fill": _fill,
    "Range": _range,
    **dict.fromkeys([*RANDOM, *_SEEDED], _random),
}
PATTERNS: list[tuple[str, Rule]] = [("Equal NotEqual", _compared)]
