"""Fetches the rows for some lookups, and returns their gradients to the owners, as operations in a graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tensorkiln.collective.mesh import Mesh
from tensorkiln.errors import DataError
from tensorkiln.layers.sharding import PADDING, out_of_range
from tensorkiln.train.tables.routing import Router, RowRoute
from tensorkiln.train.tables.updates import RowGradient, RowSums

_ROUTE_TYPES = RowRoute(tf.int64, tf.int64, tf.int32, tf.int64, tf.int64, tf.int32)


class RowUses(NamedTuple):
    """The gradient by the rows that one lookup returned."""

    lookup: int
    gradient: Any
    weight: Any
    """1, or 0 if they do not count."""


class _Group:
    """The lookups in tables whose rows are alike. Each call into Python costs, so they cross as one array."""

    def __init__(self, lookups: dict[int, tuple[Any, Any]]) -> None:
        self.lookups, self.layers = lookups, list(dict.fromkeys(layer for layer, _ in lookups.values()))
        self.ids = tf.concat([tf.reshape(ids, [-1]) for _, ids in lookups.values()], 0)
        self.sizes = tf.stack([tf.size(ids) for _, ids in lookups.values()])
        self.tables = np.array([self.layers.index(layer) for layer, _ in lookups.values()])
        self.limits = np.array([layer.input_dim for layer in self.layers], np.uint64)

    def follow(self, route: RowRoute) -> None:
        self.route = route
        self.positions = dict(zip(self.lookups, tf.split(route.positions, self.sizes), strict=True))
        self.rows = tf.split(route.rows, route.counts, num=len(self.layers))

    def served_rows(self) -> Any:
        distinct = [layer.table.sparse_read(rows) for layer, rows in zip(self.layers, self.rows, strict=True)]
        return tf.gather(tf.concat(distinct, 0), self.route.sources)

    def payloads(self, given: dict[int, RowUses], with_squares: bool, with_uses: bool) -> dict[str, Any]:
        """Adds up this worker's gradients for each row that it has asked for."""
        width, dtype = self.layers[0].output_dim, self.layers[0].table.dtype
        uses = [
            given.get(n) or RowUses(n, tf.zeros([tf.size(places), width], dtype), 0.0)
            for n, places in self.positions.items()
        ]
        adding = RowSums(self.route.positions, tf.cast(tf.reduce_sum(self.route.asked), tf.int32))
        rows = tf.concat([tf.reshape(each.gradient, [-1, width]) for each in uses], 0)
        totals = adding.with_squares(rows) if with_squares else [adding.of(rows)]
        payloads = dict(zip(("sums", "squares"), totals, strict=False))
        if with_uses:
            payloads["uses"] = adding.of(tf.repeat(tf.stack([each.weight for each in uses]), self.sizes))
        return payloads

    def gradients(
        self, arrived: dict[str, Any], with_squares: set[Any], with_uses: set[Any]
    ) -> list[RowGradient]:
        """Adds up all workers' gradients for each row that this one has served."""
        adding, found = RowSums(self.route.sources, tf.size(self.route.rows)), []
        totals = {
            name: tf.split(adding.of(each), self.route.counts, num=len(self.layers))
            for name, each in arrived.items()
        }
        for number, layer in enumerate(self.layers):
            squares = totals["squares"][number] if layer in with_squares else None
            gradient = RowGradient(self.rows[number], totals["sums"][number], squares)
            if layer in with_uses:
                used = tf.where(totals["uses"][number] > 0)[:, 0]
                gradient = RowGradient(
                    *(None if each is None else tf.gather(each, used) for each in gradient)
                )
            found.append(gradient)
        return found


class Fetch:
    """Every worker must make the same ones, in the same order."""

    def __init__(self, mesh: Mesh, lookups: Sequence[tuple[Any, Any]], presence: Any = 1.0) -> None:
        """A lookup is a layer and its ids. `presence` is 0 in a worker whose ids are a stand-in's."""
        self._mesh, self._lookups = mesh, lookups
        by_kind: dict[Any, dict[int, Any]] = {}
        for number, (layer, ids) in enumerate(lookups):
            by_kind.setdefault((layer.output_dim, layer.table.dtype, layer.trainable), {})[number] = (
                layer,
                ids,
            )
        self._groups = list(map(_Group, by_kind.values()))
        self._router = Router(mesh, [group.limits.tolist() for group in self._groups], PADDING)
        given = [tensor for group in self._groups for tensor in (group.ids, group.sizes)]
        specs = [tf.TensorSpec([None], dtype) for dtype in _ROUTE_TYPES] * len(self._groups)
        routes = iter(_called(self._route, [presence, *given], specs))
        for group in self._groups:
            group.follow(RowRoute(*(next(routes) for _ in RowRoute._fields)))
        served = [(group.route.served, group.route.asked, group.served_rows()) for group in self._groups]
        self._fetched = self._swapped(served, spare=1)

    def result(self, lookup: int) -> tuple[Any, Any]:
        """Returns fetched rows, and the position among them for each of a lookup's ids."""
        number = next(n for n, group in enumerate(self._groups) if lookup in group.lookups)
        positions = self._groups[number].positions[lookup]
        return self._fetched[number], tf.reshape(positions, tf.shape(self._lookups[lookup][1]))

    def gradients(
        self, given: Sequence[RowUses], with_squares: set[Any], with_uses: set[Any]
    ) -> dict[Any, RowGradient]:
        """Sends gradients to the owners. Returns, for each layer, that by this worker's rows, from all workers.

        The layers `with_squares` also get each row's sum of squares, and those `with_uses` only the rows whose
        gradient counts. The others may get more rows, with zeros.
        """
        by_lookup, found = {each.lookup: each for each in given}, dict[Any, RowGradient]()
        payloads = {
            group: group.payloads(
                by_lookup, *(not each.isdisjoint(group.layers) for each in (with_squares, with_uses))
            )
            for group in self._groups
            if by_lookup.keys() & group.lookups.keys()
        }
        sent = [(g.route.asked, g.route.served, each) for g, own in payloads.items() for each in own.values()]
        arrived = iter(self._swapped(sent))
        for group, own in payloads.items():
            gradients = group.gradients({name: next(arrived) for name in own}, with_squares, with_uses)
            found |= dict(zip(group.layers, gradients, strict=True))
        return {self._lookups[n][0]: found[self._lookups[n][0]] for n in by_lookup}

    def _route(self, is_present: np.ndarray, *given: np.ndarray) -> list[np.ndarray]:
        tables = [group.tables.repeat(sizes) for group, sizes in zip(self._groups, given[1::2], strict=True)]
        ids = [
            self._checked(*each, bool(is_present))
            for each in zip(self._groups, given[::2], tables, strict=True)
        ]
        return [array for route in self._router.route(ids, tables) for array in route]

    def _checked(self, group: _Group, ids: np.ndarray, tables: np.ndarray, is_present: bool) -> np.ndarray:
        is_outside = ids.view(np.uint64) >= group.limits[tables]
        if not is_outside.any():
            return ids
        pools = np.array([layer.combiner is not None for layer in group.layers])
        for wrong in np.flatnonzero(is_outside & ~(pools[tables] & (ids == PADDING)) & is_present)[:1]:
            self._mesh.failure = DataError(
                f"{out_of_range(group.layers[tables[wrong]])} {ids[wrong]}. Raise input_dim, or put Hashing or a "
                "lookup before the layer."
            )
            raise self._mesh.failure
        return np.where(is_outside, PADDING, ids)

    def _swapped(self, moves: list[tuple[Any, Any, Any]], spare: int = 0) -> list[Any]:
        """A move is the numbers of rows to send and to receive, and the rows."""

        def swap(*given: np.ndarray) -> list[np.ndarray]:
            return self._router.swap(given[::3], given[1::3], given[2::3], spare)

        specs = [tf.TensorSpec([None, *rows.shape[1:]], rows.dtype) for _, _, rows in moves]
        return _called(swap, [each for move in moves for each in move], specs)


def _called(function: Any, inputs: list[Any], specs: list[Any]) -> list[Any]:
    results = tf.nest.flatten(tf.numpy_function(function, inputs, [spec.dtype for spec in specs]))
    for result, spec in zip(results, specs, strict=True):
        result.set_shape(spec.shape)
    return list(results)
