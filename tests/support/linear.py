"""The cheapest run, for tests that are not about the model."""

import keras
import numpy as np

import tensorkiln as tk
from tensorkiln.api.result import unwrapped


def rows(count=40, seed=0, slope=2):
    a, b = np.random.default_rng(seed).normal(size=(2, count)).astype("float32")
    return {"a": a, "b": b, "y": slope * a - b}


def build(rate=0.1, loss="mse", layers=list):
    model = keras.Sequential([keras.Input((2,)), *layers(), keras.layers.Dense(1, name="out")])
    model.compile(keras.optimizers.SGD(rate), loss)
    return model


def fit(model_dir=None, build=build, data=None, **changes):
    """An epoch is four steps."""
    arguments = {"label": "y", "batch_size": 10, "export": False, "model_dir": model_dir}
    return tk.fit(build, data or rows(), **arguments | changes)


def weights(result):
    """As one vector, without the cost of making the model in this process."""
    return np.concatenate([array.ravel() for array in unwrapped(result).snapshot().weights])


def loss_of(vector, data):
    return np.mean((vector[0] * data["a"] + vector[1] * data["b"] + vector[2] - data["y"]) ** 2)
