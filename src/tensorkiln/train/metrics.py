"""Metrics over all workers' rows.

The state of Keras's own metrics is sums, so each worker counts its rows and the states are added when read.
Nothing is known of a user's metric, so it is shown the global batch.
"""

import contextlib
import types
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensorkiln.collective.ring import Ring
from tensorkiln.model.graphs import hooked, hooked_family, is_from_keras
from tensorkiln.model.weights import read, write
from tensorkiln.train.part import Part

Logs = dict[str, Any]
_ALONG_ANY_AXIS = (
    keras.metrics.PearsonCorrelation,
    keras.metrics.ConcordanceCorrelation,
    keras.metrics.CosineSimilarity,
)


class MetricHooks:
    def __init__(self, part: Part, global_metrics: dict[int, Any]) -> None:
        self._part, self._global = part, global_metrics
        self._is_inside = False

    def installed(self) -> contextlib.AbstractContextManager[None]:
        return hooked_family(keras.metrics.Metric, "update_state", self._update)

    def _update(self, original: Any, metric: Any, *arguments: Any, **keywords: Any) -> Any:
        if self._is_inside:
            return original(metric, *arguments, **keywords)
        if _is_users(metric) or isinstance(metric, _ALONG_ANY_AXIS):
            self._global[id(metric)] = metric
            arguments, keywords = self._part.whole((arguments, keywords))
            self._is_inside = True
            try:
                return original(metric, *arguments, **keywords)
            finally:
                self._is_inside = False
        if type(metric) is keras.metrics.Mean:
            given = dict(zip(("values", "sample_weight"), arguments, strict=False)) | keywords
            if given.get("sample_weight") is None and tf.convert_to_tensor(given["values"]).shape.rank == 0:
                # One value a step, such as a loss: the workers' make up one between them.
                return original(metric, self._part.as_mean(given["values"]), self._part.share)
        return original(metric, *arguments, **keywords)


@contextlib.contextmanager
def weighing_output_losses(data: Any) -> Iterator[None]:
    """Keras weighs each output's reported loss by the rows only if it traced a fixed batch size. We always do."""

    def update(original: Any, metric: Any, values: Any, sample_weight: Any = None) -> Any:
        rows = tf.shape(keras.tree.flatten(data)[0])[0]
        return original(metric, values, rows if sample_weight is None else sample_weight)

    def compute_loss(original: Any, *arguments: Any, **keywords: Any) -> Any:
        with hooked(keras.metrics.Mean, "update_state", update):
            return original(*arguments, **keywords)

    with hooked(keras.Model, "compute_loss", compute_loss):
        yield


class MetricState:
    def __init__(self, model: Any, ring: Ring, global_metrics: Mapping[int, Any]) -> None:
        self._model, self._ring, self._global = model, ring, global_metrics

    @property
    def variables(self) -> list[Any]:
        return list({id(v): v for metric in self._model.metrics for v in metric.variables}.values())

    @property
    def summed(self) -> list[Any]:
        whole = {id(variable) for metric in self._global.values() for variable in metric.variables}
        return [variable for variable in self.variables if id(variable) not in whole]

    def results(self, assigned: Mapping[int, Any]) -> Logs:
        """Of the metrics that a step updates. Every worker must call this, and each gets the same."""
        if self._ring.size == 1:
            return self._own_results(assigned)
        summed = self.summed
        with kept(summed) as own:
            write(summed, [np.sum(parts, axis=0) for parts in zip(*self._ring.gather(own), strict=True)])
            return self._own_results(assigned)

    def _own_results(self, assigned: Mapping[int, Any]) -> Logs:
        logs: Logs = {}
        for metric in self._model.metrics:
            if not is_from_keras(metric) or any(id(variable) in assigned for variable in metric.variables):
                result = metric.result()
                logs |= result if isinstance(result, dict) else {metric.name: result}
        return {name: np.asarray(value).tolist() for name, value in logs.items()}


@contextlib.contextmanager
def kept(variables: list[Any]) -> Iterator[list[np.ndarray]]:
    """Puts the variables' values back afterwards."""
    values = read(variables)
    try:
        yield values
    finally:
        write(variables, values)


def _is_users(metric: Any) -> bool:
    """A class of the user's, or Keras's wrapper around a user's function or around a loss."""
    return not is_from_keras(metric) or any(
        isinstance(value, keras.losses.Loss) or (_is_function(value) and not is_from_keras(value))
        for value in vars(metric).values()
    )


def _is_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType | types.MethodType) or hasattr(value, "keywords")
