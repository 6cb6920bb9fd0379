"""Gives BatchNormalization the mean and variance of the global batch, in one exchange each way."""

from typing import Any

import keras
import tensorflow as tf

from tensorkiln.train.parallel.global_batch import GlobalBatch


def moments(batch: GlobalBatch, original: Any, layer: Any, inputs: Any, mask: Any) -> Any:
    if not batch.is_current:
        return original(layer, inputs, mask)
    channel = layer.axis % inputs.shape.rank
    if not channel or not all(batch.has_rows(each) for each in (inputs, mask) if each is not None):
        return original(layer, *batch.whole((inputs, mask)))
    if mask is None and batch.value(inputs).is_local:
        return original(layer, batch.whole(inputs), mask)
    axes = [axis for axis in range(inputs.shape.rank) if axis != channel]
    count, mean, variance = (tf.cast(each, tf.float64) for each in _own_moments(inputs, mask, axes))
    # In 64 bits, the spread between the workers' means survives the subtraction below.
    sums = tf.stack([count + tf.zeros_like(mean), count * mean, count * (variance + mean**2)])
    with batch.trusted():
        (totals,) = batch.collectives.all_reduce([sums], [0])
    count, total, squares = tf.unstack(batch.declare_shared(tf.ensure_shape(totals, sums.shape)))
    divisor = count if mask is None else count + keras.config.epsilon()
    mean = total / divisor
    variance = (squares - 2 * mean * total + count * mean**2) / divisor
    return tf.cast(mean, inputs.dtype), tf.cast(tf.maximum(variance, 0.0), inputs.dtype)


def _own_moments(inputs: Any, mask: Any, axes: list[int]) -> tuple[Any, Any, Any]:
    if mask is None:
        return tf.reduce_prod(tf.gather(tf.shape(inputs, tf.int64), axes)), *tf.nn.moments(inputs, axes)
    counts = tf.broadcast_to(tf.cast(mask, tf.bool)[..., None], tf.shape(inputs))
    count = tf.reduce_sum(tf.cast(counts, inputs.dtype), axes, keepdims=True)
    mean = tf.math.divide_no_nan(tf.reduce_sum(tf.where(counts, inputs, 0), axes, keepdims=True), count)
    squares = tf.reduce_sum(tf.where(counts, inputs - mean, 0) ** 2, axes, keepdims=True)
    return tuple(tf.squeeze(each, axes) for each in (count, mean, tf.math.divide_no_nan(squares, count)))
