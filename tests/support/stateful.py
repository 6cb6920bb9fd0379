"""A small run that has every kind of state which a checkpoint must hold."""

import os

import keras
import numpy as np

import tensorkiln as tk
from tensorkiln.runs import RunFolder

STEPS_PER_EPOCH = 10


def rows(count=157, seed=0):
    random = np.random.default_rng(seed)
    x, town = random.normal(3, 2, (count, 3)).astype("float32"), random.integers(0, 6, count)
    return {
        "x": x,
        "town": np.array([f"town{n}" for n in town]),
        "y": x[:, 0] + town + random.normal(size=count),
    }


class Halve(keras.layers.Layer):
    def call(self, x):
        return x / 2


def build():
    x, town = keras.Input((3,), name="x"), keras.Input((), dtype="string", name="town")
    embedded = keras.layers.Embedding(8, 2)(keras.layers.StringLookup(max_tokens=8)(town))
    hidden = keras.layers.Dense(8)(keras.layers.Concatenate()([keras.layers.Normalization()(x), embedded]))
    hidden = keras.layers.Dropout(0.3)(keras.layers.BatchNormalization()(Halve()(hidden)))
    model = keras.Model({"x": x, "town": town}, keras.layers.Dense(1)(hidden))
    model.compile(keras.optimizers.Adam(0.05), "mse", metrics=["mae"])
    return model


def fit(model_dir, *callbacks, **changes):
    steering = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.99),
        # No epoch improves by min_delta, so these two act on their counters alone.
        keras.callbacks.ReduceLROnPlateau(factor=0.9, patience=2, min_delta=1e6),
        keras.callbacks.EarlyStopping(patience=changes.pop("patience", 1000), min_delta=1e6),
    ]
    arguments = {"label": "y", "validation": rows(40, 1), "batch_size": 16, "ema_decay": 0.9, "workers": 2}
    arguments |= {"model_dir": model_dir, "callbacks": [*callbacks, *steering], "export": False}
    return tk.fit(build, changes.pop("data", None) or rows(), **arguments | changes)


def assert_same_run(model_dir, undisturbed):
    """Every array of the two last checkpoints, to the bit: weights, optimizer, averages, seeds and metrics."""
    ours, theirs = RunFolder(model_dir).latest(), RunFolder(undisturbed).latest()
    assert ours.step == theirs.step
    assert ours.arrays.keys() == theirs.arrays.keys()
    assert [
        name for name, array in ours.arrays.items() if array.tobytes() != theirs.arrays[name].tobytes()
    ] == []
    for key in ("history", "running", "callbacks", "best"):
        assert ours.state[key] == theirs.state[key]


def rank():
    return int(os.environ["TENSORKILN_RANK"])


class At(keras.callbacks.Callback):
    """Calls `action(model)` once `step` steps are done."""

    def __init__(self, step, action):
        super().__init__()
        self.step, self.action = step, action

    def on_train_batch_end(self, batch, logs=None):
        if int(self.model.optimizer.iterations) == self.step:
            self.action(self.model)


def crash(model):
    raise RuntimeError("a bug in a callback")
