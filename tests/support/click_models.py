"""Small recommenders that can be made with sharded tables or with plain ones, and rows for them."""

import keras
import numpy as np
from keras import layers
from oracle import QUICK, assert_same_logs, assert_same_weights, seeded

import tensorkiln as tk

PLAIN, SHARDED = "plain", "sharded"
USERS, ITEMS = 11, 7


def table(kind, rows, width, **options):
    return (tk.layers.ShardedEmbedding if kind == SHARDED else layers.Embedding)(rows, width, **options)


def clicks(count=40, seed=0):
    """Skewed ids, so that most batches repeat one."""
    rng = np.random.default_rng(seed)
    return {
        "user": np.minimum(rng.zipf(1.5, count) - 1, USERS - 1),
        "item": rng.integers(ITEMS, size=count),
        "seen": rng.integers(ITEMS, size=(count, 3)),
        "y": rng.normal(size=(count, 1)).astype("float32"),
    }


def inputs():
    shapes = {"user": (), "item": (), "seen": (3,)}
    return {name: keras.Input(shape, dtype="int64", name=name) for name, shape in shapes.items()}


def recommender(kind, optimizer="Adagrad", settings=None, dropout=0.0, **options):
    """Has tables of two widths, one of which two inputs share."""
    given, items = inputs(), table(kind, ITEMS, 2, name="items", **options)
    users = table(kind, USERS, 3, name="users", **options)
    parts = [users(given["user"]), items(given["item"]), layers.Flatten()(items(given["seen"]))]
    hidden = layers.Dense(4, "tanh", name="hidden")(layers.Concatenate()(parts))
    hidden = layers.Dropout(dropout)(hidden) if dropout else hidden
    model = keras.Model(given, layers.Dense(1, name="out")(hidden))
    settings = {"learning_rate": 0.3} | (settings or {})
    model.compile(getattr(keras.optimizers, optimizer)(**settings), "mse", metrics=["mae"])
    return model


def looked_up(kind, rows=6):
    word = keras.Input((), dtype="string", name="word")
    vector = table(kind, rows, 2, name="words")(layers.StringLookup(max_tokens=rows, name="lookup")(word))
    model = keras.Model(word, layers.Dense(1, name="out")(vector))
    model.compile(keras.optimizers.Adagrad(0.3), "mse")
    return model


def words(text):
    return {"word": list(text), "y": np.float32([ord(each) % 5 for each in text])}


def features(data):
    return {name: values for name, values in data.items() if name != "y"}


def fit(build, data, **given):
    defaults = {"label": "y", "workers": 2, "epochs": 2, "batch_size": 8, "shuffle": False}
    return tk.fit(build, data, **(QUICK | defaults | given))


def assert_as_keras(build, data, kind=SHARDED, x=None, **given):
    """Trains `build(kind)` with `fit`, and `build(PLAIN)` with Keras."""
    result = fit(lambda: build(kind), data, validation=data, **given)
    model, x = seeded(lambda: build(PLAIN)), features(data) if x is None else x
    shared = {"epochs": given.get("epochs", 2), "batch_size": given.get("batch_size", 8)}
    history = model.fit(x, data["y"], validation_data=(x, data["y"]), shuffle=False, verbose=0, **shared)
    assert_same_weights(result.model, model)
    assert_same_logs(result.history, history.history)
    return result, model


def assert_same_bits(one, other):
    for ours, theirs in zip(one.model.get_weights(), other.model.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
