"""Computes small constants and shape vectors without running the graph."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tensorkiln.model.analysis.axes import ROWS, Length, Symbol, leaks_of, lengths_in
from tensorkiln.model.analysis.extents import Extent, as_axis
from tensorkiln.model.analysis.nodes import GraphNode

MOST_ITEMS = 64


def constant(node: GraphNode) -> np.ndarray | None:
    proto = node.attribute("value").tensor
    is_small = tf.TensorShape(proto.tensor_shape).num_elements() <= MOST_ITEMS
    return tf.make_ndarray(proto) if is_small and tf.as_dtype(proto.dtype).is_numpy_compatible else None


def fold(node: GraphNode, inputs: Sequence[np.ndarray]) -> list[np.ndarray] | None:
    """Computes the operation's results, or returns None if they cannot be told."""
    is_symbolic = any(isinstance(item, Extent) for each in inputs for item in each.flat)
    try:
        with np.errstate(all="ignore"):
            if node.op in _MOVES:
                results = _MOVES[node.op](node, *inputs)
            elif is_symbolic:
                results = _ON_EXTENTS[node.op](node, *inputs)
            else:
                results = _cast(node, *inputs) if node.op == "Cast" else _ON_NUMBERS[node.op](*inputs)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return None
    # As an object, since NumPy's own type for bytes drops trailing zeros.
    return [
        np.asarray(each, object if isinstance(each, bytes) else None)
        for each in (results if isinstance(results, list) else [results])
    ]


def slice_index(
    node: GraphNode, begin: Sequence[Any], end: Sequence[Any], strides: Sequence[Any]
) -> list[Any]:
    """Converts a StridedSlice to what stands between Python's brackets."""

    def flagged(mask: str, number: int) -> bool:
        return bool(node.attribute(f"{mask}_mask").i >> number & 1)

    index: list[Any] = []
    for n, (first, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        if flagged("ellipsis", n) or flagged("new_axis", n):
            index.append(... if flagged("ellipsis", n) else None)
        elif flagged("shrink_axis", n):
            index.append(first)
        else:
            index.append(
                slice(None if flagged("begin", n) else first, None if flagged("end", n) else stop, step)
            )
    return index


def _cast(node: GraphNode, array: np.ndarray) -> np.ndarray:
    return array.astype(node.dtype("DstT").as_numpy_dtype)


def _between_integers(node: GraphNode, array: np.ndarray) -> np.ndarray:
    if node.dtype("DstT") not in (tf.int32, tf.int64):
        raise TypeError
    return array


def _range(start: Any, stop: Any, step: Any) -> np.ndarray:
    if start.dtype.kind != "i" or len(range(start, stop, step)) > MOST_ITEMS:
        raise ValueError
    return np.arange(start, stop, step, dtype=start.dtype)


def _gather(node: GraphNode, items: np.ndarray, indices: np.ndarray, axis: np.ndarray) -> Any:
    if node.attribute("batch_dims").i:
        raise ValueError
    return np.take(items, indices.astype(int), int(axis))


def _split(node: GraphNode, items: np.ndarray, sizes: np.ndarray, axis: np.ndarray) -> list[np.ndarray]:
    if min(sizes) < 0:
        raise ValueError
    return np.split(items, np.cumsum(sizes)[:-1], int(axis))


def _product(node: GraphNode, items: np.ndarray, axis: np.ndarray) -> Any:
    return np.prod(items, tuple(map(int, axis.flat)), keepdims=node.attribute("keep_dims").b)


def _is_positive(item: Any) -> bool:
    """Returns whether a length is surely above 0. A batch has a row, but a list may have no item."""
    return isinstance(item, Extent) and item.number > 0 and all(each == ROWS for each in item.lengths)


def _equal(first: Any, second: Any) -> bool:
    if first == second or not (isinstance(first, Extent) or isinstance(second, Extent)):
        return bool(first == second)
    if any(
        _is_positive(a) and not isinstance(b, Extent) and b < 1 for a, b in [(first, second), (second, first)]
    ):
        return False
    raise ValueError


def _larger(first: Any, second: Any) -> Any:
    for a, b in [(first, second), (second, first)]:
        if a == b or (_is_positive(a) and not isinstance(b, Extent) and b <= 1):
            return a
    return max(first, second)


def _on_shapes(function: Callable[[Any, Any], Any]) -> Callable[..., np.ndarray]:
    """Lifts arithmetic to shape vectors. It must leave the number of rows as it is, or cancel it."""

    def item(node: GraphNode, first: Any, second: Any) -> Any:
        axes = [as_axis(first), as_axis(second)]
        if not any(lengths_in(axes)):
            return function(int(first), int(second))
        if function is operator.mod and (first in (0, second)):
            return 0
        if function is not operator.mod and second == 0:
            return first
        if ROWS in lengths_in(axes):
            raise ValueError
        return Extent(1, [Length(Symbol(leaks=leaks_of(axes, str(node))))])

    def arithmetic(node: GraphNode, *arrays: np.ndarray) -> np.ndarray:
        if not any(each.ndim for each in arrays):
            raise ValueError
        return _itemwise(functools.partial(item, node))(node, *arrays)

    return arithmetic


def _broadcast(node: GraphNode, *shapes: np.ndarray) -> np.ndarray:
    rank = max(map(len, shapes))
    first, second = ([1] * (rank - len(shape)) + list(shape) for shape in shapes)
    if not all(a == b or 1 in (a, b) for a, b in zip(first, second, strict=True)):
        raise ValueError
    return np.array([b if a == 1 else a for a, b in zip(first, second, strict=True)], object)


def _itemwise(function: Callable[[Any, Any], Any], dtype: type = object) -> Callable[..., np.ndarray]:
    return lambda node, *arrays: np.asarray(np.frompyfunc(function, 2, 1)(*arrays), dtype)


_MOVES: dict[str, Callable[..., Any]] = {
    "Identity": lambda node, items: items,
    "PlaceholderWithDefault": lambda node, items: items,
    "StopGradient": lambda node, items: items,
    "Pack": lambda node, *items: np.stack(items, node.attribute("axis").i),
    "Unpack": lambda node, items: list(np.moveaxis(items, node.attribute("axis").i, 0)),
    "ConcatV2": lambda node, *items: np.concatenate(items[:-1], int(items[-1])),
    "ExpandDims": lambda node, items, axis: np.expand_dims(items, int(axis.item())),
    "Reshape": lambda node, items, shape: items.reshape([operator.index(size) for size in shape.flat]),
    "Squeeze": lambda node, items: items.squeeze(tuple(node.attribute("squeeze_dims").list.i) or None),
    "StridedSlice": lambda node, items, *limits: items[tuple(slice_index(node, *limits))],
    "Slice": lambda node, items, begin, size: items[
        tuple(slice(b, None if s == -1 else b + s) for b, s in zip(begin, size, strict=True))
    ],
    "Split": lambda node, axis, items: np.split(items, node.attribute("num_split").i, int(axis)),
    "SplitV": _split,
    "PadV2": lambda node, items, amounts, fill: np.pad(
        items, amounts.astype(int), constant_values=fill.item()
    ),
    "GatherV2": _gather,
    "Prod": _product,
    "BroadcastArgs": _broadcast,
}
_ON_EXTENTS: dict[str, Callable[..., Any]] = {
    "Cast": _between_integers,
    "ZerosLike": lambda node, items: np.zeros(items.shape, np.int64),
    "Mul": _itemwise(operator.mul),
    "FloorDiv": _itemwise(operator.floordiv),
    **dict.fromkeys(["Add", "AddV2"], _on_shapes(operator.add)),
    "Sub": _on_shapes(operator.sub),
    "FloorMod": _on_shapes(operator.mod),
    "Maximum": _itemwise(_larger),
    "Equal": _itemwise(_equal, bool),
    "NotEqual": _itemwise(lambda a, b: not _equal(a, b), bool),
    "SelectV2": lambda node, *arrays: np.where(*arrays),
}
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["Add", "AddV2"], np.add),
    "Select": lambda *arrays: np.where(*(each.T for each in arrays)).T,  # its condition is the first axis
    "SelectV2": np.where,
    **dict.fromkeys(["EnsureShape", "Snapshot", "CheckNumerics"], np.asarray),
    "AddN": lambda *terms: functools.reduce(np.add, terms),
    "Sub": np.subtract,
    "Mul": np.multiply,
    "RealDiv": np.true_divide,
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "Pow": np.power,
    "Neg": np.negative,
    "Abs": np.abs,
    "Sign": np.sign,
    "Square": np.square,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Log": np.log,
    "Log1p": np.log1p,
    "Tanh": np.tanh,
    "Relu": lambda items: np.maximum(items, np.zeros_like(items)),
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "IsNan": np.isnan,
    "IsFinite": np.isfinite,
    "Equal": np.equal,
    "NotEqual": np.not_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "LogicalNot": np.logical_not,
    "LogicalAnd": np.logical_and,
    "LogicalOr": np.logical_or,
    "ZerosLike": np.zeros_like,
    "OnesLike": np.ones_like,
    "Range": _range,
}
