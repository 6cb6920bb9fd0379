"""Moves ids to the workers that own their rows, rows back, and gradients out again. It needs no TensorFlow.

Tables whose rows are alike form a group, and travel as one array. Whatever the number of tables, each of the three
moves is one exchange. An id crosses once, however often a worker uses it.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.collective.mesh import Mesh


class RowRoute(NamedTuple):
    """Where the rows of one group's lookups come from, and where those of this worker go."""

    asked: np.ndarray
    """For each worker, the number of rows that this one has asked it for."""
    served: np.ndarray
    """The same, of the rows that it has asked this one for."""
    positions: np.ndarray
    """Each id's place among the asked rows. Padding has the place after the last."""
    rows: np.ndarray
    """The places in this worker of the distinct rows that it serves, table after table."""
    counts: np.ndarray
    """How many of those each table has."""
    sources: np.ndarray
    """Each served row's place among those."""


class Router:
    def __init__(self, mesh: Mesh, groups: Sequence[Sequence[int]], padding: int) -> None:
        """`groups` has each table's number of rows."""
        self._mesh, self._padding = mesh, padding
        self._starts: list[np.ndarray] = []
        """For each group, where its tables begin and it ends, if a worker's rows of all are numbered through."""
        self._span = 0
        for group in groups:
            self._starts.append(np.cumsum([self._span, *(-(-rows // mesh.size) for rows in group)]))
            self._span = int(self._starts[-1][-1])
        self._bases = np.arange(mesh.size + 1) * self._span
        self._edges = np.array([*(starts[0] for starts in self._starts), self._span])

    def route(self, ids: Sequence[np.ndarray], tables: Sequence[np.ndarray]) -> list[RowRoute]:
        """Tells the owners which rows are wanted. Takes each group's ids, in range, and each id's table within it."""
        workers, positions, wanted = self._mesh.size, [], []
        for flat, numbers, starts in zip(ids, tables, self._starts, strict=True):
            places = flat // workers
            keys = (flat - places * workers) * self._span + places + starts[numbers]
            keys[flat == self._padding] = self._bases[-1]
            distinct, inverse = _distinct(keys)
            bounds = distinct.searchsorted(self._bases).tolist()
            positions.append(inverse)
            wanted.append([distinct[bounds[n] : bounds[n + 1]] - self._bases[n] for n in range(workers)])
        arrived = self._mesh.all_to_all([np.concatenate(parts) for parts in zip(*wanted, strict=True)])
        cuts, routes = [keys.searchsorted(self._edges).tolist() for keys in arrived], []
        for group, starts in enumerate(self._starts):
            parts = [keys[own[group] : own[group + 1]] for keys, own in zip(arrived, cuts, strict=True)]
            distinct, sources = _distinct(np.concatenate(parts), "stable")  # it merges sorted runs
            bounds = distinct.searchsorted(starts)
            counts = bounds[1:] - bounds[:-1]
            asked, served = (np.array(list(map(len, each)), np.int64) for each in (wanted[group], parts))
            rows = distinct - starts[:-1].repeat(counts)
            routes.append(RowRoute(asked, served, positions[group], rows, counts, sources))
        return routes

    def swap(
        self,
        sent: Sequence[np.ndarray],
        received: Sequence[np.ndarray],
        arrays: Sequence[np.ndarray],
        spare: int = 0,
    ) -> list[np.ndarray]:
        """Sends each worker as many rows of each array as `sent` says. Those that arrive get `spare` of zeros."""
        results, parts, into = [], [], []
        for array, out, back in zip(arrays, sent, received, strict=True):
            counts = back.tolist()
            results.append(_aligned((sum(counts) + spare, *array.shape[1:]), array.dtype))
            results[-1][sum(counts) :] = 0
            parts.append(_cut(array, out.tolist()))
            into.append(_cut(results[-1], counts))
        self._mesh.all_to_all_into(list(zip(*parts, strict=True)), list(zip(*into, strict=True)))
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
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    return raw[-raw.__array_interface__["data"][0] % 64 :][:size].view(dtype).reshape(shape)
