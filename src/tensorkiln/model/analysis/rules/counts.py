"""Finds which masks, lengths and splits count the same entries, from the operations that make them."""

from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tensorkiln.model.analysis.axes import Axis, Entries, Length, leaks_of, lengths_in
from tensorkiln.model.analysis.extents import Extent, as_axis
from tensorkiln.model.analysis.nodes import GraphNode
from tensorkiln.model.analysis.rules.elementwise import is_zero
from tensorkiln.model.analysis.rules.forms import Indices, Splits
from tensorkiln.model.analysis.values import Kind

if TYPE_CHECKING:
    from tensorkiln.model.analysis.interpreter import Scope

WHOLE = (tf.int32, tf.int64)


def uncast(scope: "Scope", tensor: str) -> str:
    """Returns the tensor before any copies and casts that keep its numbers."""
    while node := scope.source(tensor, "Identity", "Cast"):
        if node.op == "Cast" and not (
            node.dtype("SrcT") in (*WHOLE, tf.bool) and node.dtype("DstT") in WHOLE
        ):
            break
        tensor = node.inputs[0]
    return tensor


def made_by(scope: "Scope", tensor: str, *ops: str) -> GraphNode | None:
    return scope.source(uncast(scope, tensor), *ops)


def beside(scope: "Scope", node: GraphNode | None, wanted: Any) -> str | None:
    """Returns the other of an operation's two inputs, if one is this number or length."""
    for one, other in (node.inputs, node.inputs[::-1]) if node else ():
        content = scope.value(one).content
        if content is not None and not content.ndim and content.item() == wanted:
            return other
    return None


def counted(scope: "Scope", tensor: str, *, is_mask: bool = False) -> Axis | None:
    """Finds the axis with as many entries for each row as the row's items add up to. None if some may be negative."""
    value = scope.value(tensor)
    if value.kind is not Kind.ROWS:
        return None
    node = scope.source(
        tensor, *_KEEPING, "Cast", "Sum", "Less", "Sub", "DenseBincount", "Maximum", "Minimum"
    )
    if node is not None and (found := _counted_by(scope, node, tensor, is_mask)):
        return found
    if not is_mask and beside(scope, scope.source(tensor, "Maximum"), 0) is None:
        return None
    unmasked = [(each,) for each in lengths_in(value.axes) if not is_zero(each.fill)]
    leaks = {
        s: why for s, why in leaks_of(unmasked, str(node or tensor)).items() if not isinstance(s, Entries)
    }
    symbol = scope.symbols.setdefault(("entries", tensor), Entries(leaks | dict(value.leaks)))
    assert isinstance(symbol, Entries)
    return symbol.axis


_KEEPING = ("Identity", "Reshape", "ExpandDims", "Squeeze", "BroadcastTo")


def _counted_by(scope: "Scope", node: GraphNode, tensor: str, is_mask: bool) -> Axis | None:
    first = scope.value(node.inputs[0])
    if node.op == "Cast":
        is_kept = uncast(scope, tensor) != tensor
        return counted(scope, node.inputs[0], is_mask=node.dtype("SrcT") == tf.bool) if is_kept else None
    if node.op == "Less":
        lengths = lengths_under(scope, node)
        return counted(scope, lengths) if lengths else None
    if node.op == "Sub":
        return first.form.inner if isinstance(first.form, Splits) else None
    if node.op == "DenseBincount":
        is_plain = not node.attribute("binary_output").b and scope.value(node.inputs[2]).axes == ((0,),)
        return first.shape[0] if isinstance(first.form, Indices) and is_plain else None
    if node.op in ("Maximum", "Minimum") or (
        node.op == "BroadcastTo" and first.axes != scope.value(tensor).axes
    ):
        return None
    return counted(scope, node.inputs[0], is_mask=is_mask)


def sequence_mask(scope: "Scope", less: GraphNode) -> tuple[str, Length] | None:
    """Returns the lengths and the width, if the operation is that of tf.sequence_mask and the width is open."""
    positions, column = made_by(scope, less.inputs[0], "Range"), made_by(scope, less.inputs[1], "ExpandDims")
    if positions is None or column is None or scope.value(less.inputs[1]).shape[-1]:
        return None
    start, stop, step = (scope.value(each) for each in positions.inputs)
    if start.uniform != 0 or step.uniform != 1 or stop.content is None:
        return None
    width = as_axis(stop.content.item())
    return (
        (uncast(scope, column.inputs[0]), width[0])
        if len(width) == 1 and isinstance(width[0], Length)
        else None
    )


def lengths_under(scope: "Scope", less: GraphNode) -> str | None:
    """Returns the lengths of a sequence mask that is wide enough for them."""
    found = sequence_mask(scope, less)
    if found is None:
        return None
    lengths, width = found
    unclamped = beside(scope, scope.source(lengths, "Maximum"), 0) or lengths
    is_cut = beside(scope, made_by(scope, unclamped, "Minimum"), Extent.of((width,))) is not None
    return lengths if is_cut or is_within(scope, lengths, width) else None


def is_within(scope: "Scope", lengths: str, width: Length) -> bool:
    """Returns whether no length reaches into the padding of this width."""
    lengths = uncast(scope, lengths)
    if scope.symbols.get(("widest", lengths)) is width.symbol:
        return True
    if unclamped := beside(scope, scope.source(lengths, "Maximum"), 0):
        return is_within(scope, unclamped, width)
    if least := scope.source(lengths, "Minimum"):
        return any(is_within(scope, each, width) for each in least.inputs)
    total = scope.source(lengths, "Sum")
    cast = total and scope.source(total.inputs[0], "Cast")
    if not total or not cast or cast.dtype("SrcT") != tf.bool:
        return False
    mask, summed = scope.value(cast.inputs[0]), scope.value(total.inputs[1]).uniform
    axis = () if summed is None else mask.shape[int(summed)]
    return axis == (width,) and all(is_zero(each.fill) for each in lengths_in([axis]))
