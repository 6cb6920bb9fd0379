"""resume="auto" names what changed, and raises no false alarm."""

import functools

import keras
import linear
import numpy as np
import pytest
import tensorflow as tf

from tensorkiln.errors import ArgumentError

CODE = "what the model, its loss, its metrics or `transform` compute"
CELL = """
SCALE = 2.0
TABLE = np.ones(500, "float32")

class Custom(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.table = tf.constant(TABLE)

    def call(self, x, training=False):
        left, right = tf.split(x, 2, axis=1)
        x = tf.concat([left, right * tf.reduce_mean(self.table)], axis=1) * SCALE
        return x + tf.random.uniform([]) / 100 if training else x + 0.0

def loss(y, predicted):
    return keras.ops.square(y - predicted[:, 0])

def transform(columns):
    return {"a": columns["a"] * 0.5, "b": columns["b"]}

def build():
    return linear.build(0.01, loss, lambda: [Custom(), keras.layers.Lambda(lambda x: x / 3)])
"""


def run_cell(model_dir, source, **arguments):
    """As a notebook does: the code has no file, and is made anew each time."""
    names = {"__name__": "__main__", "keras": keras, "linear": linear, "np": np, "tf": tf}
    exec(source, names)
    return linear.fit(model_dir, names["build"], transform=names["transform"], **arguments)


@pytest.mark.slow
def test_each_change_of_settings_is_named(tmp_path):
    linear.fit(tmp_path)
    for arguments, named in [
        ({"build": functools.partial(linear.build, layers=lambda: [keras.layers.ReLU()])}, "the model"),
        (
            {"build": functools.partial(linear.build, rate=0.5)},
            r"the optimizer's learning_rate \(0.1\d* then, 0.5 now\)",
        ),
        ({"build": functools.partial(linear.build, loss="mae")}, "compile's loss"),
        ({"data": linear.rows(slope=3)}, r"the training data \(40 rows [^;]*\)"),
        ({"features": ["b", "a"]}, "`features`, `label`, `weight`, `fill` or `pad`"),
        ({"validation": linear.rows()}, r"the validation data[^;]*"),
        ({"batch_size": 5}, r"batch_size \(10 then, 5 now\)"),
        ({"seed": 1}, r"seed \(0 then, 1 now\)"),
        ({"shuffle": False}, r"shuffle \(True then, False now\)"),
        ({"ema_decay": 0.5}, r"ema_decay \(None then, 0.5 now\)"),
    ]:
        with pytest.raises(
            ArgumentError, match=rf"at step 4 that differs from this call in {named}\. Pass resume"
        ):
            linear.fit(tmp_path, epochs=2, **arguments)
    assert linear.fit(tmp_path, epochs=np.int64(2), seed=np.int32(0), batch_size=np.int64(10)).step == 8


@pytest.mark.slow
def test_each_edit_of_custom_code_is_noticed_and_nothing_else(tmp_path):
    run_cell(tmp_path, CELL)
    for edit in [
        ("* SCALE", "+ SCALE"),
        ("SCALE = 2.0", "SCALE = 3.0"),
        ("np.ones(500", "np.zeros(500"),
        ("left, right =", "right, left ="),
        ("x + 0.0", "x + 1.0"),
        ("ops.square", "ops.abs"),
        ("* 0.5", "* 0.6"),
        ("x / 3", "x / 4"),
    ]:
        with pytest.raises(ArgumentError, match=CODE):
            run_cell(tmp_path, CELL.replace(*edit))
    assert run_cell(tmp_path, "# A comment\n" + CELL.replace("left", "first"), epochs=2, workers=2).step == 8


@pytest.mark.slow
def test_an_edited_activation_or_schedule_is_noticed(tmp_path):
    def activated(slope):
        def leaky(x):
            return keras.ops.maximum(x, x * slope)

        return lambda: linear.build(layers=lambda: [keras.layers.Dense(2, leaky)])

    def scheduled(rate):
        class Schedule(keras.optimizers.schedules.LearningRateSchedule):
            def __call__(self, step):
                return rate

            def get_config(self):
                return {}

        return lambda: linear.build(Schedule())

    for make in (activated, scheduled):
        linear.fit(tmp_path / make.__name__, make(0.1))
        with pytest.raises(ArgumentError, match=CODE):
            linear.fit(tmp_path / make.__name__, make(0.2))
