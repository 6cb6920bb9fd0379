"""Makes a model's own `train_step` or `test_step` act on the global batch, though it sees only a part.

While a step is traced, hooks on Keras's public methods keep one rule: what a worker computes, weighted by its
share of the step's rows and summed over the workers, is what plain Keras computes on all of those rows.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tensorkiln.collective.tensors import Exchange
from tensorkiln.model.graphs import hooked, hooked_family
from tensorkiln.train.losses import LossHooks
from tensorkiln.train.metrics import MetricHooks, weighing_output_losses
from tensorkiln.train.part import Part

_VARIABLE = next(base for base in keras.Variable.__mro__ if "assign" in vars(base))


class Lockstep:
    def __init__(self, model: Any, exchange: Exchange) -> None:
        self._model, self._exchange = model, exchange
        self.is_alone = exchange.ring.size == 1
        self.optimizers: dict[int, Any] = {}
        """Those that a traced step applied."""
        self.assigned: dict[int, Any] = {}
        """The variables that a traced step assigned, outside of an optimiser."""
        self.global_metrics: dict[int, Any] = {}
        """Metrics that are shown the global batch, so that their state must not be summed."""
        self._is_applying = False

    def run(self, step: Callable[[Any], Any], data: Any, share: Any, compiled: bool = False) -> Any:
        """With `compiled`, XLA compiles all but the exchange. That raises NeedsExchange if it cannot."""
        assigned: dict[int, Any] = {}
        postponed: list[Any] = []

        def traced(data: Any, share: Any) -> tuple[Any, list[Any]]:
            postponed.clear()
            part = Part(None if compiled else self._exchange, share)
            with (
                weighing_output_losses(data),
                self._hooks(part, assigned, postponed if compiled and not self.is_alone else None),
            ):
                logs = step(data)
            return self._shared_logs(logs, part), [gradients for _, _, gradients, _ in postponed]

        logs, gradients = (tf.function(traced, jit_compile=True, autograph=False) if compiled else traced)(
            data, share
        )
        for (original, optimizer, _, variables), own in zip(postponed, gradients, strict=True):
            original(optimizer, self._summed(own, share), variables)
        self.assigned |= assigned
        if not self.is_alone:
            # BatchNorm's statistics, or whatever else the step made of its own rows.
            moved = [w for w in self._model.weights if id(w) in assigned and "float" in w.dtype]
            for weight, mean in zip(
                moved, self._exchange.sum([tf.identity(w.value) for w in moved], share), strict=True
            ):
                weight.assign(mean)
        return logs

    def _shared_logs(self, logs: Any, part: Part) -> Any:
        def shared(value: Any) -> Any:
            return part.as_mean(value) if tf.is_tensor(value) and value.shape.rank == 0 else value

        return logs if self.is_alone else keras.tree.map_structure(shared, logs)

    @contextlib.contextmanager
    def _hooks(self, part: Part, assigned: dict[int, Any], postponed: list[Any] | None) -> Iterator[None]:
        def assign(original: Any, variable: Any, *arguments: Any, **keywords: Any) -> Any:
            if not self._is_applying:
                assigned[id(variable)] = variable
            return original(variable, *arguments, **keywords)

        def apply(original: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
            if self._is_applying:  # an optimiser within another
                return original(optimizer, grads, trainable_variables)
            self.optimizers[id(optimizer)] = optimizer
            if postponed is not None:
                return postponed.append((original, optimizer, list(grads), trainable_variables))
            self._is_applying = True
            try:
                summed = grads if self.is_alone else self._summed(list(grads), part.share)
                return original(optimizer, summed, trainable_variables)
            finally:
                self._is_applying = False

        with contextlib.ExitStack() as stack:
            stack.enter_context(hooked(_VARIABLE, "assign", assign))
            stack.enter_context(hooked_family(keras.optimizers.Optimizer, "apply", apply))
            if not self.is_alone:
                stack.enter_context(LossHooks(part).installed())
                stack.enter_context(MetricHooks(part, self.global_metrics).installed())
            yield

    def _summed(self, gradients: list[Any], share: Any) -> list[Any]:
        sparse = [n for n, gradient in enumerate(gradients) if isinstance(gradient, tf.IndexedSlices)]
        dense = [n for n, gradient in enumerate(gradients) if gradient is not None and n not in sparse]
        summed = list(gradients)
        tensors = [tf.convert_to_tensor(gradients[n]) for n in dense]
        for n, total in zip(dense, self._exchange.sum(tensors, share), strict=True):
            summed[n] = total
        if sparse:
            # Only the rows touched cross. Repeats are kept, because Adam squares them one by one.
            own = []
            for n in sparse:
                count = tf.where(share > 0, tf.shape(gradients[n].indices)[0], 0)
                values = gradients[n].values[:count]
                own += [gradients[n].indices[:count], values * tf.cast(share, values.dtype)]
            joined, _ = self._exchange.gather(own)
            for n, indices, values in zip(sparse, joined[::2], joined[1::2], strict=True):
                summed[n] = tf.IndexedSlices(values, indices, gradients[n].dense_shape)
        return summed
