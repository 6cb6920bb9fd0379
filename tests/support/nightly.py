"""Two days of rows, and a model that continues its vocabulary from one to the next."""

import functools

import keras
import linear
import numpy as np
from keras import layers


def day(words):
    return {
        "word": list(words),
        "code": [ord(word) for word in words],
        "text": [f"{word} {word}x {word}" for word in words],
        "size": np.float32([ord(word) + number / 7 for number, word in enumerate(words)]),
        "y": np.arange(len(words)) / 10,
    }


MONDAY, TUESDAY = day("aaaabbbccd"), day("eeeecccfff")


def compiled(model, rate, **options):
    model.compile(keras.optimizers.SGD(rate), "mse", **options)
    return model


def fit(build, data, old=None, *, model_dir=None, rate=None, options=(), **changes):
    """A run that starts warm does not move, so that its weights are those that it started with."""
    rate = (0.0 if old else 0.02) if rate is None else rate
    changes = {"summaries": False, "seed": int(bool(old))} | changes
    build = functools.partial(build, rate, **dict(options))
    return linear.fit(model_dir, build, data, warm_start=old, **changes)


def embedding(rate, max_tokens=5, rows=5, vocabulary=None, **options):
    lookup = layers.StringLookup(max_tokens, vocabulary=vocabulary, name="words")
    stack = [lookup, layers.Embedding(rows, 2, name="table"), layers.Dense(1, name="out")]
    return compiled(keras.Sequential([keras.Input((), dtype="string", name="word"), *stack]), rate, **options)
