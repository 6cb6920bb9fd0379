"""What a traced graph is found to do with the rows. Only speed shows whether a plain case is recognised."""

import keras
import pytest
import tensorflow as tf
from keras import ops

from tensorkiln.model.graphs import trace
from tensorkiln.train.row_axis import growth, may_mix_rows


def asked(question, function):
    answers = []
    trace(lambda x: answers.append(question(function(x), x)), tf.TensorSpec([None, 4]))
    return answers[0]


def count(x):
    return ops.cast(ops.shape(x)[0], "float32")


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: ops.mean(ops.sum(x, axis=1)) * 3 + 1, 0),
        (lambda x: ops.divide_no_nan(keras.regularizers.L1L2(0.1, 0.1)(x), count(x)), 0),
        (lambda x: ops.sum(ops.mean(x, axis=0)), 0),
        (lambda x: ops.sum(tf.boolean_mask(tf.ones(3), tf.random.normal([3]) > 0)), 0),
        (lambda x: -ops.sum(x) / 32, 1),
        (lambda x: ops.mean(x) * count(x), 1),
        (lambda x: x[:, 0], 1),
        (lambda x: ops.sum(x) + 1, None),
        (lambda x: ops.mean(x) * ops.mean(x), None),
        (lambda x: ops.sqrt(ops.mean(x)), None),
        (lambda x: ops.sum(x[0]), None),
    ],
)
def test_growth_with_the_rows(function, expected):
    assert asked(lambda value, _: growth(value, ()), function) == expected


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: ops.mean(ops.maximum(0.9 * x, -0.1 * x), axis=-1), False),
        (lambda x: ops.sum(ops.softmax(x)[:, 1:] * x[..., :1], axis=1), False),
        (lambda x: ops.matmul(x, ops.ones((4, 2))), False),
        (lambda x: keras.losses.sparse_categorical_crossentropy(x[:, 0], x, from_logits=True), False),
        (lambda x: x - ops.mean(x, axis=0), True),
        (lambda x: tf.matmul(x, x, transpose_b=True), True),
        (lambda x: x[:, None] - x[None], True),
        (lambda x: x[1:] - x[:-1], True),
        (lambda x: x[::-1], True),
        (lambda x: ops.softmax(x[:, 0]), True),
        (lambda x: ops.cumsum(x, axis=0), True),
        (lambda x: x / count(x), True),
    ],
)
def test_mixing_of_rows(function, expected):
    assert asked(lambda value, x: may_mix_rows(value, [x]), function) == expected
