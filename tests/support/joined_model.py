"""A model whose preparation exchanges every kind of value: tallies, rows of lists, and an embedding's slices."""

import keras
import numpy as np


def rows(count=50, seed=0):
    rng = np.random.default_rng(seed)
    size = rng.normal(5, 2, count).astype("float32")
    return {
        "size": size,
        "colour": rng.choice(["red", "green", "blå"], count).tolist(),
        "items": [rng.integers(1, 9, rng.integers(1, 5)).tolist() for _ in range(count)],
        "y": size / 5,
    }


def build():
    layers = keras.layers
    size, colour = keras.Input((1,), name="size"), keras.Input((1,), name="colour", dtype="string")
    items = keras.Input((None,), name="items", dtype="int32")
    parts = [
        layers.Normalization()(size),
        layers.Discretization(num_bins=3, output_mode="one_hot", dtype="float32")(size),
        layers.Flatten()(layers.Embedding(8, 2)(layers.StringLookup()(colour))),
        layers.GlobalAveragePooling1D()(layers.Embedding(9, 2, mask_zero=True)(items)),
    ]
    model = keras.Model([size, colour, items], layers.Dense(1)(layers.Concatenate()(parts)))
    model.compile(keras.optimizers.Adam(0.05), lambda y, p: (y - p) ** 2, metrics=["mae"])
    return model


def arguments():
    return {
        "label": "y",
        "validation": rows(21, seed=1),
        "batch_size": 16,
        "epochs": 2,
        "shuffle": False,
        "callbacks": [keras.callbacks.CSVLogger("log.csv")],
    }
