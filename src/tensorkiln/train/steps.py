"""Runs many steps of a model in one call into TensorFlow."""

import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensorkiln.collective.ring import Ring
from tensorkiln.model.graphs import tensor_spec
from tensorkiln.model.recipe import Recipe
from tensorkiln.train.feed import Piece
from tensorkiln.train.metrics import Logs, MetricState, kept

Step = Callable[[Any, Any, Any], Any]
"""Takes Keras's (x, y, weight), this worker's share of the rows and the step's number. Returns the logs."""


class Steps:
    def __init__(
        self,
        step: Step,
        prepare: Callable[[dict[str, Any]], Any],
        recipe: Recipe,
        ring: Ring,
        metrics: MetricState,
        assigned: dict[int, Any],
        eagerly: bool,
    ) -> None:
        self._step: Any = step
        self._prepare, self._ring = prepare, ring
        self._metrics, self._assigned = metrics, assigned
        specs = recipe.specs
        # Where nothing depends on the batch, a whole piece is stacked at once and not step by step.
        self._prepares_whole = not recipe.has_transform and not any(spec.varies for spec in specs.values())
        self._last: tuple[Logs, float] = ({}, 0.0)
        self._loose: list[str] = []
        self.names: list[str] = []
        """Of the logs. Under run_eagerly they are known only after a step."""
        self.variables: list[Any] = []
        self._run: Callable[..., Logs] = self._run_eagerly
        if eagerly:
            return
        arrays = {key: tensor_spec(spec) for key, spec in specs.items()}
        widths = {
            key: tf.TensorSpec([None, len(spec.shape)], tf.int32)
            for key, spec in specs.items()
            if spec.varies
        }
        data = tf.function(prepare, autograph=False).get_concrete_function(arrays).structured_outputs
        # Traced by itself first, because a step may create variables, which a loop's body may not.
        self._step = tf.function(
            lambda *given: _as_logs(step(*given)), autograph=False
        ).get_concrete_function(
            tf.nest.map_structure(
                lambda tensor: tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype), data
            ),
            tf.TensorSpec([], tf.float32),
            tf.TensorSpec([], tf.int64),
        )
        self.variables = list(self._step.variables)
        self._note(self._step.structured_outputs)
        self._run = tf.function(self._loop, autograph=False).get_concrete_function(
            arrays,
            tf.TensorSpec([None], tf.int32),
            tf.TensorSpec([None], tf.float32),
            widths,
            tf.TensorSpec([], tf.int64),
        )

    def run(self, piece: Piece, first_number: int) -> None:
        arrays = {key: tf.convert_to_tensor(values) for key, values in piece.arrays.items()}
        changes = np.flatnonzero(np.diff(piece.shares > 0)) + 1
        if len(piece.shares) > 1:
            # TensorFlow's collectives pair up by the loop's iteration, so all workers must cut at the same steps.
            changes = np.unique(np.concatenate(self._ring.gather(changes)))
        for first, stop in itertools.pairwise([0, *changes, len(piece.shares)]):
            bounds, shares = (
                tf.constant(piece.bounds[first : stop + 1]),
                tf.constant(piece.shares[first:stop]),
            )
            widths = {key: tf.constant(values[first:stop]) for key, values in piece.widths.items()}
            # What a stand-in row adds to the metrics is taken back.
            with kept([] if piece.shares[first] else self._metrics.summed):
                try:
                    logs = self._run(
                        arrays, bounds, shares, widths, tf.constant(first_number + first, tf.int64)
                    )
                except tf.errors.OpError:
                    if self._ring.failure:
                        raise self._ring.failure from None
                    raise
        self._last = (logs, float(piece.shares[-1]))

    def logs(self) -> Logs:
        """The metrics so far, over all workers. A value that no metric keeps is the last step's, as in Keras."""
        logs = self._metrics.results(self._assigned)
        if self._loose:
            last, share = self._last
            own = (
                {name: np.asarray(value, np.float64) * share for name, value in last.items()} if share else {}
            )
            everyone = self._ring.gather(own)
            logs |= {name: np.sum([e[name] for e in everyone if e], axis=0).tolist() for name in last}
        return {name: logs[name] for name in self.names if name in logs}

    def _note(self, logs: Logs) -> None:
        tracked = self._metrics.results(self._assigned)
        self.names = sorted(logs, key=lambda name: name != "loss")
        self._loose = [name for name in logs if name not in tracked]

    def _batch(self, source: Any, bounds: Any, widths: dict[str, Any], index: Any) -> Any:
        first, stop = bounds[index], bounds[index + 1]
        batch = tf.nest.map_structure(lambda whole: whole[first:stop], source)
        if self._prepares_whole:
            return batch
        for key, width in widths.items():
            shape = batch[key].shape
            batch[key] = tf.ensure_shape(
                batch[key][:, *(slice(width[index, n]) for n in range(shape.rank - 1))], shape
            )
        return self._prepare(batch)

    def _loop(
        self, arrays: dict[str, Any], bounds: Any, shares: Any, widths: dict[str, Any], number: Any
    ) -> Logs:
        source = self._prepare(arrays) if self._prepares_whole else arrays

        def body(index: Any, _: Logs) -> tuple[Any, Logs]:
            batch = self._batch(source, bounds, widths, index)
            logs = self._step(batch, shares[index], number + tf.cast(index, tf.int64))
            return index + 1, {name: tf.cast(logs[name], tf.float64) for name in self._loose}

        count = tf.size(shares)
        return tf.while_loop(
            lambda index, _: index < count,
            body,
            (tf.constant(0), {name: tf.zeros([], tf.float64) for name in self._loose}),
            shape_invariants=(tf.TensorShape([]), dict.fromkeys(self._loose, tf.TensorShape(None))),
            parallel_iterations=1,
        )[1]

    def _run_eagerly(
        self, arrays: dict[str, Any], bounds: Any, shares: Any, widths: Any, number: Any
    ) -> Logs:
        source = self._prepare(arrays) if self._prepares_whole else arrays
        for index in range(len(shares)):
            logs = _as_logs(
                self._step(self._batch(source, bounds, widths, index), shares[index], number + index)
            )
            if not self.names:
                self._note(logs)
        return {name: logs[name] for name in self._loose}


def _as_logs(logs: Any) -> Logs:
    """Flat, as Keras makes them: a dict within the logs gives its own names."""
    flat: Logs = {}
    for name, value in (logs or {}).items():
        flat |= _as_logs(value) if isinstance(value, dict) else {name: keras.ops.convert_to_tensor(value)}
    return flat
