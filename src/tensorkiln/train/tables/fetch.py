"""Fetches the rows for some lookups, and returns their gradients to the owners, as operations in a graph."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tensorkiln.collective.mesh import Mesh
from tensorkiln.errors import DataError
from tensorkiln.layers.sharding import PADDING, out_of_range
from tensorkiln.train.tables.routing import Route, Router
from tensorkiln.train.tables.updates import RowGradient


class RowUses(NamedTuple):
    """The gradient by the rows that one lookup returned."""

    lookup: int
    gradient: Any
    weight: Any
    """1, or 0 if they do not count."""


class Fetch:
    """Every worker must make the same ones, in the same order."""

    def __init__(self, mesh: Mesh, lookups: Sequence[tuple[Any, Any]], presence: Any = 1.0) -> None:
        """A lookup is a layer and its ids. `presence` is 0 in a worker whose ids are a stand-in's."""
        self._mesh, self.layers = mesh, [layer for layer, _ in lookups]
        by_kind: dict[Any, list[Any]] = {}
        for layer in dict.fromkeys(self.layers):
            by_kind.setdefault((layer.output_dim, layer.table.dtype, layer.trainable), []).append(layer)
        self._groups = list(by_kind.values())
        self._tables = [layer for group in self._groups for layer in group]
        self._router = Router(mesh, [[each.input_dim for each in group] for group in self._groups], PADDING)
        self._route = self._routed([ids for _, ids in lookups], presence)
        self._fetched = self._served()

    def result(self, lookup: int) -> tuple[Any, Any]:
        """Returns fetched rows, and the position among them for each of a lookup's ids."""
        return self._fetched[self._group_of(self.layers[lookup])], self._route.positions[lookup]

    def gradients(
        self, given: Sequence[RowUses], with_squares: set[Any], with_uses: set[Any]
    ) -> dict[Any, RowGradient]:
        """Sends gradients to the owners. Returns, for each layer, that by this worker's rows, from all workers.

        The layers `with_squares` also get each row's sum of squares, and those `with_uses` only the rows whose
        gradient counts. The others may get more rows, with zeros.
        """
        route, owners, payloads = self._route, [], []
        for number, group in enumerate(self._groups):
            if not (own := [each for each in given if self.layers[each.lookup] in group]):
                continue
            positions = [tf.reshape(route.positions[each.lookup], [-1]) for each in own]
            values = {
                "sums": tf.concat([tf.reshape(each.gradient, [-1, group[0].output_dim]) for each in own], 0)
            }
            if with_squares.intersection(group):
                values["squares"] = tf.square(values["sums"])
            if with_uses.intersection(group):
                pairs = zip(positions, own, strict=True)
                values["uses"] = tf.concat(
                    [tf.fill(tf.shape(places), each.weight) for places, each in pairs], 0
                )
            joined, count = tf.concat(positions, 0), tf.shape(self._fetched[number])[0]
            owners += [(number, name) for name in values]
            payloads += [tf.math.unsorted_segment_sum(each, joined, count) for each in values.values()]
        groups = [number for number, _ in owners]
        arrived = self._swapped(
            lambda asked, served, *arrays: self._router.swap(asked[groups], served[groups], arrays), payloads
        )
        found: dict[Any, dict[str, Any]] = {}
        for (number, name), received in zip(owners, arrived, strict=True):
            group = self._groups[number]
            counts = tf.stack([tf.size(self._rows_of(layer)) for layer in group])
            totals = tf.math.unsorted_segment_sum(received, route.sources[number], tf.reduce_sum(counts))
            for layer, part in zip(group, tf.split(totals, counts), strict=True):
                found.setdefault(layer, {})[name] = part
        return {
            layer: _gradient(self._rows_of(layer), parts, layer in with_squares, layer in with_uses)
            for layer, parts in found.items()
            if any(self.layers[each.lookup] is layer for each in given)
        }

    def _routed(self, ids: list[Any], presence: Any) -> Route:
        tables = [self._tables.index(layer) for layer in self.layers]

        def route(is_present: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
            checked = [
                self._checked(*pair, bool(is_present)) for pair in zip(self.layers, arrays, strict=True)
            ]
            asked, served, positions, rows, sources = self._router.route(tables, checked)
            return [asked, served, *positions, *rows, *sources]

        like = Route(
            tf.TensorSpec([None, None], tf.int64),
            tf.TensorSpec([None, None], tf.int64),
            [tf.TensorSpec(each.shape, tf.int32) for each in ids],
            [tf.TensorSpec([None], tf.int64)] * len(self._tables),
            [tf.TensorSpec([None], tf.int32)] * len(self._groups),
        )
        return tf.nest.pack_sequence_as(like, _called(route, [presence, *ids], tf.nest.flatten(like)))

    def _checked(self, layer: Any, ids: np.ndarray, is_present: bool) -> np.ndarray:
        if not ids.size or ids.view(np.uint64).max() < layer.input_dim:
            return ids
        is_wrong = ids.view(np.uint64) >= layer.input_dim
        if layer.combiner:
            is_wrong &= ids != PADDING
        if is_present and is_wrong.any():
            self._mesh.failure = DataError(
                f"{out_of_range(layer)} {ids[is_wrong].flat[0]}. Raise input_dim, or put Hashing or a lookup "
                "before the layer."
            )
            raise self._mesh.failure
        return np.where(is_wrong, PADDING, ids)

    def _served(self) -> list[Any]:
        own = [
            tf.gather(
                tf.concat([layer.table.sparse_read(self._rows_of(layer)) for layer in group], 0), sources
            )
            for group, sources in zip(self._groups, self._route.sources, strict=True)
        ]
        return self._swapped(
            lambda asked, served, *rows: self._router.swap(served, asked, rows, spare=1), own
        )

    def _swapped(self, swap: Any, tensors: list[Any]) -> list[Any]:
        specs = [tf.TensorSpec([None, *each.shape[1:]], each.dtype) for each in tensors]
        return _called(swap, [self._route.asked, self._route.served, *tensors], specs)

    def _rows_of(self, layer: Any) -> Any:
        return self._route.rows[self._tables.index(layer)]

    def _group_of(self, layer: Any) -> int:
        return next(number for number, group in enumerate(self._groups) if layer in group)


def _gradient(rows: Any, parts: Mapping[str, Any], has_squares: bool, only_used: bool) -> RowGradient:
    gradient = RowGradient(rows, parts["sums"], parts["squares"] if has_squares else None)
    if not only_used:
        return gradient
    used = tf.where(parts["uses"] > 0)[:, 0]
    return RowGradient(*(None if each is None else tf.gather(each, used) for each in gradient))


def _called(function: Any, inputs: list[Any], specs: list[Any]) -> list[Any]:
    results = tf.nest.flatten(tf.numpy_function(function, inputs, [spec.dtype for spec in specs]))
    for result, spec in zip(results, specs, strict=True):
        result.set_shape(spec.shape)
    return list(results)
