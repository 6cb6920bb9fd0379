"""Updates metrics so that their state, summed over the workers or equal in all, is that of the global batch."""

import contextlib
from typing import Any

import keras
import tensorflow as tf

from tensorkiln.model.analysis.values import Kind
from tensorkiln.model.keras_hooks import MASK, hooked, is_metric_container
from tensorkiln.train.metrics import MetricState
from tensorkiln.train.parallel.global_batch import GlobalBatch
from tensorkiln.train.parallel.local_batch import Unsplittable

_HAND_ON = (keras.metrics.MeanMetricWrapper.update_state, keras.metrics.RootMeanSquaredError.update_state)
"""These compute values from labels and outputs, and pass them to Mean's method."""
_MEAN = keras.metrics.Mean.update_state


class MetricHooks:
    def __init__(self, batch: GlobalBatch, metrics: MetricState) -> None:
        self._batch, self._metrics = batch, metrics
        self._is_inside = False

    def installed(self) -> contextlib.AbstractContextManager[None]:
        return hooked("metric_update", self._update)

    def _update(self, original: Any, metric: Any, *arguments: Any, **keywords: Any) -> Any:
        batch = self._batch
        if self._is_inside or not batch.is_current or is_metric_container(metric):
            return original(metric, *arguments, **keywords)

        def update(given: Any) -> Any:
            self._is_inside = True
            try:
                with batch.trusted():
                    return original(metric, *given[0], **given[1])
            finally:
                self._is_inside = False

        if not self._metrics.is_summed(metric):
            return update(batch.whole((arguments, keywords)))
        if original in _HAND_ON:
            with contextlib.suppress(Unsplittable):  # such as for a branch, which the whole batch must take
                return original(metric, *arguments, **keywords)
        elif self._adds_by_row(metric, keras.tree.flatten((arguments, keywords))):
            return update((arguments, keywords))
        if original is _MEAN and (shared_out := self._one_value(*arguments, **keywords)):
            return update((shared_out, {}))
        whole = batch.whole((arguments, keywords))
        with batch.trusted():
            before = [tf.identity(variable.value) for variable in metric.variables]
            result, counts = update(whole), batch.collectives.has_first_row()
            for variable, value in zip(metric.variables, before, strict=False):
                variable.assign(tf.where(counts, variable.value, value))
        return result

    def _adds_by_row(self, metric: Any, given: list[Any]) -> bool:
        """Whether the metric adds something for each row, given that it works along the last axis."""
        masks = [getattr(each, MASK, None) for each in given]
        tensors = [each for each in (*given, *masks) if each is not None]
        if not all(tf.is_symbolic_tensor(each) and self._batch.has_rows(each) for each in tensors):
            return False
        # Summing the items of a width that only this worker's rows decide would count too little padding.
        if any(self._batch.value(each).is_local for each in tensors) or not metric.variables:
            return False
        by_class = any(getattr(metric, name, None) is not None for name in ("top_k", "class_id", "axis"))
        rank = max(each.shape.rank for each in tensors)
        return not by_class or (rank > 1 and getattr(metric, "axis", -1) % rank > 0)

    def _one_value(self, values: Any, sample_weight: Any = None) -> tuple[Any, Any] | None:
        """Returns this worker's value and weight for a Mean of one scalar a step, such as a loss. None for others."""
        batch, share = self._batch, self._batch.collectives.part.share
        values = tf.convert_to_tensor(values)
        weight = tf.convert_to_tensor(1.0 if sample_weight is None else sample_weight)
        if values.shape.rank != 0 or weight.shape.rank != 0:
            return None
        counted = batch.value(weight)
        if counted.kind is Kind.COUNT and counted.power == 1 and not counted.mixing:
            return batch.mean(values), weight
        return (batch.mean(values), tf.cast(weight, share.dtype) * share) if batch.is_shared(weight) else None
