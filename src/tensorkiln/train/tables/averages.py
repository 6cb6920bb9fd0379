"""Moving averages of sharded tables. A row's average catches up only when the row is about to change.

After k steps in which a row stayed as it was, its average is `row + decay**k * (average - row)`.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tensorkiln.layers.sharded_embedding import layer_of
from tensorkiln.model.keras_hooks import hooked
from tensorkiln.model.local_rows import LocalRows


class RowAverages:
    def __init__(self) -> None:
        self._decay: float | None = None
        self._are_in_use = False
        self._state: dict[Any, tuple[Any, Any]] = {}
        """For each layer the averages, and the step up to which each has caught up."""
        self.clocks: list[Any] = []
        """The steps so far, if there is anything to average."""

    def start(self, layers: Sequence[Any], decay: float | None) -> None:
        """Starts from the rows as they are now. Before the first step it may be called again."""
        self._decay, earlier, self._state = decay, self._state, {}
        self.clocks = [tf.Variable(0, False, dtype=tf.int64)] if layers else []
        for layer in layers:
            rows, width = layer.table.shape
            with tf.device(layer.table.device):
                self._state[layer] = earlier.get(layer) or (
                    tf.Variable(tf.zeros([rows, width], layer.table.dtype), False),
                    tf.Variable(tf.zeros([rows, 1], tf.int64), False),
                )
            LocalRows.of(layer, self._state[layer][0]).assign(LocalRows.of(layer))

    @property
    def variables(self) -> list[Any]:
        return [variable for pair in self._state.values() for variable in pair]

    def by_name(self) -> dict[str, LocalRows]:
        """Returns the state, by its names in a checkpoint."""
        return {
            f"table_averages/{number}/{name}": LocalRows.of(layer, variable)
            for number, (layer, pair) in enumerate(self._state.items())
            for name, variable in zip(("rows", "steps"), pair, strict=True)
        }

    def tick(self) -> None:
        for clock in self.clocks:
            clock.assign_add(1)

    def catch_up(self, layer: Any, rows: Any) -> None:
        if layer in self._state:
            average, steps = self._state[layer]
            average.scatter_update(tf.IndexedSlices(self._now(layer, rows), rows))
            steps.scatter_update(tf.IndexedSlices(tf.fill([tf.size(rows), 1], self.clocks[0]), rows))

    def adopt(self) -> None:
        """Puts the averages into the tables. It stores no catching up, which would round differently."""
        self._are_in_use = True
        for layer in self._state:
            for rows in _blocks_of(layer):
                layer.table.scatter_update(tf.IndexedSlices(self._now(layer, rows), rows))

    def put_aside(self) -> None:
        """Notes that the tables have their own rows again."""
        self._are_in_use = False

    @contextlib.contextmanager
    def following_assignments(self) -> Iterator[None]:
        """Has all of a table's averages catch up before a callback replaces its rows."""

        def assign(original: Any, variable: Any, *arguments: Any, **keywords: Any) -> Any:
            if (layer := layer_of(variable)) in self._state and not self._are_in_use:
                for rows in _blocks_of(layer):
                    self.catch_up(layer, rows)
            return original(variable, *arguments, **keywords)

        with hooked("variable_assign", assign) if self._state else contextlib.nullcontext():
            yield

    def _now(self, layer: Any, rows: Any) -> Any:
        average, steps = self._state[layer]
        weights, waited = layer.table.sparse_read(rows), self.clocks[0] - steps.sparse_read(rows)
        kept = tf.cast(tf.constant(self._decay, tf.float64) ** tf.cast(waited, tf.float64), weights.dtype)
        return weights + kept * (average.sparse_read(rows) - weights)


def _blocks_of(layer: Any) -> Iterator[Any]:
    own = LocalRows.of(layer)
    return (tf.range(first, stop, dtype=tf.int64) for first, stop in own.spans(own.count))
