"""Rules for row splits, for the lengths and masks that are computed from them, and for ragged tensors."""

from dataclasses import replace
from typing import Any

import numpy as np

from tensorkiln.model.analysis.axes import (
    ROWS,
    Axis,
    Length,
    Symbol,
    axis_of,
    entries_in,
    lengths_in,
    refilled,
)
from tensorkiln.model.analysis.call import Call, Rule
from tensorkiln.model.analysis.extents import Extent, as_axis
from tensorkiln.model.analysis.folding import slice_index
from tensorkiln.model.analysis.rules import counts
from tensorkiln.model.analysis.rules.elementwise import broadcast
from tensorkiln.model.analysis.rules.forms import (
    Indices,
    Part,
    Splits,
    indices,
    row_splits,
    splits,
    values_along,
)
from tensorkiln.model.analysis.values import Kind, Unproven, Value, from_content, with_axes

_LIMITS: dict[str, tuple[Part, Part]] = {"Minimum": ("after", "ends"), "Maximum": ("before", "starts")}


def _length(call: Call, axis: Axis) -> Value:
    return from_content(np.array(Extent.of(axis), object), str(call.node))


def _ends(call: Call) -> Value:
    (outer,) = call.operand(0).shape
    inner = counts.counted(call.scope, call.node.inputs[0])
    is_plain = not (call.node.attribute("exclusive").b or call.node.attribute("reverse").b)
    if inner is None or not is_plain or call.node.dtype() not in counts.WHOLE:
        raise Unproven
    call.regroup(*((each,) for each in outer if entries_in([(each,)])))
    return splits(call, outer, inner, "ends")


def _from_ends(call: Call) -> Value:
    form = call.formed(1, Splits)
    if len(call.inputs) != 3 or form.part != "ends" or call.constant(0).tolist() != [0]:
        raise Unproven
    return call.with_form(replace(form, part="all"))


def _copied(call: Call) -> Value:
    if call.node.op == "Cast" and call.node.dtype("DstT") not in counts.WHOLE:
        raise Unproven
    return call.with_form(call.formed(0, Splits))


def _count(call: Call) -> Value:
    return call.with_form(replace(row_splits(call, 0), part="count"))


def _sliced(call: Call) -> Value:
    form = call.formed(0, Splits)
    (part,) = slice_index(call.node, *([int(each) for each in call.constant(n)] for n in (1, 2, 3)))
    if form.part == "count" and part in (0, -1):
        return call.with_form(form)
    if form.part == "all" and part in (slice(None, -1, 1), slice(0, -1, 1), slice(1, None, 1)):
        return call.with_form(replace(form, part="starts" if part.stop else "ends"))
    if form.part == "all" and part in (0, -1):
        return _length(call, form.inner if part else (0,))
    raise Unproven


def _difference(call: Call) -> Value:
    form = call.formed(0, Splits)
    if form.part == "count" and call.constant(1).tolist() == 1 and call.node.shape() == ():
        return _length(call, form.outer)
    if form.part != "ends" or call.formed(1, Splits) != replace(form, part="starts"):
        raise Unproven
    return with_axes([form.outer])


def _shifted(call: Call) -> Value:
    form, step = call.formed(0, Splits), call.constant(1)
    if step.ndim or not ((form.part == "starts" and step >= 0) or (form.part == "ends" and step <= 0)):
        raise Unproven
    return call.with_form(replace(form, part="after" if form.part == "starts" else "before"))


def _limited(call: Call) -> Value:
    form = call.formed(0, Splits)
    part, limit = _LIMITS[call.node.op]
    if form.part != part or call.formed(1, Splits) != replace(form, part=limit):
        raise Unproven
    return call.with_form(replace(form, part="between"))


def _slices(call: Call) -> list[Value]:
    """Handles the positions of a slice of each list."""
    first, second = call.formed(0, Splits), call.formed(1, Splits)
    is_inside = {first.part, second.part} <= {"starts", "between", "ends"}
    if not is_inside or first.origin is not second.origin or call.constant(2).tolist() != 1:
        raise Unproven
    call.regroup(first.outer, first.inner)
    entries = call.new_entries().axis
    return [splits(call, first.outer, entries), indices(call, (entries,), first.inner)]


def _one_each(call: Call) -> Value:
    """Recognises range(rows + 1), which gives each row one entry."""
    rows = counts.beside(call.scope, counts.made_by(call.scope, call.node.inputs[1], "Add", "AddV2"), 1)
    content = call.scope.value(rows).content if rows else None
    if content is None or call.constant(0) != 0 or call.constant(2) != 1:
        raise Unproven
    call.handled(1)
    return splits(call, as_axis(content.item()), as_axis(content.item()))


def _times(call: Call) -> Value:
    form, (factor,) = row_splits(call, 0), call.extents(1)
    if factor != 1 and ROWS in as_axis(factor):
        raise Unproven
    return splits(call, form.outer, axis_of([*form.inner, *as_axis(factor)]))


def _widest(call: Call) -> Value:
    """Recognises maximum(0, max(lengths)), a width that the graph pads to."""
    scope = call.scope
    most = counts.beside(scope, call.node, 0)
    node = scope.source(most, "Max") if most else None
    if node is None or node.shape() != () or node.dtype() not in counts.WHOLE:
        raise Unproven
    lengths = scope.value(node.inputs[0])
    if lengths.kind is not Kind.ROWS:
        raise Unproven
    call.handled(0), call.handled(1)
    call.regroup(*lengths.shape)
    symbol = Symbol(is_local=True, leaks=call.leaks | dict(lengths.leaks))
    symbol = scope.symbols.setdefault(("widest", counts.uncast(scope, node.inputs[0])), symbol)
    return replace(_length(call, (Length(symbol),)), is_drawn=lengths.is_drawn)


def _sequence_mask(call: Call) -> Value:
    found = counts.sequence_mask(call.scope, call.node)
    if found is None or not counts.is_within(call.scope, *found):
        raise Unproven
    *others, last = call.combine(*broadcast([call.operand(0), call.operand(1)])).shape
    return with_axes([*others, *refilled([last], np.array(False))])


def _never_cut(call: Call) -> Value:
    """Recognises minimum(lengths, width), for lengths that were counted within that width."""
    (width,) = call.length(1)
    if not isinstance(width, Length) or not counts.is_within(call.scope, call.node.inputs[0], width):
        raise Unproven
    return with_axes(refilled(call.operand(0).shape))


def _clamped(call: Call) -> Value:
    """Recognises minimum(n, maximum(n, anything)) as n. That is how bincount fixes its width."""
    content = call.inputs[0].content
    if content is None or content.ndim or call.node.shape() != () or not call.node.dtype().is_integer:
        raise Unproven
    if counts.beside(call.scope, call.source(1, "Maximum"), content.item()) is None:
        raise Unproven
    call.handled(1)
    return call.handled(0)


def width_of(call: Call, outer: Axis, inner: Axis) -> Length:
    """Returns the most entries that an item of the outer axis has."""
    if outer == (ROWS,) and len(inner) == 2 and entries_in([inner]):
        return Length(entries_in([inner])[0].widest)
    call.regroup(inner)
    return Length(call.new_entries().widest)


def _levels(call: Call) -> list[tuple[Axis, Axis]]:
    """Returns the outer and the inner axis of each of a ragged tensor's partitions."""
    levels = []
    for n, kind in enumerate(call.node.attribute("row_partition_types").list.s, 3):
        if kind == b"ROW_SPLITS":
            form = row_splits(call, n)
            levels.append((form.outer, form.inner))
        elif kind == b"VALUE_ROWIDS":
            (inner,) = call.inputs[n].shape
            levels.append((call.formed(n, Indices).target, inner))
        elif call.extents(n) != [Extent.of(call.formed(n + 1, Indices).target)]:
            raise Unproven
    return levels


def _to_tensor(call: Call) -> Value:
    levels, fill = _levels(call), call.inputs[2].uniform
    item = values_along(call, 1, levels[-1][1])
    sizes: list[Any] = call.extents(0) if call.inputs[0].rank else [-1] * (1 + len(levels) + len(item))
    axes = [levels[0][0]]
    if sizes[0] not in (-1, Extent.of(axes[0])):
        raise Unproven
    for n, ((outer, inner), size) in enumerate(zip(levels, sizes[1:], strict=False)):
        call.match(outer, levels[n - 1][1] if n else outer)
        call.regroup(inner)
        call.consume(as_axis(size))
        axes += refilled([(width_of(call, outer, inner),) if size == -1 else as_axis(size)], fill)
    if any(size not in (-1, Extent.of(axis)) for size, axis in zip(sizes[len(axes) :], item, strict=True)):
        raise Unproven
    return with_axes([*axes, *item])


def _by_list(call: Call) -> Axis:
    """Claims a ragged tensor's values and splits for an operation on each list. Returns the lists' axis."""
    form = row_splits(call, 1)
    if values_along(call, 0, form.inner):
        raise Unproven
    call.regroup(form.inner)
    return form.outer


def _ngrams(call: Call) -> list[Value]:
    outer = _by_list(call)
    call.regroup(outer)
    entries = call.new_entries()
    is_even = not entries_in([call.formed(1, Splits).inner])
    inner = (*outer, Length(Symbol(leaks=entries.leaks))) if is_even else entries.axis
    return [with_axes([inner]), splits(call, outer, inner)]


def _encoded(call: Call) -> Value:
    return with_axes([_by_list(call)])


def _decoded(call: Call) -> list[Value]:
    (outer,) = call.operand(0).shape
    call.regroup(outer, ignores=lambda fill: fill is not None and fill == b"")
    inner = call.new_entries().axis
    return [splits(call, outer, inner), *[with_axes([inner])] * (call.node.output_starts[""] - 1)]


def _to_sparse(call: Call) -> list[Value]:
    form = row_splits(call, 0)
    if len(call.inputs) != 2 or values_along(call, 1, form.inner) or any(lengths_in([form.outer[1:]])):
        raise Unproven
    return sparse_tensor(call, form.inner, form.outer, (width_of(call, form.outer, form.inner),))


def sparse_tensor(call: Call, entries: Axis, *axes: Axis) -> list[Value]:
    """Makes the Values of a sparse tensor's indices, values and shape."""
    shape = from_content(np.array([Extent.of(axis) for axis in axes], object), str(call.node))
    return [indices(call, (entries, axis_of([len(axes)])), *axes), with_axes(refilled([entries])), shape]


PATTERNS: list[tuple[str, Rule]] = [
    ("Cumsum", _ends),
    ("ConcatV2", _from_ends),
    ("Identity Cast", _copied),
    ("Shape Size", _count),
    ("StridedSlice", _sliced),
    ("Sub", _difference),
    ("Add AddV2", _shifted),
    ("Minimum Maximum", _limited),
    ("RaggedRange", _slices),
    ("Range", _one_each),
    ("Mul", _times),
    ("Maximum", _widest),
    ("Less", _sequence_mask),
    ("Minimum", _never_cut),
    ("Minimum", _clamped),
    ("RaggedTensorToTensor", _to_tensor),
    ("RaggedTensorToSparse", _to_sparse),
    ("StringNGrams", _ngrams),
    ("UnicodeEncode", _encoded),
    ("UnicodeDecode UnicodeDecodeWithOffsets", _decoded),
]
