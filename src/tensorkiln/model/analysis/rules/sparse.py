"""Rules for sparse tensors whose first axis is the rows, and for operations that count into bins."""

import math
from typing import Any

from tensorkiln.model.analysis.axes import ROWS, Axis, Length, axis_of, entries_in, refilled
from tensorkiln.model.analysis.call import Call, Rule
from tensorkiln.model.analysis.extents import Extent, as_axis, quotient
from tensorkiln.model.analysis.rules.elementwise import is_number
from tensorkiln.model.analysis.rules.forms import Indices, coordinates, indices, row_splits, values_along
from tensorkiln.model.analysis.rules.ragged import sparse_tensor
from tensorkiln.model.analysis.values import Unproven, Value, with_axes

_BEYOND_ANY_BIN = 2**62


def _dense_shape(call: Call, number: int, form: Indices) -> list[Axis]:
    """Returns the first axes of a shape, which the coordinates must be known to fit in any batch."""
    sizes = call.extents(number)
    if sizes[0] != Extent.of(form.target):
        raise Unproven
    axes = [form.target]
    for size, target in zip(sizes[1 : len(form.targets)], form.targets[1:], strict=True):
        if target is None or size != Extent.of(target):
            call.consume(as_axis(size))
            target = as_axis(size)
        axes.append(target)
    return axes


def _sparse(call: Call, first: int, values: int | None, shape: int) -> tuple[Axis, list[Axis]]:
    """Returns the axis of the entries and the dense axes, for a sparse tensor that is given as these inputs."""
    form, entries = coordinates(call, first)
    if values is not None and call.inputs[values].rank:
        values_along(call, values, entries)
    call.regroup(entries, *((each,) for each in form.target if entries_in([(each,)])))
    return entries, _dense_shape(call, shape, form)


def _to_dense(call: Call) -> Value:
    first, *rest = _sparse(call, 0, 2, 1)[1]
    return with_axes([*refilled([first]), *refilled(rest, call.inputs[3].uniform)])


def _scatter(call: Call) -> Value:
    entries, axes = _sparse(call, 0, 1, 2)
    return with_axes([*refilled(axes), *values_along(call, 1, entries)])


def _reshape(call: Call) -> list[Value]:
    entries, axes = _sparse(call, 0, None, 1)
    had, wanted = [Extent.of(axis) for axis in axes], call.extents(2)
    try:
        rest = quotient(math.prod(had), math.prod(size for size in wanted if size != -1))
    except ArithmeticError:
        raise Unproven from None
    wanted = [rest if size == -1 else size for size in wanted]
    if wanted[0] != had[0]:
        raise Unproven
    if wanted != had:
        call.consume(*axes[1:], *map(as_axis, wanted[1:]))
        axes = [axes[0], *map(as_axis, wanted[1:])]
    return sparse_tensor(call, entries, *axes)[::2]


def _reorder(call: Call) -> list[Value]:
    entries, axes = _sparse(call, 0, 1, 2)
    return sparse_tensor(call, entries, *axes)[:2]


def _fill_empty_rows(call: Call) -> list[Value]:
    """Handles the filling of empty rows. The new entries are in column 0, which may be padding."""
    _, (first, *rest) = _sparse(call, 0, 1, 2)
    call.regroup(first)
    entries = call.new_entries(is_full=first == (ROWS,)).axis
    positions = indices(call, (entries, axis_of([1 + len(rest)])), first, *[None] * len(rest))
    return [positions, with_axes([entries]), with_axes(refilled([first]))]


def _times_dense(call: Call) -> Value:
    _, (first, inner) = _sparse(call, 0, 1, 2)
    if call.node.attribute("adjoint_a").b:
        raise Unproven
    call.consume(inner)
    return with_axes([*refilled([first]), call.fresh(1)])


def _reduce(call: Call) -> Value:
    """Handles a sparse reduction. Only entries count, so the width does not."""
    axes = _sparse(call, 0, 1, 2)[1]
    reduced, keeps = call.axes(3, len(axes)), call.node.attribute("keep_dims").b
    if 0 in reduced:
        raise Unproven
    return with_axes(
        () if n in reduced else axis for n, axis in enumerate(refilled(axes)) if keeps or n not in reduced
    )


def _cross(call: Call) -> list[Value]:
    count = call.node.attribute("N").i
    firsts = [_sparse(call, n, count + n, 2 * count + n)[1][0] for n in range(count)]
    dense = [
        call.operand(3 * count + n).shape for n in range(len(call.node.attribute("dense_types").list.type))
    ]
    if any(axis != (ROWS,) for axis in firsts + [first for first, _ in dense]):
        raise Unproven
    call.consume(*(second for _, second in dense))
    entries, width = call.new_entries(), math.prod(Extent.of(second) for _, second in dense)
    is_even = not count and isinstance(width, int)
    return sparse_tensor(
        call, entries.axis, (ROWS,), as_axis(width) if is_even else (Length(entries.widest),)
    )


def _split_strings(call: Call) -> list[Value]:
    (axis,) = call.operand(0).shape
    call.regroup(axis)
    entries = call.new_entries()
    width = entries.widest if axis == (ROWS,) else call.new_entries().widest
    return sparse_tensor(call, entries.axis, axis, (Length(width),))


def _binned(call: Call, weights: int, bins: Any) -> Axis:
    """Returns the axis of the lists whose items are counted. Items beyond the last bin are counted nowhere."""
    op, is_weighted = call.node.op, call.inputs[weights].axes != ((0,),)
    if op.startswith("Dense"):
        values = call.operand(0)
        outer, inner = values.shape
        call.consume(*((each,) for each in inner if each == ROWS))
        call.regroup(inner, ignores=lambda fill: is_number(fill) and int(fill) >= bins)
        if is_weighted:
            call.match(values_along(call, weights, outer)[0], inner)
        return refilled([outer])[0]
    if op.startswith("Ragged"):
        form = row_splits(call, 0)
        outer, inner = form.outer, form.inner
        values_along(call, 1, inner)
        call.regroup(inner)
    else:
        inner, (outer, _) = _sparse(call, 0, 1, 2)
    if is_weighted:
        values_along(call, weights, inner)
    return refilled([outer])[0]


def _bincount(call: Call) -> Value:
    bins = call.inputs[-2].uniform
    outer = _binned(call, -1, _BEYOND_ANY_BIN if bins is None else int(bins))
    return with_axes([outer, call.fresh(1) if bins is None else axis_of([int(bins)])])


def _sparse_bincount(call: Call) -> list[Value]:
    bins = call.node.attribute("maxlength").i
    if bins <= 0:
        raise Unproven
    outer = _binned(call, -1, bins)
    call.regroup(outer)
    return sparse_tensor(call, call.new_entries().axis, outer, axis_of([bins]))


PATTERNS: list[tuple[str, Rule]] = [
    ("SparseToDense", _to_dense),
    ("ScatterNd", _scatter),
    ("SparseReshape", _reshape),
    ("SparseReorder", _reorder),
    ("SparseFillEmptyRows", _fill_empty_rows),
    ("SparseReduceSum SparseReduceMax", _reduce),
    ("SparseTensorDenseMatMul", _times_dense),
    ("SparseCross SparseCrossV2 SparseCrossHashed", _cross),
    ("StringSplit StringSplitV2", _split_strings),
    ("DenseBincount RaggedBincount SparseBincount", _bincount),
    ("DenseCountSparseOutput RaggedCountSparseOutput SparseCountSparseOutput", _sparse_bincount),
]
