"""Moves ids to the workers that own their rows, rows back, and gradients out again. It needs no TensorFlow.

Tables whose rows are alike form a group, and travel as one array. Whatever the number of tables, each of the three
moves is one exchange. An id crosses once, however often a worker uses it.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.collective.mesh import Mesh


class Route(NamedTuple):
    """Where the rows of one round of lookups come from, and where those of this worker go."""

    asked: np.ndarray
    """For each group and worker, the number of rows that this worker has asked it for."""
    served: np.ndarray
    """The same, of the rows that it has asked this worker for."""
    positions: list[np.ndarray]
    """For each lookup, each id's place among its group's asked rows. Padding has the place after the last."""
    rows: list[np.ndarray]
    """For each table, the places in this worker of the distinct rows that it serves."""
    sources: list[np.ndarray]
    """For each group, each served row's place among the distinct ones, table after table."""


class Router:
    def __init__(self, mesh: Mesh, groups: Sequence[Sequence[int]], padding: int) -> None:
        """`groups` has each table's number of rows. Tables are numbered through all groups."""
        self._mesh, self._padding = mesh, padding
        sizes = [-(-rows // mesh.size) for group in groups for rows in group]
        self._starts = np.cumsum([0, *sizes])
        """Where each table begins, if one worker's rows of all are numbered through."""
        self._firsts = np.cumsum([0, *map(len, groups)])
        self._group_of = np.repeat(np.arange(len(groups)), list(map(len, groups)))

    def route(self, tables: Sequence[int], ids: Sequence[np.ndarray]) -> Route:
        """Tells the owners which rows are wanted. Each lookup has a table's number, and ids that are in range."""
        workers, span = self._mesh.size, int(self._starts[-1])
        positions: list[np.ndarray] = [np.empty(0)] * len(ids)
        wanted = []
        for group in range(len(self._firsts) - 1):
            lookups = [n for n, table in enumerate(tables) if self._group_of[table] == group]
            sizes = [ids[n].size for n in lookups]
            flat = np.concatenate([ids[n].reshape(-1) for n in lookups])
            places = flat // workers
            keys = (flat - places * workers) * span + places
            keys += np.repeat(self._starts[[tables[n] for n in lookups]], sizes)
            keys[flat == self._padding] = workers * span
            distinct, inverse = _distinct(keys)
            for n, own in zip(lookups, _cut(inverse, sizes), strict=True):
                positions[n] = own.reshape(ids[n].shape)
            bounds = np.searchsorted(distinct, np.arange(workers + 1) * span)
            wanted.append(
                [distinct[bounds[rank] : bounds[rank + 1]] - rank * span for rank in range(workers)]
            )
        arrived = self._mesh.all_to_all([np.concatenate(parts) for parts in zip(*wanted, strict=True)])
        cuts = np.array([np.searchsorted(keys, self._starts[self._firsts]) for keys in arrived])
        rows, sources = [], []
        for group, (first, stop) in enumerate(itertools.pairwise(self._firsts)):
            parts = [keys[own[group] : own[group + 1]] for keys, own in zip(arrived, cuts, strict=True)]
            distinct, inverse = _distinct(np.concatenate(parts), "stable")  # it merges sorted runs
            counts = np.diff(np.searchsorted(distinct, self._starts[first : stop + 1]))
            rows += _cut(distinct - np.repeat(self._starts[first:stop], counts), counts.tolist())
            sources.append(inverse)
        asked = np.array([list(map(len, parts)) for parts in wanted], np.int64)
        return Route(asked, np.ascontiguousarray(np.diff(cuts).T), positions, rows, sources)

    def swap(
        self, sent: np.ndarray, received: np.ndarray, arrays: Sequence[np.ndarray], spare: int = 0
    ) -> list[np.ndarray]:
        """Sends each worker as many rows of each array as `sent` says. Those that arrive get `spare` of zeros."""
        results = []
        for array, counts in zip(arrays, received, strict=True):
            results.append(_aligned((int(counts.sum()) + spare, *array.shape[1:]), array.dtype))
            results[-1][len(results[-1]) - spare :] = 0
        parts, into = (
            list(zip(*map(_cut, each, counts.tolist()), strict=True))
            for each, counts in ((arrays, sent), (results, received))
        )
        self._mesh.all_to_all_into(parts, into)
        return results


def _distinct(keys: np.ndarray, kind: Any = "quicksort") -> tuple[np.ndarray, np.ndarray]:
    """As np.unique with return_inverse, with a choice of the sort."""
    order = keys.argsort(kind=kind)
    ordered, is_new = keys[order], np.ones(len(keys), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=is_new[1:])
    inverse = np.empty(len(keys), np.int32)
    inverse[order] = is_new.cumsum(dtype=np.int32) - 1
    return ordered[is_new], inverse


def _cut(array: np.ndarray, counts: Sequence[int]) -> list[np.ndarray]:
    return [array[first:stop] for first, stop in itertools.pairwise(itertools.accumulate(counts, initial=0))]


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Makes an array that TensorFlow takes without copying it."""
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
