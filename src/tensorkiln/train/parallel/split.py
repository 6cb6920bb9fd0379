"""Traces a model's own step on a worker's part of the batch, with the exchanges that make it act on all of it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tensorkiln.model.analysis.masks import MaskHooks
from tensorkiln.model.keras_hooks import hooked
from tensorkiln.train.metrics import Logs, MetricState
from tensorkiln.train.parallel import batch_norm
from tensorkiln.train.parallel.collectives import Collectives
from tensorkiln.train.parallel.global_batch import GlobalBatch
from tensorkiln.train.parallel.gradients import GradientHooks
from tensorkiln.train.parallel.local_batch import CURRENT_BATCH
from tensorkiln.train.parallel.metric_hooks import MetricHooks


def split_step(
    step: Callable[[], Logs],
    inputs: Any,
    collectives: Collectives,
    metrics: MetricState,
    tracked: Callable[[], set[str]],
    postpones: bool,
) -> Logs:
    """Raises Unsplittable unless the step is proven to do what it does on the global batch.

    Args:
        step: Runs the step on `inputs`, the placeholders of this worker's rows.
        inputs: Any structure of them.
        collectives: For this worker's part.
        metrics: The model's.
        tracked: Gives the names of the logs that metrics keep. The others come back as means over the workers.
        postpones: Whether the caller exchanges the gradients.
    """
    batch = GlobalBatch(tf.nest.flatten(inputs), collectives, metrics)
    with (
        _current(batch),
        MaskHooks(batch.graph, batch.scope).installed(),
        GradientHooks(batch, postpones).installed(),
        MetricHooks(batch, metrics).installed(),
        hooked("loss", functools.partial(_loss, batch)),
        hooked("batch_moments", functools.partial(batch_norm.moments, batch)),
    ):
        logs = step()
    kept = tracked()
    logs = {name: tf.zeros([]) if name in kept else batch.mean(value) for name, value in logs.items()}
    batch.verify()
    return logs


@contextlib.contextmanager
def _current(batch: GlobalBatch) -> Iterator[None]:
    token = CURRENT_BATCH.set(batch)
    try:
        yield
    finally:
        CURRENT_BATCH.reset(token)


def _loss(
    batch: GlobalBatch, original: Any, loss: Any, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> Any:
    """Computes a loss on this worker's rows, or on the global batch if its operations cannot be repeated there."""
    given = (y_true, y_pred, sample_weight)
    if not batch.is_current:
        return original(loss, *given)
    values = [batch.value(each) for each in keras.tree.flatten(given[:2]) if tf.is_symbolic_tensor(each)]
    if any(each.mixing for each in values) or len({each.kind for each in values}) > 1:
        return original(loss, *batch.whole(given))
    with batch.recording() as made:
        value = original(loss, *given)
    is_settled = not tf.is_symbolic_tensor(value) or batch.can_compute(value)
    if is_settled or any(
        operation.op_def.is_stateful for operation in made
    ):  # side effects must not happen twice
        return value
    return original(loss, *batch.whole(given))
