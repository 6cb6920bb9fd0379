"""Rules for operations that make, move and use positions in the batch, such as tf.where and tf.gather_nd."""

from dataclasses import replace

import tensorflow as tf

from tensorkiln.model.analysis.axes import ROWS, Axis, Entries, axis_of, entries_in, refilled
from tensorkiln.model.analysis.call import Call, Rule
from tensorkiln.model.analysis.extents import Extent
from tensorkiln.model.analysis.folding import slice_index
from tensorkiln.model.analysis.rules import elementwise, layout, sources
from tensorkiln.model.analysis.rules.counts import WHOLE, counted
from tensorkiln.model.analysis.rules.elementwise import is_zero
from tensorkiln.model.analysis.rules.forms import Indices, indices, within_rows
from tensorkiln.model.analysis.values import Unproven, Value, with_axes

_ORDINARY = {**elementwise.RULES, **layout.RULES, **sources.RULES}


def _row_numbers(call: Call) -> Value:
    axis = call.length(1)
    if call.constant(0) != 0 or call.constant(2) != 1 or call.node.dtype("Tidx") not in WHOLE:
        raise Unproven
    return indices(call, (axis,), axis)


def _where(call: Call) -> Value:
    mask = call.operand(0)
    call.regroup(*mask.shape, ignores=is_zero)
    entries = counted(call.scope, call.node.inputs[0], is_mask=True) if call.node.dtype() == tf.bool else None
    return indices(call, (entries or call.new_entries().axis, axis_of([mask.rank])), *mask.shape)


def _unique(call: Call) -> list[Value]:
    (axis,) = call.operand(0).shape
    distinct = Entries({}, is_distinct=True).axis
    return [with_axes([distinct]), indices(call, (axis,), distinct)]


def _as_ordinary(call: Call) -> tuple[Indices, Value]:
    """Returns the form of the first input, and what the operation would make of ordinary items in its place."""
    form = call.formed(0, Indices)
    call.inputs = [within_rows(call.inputs[0]), *call.inputs[1:]]
    result = _ORDINARY[call.node.op](call)
    return form, result[0] if isinstance(result, list) else result


def _shape(call: Call) -> Value:
    return _as_ordinary(call)[1]


def _moved(call: Call) -> Value:
    op, reason = call.node.op, call.inputs[0].reason
    form, result = _as_ordinary(call)
    columns = form.columns
    if op == "Cast" and call.node.dtype("DstT") not in WHOLE:
        raise Unproven
    if columns is not None and op == "Transpose":
        columns = call.axes(1, result.rank).index(columns)
    elif columns is not None and op not in ("Identity", "Cast", "StopGradient"):
        raise Unproven
    return replace(indices(call, result.shape, *form.targets, columns=columns or 0), reason=reason)


def _sliced(call: Call) -> Value:
    """Takes some coordinates of a sparse tensor's indices."""
    form, (entries, _) = call.formed(0, Indices), call.inputs[0].shape
    limits = [[int(each) for each in call.constant(n)] for n in (1, 2, 3)]
    whole, part = slice_index(call.node, *limits)
    if form.columns != 1 or whole not in (..., slice(None, None, 1)):
        raise Unproven
    numbers = range(len(form.targets))
    taken = list(numbers[part]) if isinstance(part, slice) else [numbers[part or 0]]
    if part is None or 0 in taken[1:]:
        raise Unproven
    axes = (entries, axis_of([len(taken)])) if isinstance(part, slice) else (entries,)
    return indices(call, axes, *(form.targets[n] for n in taken)) if 0 in taken else with_axes(axes)


def _joined(call: Call) -> Value:
    """Puts further coordinates beside positions."""
    form, source = call.formed(0, Indices), call.inputs[0]
    _, result = _as_ordinary(call)
    if call.node.op == "Pack":
        columns, had = call.node.attribute("axis").i % result.rank, Extent.of(())
    else:
        (columns,) = call.axes(-1, result.rank)
        had = Extent.of(source.shape[columns])
    count = Extent.of(result.shape[columns])
    if had != len(form.targets) or form.columns not in (None, columns) or not isinstance(count, int):
        raise Unproven
    return indices(call, result.shape, *form.targets, *[None] * (count - len(form.targets)), columns=columns)


def _picked(call: Call, form: Indices, axes: tuple[Axis, ...]) -> Value:
    """Picks the first input's items at these indices, which have these axes besides that of their coordinates."""
    count, source = len(form.targets), call.inputs[0]
    inner = call.formed(0, Indices) if source.form else None
    items = source if inner else call.operand(0)
    call.match(items.shape[0], form.target)
    for axis, target in zip(items.shape[1:count], form.targets[1:], strict=True):
        if target is None:
            call.consume(axis)
        else:
            call.match(axis, target)
    result = (*axes, *items.shape[count:])
    if inner is None:
        return with_axes(result)
    if inner.columns is not None and inner.columns < count:
        raise Unproven
    return indices(call, result, *inner.targets, columns=(inner.columns or 0) - items.rank)


def _gather(call: Call) -> Value:
    form = call.formed(1, Indices)
    is_plain = call.node.op == "Gather" or not (call.node.attribute("batch_dims").i or call.constant(2))
    if form.columns is not None or not is_plain:
        raise Unproven
    return _picked(call, form, call.inputs[1].shape)


def _gather_nd(call: Call) -> Value:
    form, (*axes, last) = call.formed(1, Indices), call.inputs[1].shape
    if Extent.of(last) != len(form.targets) or form.columns not in (None, len(axes)):
        raise Unproven
    return _picked(call, form, tuple(axes))


def _scattered(call: Call) -> Value:
    """Handles a scatter in which each row alters only its own items."""
    form, (*axes, last) = call.formed(1, Indices), call.inputs[1].shape
    if Extent.of(last) != len(form.targets) or form.columns not in (None, len(axes)):
        raise Unproven
    for axis, other in zip(_picked(call, form, tuple(axes)).shape, call.operand(2).shape, strict=True):
        call.match(axis, other)
    call.regroup(*axes, *((each,) for each in form.target if entries_in([(each,)])))
    return with_axes(refilled(call.operand(0).shape))


def segments(call: Call, ids: int, count: int | None) -> tuple[Axis, Axis]:
    """Returns the axis of an input of segment ids, and that of the segments. Input `count` gives their number."""
    form, (axis,) = call.formed(ids, Indices), call.inputs[ids].shape
    call.regroup(axis, *((each,) for each in form.target if entries_in([(each,)])))
    if count is None:  # the last id tells, so the last row must have an entry
        is_complete = form.target == (ROWS,) and any(each.is_full for each in entries_in([axis]))
    else:
        is_complete = call.extents(count) == [Extent.of(form.target)]
    if not is_complete:
        raise Unproven
    return axis, refilled([form.target])[0]


def _by_segment(call: Call) -> Value:
    axis, target = segments(call, 1, 2 if len(call.inputs) > 2 else None)
    first, *rest = call.operand(0).shape
    call.match(first, axis)
    return with_axes([target, *refilled(rest)])


def _picked_by_segment(call: Call) -> Value:
    axis, target = segments(call, 2, 3 if len(call.inputs) > 3 else None)
    if call.inputs[1].form:
        (picks,) = call.inputs[1].shape
        call.match(call.operand(0).shape[0], call.formed(1, Indices).target)
    else:
        (picks,) = call.operand(1).shape
        call.consume(call.operand(0).shape[0])
    call.match(picks, axis)
    return with_axes([target, *refilled(call.inputs[0].shape[1:])])


def _segment_sizes(call: Call) -> Value:
    return with_axes([segments(call, 0, 1)[1]])


def _each(template: str, words: str) -> str:
    return " ".join(template.format(word) for word in words.split())


PATTERNS: list[tuple[str, Rule]] = [
    ("Range", _row_numbers),
    ("Where", _where),
    ("Unique", _unique),
    ("Shape Size Rank", _shape),
    ("Identity StopGradient Cast Reshape ExpandDims Squeeze Transpose Tile BroadcastTo", _moved),
    ("StridedSlice", _sliced),
    ("StridedSlice", _moved),
    ("Pack ConcatV2", _joined),
    ("Gather GatherV2", _gather),
    ("GatherNd", _gather_nd),
    (_each("TensorScatter{0}", "Update Add Sub Max Min"), _scattered),
    (_each("Segment{0} Segment{0}V2 UnsortedSegment{0}", "Sum Mean Max Min Prod Join"), _by_segment),
    (_each("SparseSegment{0} SparseSegment{0}WithNumSegments", "Sum Mean SqrtN"), _picked_by_segment),
    ("Bincount DenseBincount", _segment_sizes),
]
