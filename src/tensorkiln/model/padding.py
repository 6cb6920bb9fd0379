"""Scores rows with lists of varying length, so that each gets what the model gives for that row alone.

Rows of one shape need no padding, so they share a call. Where that would take many small calls, rows of
different shapes share one too, if a sample shows that the model ignores padding.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import pyarrow as pa

from tensorkiln.data.convert import ColumnSpec, to_numpy
from tensorkiln.errors import DataError
from tensorkiln.model.lists import Axis, Followed, Lists
from tensorkiln.model.manifest import Output

Arrays = dict[str, np.ndarray]
Trimmed = dict[str, tuple[np.ndarray, list[np.ndarray]]]
Part = tuple[np.ndarray, Trimmed]
"""The numbers of some rows, and their outputs."""

_FEW_SHAPES = 64
_SAMPLE = 16
_FLOORS = (2, 4, 8, 16, 32, 64, 128, 256)
_MOST_PADDING = 1 << 14
_PROBE, _GROWN_PROBE = 16, 24
_MOST_PROBES = 100
_ROUNDING = 2e-5


class ListScoring:
    def __init__(
        self,
        model: Callable[[Arrays], Arrays],
        inputs: Mapping[str, ColumnSpec],
        outputs: Mapping[str, Output],
        rows: pa.RecordBatch,
        step: int,
    ) -> None:
        """`model` raises a DataError for inputs that it cannot take. `step` is the most rows in one call."""
        self._model, self._inputs, self._outputs, self._step = model, inputs, outputs, step
        self._lists = Lists(rows, inputs)

    def parts(self) -> Iterator[Part]:
        """Every row once, in no particular order."""
        groups = self._lists.by_shape()
        if len(groups) > _FEW_SHAPES and self._step > 1 and self._ignores_padding(groups):
            groups = [np.concatenate(groups)]
        for group in groups:
            for first in range(0, len(group), self._step):
                yield from self._scored(group[first : first + self._step])

    def _scored(self, rows: np.ndarray) -> Iterator[Part]:
        """Lists too short for the model, as for a convolution, get the least padding with which it works."""
        lists = self._lists.take(rows)
        try:
            results = self._model(self._padded(lists))
        except DataError:
            if (floor := self._working_floor(rows[:1])) is None:
                raise
            yield rows, self._trimmed(lists, self._model(self._padded(lists, floor)))
            return
        broken = ~_finite_rows(results)
        if broken.any() and (floor := self._working_floor(rows[broken][:1])):
            again = self._lists.take(rows[broken])
            yield rows[broken], self._trimmed(again, self._model(self._padded(again, floor)))
            rows, lists = rows[~broken], self._lists.take(rows[~broken])
            results = {name: values[~broken] for name, values in results.items()}
        if len(rows):
            yield rows, self._trimmed(lists, results)

    def _working_floor(self, row: np.ndarray) -> int | None:
        lists = self._lists.take(row)
        shortest = max(1, min(int(lengths[0]) for lengths in lists.longest.values()))
        depth = max(spec.shape.count(None) for spec in self._inputs.values())
        for floor in (each for each in _FLOORS if each**depth <= _MOST_PADDING):
            results = self._tried(self._padded(lists, floor)) if floor > shortest else None
            if results and _finite_rows(results).all():
                return floor
        return None

    def _ignores_padding(self, groups: list[np.ndarray]) -> bool:
        """Tried on rows of many shapes, with the shortest and the longest of each list among them."""
        sample = {int(groups[number][0]) for number in np.linspace(0, len(groups) - 1, _SAMPLE, dtype=int)}
        for lengths in self._lists.longest.values():
            shortest_filled = np.where(lengths, lengths, lengths.max()).argmin()
            sample |= {int(lengths.argmin()), int(shortest_filled), int(lengths.argmax())}
        pairs = []
        for row in sorted(sample):
            lists = self._lists.take(np.array([row]))
            padded = self._tried(self._padded(lists, room=self._lists))
            alone = padded and self._tried(self._padded(lists))
            if not (padded and alone):
                return False
            pairs.append((self._trimmed(lists, alone), self._trimmed(lists, padded)))
        return all(_same(pairs, name) for name in self._outputs)

    def _padded(self, lists: Lists, floor: int = 1, room: Lists | None = None) -> Arrays:
        widths = {axis: max(int(lengths.max()), floor) for axis, lengths in (room or lists).longest.items()}
        arrays = {}
        for name, spec in self._inputs.items():
            shape = tuple(widths.get((name, level), size) for level, size in enumerate(spec.shape))
            # Left open where it can be, so that the converter refuses a column in the model's own terms.
            is_wider = floor > 1 or room is not None
            arrays[name] = to_numpy(
                lists.rows[spec.column], dataclasses.replace(spec, shape=shape) if is_wider else spec
            )
        return arrays

    def _trimmed(self, lists: Lists, results: Arrays) -> Trimmed:
        return {name: lists.trimmed(results[name], self._followed[name]) for name in self._outputs}

    def _tried(self, arrays: Arrays) -> Arrays | None:
        try:
            return self._model(arrays)
        except DataError:
            return None

    @functools.cached_property
    def _followed(self) -> Mapping[str, Followed]:
        """Equal lengths may be chance. An output is per item if it grows when that list, and no other, grows."""
        followed: dict[str, list[list[Axis]]] = {
            name: [[] for _ in output.shape] for name, output in self._outputs.items()
        }
        if not any(None in output.shape for output in self._outputs.values()):
            return followed
        fullest = np.min(list(self._lists.longest.values()), axis=0).argmax(keepdims=True)
        row = self._padded(self._lists.take(fullest))
        before = self._tried(self._resized(row, []))
        if before is None:
            return followed
        for axes, after in self._grown(row):
            for name, levels in followed.items():
                sizes = zip(before[name].shape[1:], after[name].shape[1:], levels, strict=True)
                for old, new, level in sizes:
                    level += axes if (old, new) == (_PROBE, _GROWN_PROBE) else []
        return followed

    def _grown(self, row: Arrays) -> Iterator[tuple[list[Axis], Arrays]]:
        """The smallest sets of axes that the model lets grow, with its results: some lists must stay in step."""
        waiting, probes = self._lists.alike(), 0
        for count in range(1, len(waiting) + 1):
            for chosen in itertools.combinations(list(waiting), count):
                if all(group in waiting for group in chosen):
                    probes += count > 1
                    if probes > _MOST_PROBES:
                        return
                    axes = [axis for group in chosen for axis in group]
                    if results := self._tried(self._resized(row, axes)):
                        waiting = [group for group in waiting if group not in chosen]
                        yield axes, results

    def _resized(self, row: Arrays, grown: list[Axis]) -> Arrays:
        """Repeats or drops items, since a model may leave padding out of its result."""
        arrays = dict(row)
        for name, level in self._lists.longest:
            size = _GROWN_PROBE if (name, level) in grown else _PROBE
            arrays[name] = arrays[name].take(np.arange(size), level + 1, mode="wrap")
        return arrays


def _finite_rows(results: Arrays) -> np.ndarray:
    finite = np.ones(len(next(iter(results.values()))), bool)
    for values in results.values():
        if values.dtype.kind == "f":
            finite &= np.isfinite(values).all(axis=tuple(range(1, values.ndim)))
    return finite


def _same(pairs: list[tuple[Trimmed, Trimmed]], output: str) -> bool:
    if not all(all(map(np.array_equal, one[output][1], other[output][1])) for one, other in pairs):
        return False
    first, second = (np.concatenate([pair[side][output][0] for pair in pairs]) for side in (0, 1))
    if first.dtype.kind != "f":
        return np.array_equal(first, second)
    # Other shapes sum in another order, and that error follows the typical size, not each value's own.
    sizes = np.abs(first[np.isfinite(first) & (first != 0)])
    typical = float(np.median(sizes)) if len(sizes) else 0
    return np.allclose(first, second, rtol=_ROUNDING, atol=_ROUNDING * typical, equal_nan=True)
