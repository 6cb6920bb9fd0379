"""Tables that are updated by row, sharded or plain, end as plain Keras's do."""

import functools

import click_models as models
import keras
import numpy as np
import pytest
import tensorflow as tf
from click_models import ITEMS, PLAIN, SHARDED, USERS, assert_as_keras, clicks, recommender, table
from keras import layers, ops
from oracle import assert_same_weights, seeded

import tensorkiln as tk

slow = pytest.mark.slow
DECAY = keras.optimizers.schedules.ExponentialDecay(0.5, 2, 0.7)


def later(*values):
    return pytest.param(*values, marks=slow)


@pytest.mark.parametrize("kind", [SHARDED, PLAIN])
@pytest.mark.parametrize(
    ("workers", "optimizer", "settings"),
    [
        (3, "Adagrad", {"learning_rate": DECAY}),
        later(1, "Adagrad", {}),
        later(2, "Adagrad", {"clipnorm": 0.05}),
        later(2, "Adagrad", {"global_clipnorm": 0.1}),
        later(2, "Adagrad", {"clipvalue": 0.01}),
        later(2, "SGD", {"learning_rate": DECAY, "global_clipnorm": 0.3}),
        later(2, "SGD", {"learning_rate": 0.1}),
    ],
)
def test_repeated_ids_clipping_and_schedules(kind, workers, optimizer, settings):
    build = functools.partial(recommender, optimizer=optimizer, settings=settings)
    # The last batch has one row, so some workers have none.
    assert_as_keras(build, clicks(33), kind, workers=workers)


@slow
def test_more_workers_than_rows_of_data_or_of_a_table():
    def build(kind):
        user = keras.Input((), dtype="int64", name="user")
        model = keras.Model({"user": user}, table(kind, 2, 1)(user - 1))  # a stand-in's id may be -1
        model.compile(keras.optimizers.Adagrad(0.5, global_clipnorm=0.5), "mse")
        return model

    assert_as_keras(build, {"user": np.array([1, 2]), "y": np.float32([[1], [2]])}, workers=3)


class Positions(layers.Layer):
    def __init__(self, kind):
        super().__init__()
        self.places = table(kind, 3, 2)

    def call(self, vectors):
        return vectors + self.places(ops.arange(3))


class Neighbours(layers.Layer):
    """Its second lookup needs the rows of the first."""

    def __init__(self, kind):
        super().__init__()
        self.items = table(kind, ITEMS, 2)

    def call(self, ids):
        first = self.items(ids)
        return first * self.items(ops.argmax(first, -1) + 3)


class Distinct(Neighbours):
    def call(self, ids):
        distinct, places = tf.unique(ids)
        return tf.gather(self.items(distinct), places)


class Softened(Neighbours):
    def call(self, ids):
        vectors = self.items(ids)
        return ops.softmax(vectors @ ops.transpose(vectors)) @ vectors


def headed(middle):
    def build(kind):
        given = models.inputs()
        parts = [layers.Flatten()(middle(kind, given)), table(kind, USERS, 2)(given["user"])]
        parts += [layers.Flatten()(table(kind, ITEMS, 1)(given[name])) for name in ("item", "seen")]
        model = keras.Model(given, layers.Dense(1)(layers.Concatenate()(parts)))
        model.compile(keras.optimizers.Adagrad(0.3), "mse")
        return model

    return build


MIDDLES = {
    "ids that all rows share": lambda kind, x: Positions(kind)(table(kind, ITEMS, 2)(x["seen"])),
    "ids from rows": lambda kind, x: Neighbours(kind)(x["item"]),
    "distinct ids, which worker 0 handles": lambda kind, x: Distinct(kind)(x["item"]),
    "rows that mix": lambda kind, x: Softened(kind)(x["item"]),
    "frozen": lambda kind, x: table(kind, ITEMS, 2, trainable=False)(x["item"]),
    "masked": lambda kind, x: layers.GRU(2)(table(kind, ITEMS, 2, mask_zero=True)(x["seen"])),
    "hashed": lambda kind, x: table(kind, 5, 2)(layers.Hashing(5)(x["seen"])),
    "normalised": lambda kind, x: layers.BatchNormalization(epsilon=0.1)(table(kind, ITEMS, 2)(x["item"])),
    "penalised": lambda kind, x: table(kind, ITEMS, 2, activity_regularizer="l2")(x["item"]),
}


@slow
@pytest.mark.parametrize("name", MIDDLES)
def test_lookups_of_every_kind(name):
    assert_as_keras(headed(MIDDLES[name]), clicks(25))


class OwnStep(keras.Model):
    def __init__(self, kind):
        super().__init__()
        self.users, self.items = table(kind, USERS, 2), table(kind, ITEMS, 2)

    def call(self, x):
        return ops.sum(self.users(x["user"]) * self.items(x["item"]) * 10, -1, keepdims=True)

    def train_step(self, data):
        for _ in range(2):  # the second lookup must see the first update
            with tf.GradientTape() as tape:
                loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


@slow
def test_a_step_of_the_users_with_nothing_but_tables():
    def build(kind):
        model = OwnStep(kind)
        model.compile(
            keras.optimizers.Adagrad(keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.7)), "mse"
        )
        return model

    data = {name: values for name, values in clicks().items() if name != "seen"}
    result, model = models.fit(lambda: build(SHARDED), data), seeded(lambda: build(PLAIN))
    model.fit(models.features(data), data["y"], batch_size=8, epochs=2, shuffle=False, verbose=0)
    assert_same_weights(result.model, model)


class Pooled(layers.Embedding):
    def __init__(self, combiner, *arguments):
        super().__init__(*arguments)
        self.power = {"sum": 0, "mean": 1, "sqrtn": 0.5}[combiner]

    def compute_output_spec(self, ids):
        return keras.KerasTensor((None, self.output_dim))

    def call(self, ids):
        is_item = ops.cast(ids >= 0, "float32")[..., None]
        total = ops.sum(super().call(ops.maximum(ids, 0)) * is_item, 1)
        return total / ops.maximum(ops.sum(is_item, 1), 1) ** self.power


@pytest.mark.parametrize(
    ("combiner", "way"),
    [("mean", "hashed"), later("sum", "ids"), later("sqrtn", "ragged"), later("mean", "mask")],
)
def test_a_combiner_ignores_padding_and_so_does_the_export(combiner, way):
    rng = np.random.default_rng(1)
    lists = [rng.integers(way == "mask", 5, rng.integers(5)).tolist() for _ in range(26)]
    ids = [layers.Hashing(5)(np.int64(each)).numpy().tolist() if way == "hashed" else each for each in lists]
    padded = np.array([[*each, *[-1] * (4 - len(each))] for each in ids])

    def build(kind):
        seen = keras.Input((None,), dtype="int64", name="seen", ragged=way == "ragged" and kind == SHARDED)
        if kind == SHARDED:
            pooling = table(kind, 5, 2, combiner=combiner, mask_zero=way == "mask")
            vector = pooling(layers.Hashing(5)(seen) if way == "hashed" else seen)
        else:
            vector = Pooled(combiner, 5, 2)(seen)
        model = keras.Model(seen, layers.Dense(1)(vector))
        model.compile(keras.optimizers.Adagrad(0.3), "mse")
        return model

    result, model = assert_as_keras(build, {"seen": lists, "y": clicks(26)["y"]}, x=padded, export="last")
    np.testing.assert_allclose(
        tk.predict(result, {"seen": lists})["prediction"], model(padded)[:, 0], atol=1e-5
    )


def lazy_adam(rows, state, gradient, step):
    state[0] += 0.1 * (gradient - state[0])
    state[1] += 0.001 * (gradient**2 - state[1])
    return rows - 0.1 * np.sqrt(1 - 0.999**step) / (1 - 0.9**step) * state[0] / (np.sqrt(state[1]) + 1e-7)


def lazy_ftrl(rows, state, gradient, step):
    before, after = np.sqrt(0.1 + state[0]), np.sqrt(0.1 + state[0] + gradient**2)
    state[0] += gradient**2
    state[1] += gradient + 2 * 0.03 * rows - (after - before) / 0.1 * rows
    return (np.clip(state[1], -0.01, 0.01) - state[1]) / (after / 0.1 + 2 * 0.02 + 0.2 / 0.1)


FTRL = {"l1_regularization_strength": 0.01, "l2_regularization_strength": 0.02, "beta": 0.2}
FTRL["l2_shrinkage_regularization_strength"] = 0.03


@pytest.mark.parametrize(
    ("name", "settings", "rule"), [("Adam", {}, lazy_adam), later("Ftrl", FTRL, lazy_ftrl)]
)
def test_lazy_optimizers_move_only_the_rows_in_use(name, settings, rule):
    def build():
        user, own = (
            keras.Input((), dtype="int64", name="user"),
            getattr(keras.optimizers, name)(0.1, **settings),
        )
        model = keras.Model(user, table(SHARDED, USERS + 1, 1, optimizer=own)(user))
        model.compile("rmsprop", "mse")
        return model

    data = {name: clicks(25)[name] for name in ("user", "y")}
    expected, state = seeded(build).get_weights()[0][:, 0].astype(float), np.zeros((USERS + 1, 2))
    for step, first in enumerate([0, 8, 16, 24] * 2, 1):
        ids, y = data["user"][first : first + 8], data["y"][first : first + 8, 0]
        gradients = np.bincount(ids, 2 * (expected[ids] - y) / len(ids))
        for row in set(ids):
            expected[row] = rule(expected[row], state[row], gradients[row], step)
    np.testing.assert_allclose(models.fit(build, data).model.get_weights()[0][:, 0], expected, atol=1e-5)


@slow
def test_a_plain_table_under_adam_is_as_in_keras_and_its_cost_is_told_once(capfd):
    def build(kind):
        user = keras.Input((), dtype="int64", name="user")
        model = keras.Model({"user": user}, layers.Dense(1)(table(kind, 300_000, 32)(user)))
        model.compile("adam", "mse")
        return model

    assert_as_keras(build, {name: clicks(16)[name] for name in ("user", "y")}, PLAIN, verbose=True)
    assert (
        capfd.readouterr().err.count("Because of Adam, every step passes over all 300,000 rows (38 MB)") == 1
    )
