"""Runs many steps of a model in one call into TensorFlow."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tensorkiln.model.graphs import tensor_spec, trace
from tensorkiln.model.recipe import Recipe
from tensorkiln.train.feeds.feed import StepRows
from tensorkiln.train.metrics import Logs
from tensorkiln.train.parallel.local_batch import BatchShare, LocalBatch


class StepLoop:
    """A step and the loop around it, traced. It knows nothing of other workers."""

    def __init__(
        self,
        step: Callable[..., Logs],
        prepare: Callable[[dict[str, Any]], Any],
        recipe: Recipe,
        eagerly: bool,
        rows: int | None,
    ) -> None:
        """`rows` is given for a model that must know their number. It is traced again for any other."""
        self._step, self._prepare, self._specs = step, prepare, recipe.specs
        self._eagerly, self.is_static = eagerly, rows is not None
        self._arrays = {key: tensor_spec(spec) for key, spec in self._specs.items()}
        self._batch_specs: Any = self._arrays
        self._prepares_whole = False
        if not (eagerly or recipe.has_transform or any(spec.varies for spec in self._specs.values())):
            data = trace(prepare, self._arrays).structured_outputs
            # Where nothing depends on the batch, a whole piece is stacked at once and not step by step.
            if all(isinstance(each, tf.Tensor) for each in tf.nest.flatten(data)):
                self._prepares_whole, self._batch_specs = True, data
        self._loops: dict[int | None, Any] = {}
        self.untracked_logs: list[str] = []
        """The logs to return."""
        self.names: list[str] = []
        self.variables: list[Any] = []
        # Traced by itself first, because a step may create variables, which a loop's body may not.
        self._steps = {} if eagerly else {rows: self._traced_step(rows)}
        for traced in self._steps.values():
            # In the order of first use: `traced.variables` is a set's, and checkpoints go by position.
            place = {id(handle): number for number, handle in enumerate(traced.captured_inputs)}
            self.variables = sorted(traced.variables, key=lambda each: place.get(id(each.handle), -1))
            self.names = list(traced.structured_outputs)

    def run(self, arrays: dict[str, Any], step_rows: StepRows, first: int, stop: int, number: int) -> Logs:
        """Runs some of a piece's steps, which have the same number of rows if the model must know it."""
        part = BatchShare(
            *(tf.constant(each[first:stop]) for each in (step_rows.shares, step_rows.totals, step_rows.leads))
        )
        widths = {key: tf.constant(values[first:stop]) for key, values in step_rows.widths.items()}
        given = (
            arrays,
            tf.constant(step_rows.bounds[first : stop + 1]),
            part,
            widths,
            tf.constant(number, tf.int64),
        )
        if self._eagerly:
            return self._run_eagerly(*given)
        rows = int(step_rows.totals[first]) if self.is_static else None
        if rows not in self._loops:
            self._loops[rows] = self._traced_loop(rows)
        return self._loops[rows](*given)

    def compile(self) -> None:
        self._loops = {rows: self._traced_loop(rows) for rows in self._steps}

    def _traced_step(self, rows: int | None) -> Any:
        prepare = (lambda data: data) if self._prepares_whole else self._prepare
        return trace(
            lambda tensors, part, number: self._step(LocalBatch(tensors, prepare), part, number),
            tf.nest.map_structure(
                lambda each: tf.TensorSpec([rows, *each.shape[1:]], each.dtype), self._batch_specs
            ),
            _part_specs([]),
            tf.TensorSpec([], tf.int64),
        )

    def _traced_loop(self, rows: int | None) -> Any:
        step = self._steps[rows] if rows in self._steps else self._traced_step(rows)

        def loop(
            arrays: dict[str, Any], bounds: Any, parts: BatchShare, widths: dict[str, Any], number: Any
        ) -> Logs:
            source = self._prepare(arrays) if self._prepares_whole else arrays

            def body(index: Any, _: Logs) -> tuple[Any, Logs]:
                batch, part = (
                    _batch(source, bounds, widths, index, rows),
                    BatchShare(*(each[index] for each in parts)),
                )
                logs = step(batch, part, number + tf.cast(index, tf.int64))
                return index + 1, {name: tf.cast(logs[name], tf.float64) for name in self.untracked_logs}

            count = tf.size(parts.share)
            return tf.while_loop(
                lambda index, _: index < count,
                body,
                (tf.constant(0), {name: tf.zeros([], tf.float64) for name in self.untracked_logs}),
                shape_invariants=(
                    tf.TensorShape([]),
                    dict.fromkeys(self.untracked_logs, tf.TensorShape(None)),
                ),
                parallel_iterations=1,
            )[1]

        varying = {key: len(spec.shape) for key, spec in self._specs.items() if spec.varies}
        return trace(
            loop,
            self._arrays,
            tf.TensorSpec([None], tf.int32),
            _part_specs([None]),
            {key: tf.TensorSpec([None, rank], tf.int32) for key, rank in varying.items()},
            tf.TensorSpec([], tf.int64),
        )

    def _run_eagerly(
        self, arrays: dict[str, Any], bounds: Any, parts: BatchShare, widths: Any, number: Any
    ) -> Logs:
        for index in range(len(parts.share)):
            batch = LocalBatch(_batch(arrays, bounds, widths, index, None), self._prepare)
            logs = self._step(batch, BatchShare(*(each[index] for each in parts)), number + index)
        self.names = list(logs)
        return logs


def _part_specs(shape: list[None]) -> BatchShare:
    return BatchShare(*(tf.TensorSpec(shape, dtype) for dtype in (tf.float32, tf.int32, tf.int32)))


def _batch(source: Any, bounds: Any, widths: dict[str, Any], index: Any, rows: int | None) -> Any:
    first, stop = bounds[index], bounds[index + 1]
    batch = tf.nest.map_structure(lambda whole: whole[first:stop], source)
    for key, width in widths.items():
        cut = batch[key][:, *(slice(width[index, n]) for n in range(width.shape[1]))]
        batch[key] = tf.ensure_shape(cut, batch[key].shape) if tf.is_symbolic_tensor(cut) else cut
    if rows is None:
        return batch
    return tf.nest.map_structure(lambda each: tf.ensure_shape(each, [rows, *each.shape[1:]]), batch)
