"""Builds the canned estimators' logits. The scopes give the variables the names that old checkpoints have."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

_MOMENTUM, _EPSILON = 0.999, 1e-3


def dnn_logits(
    features: Mapping[str, Any],
    columns: Sequence[Any],
    widths: Sequence[int],
    *,
    activation: Callable[[Any], Any] | None,
    dropout: float | None,
    batch_norm: bool,
    is_training: bool,
    input_partitioner: Any,
) -> Any:
    """Builds the dense layers. The last of `widths` is that of the logits."""
    with tf.variable_scope("input_from_feature_columns", partitioner=input_partitioner):
        values = tf.feature_column.input_layer(features, columns)
    for number, width in enumerate(widths[:-1]):
        with tf.variable_scope(f"hiddenlayer_{number}"):
            values = _dense(values, width)
            values = activation(values) if activation else values
            if dropout and is_training:
                values = tf.nn.dropout(values, rate=dropout)
            if batch_norm:
                with tf.variable_scope(f"batchnorm_{number}"):
                    values = _normalised(values, width, is_training)
            tf.summary.scalar("fraction_of_zero_values", tf.nn.zero_fraction(values))
    with tf.variable_scope("logits"):
        return _dense(values, widths[-1])


def _dense(values: Any, width: int) -> Any:
    shape = [int(values.shape[-1]), width]
    kernel = tf.get_variable("kernel", shape, initializer=tf.glorot_uniform_initializer())
    bias = tf.get_variable("bias", [width], initializer=tf.zeros_initializer())
    return tf.nn.bias_add(tf.matmul(values, kernel), bias)


def _normalised(values: Any, width: int, is_training: bool) -> Any:
    ones, zeros = tf.ones_initializer(), tf.zeros_initializer()
    scale, offset = (
        tf.get_variable(name, [width], None, start) for name, start in (("gamma", ones), ("beta", zeros))
    )
    tf.get_variable_scope().set_partitioner(None)
    # Each mirrored replica follows its own batches, and a checkpoint gets their mean.
    averaged = {
        "synchronization": tf.VariableSynchronization.ON_READ,
        "aggregation": tf.VariableAggregation.MEAN,
    }
    moments = [
        tf.get_variable(name, [width], initializer=start, trainable=False, **averaged)
        for name, start in (("moving_mean", zeros), ("moving_variance", ones))
    ]
    if is_training:
        moving, moments = moments, tf.nn.moments(values, [0])
        for average, moment in zip(moving, moments, strict=True):
            tf.add_to_collection(
                tf.GraphKeys.UPDATE_OPS, average.assign_sub((average - moment) * (1 - _MOMENTUM))
            )
    return tf.nn.batch_normalization(values, *moments, tf.convert_to_tensor(offset), scale, _EPSILON)
