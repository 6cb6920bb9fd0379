"""A FeatureSpace that `fit` adapts equals one that Keras has adapted."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.utils import FeatureSpace

import tensorkiln as tk

# No two tokens are equally frequent, so their order is settled.
ROWS = {
    "city": np.array(list("aaaaaaaaaabbbbbbbccccdde")),
    "plan": np.array([7, 3, 7] * 7 + [9, 9, 7]),
    "age": np.linspace(20, 66, 24, dtype="float32"),
}
Y = np.sin(np.arange(24, dtype="float32"))
SAME = {"batch_size": 8, "shuffle": False, "verbose": False}


def space(is_adapted):
    features = {
        "city": "string_categorical",
        "plan": FeatureSpace.integer_categorical(),
        "age": "float_normalized",
    }
    made = FeatureSpace(features, crosses=[("city", "plan")], crossing_dim=8)
    if is_adapted:
        made.adapt(ROWS)
    return made


def head():
    return layers.Dense(1, kernel_initializer=keras.initializers.RandomNormal(seed=1), name="out")


def functional(made):
    return keras.Model(made.get_inputs(), head()(made.get_encoded_features()))


class Subclassed(keras.Model):
    def __init__(self, made):
        super().__init__()
        self.space, self.head = made, head()

    def call(self, columns):
        return self.head(self.space(columns))


def build(kind, is_adapted=False, rate=0.1):
    model = kind(space(is_adapted))
    model.compile(keras.optimizers.SGD(rate), "mse")
    return model


@pytest.mark.parametrize(
    "kind",
    [
        functional,
        pytest.param(Subclassed, marks=pytest.mark.slow),
        pytest.param(lambda made: keras.Sequential([made, head()]), marks=pytest.mark.slow),
    ],
)
def test_it_trains_scores_and_resumes_as_keras_would(kind, tmp_path):
    rows, own = ROWS | {"y": Y, "other": Y}, functools.partial(build, kind)
    tk.fit(own, rows, label="y", workers=2, model_dir=tmp_path, export=False, **SAME)
    result = tk.fit(own, rows, label="y", epochs=2, model_dir=tmp_path, **SAME)
    oracle = build(functional, is_adapted=True)
    x = {name: tf.constant(values[:, None]) for name, values in ROWS.items()}
    history = oracle.fit(x, Y, epochs=2, **SAME).history
    assert result.history["loss"] == pytest.approx(history["loss"], rel=1e-4)
    expected = oracle.predict(x, verbose=0)[:, 0]
    np.testing.assert_allclose(tk.predict(result, ROWS)["prediction"], expected, atol=1e-4)
    np.testing.assert_allclose(result.model.predict(x, verbose=0)[:, 0], expected, atol=1e-4)
    assert tk.evaluate(result, rows)["loss"] == pytest.approx(np.mean((expected - Y) ** 2), rel=1e-3)


def test_a_warm_start_widens_it_and_each_token_keeps_its_weights():
    monday = tk.fit(functools.partial(build, functional), ROWS | {"y": Y}, label="y", **SAME)
    later = ROWS | {"city": np.array(list("zzzzzzzzzzzzyyyyyyyeeeea")), "y": Y}
    tuesday = tk.fit(functools.partial(build, functional, rate=0.0), later, label="y", warm_start=monday)
    assert tuesday.model.get_layer("out").kernel.shape[0] == monday.model.get_layer("out").kernel.shape[0] + 2
    before, after = (tk.predict(each, ROWS)["prediction"] for each in (monday, tuesday))
    np.testing.assert_allclose(after, before, atol=1e-5)
