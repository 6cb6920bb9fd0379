"""Scores rows with lists of varying length, so that each gets what the model gives for that row alone.

A list is padded for another row's sake only where the analysis shows that the model ignores the padding.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import pyarrow as pa

from tensorkiln.data.columns.convert import ColumnSpec, to_numpy
from tensorkiln.errors import DataError
from tensorkiln.model.call_sizes import CallSizes
from tensorkiln.model.lists import Followed, Lists
from tensorkiln.model.saved_model.batching import Batching
from tensorkiln.model.saved_model.manifest import Output

Arrays = dict[str, np.ndarray]
Trimmed = dict[str, tuple[np.ndarray, list[np.ndarray]]]
Part = tuple[np.ndarray, Trimmed]
"""The numbers of some rows, and their outputs."""

_FLOORS = (2, 4, 8, 16, 32, 64, 128, 256)
_MOST_PADDING = 1 << 14


class ListScoring:
    def __init__(
        self,
        model: Callable[[Arrays], Arrays],
        inputs: Mapping[str, ColumnSpec],
        outputs: Mapping[str, Output],
        batching: Batching,
        rows: pa.RecordBatch,
        sizes: CallSizes,
    ) -> None:
        """`model` raises a DataError for inputs that it cannot take."""
        self._model, self._inputs, self._batching, self._sizes = model, inputs, batching, sizes
        self._lists = Lists(rows, inputs)
        self._followed: dict[str, Followed] = {}
        for name, output in outputs.items():
            found = batching.follows.get(name, ())
            self._followed[name] = found if len(found) == len(output.shape) else [()] * len(output.shape)

    def parts(self) -> Iterator[Part]:
        """Every row once, in no particular order."""
        batching, lists = self._batching, self._lists
        least = {
            (name, level): (batching.lengths[name][level] or 1) if name in batching.lengths else 1
            for name, level in lists.longest
        }
        read = {axis: size for axis, size in least.items() if axis[0] in batching.padded or batching.mixing}
        in_step = lists.in_step(batching.paired)
        groups = lists.by_shape(np.flatnonzero(in_step), read) + lists.by_shape(
            np.flatnonzero(~in_step), least
        )
        for group in groups:
            for rows in self._sizes.cut(group):
                yield from self._scored(rows)

    def _scored(self, rows: np.ndarray) -> Iterator[Part]:
        """Lists too short for the model, as for a convolution, get the least padding with which it works."""
        lists = self._lists.take(rows)
        try:
            results = self._model(self._padded(lists))
        except DataError:
            for floor in self._floors(lists):
                if wider := self._tried(lists, floor):
                    results = wider
                    break
            else:
                raise
        waiting = np.ones(len(rows), bool)
        broken = ~_finite_rows(results)
        for floor in self._floors(lists) if self._batching.padded and broken.any() else ():
            places = np.flatnonzero(broken & waiting)
            wider = self._tried(lists.take(places), floor) if len(places) else None
            if wider and (mended := _finite_rows(wider)).any():
                waiting[places[mended]] = False
                yield self._part(rows[places[mended]], _chosen(wider, mended))
        if waiting.all():
            yield rows, self._trimmed(lists, results)
        elif waiting.any():
            yield self._part(rows[waiting], _chosen(results, waiting))

    def _floors(self, lists: Lists) -> list[int]:
        shortest = min(int(lengths.max()) for lengths in lists.longest.values())
        depth = max(spec.shape.count(None) for spec in self._inputs.values())
        return [floor for floor in _FLOORS if floor > shortest and floor**depth <= _MOST_PADDING]

    def _tried(self, lists: Lists, floor: int) -> Arrays | None:
        try:
            return self._model(self._padded(lists, floor))
        except DataError:
            return None

    def _padded(self, lists: Lists, floor: int = 1) -> Arrays:
        widths = {axis: max(int(lengths.max()), floor) for axis, lengths in lists.longest.items()}
        arrays = {}
        for name, spec in self._inputs.items():
            shape = tuple(widths.get((name, level), size) for level, size in enumerate(spec.shape))
            # Left open where it can be, so that the converter refuses a column in the model's own terms.
            arrays[name] = to_numpy(
                lists.rows[spec.column], dataclasses.replace(spec, shape=shape) if floor > 1 else spec
            )
        return arrays

    def _part(self, rows: np.ndarray, results: Arrays) -> Part:
        return rows, self._trimmed(self._lists.take(rows), results)

    def _trimmed(self, lists: Lists, results: Arrays) -> Trimmed:
        return {name: lists.trimmed(results[name], followed) for name, followed in self._followed.items()}


def _chosen(results: Arrays, rows: np.ndarray) -> Arrays:
    return {name: values[rows] for name, values in results.items()}


def _finite_rows(results: Arrays) -> np.ndarray:
    finite = np.ones(len(next(iter(results.values()))), bool)
    for values in results.values():
        if values.dtype.kind == "f":
            finite &= np.isfinite(values).all(axis=tuple(range(1, values.ndim)))
    return finite
