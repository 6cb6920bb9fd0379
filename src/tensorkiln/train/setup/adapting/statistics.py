"""Gathers the statistics by which layers are adapted, chunk by chunk, and merges them across workers."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from tensorkiln.messages import sendable

_QUANTILE_POINTS = 1 << 15


@sendable
class Moments:
    """Mean and variance in double precision, combined so that a large mean does not swallow the variance."""

    def __init__(self, kept_axes: Sequence[int]) -> None:
        self._kept = kept_axes
        self.count: Any = 0
        self.mean: Any = 0.0
        self._squares: Any = 0.0
        self._is_padded: Any = False

    @property
    def variance(self) -> Any:
        """Returns the variance, or 1 where there is padding and the data never varies: 0 would blow the padding up."""
        variance = self._squares / np.maximum(self.count, 1)
        return np.where(self._is_padded & (variance <= (1e-12 * self.mean) ** 2), 1.0, variance)

    def add(self, values: np.ndarray, is_padding: np.ndarray | None = None) -> None:
        kept = {axis % values.ndim for axis in self._kept}
        axes = tuple(axis for axis in range(values.ndim) if axis not in kept)
        if is_padding is None:
            count = math.prod(values.shape[axis] for axis in axes)
            if count:
                self._include(count, values.mean(axes, np.float64), values.var(axes, np.float64) * count)
            return
        is_data = ~is_padding
        counts = is_data.sum(axes, keepdims=True)
        mean = values.sum(axes, np.float64, keepdims=True, where=is_data) / np.maximum(counts, 1)
        squares = np.square(values - mean).sum(axes, where=is_data)
        self._include(counts.squeeze(axes), mean.squeeze(axes), squares)
        self._is_padded = self._is_padded | is_padding.any(axes)

    def merge(self, other: Self) -> None:
        self._include(other.count, other.mean, other._squares)
        self._is_padded = self._is_padded | other._is_padded

    def _include(self, count: Any, mean: Any, squares: Any) -> None:
        share, shift = count / np.maximum(self.count + count, 1), mean - self.mean
        self._squares = self._squares + squares + shift**2 * self.count * share
        self.mean, self.count = self.mean + shift * share, self.count + count


@sendable
class Quantiles:
    """Estimates quantiles: exactly for few values, and beyond that by pooling neighbours into equal weights."""

    def __init__(self) -> None:
        self._values, self._weights = np.zeros(0), np.zeros(0)

    @property
    def is_empty(self) -> bool:
        return not len(self._values)

    def add(self, values: np.ndarray, is_padding: np.ndarray | None = None) -> None:
        data = values.reshape(-1) if is_padding is None else values[~is_padding]
        self._include(data, np.ones(data.size))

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
