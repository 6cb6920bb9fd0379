"""The call that left fixtures/run-interrupted, when a callback raised after step 4."""

import datetime
import decimal

import keras
import pyarrow as pa

import tensorkiln as tk

ROWS = pa.table(
    {
        "word": list("abcabcaabbab"),
        "item": [n % 5 for n in range(12)],
        "price": [decimal.Decimal(n) / 4 for n in range(12)],
        "day": [datetime.date(1970, 1, 1 + n % 3) for n in range(12)],
        "y": [n / 4 for n in range(12)],
    }
)


class Halve(keras.layers.Layer):
    def call(self, x):
        return x / 2


def build():
    word, item = keras.Input((), dtype="string", name="word"), keras.Input((), dtype="int64", name="item")
    price, day = keras.Input((1,), name="price"), keras.Input((1,), name="day")
    words = keras.layers.Embedding(4, 2)(keras.layers.StringLookup(max_tokens=4)(word))
    items = keras.layers.Embedding(6, 2)(keras.layers.IntegerLookup(max_tokens=6)(item))
    hidden = Halve()(keras.layers.Concatenate()([words, items, price, day]))
    model = keras.Model([word, item, price, day], keras.layers.Dense(1)(hidden))
    model.compile("adam", "mse")
    return model


def fit(model_dir, *callbacks, **changes):
    decay = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9)
    arguments = {"label": "y", "batch_size": 3, "epochs": 2, "export": False, "summaries": False}
    return tk.fit(build, ROWS, model_dir=model_dir, callbacks=[decay, *callbacks], **arguments | changes)
