"""A small Estimator program, on the real `tf.compat.v1`: importing tf1 would switch the whole test process."""

import numpy as np
import tensorflow.compat.v1 as tf

from tensorkiln.compat import estimator
from tensorkiln.compat._graph.steering import steered

X = np.linspace(-1, 1, 32, dtype="float32")
Y = 3 * X + 1
RATE = 0.25


def model_fn(features, labels, mode, params):
    weight = tf.get_variable("weight", initializer=params.get("start", 0.0))
    bias = tf.get_variable("bias", initializer=0.0)
    predictions = {"y": weight * features["x"] + bias}
    if mode == estimator.ModeKeys.PREDICT:
        return estimator.EstimatorSpec(mode, predictions)
    loss = tf.reduce_mean(tf.square(predictions["y"] - labels))
    metrics = {"mae": tf.metrics.mean_absolute_error(labels, predictions["y"])} if mode == "eval" else None
    optimizer = steered(tf.train.GradientDescentOptimizer)(params.get("rate", RATE))
    train_op = optimizer.minimize(loss, tf.train.get_global_step())
    if params.get("decay"):
        with tf.control_dependencies([train_op]):
            train_op = tf.train.ExponentialMovingAverage(params["decay"]).apply([weight, bias])
    return estimator.EstimatorSpec(mode, predictions, loss, train_op, metrics)


def rows(batch=32, epochs=None):
    return lambda: tf.data.Dataset.from_tensor_slices(({"x": X}, Y)).repeat(epochs).batch(batch)


def receiver():
    x = tf.placeholder(tf.float32, [None])
    return estimator.export.ServingInputReceiver({"x": x}, {"x": x})


def line(model_dir, params=None, **settings):
    return estimator.Estimator(model_fn, model_dir, estimator.RunConfig(**settings), params or {})


def by_hand(steps):
    """The weight and the bias after so many steps on all rows."""
    weight = bias = 0.0
    for _ in range(steps):
        error = weight * X + bias - Y
        weight, bias = weight - 2 * RATE * np.mean(error * X), bias - 2 * RATE * np.mean(error)
    return weight, bias
