"""Follows the items of padded lists through a traced graph, to the layers that look up, hash or count them."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tensorkiln.data.columns.markers import MARKABLE
from tensorkiln.model.counting import ENCODERS, counts, takes_markers
from tensorkiln.model.graphs import upstream
from tensorkiln.model.keras_hooks import hooked

_MOVES = {"Identity", "EnsureShape", "Cast", "Reshape", "ExpandDims", "Squeeze", "ConcatV2"}
"""Operations that hand on every value of their first input (for ConcatV2, of each) as it is."""
_KEEP_EMPTY_TEXT = {"StringLower", "StringUpper", "StringStrip"}
_ELEMENTWISE = _KEEP_EMPTY_TEXT | {
    *("Identity", "EnsureShape", "Cast", "AsString", "StringToNumber", "StringLength", "StringJoin"),
    *("StaticRegexReplace", "StringToHashBucketFast", "StringToHashBucketStrong", "LookupTableFindV2"),
    *(
        "Add",
        "AddV2",
        "Sub",
        "Mul",
        "RealDiv",
        "DivNoNan",
        "FloorDiv",
        "FloorMod",
        "Pow",
        "Maximum",
        "Minimum",
    ),
    *(
        "Neg",
        "Abs",
        "Sign",
        "Floor",
        "Ceil",
        "Round",
        "Log",
        "Log1p",
        "Exp",
        "Sqrt",
        "Square",
        "Tanh",
        "Sigmoid",
    ),
    *("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual", "LogicalAnd", "LogicalOr"),
    *("LogicalNot", "SelectV2", "Bucketize", "ZerosLike", "OnesLike"),
}


@dataclass(frozen=True)
class EncoderCall:
    layer: Any
    given: Any
    result: Any


@dataclass(frozen=True)
class Padding:
    """The padding that a tensor holds."""

    column: str
    value: Any
    """None if unknown."""
    shortest: int
    """No padding comes before this place in a row."""


@contextlib.contextmanager
def recording_encoders() -> Iterator[list[EncoderCall]]:
    """Notes each call of a lookup, Hashing, CategoryEncoding or pooling embedding on a dense tensor."""
    calls: list[EncoderCall] = []

    def record(original: Any, layer: Any, inputs: Any, *rest: Any, **keywords: Any) -> Any:
        if not isinstance(inputs, tf.Tensor):
            return original(layer, inputs, *rest, **keywords)
        given = tf.identity(inputs)
        result = tf.identity(original(layer, given, *rest, **keywords))
        calls.append(EncoderCall(layer, given, result))
        return result

    def record_pooling(original: Any, layer: Any, *arguments: Any, **keywords: Any) -> Any:
        return (functools.partial(record, original) if counts(layer) else original)(
            layer, *arguments, **keywords
        )

    with (
        hooked("lookup", record),
        hooked("hashing", record),
        hooked("category_encoding", record),
        hooked("sharded_embedding", record_pooling),
    ):
        yield calls


def columns_in_line(tensor: Any, columns: Mapping[str, Any]) -> tuple[str, ...] | None:
    """Returns those of `columns` that `tensor` is made of item by item, or None if it is made otherwise."""
    names = {column.op: name for name, column in columns.items()}

    def stops(operation: Any) -> bool:
        return operation.type not in _ELEMENTWISE

    ends = set(filter(stops, upstream([tensor], stops)))
    others = [source for operation in ends - names.keys() for source in operation.inputs]
    found = tuple(name for operation, name in names.items() if operation in ends)
    if upstream(others) & names.keys() or any(columns[name].shape[1:] != tensor.shape[1:] for name in found):
        return None
    return found


def stacked_in(operations: Collection[Any], columns: Mapping[str, Any]) -> list[frozenset[str]]:
    """For each of the operations that puts lists side by side, item by item, the `columns` that it takes."""

    def in_line(tensor: Any) -> tuple[str, ...]:
        while tensor.op.type in ("ExpandDims", "Cast") or _adds_last_axis(tensor.op):
            tensor = tensor.op.inputs[0]
        return columns_in_line(tensor, columns) or ()

    groups = []
    for operation in operations if columns else ():
        if operation.type in ("Pack", "ConcatV2") and (rank := operation.outputs[0].shape.rank):
            is_pack = operation.type == "Pack"
            axis = operation.get_attr("axis") if is_pack else tf.get_static_value(operation.inputs[-1])
            if axis is not None and axis % rank > 1:
                groups.append(frozenset(name for each in operation.inputs for name in in_line(each)))
    return groups


def _adds_last_axis(operation: Any) -> bool:
    if operation.type != "StridedSlice" or not operation.get_attr("new_axis_mask"):
        return False
    return operation.outputs[0].shape[1:-1] == operation.inputs[0].shape[1:]


class Uses:
    """Follows one input's lists through a graph. `results` are the operations whose outputs leave the trace."""

    def __init__(
        self, tensor: Any, calls: list[EncoderCall], results: Collection[Any], layers: Collection[int]
    ) -> None:
        self.is_counted = self.has_other_uses = self.is_measured = False
        entries = {
            call.given.op: call
            for call in calls
            if id(call.layer) in layers and tf.is_symbolic_tensor(call.given)
        }
        waiting = [tensor]
        seen: set[Any] = set()
        while waiting:
            tensor = waiting.pop()
            self.has_other_uses |= tensor.op in results or tensor.dtype.name not in MARKABLE
            for operation in set(tensor.consumers()) - seen:
                seen.add(operation)
                call = entries.get(operation)
                if call and takes_markers(call.layer, tensor):
                    self.is_counted |= counts(call.layer)
                    self.is_measured |= (
                        counts(call.layer) and tensor.shape.rank > 2
                    )  # an axis of the lists stays
                    waiting += [] if counts(call.layer) else [call.result]
                elif operation.type == "Shape":
                    self.is_measured |= not all(map(_counts_rows, operation.outputs[0].consumers()))
                elif not call and any(tensor is each for each in _moved(operation)):
                    waiting.append(operation.outputs[0])
                else:
                    self.has_other_uses = True


class PaddingFlow:
    """Tells which tensors hold padding, given the operations from which the columns come."""

    def __init__(self, sources: Mapping[Any, Padding | None], calls: list[EncoderCall]) -> None:
        self._known = dict(sources)
        self._varying = [each for op, each in sources.items() if each and None in op.outputs[0].shape[1:]]
        self._calls = {call.result.op: call for call in calls if tf.is_symbolic_tensor(call.result)}

    def of(self, tensor: Any) -> Padding | None:
        if tensor.shape.rank in (0, 1):
            return None
        if tensor.op not in self._known:
            self._known[tensor.op] = self._follow(tensor)
        return self._known[tensor.op]

    def _follow(self, tensor: Any) -> Padding | None:
        operation = tensor.op
        is_open = tensor.shape.rank is None or None in tensor.shape[1:]
        if call := self._calls.get(operation):
            given = None if counts(call.layer) else self.of(call.given)
            return given and Padding(given.column, 0 if masks(call.layer, given) else None, given.shortest)
        if operation.type == "Placeholder":  # within a function or a branch
            for outer, inner in tensor.graph.captures:
                if inner is tensor:
                    return self.of(outer) if tf.is_symbolic_tensor(outer) else None
            return Padding(self._varying[0].column, None, 0) if is_open and self._varying else None
        moved = _moved(operation)
        if not (moved or is_open or operation.type in _ELEMENTWISE | {"StridedSlice"}):
            return None
        found = [each for each in map(self.of, moved or operation.inputs) if each]
        if not found or (operation.type == "StridedSlice" and 0 < _prefix(operation) <= found[0].shortest):
            return None
        values = {each.value for each in found}
        is_kept = len(values) == 1 if moved else values == {""} and _keeps_empty_text(operation)
        shortest = found[0].shortest if operation.type in _ELEMENTWISE and len(found) == 1 else 0
        return Padding(found[0].column, found[0].value if is_kept else None, shortest)


def masks(layer: Any, padding: Padding) -> bool:
    """Whether the layer has the padding's value as its mask."""
    if getattr(layer, "mask_zero", False):
        return padding.value == 0
    mask = getattr(layer, "mask_token", getattr(layer, "mask_value", None))
    return isinstance(layer, ENCODERS) and mask is not None and _plain(mask) == _plain(padding.value)


def _plain(value: Any) -> Any:
    return value.encode() if isinstance(value, str) else value


def _moved(operation: Any) -> list[Any]:
    """The inputs whose items reach the output unchanged, and whatever padding follows them."""
    if operation.type == "ConcatV2":
        return list(operation.inputs)[:-1]
    is_move = operation.type in _MOVES or (operation.type == "StridedSlice" and _prefix(operation) >= 0)
    return [operation.inputs[0]] if is_move else []


def _prefix(operation: Any) -> int:
    """For a slice that counts from the start of each list, where it ends (0: nowhere). -1 for any other."""
    begin, end, strides = map(tf.get_static_value, operation.inputs[1:])
    if any(each is None or (each < 0).any() for each in (begin, end, strides)):
        return -1
    is_plain = not any(operation.get_attr(f"{name}_mask") for name in ("ellipsis", "new_axis"))
    return int(end[1]) if is_plain and len(end) == 2 == operation.inputs[0].shape.rank else 0


def _counts_rows(operation: Any) -> bool:
    """Whether an operation on a shape reads its first axis only, or is of no use."""
    if operation.type != "StridedSlice":
        return False
    is_first = operation.get_attr("shrink_axis_mask") and tf.get_static_value(operation.inputs[1]) == [0]
    return bool(is_first) or not operation.outputs[0].consumers()


def _keeps_empty_text(operation: Any) -> bool:
    is_removal = operation.type == "StaticRegexReplace" and not operation.get_attr("rewrite")
    return is_removal or operation.type in _KEEP_EMPTY_TEXT
