"""What adapting a layer needs to know of its inputs, gathered chunk by chunk and merged across workers."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_QUANTILE_POINTS = 1 << 15


class Moments:
    """Mean and variance in double precision, combined so that a large mean does not swallow the variance."""

    def __init__(self, kept_axes: Sequence[int]) -> None:
        self._kept = kept_axes
        self.count = 0
        self.mean: Any = 0.0
        self._squares: Any = 0.0

    @property
    def variance(self) -> Any:
        return self._squares / self.count

    def add(self, values: np.ndarray) -> None:
        kept = {axis % values.ndim for axis in self._kept}
        axes = tuple(axis for axis in range(values.ndim) if axis not in kept)
        count = math.prod(values.shape[axis] for axis in axes)
        if count:
            self._include(count, values.mean(axes, np.float64), values.var(axes, np.float64) * count)

    def merge(self, other: Self) -> None:
        if other.count:
            self._include(other.count, other.mean, other._squares)

    def _include(self, count: int, mean: Any, squares: Any) -> None:
        total, shift = self.count + count, mean - self.mean
        self._squares = self._squares + squares + shift**2 * self.count * count / total
        self.mean, self.count = self.mean + shift * count / total, total


class Quantiles:
    """Exact for few values. Beyond that, neighbours are pooled into points of equal weight."""

    def __init__(self) -> None:
        self._values, self._weights = np.zeros(0), np.zeros(0)

    def add(self, values: np.ndarray) -> None:
        self._include(values.reshape(-1), np.ones(values.size))

    def merge(self, other: Self) -> None:
        self._include(other._values, other._weights)

    def boundaries(self, bins: int) -> list[float]:
        return self._at(np.arange(1, bins) / bins).tolist()

    def _include(self, values: np.ndarray, weights: np.ndarray) -> None:
        self._values, self._weights = np.append(self._values, values), np.append(self._weights, weights)
        if len(self._values) > 8 * _QUANTILE_POINTS:
            points = self._at((np.arange(_QUANTILE_POINTS) + 0.5) / _QUANTILE_POINTS)
            self._values, self._weights = points, np.full(len(points), self._weights.sum() / len(points))

    def _at(self, fractions: np.ndarray) -> np.ndarray:
        order = np.argsort(self._values)
        running = np.cumsum(self._weights[order])
        return self._values[order][np.searchsorted(running, fractions * running[-1]).clip(max=len(order) - 1)]


class TokenCounts:
    def __init__(self, counts_rows: bool) -> None:
        self._counts_rows = counts_rows
        self._occurrences: Counter[Any] = Counter()
        self._rows_with: Counter[Any] = Counter()
        self._rows = 0

    def add(self, values: np.ndarray) -> None:
        self.add_tokens(values.reshape(-1), np.repeat(np.arange(len(values)), values[:1].size), len(values))

    def add_tokens(self, tokens: np.ndarray, owners: np.ndarray, rows: int) -> None:
        """`owners` is each token's row."""
        self._rows += rows
        if not len(tokens):
            return
        array = pa.array(tokens)
        self._occurrences.update(_counted(array))
        if self._counts_rows:
            distinct = pa.table({"token": array, "row": owners}).group_by(["token", "row"]).aggregate([])
            self._rows_with.update(_counted(distinct["token"]))

    def merge(self, other: Self) -> None:
        self._occurrences += other._occurrences
        self._rows_with += other._rows_with
        self._rows += other._rows

    def ranked(self, skipped: Sequence[Any]) -> list[Any]:
        """As Keras orders them: the most frequent first, and ties in descending order."""
        pairs = ((count, token) for token, count in self._occurrences.items() if token not in skipped)
        return [token for _, token in sorted(pairs, reverse=True)]

    def idf(self, tokens: Sequence[Any]) -> list[float]:
        return [math.log(1 + self._rows / (1 + self._rows_with[token])) for token in tokens]


def _counted(array: Any) -> dict[Any, int]:
    values, counts = pc.value_counts(array).flatten()
    return dict(zip(values.to_pylist(), counts.to_pylist(), strict=True))
