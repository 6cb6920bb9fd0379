"""Measures the lists in a batch's rows, and trims padded outputs back to those lengths."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from tensorkiln.data.columns.convert import ColumnSpec
from tensorkiln.data.columns.nesting import longest_lists, take_apart

Axis = tuple[str, int]
"""An input, and a level of its lists whose length is open."""
Followed = Sequence[Sequence[Axis]]
"""For each axis of an output's rows, the input axes whose length it takes. None do for most."""


class Lists:
    def __init__(self, rows: pa.RecordBatch, inputs: Mapping[str, ColumnSpec]) -> None:
        self.rows = rows
        self.longest: dict[Axis, np.ndarray] = {}
        """Each row's longest list."""
        self._inputs = inputs
        count = rows.num_rows
        for name, spec in inputs.items():
            if spec.varies:
                found = longest_lists(rows[spec.column], np.arange(count), count).T
                for level, size in enumerate(spec.shape):
                    if size is None:
                        self.longest[name, level] = (
                            found[level] if level < len(found) else np.zeros(count, int)
                        )

    def take(self, indices: np.ndarray) -> "Lists":
        part = object.__new__(Lists)
        part.rows, part._inputs = self.rows.take(indices), self._inputs
        part.longest = {axis: lengths[indices] for axis, lengths in self.longest.items()}
        return part

    def by_shape(self, rows: np.ndarray, least: Mapping[Axis, int]) -> list[np.ndarray]:
        """These rows, in groups that agree in the axes of `least`, once those are padded to that length.

        Within a group, rows of like shapes are neighbours, which keeps the padding of other axes small.
        """
        shapes = [np.maximum(self.longest[axis][rows], length) for axis, length in least.items()]
        order = np.lexsort([*(lengths[rows] for lengths in self.longest.values()), *shapes])
        if not shapes:
            return [rows[order]]
        return np.split(rows[order], np.flatnonzero(np.diff(np.stack(shapes)[:, order]).any(axis=0)) + 1)

    def in_step(self, groups: Sequence[Sequence[Axis]]) -> np.ndarray:
        """Tells for each row whether the lists of each group are known to be equally long."""
        agree = np.ones(self.rows.num_rows, bool)
        for group in groups:
            axes = [axis for axis in group if axis in self.longest]
            for first, other in itertools.pairwise(axes):
                agree &= self.longest[first] == self.longest[other]
                if first[1] or other[1]:
                    agree &= np.array_equal(self._lengths(first), self._lengths(other))
        return agree

    def trimmed(self, values: np.ndarray, followed: Followed) -> tuple[np.ndarray, list[np.ndarray]]:
        """An output without its padding: the flat values, and the lengths of the lists at each level."""
        owners, levels = np.arange(len(values)), []
        for level, axes in enumerate(followed):
            size = values.shape[1]
            if axes:
                lengths = np.minimum(np.max([self._kept(a, level, followed, owners) for a in axes], 0), size)
                values = values[np.arange(size) < lengths[:, None]]
            else:
                lengths = np.full(len(values), size)
                values = values.reshape(len(values) * size, *values.shape[2:])
            levels.append(lengths)
            if any(followed[level + 1 :]):
                owners = np.repeat(owners, lengths)
        return values, levels

    def _kept(self, axis: Axis, level: int, followed: Followed, owners: np.ndarray) -> np.ndarray:
        """Returns the lengths to keep: each list's own if the output nests like the input, else the row's longest."""
        name, depth = axis
        if 0 < level == depth and all((name, outer) in followed[outer] for outer in range(level)):
            lengths = self._lengths(axis)
            if len(lengths) == len(owners):
                return lengths
        return self.longest[axis][owners]

    def _lengths(self, axis: Axis) -> np.ndarray:
        levels, _ = take_apart(self.rows[self._inputs[axis[0]].column], densify=False)
        return levels[axis[1]].lengths if axis[1] < len(levels) else np.zeros(0, np.int64)
