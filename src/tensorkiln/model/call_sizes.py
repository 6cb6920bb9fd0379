"""Divides rows among calls of a model, so that memory follows their bytes and not rows x the longest.

A call pads its lists to the longest, and a model may do the same with the tokens of its texts.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorkiln.data.columns.convert import ColumnSpec, Shape
from tensorkiln.data.columns.nesting import STRING, longest_lists, take_apart, value_dtype

Extents = Sequence[np.ndarray]
"""For each axis of an input that may be padded, each row's length."""

_MOST_ROWS = 10_000
_VALUES_PER_CALL = 1 << 21
_VALUES_PER_INPUT = 1 << 12  # each input of each call has a fixed cost in time
_VALUES_PER_ITEM = 64  # what a model makes of a token is far larger than the token
_BYTES_PER_TOKEN = 8
_UNSORTED_SLACK = 4


@dataclass(frozen=True)
class CallSizes:
    count: int
    fixed: int
    """The values of a row that no padding changes."""
    padded: Sequence[Extents]
    batch_size: int | None
    """Rows that the caller wants in a call. There are fewer only where most of it would be padding."""
    budget: int = _VALUES_PER_CALL

    @classmethod
    def of_columns(
        cls,
        rows: Mapping[str, pa.Array],
        specs: Mapping[str, ColumnSpec],
        lengths: Mapping[str, Shape],
        other_values: int,
        batch_size: int | None,
    ) -> "CallSizes":
        """Measures the rows of a batch. `lengths` are the row shapes to which the model pads anyway."""
        fixed, padded, count = other_values, [], 0
        for name, spec in specs.items():
            column = rows[spec.column]
            count = len(column)
            if spec.varies or spec.dtype == STRING:
                padded.append(_extents(column, lengths.get(name, spec.shape)))
            else:
                fixed += math.prod(size or 1 for size in spec.shape)
        return cls(count, fixed, padded, batch_size, max(_VALUES_PER_CALL, _VALUES_PER_INPUT * len(specs)))

    def calls(self) -> Iterator[slice | np.ndarray]:
        """The rows of each call: neighbours, or where their texts are very uneven, those of like sizes."""
        step = self.batch_size or self._rows_for(self._own.mean() if self.padded else self.fixed)
        for first in range(0, self.count, step):
            block = slice(first, min(first + step, self.count))
            if self.is_even(block):
                yield block
            else:
                yield from self.cut(first + np.argsort(self._own[block], kind="stable"))

    def cut(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """These rows in their order, as many at a time as fit once they are padded to each other."""
        while len(rows):
            ahead = rows[: self.batch_size or self._rows_for(self._own[rows[0]])]
            widths = self._values([[np.maximum.accumulate(a[ahead]) for a in axes] for axes in self.padded])
            values = np.arange(1, len(ahead) + 1) * widths
            fitting = np.flatnonzero(values <= self._allowed(self._own[ahead].cumsum()))
            taken = int(fitting[-1]) + 1 if len(fitting) else 1
            yield rows[:taken]
            rows = rows[taken:]

    def is_even(self, block: slice) -> bool:
        """Whether these rows can share a call as they are."""
        if not self.padded or block.stop - block.start == 1:
            return True
        widest = self._values([[axis[block].max() for axis in axes] for axes in self.padded])
        allowed = max(_UNSORTED_SLACK * self.budget, self._allowed(self._own[block].sum()))
        return bool((block.stop - block.start) * widest <= allowed)

    @functools.cached_property
    def _own(self) -> np.ndarray:
        """Counts the values that each row takes when it is not padded to others."""
        return np.broadcast_to(self._values(self.padded), self.count)

    def _values(self, padded: Sequence[Extents]) -> np.ndarray:
        # In floats, since a product of lengths may be beyond int64.
        items = sum(math.prod(axes, start=np.float64(1)) for axes in padded)
        return np.asarray(self.fixed + _VALUES_PER_ITEM * items)

    def _allowed(self, unpadded: np.ndarray) -> np.ndarray | int:
        return np.maximum(self.budget, 2 * unpadded) if self.batch_size else self.budget

    def _rows_for(self, values: float) -> int:
        return max(1, min(_MOST_ROWS, int(self.budget // max(values, 1))))


def places_in(calls: Sequence[slice | np.ndarray]) -> np.ndarray | None:
    """Returns each row's place among the results of these calls, or None if they are in order."""
    if all(isinstance(call, slice) for call in calls):
        return None
    return np.argsort(np.concatenate([np.r_[call] for call in calls]), kind="stable")


def tokens_in(text_bytes: np.ndarray) -> np.ndarray:
    """Estimates how many tokens texts of these sizes have."""
    return 1 + text_bytes // _BYTES_PER_TOKEN


def _extents(column: pa.Array, least: Shape) -> Extents:
    count = len(column)
    levels, leaves = take_apart(column, densify=False)
    axes = []
    if levels:
        found = longest_lists(column, np.arange(count), count).T
        sizes = [*least, *[None] * len(found)]
        axes = [np.maximum(lengths, size or 1) for lengths, size in zip(found, sizes, strict=False)]
    if value_dtype(leaves.type) == STRING:
        longest = pc.binary_length(leaves).fill_null(0).to_numpy()
        for level in reversed(levels):
            items, longest = longest, np.zeros(len(level.lengths), longest.dtype)
            np.maximum.at(longest, np.repeat(np.arange(len(longest)), level.lengths), items)
        axes.append(tokens_in(longest))
    return axes
