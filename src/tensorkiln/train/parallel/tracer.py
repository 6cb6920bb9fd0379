"""Runs a model's own `train_step` or `test_step`, whole or split, and notes what it changes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tensorkiln.collective.tensors import Exchange
from tensorkiln.model.keras_hooks import hooked
from tensorkiln.train.metrics import Logs, MetricState, flat_logs, weighing_output_losses
from tensorkiln.train.parallel.collectives import Collectives
from tensorkiln.train.parallel.gradients import combined
from tensorkiln.train.parallel.local_batch import BatchShare, LocalBatch
from tensorkiln.train.parallel.split import split_step
from tensorkiln.train.tables.early_ids import EarlyIds
from tensorkiln.train.tables.sharded_tables import ShardedTables
from tensorkiln.train.tables.table_step import TableStep
from tensorkiln.train.tables.touched_rows import touching_rows


class StepTracer:
    def __init__(self, exchange: Exchange, metrics: MetricState, tables: ShardedTables) -> None:
        self._exchange, self._metrics, self._tables = exchange, metrics, tables
        self.touches_rows = False
        """Whether plain Embedding layers read and update only the rows in use."""
        self.optimizers: dict[int, Any] = {}
        """Those that a traced step applied."""
        self.assigned: dict[int, Any] = {}
        """The variables that a traced step assigned, outside of an optimiser."""
        self._is_applying = False

    def whole(self, step: Callable[[Any], Any], batch: LocalBatch, compiled: bool) -> Logs:
        """Runs the step as plain Keras does, on a batch that holds all of its rows."""

        def run(data: Any) -> Logs:
            return self._run(step, data, None)

        # With sharded tables every worker runs it, to serve its rows. Only the chief's gradients count.
        with self._with_tables(step, batch, float(self._exchange.mesh.rank == 0)):
            return (_compiled(run) if compiled else run)(batch.prepare(batch.tensors))

    def split(self, step: Callable[[Any], Any], batch: LocalBatch, part: BatchShare, compiled: bool) -> Logs:
        """Runs the step on this worker's rows, with the exchanges that make it act on the global batch.

        With `compiled`, XLA compiles all before the exchange of gradients, or NeedsExchange is raised.
        """
        postponed: list[Any] = []

        def run(tensors: Any, part: BatchShare) -> tuple[Logs, list[Any]]:
            postponed.clear()
            logs = split_step(
                lambda: self._run(step, batch.prepare(tensors), postponed if compiled else None),
                tensors,
                Collectives(None if compiled else self._exchange, part),
                self._metrics,
                lambda: self._metrics.names(self.assigned),
                postpones=compiled,
            )
            return logs, [gradients for _, _, gradients, _ in postponed]

        with self._with_tables(step, batch, tf.sign(part.share)):
            logs, gradients = (_compiled(run) if compiled else run)(batch.tensors, part)
        for (apply, optimizer, _, variables), own in zip(postponed, gradients, strict=True):
            apply(optimizer, combined(own, self._exchange, tf.sign(part.share)), variables)
        return logs

    @contextlib.contextmanager
    def _with_tables(self, step: Callable[[Any], Any], batch: LocalBatch, presence: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.touches_rows:
                stack.enter_context(touching_rows())
            if self._tables.layers:
                early = None
                if not tf.executing_eagerly():
                    early = EarlyIds(lambda tensors: step(batch.prepare(tensors)), batch.tensors)
                stack.enter_context(TableStep(self._tables, early, presence).installed())
            yield

    def _run(self, step: Callable[[Any], Any], data: Any, postponed: list[Any] | None) -> Logs:
        with weighing_output_losses(data), self._watching(postponed):
            return flat_logs(step(data))

    @contextlib.contextmanager
    def _watching(self, postponed: list[Any] | None) -> Iterator[None]:
        def assign(original: Any, variable: Any, *arguments: Any, **keywords: Any) -> Any:
            if not self._is_applying:
                self.assigned[id(variable)] = variable
            return original(variable, *arguments, **keywords)

        def apply(original: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
            if self._is_applying:  # an optimiser within another
                return original(optimizer, grads, trainable_variables)
            self.optimizers[id(optimizer)] = optimizer
            if postponed is not None:
                return postponed.append((original, optimizer, list(grads), trainable_variables))
            self._is_applying = True
            try:
                return original(optimizer, grads, trainable_variables)
            finally:
                self._is_applying = False

        with hooked("variable_assign", assign), hooked("optimizer_apply", apply):
            yield


def _compiled(function: Callable[..., Any]) -> Any:
    return tf.function(function, jit_compile=True, autograph=False)
