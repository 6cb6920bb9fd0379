"""Every kind of Keras model trains in step across the workers, or is refused by name."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from oracle import QUICK, assert_parity, refusal, rows

import tensorkiln as tk


def compiled(model, loss="mse"):
    model.compile(keras.optimizers.SGD(0.05), loss)
    return model


def around(*middle):
    return compiled(keras.Sequential([keras.Input((3,), name="x"), *middle, layers.Dense(1)]))


class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.hidden, self.last = layers.Dense(4, "tanh"), layers.Dense(1)

    def call(self, x):
        return self.last(self.hidden(x))


class ByName(Subclassed):
    def call(self, columns):
        return super().call(columns["x"]) * columns.get("w")[:, None]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["subclassed", "by name", "unbuilt"])
def test_models_that_declare_no_input(kind):
    def build():
        unbuilt = lambda: keras.Sequential([layers.Dense(4, "tanh"), layers.Dense(1)])  # noqa: E731
        return compiled({"subclassed": Subclassed, "by name": ByName, "unbuilt": unbuilt}[kind]())

    data = {name: rows()[name] for name in ("xywk" if kind == "by name" else "xy")}
    x = {"x": data["x"], "w": data["w"]} if kind == "by name" else data["x"]
    result, model = assert_parity(build, data, x, data["y"], label="y", export="last")
    np.testing.assert_allclose(tk.predict(result, data)["prediction"], model(x)[:, 0], atol=1e-5)


class Walking(Subclassed):
    def call(self, columns):
        return super().call(ops.stack([columns[name] for name in sorted(dict(columns.items()))], axis=1))


def test_a_model_that_walks_over_its_columns_gets_all_but_the_label():
    data = rows()
    x = {"a": data["x"][:, 0], "b": data["x"][:, 1]}
    assert_parity(lambda: compiled(Walking()), x | {"y": data["y"]}, x, data["y"], label="y", workers=1)


@pytest.mark.slow
def test_a_convolutional_model_on_flat_pixels_with_two_labels():
    def build():
        stack = [
            keras.Input((4, 4, 1)),
            layers.Rescaling(1 / 255),
            layers.Conv2D(2, 3),
            layers.MaxPooling2D(),
        ]
        return compiled(keras.Sequential([*stack, layers.Flatten(), layers.Dense(2)]))

    pixels = np.random.default_rng(0).integers(0, 256, (22, 16), "uint8")
    data = {"pixels": pixels, "k": rows(22)["k"], "w": rows(22)["w"]}
    y = np.column_stack([data["k"], data["w"]])
    assert_parity(build, data, pixels.reshape(22, 4, 4, 1), y, label=["k", "w"])


@pytest.mark.slow
def test_attention_and_recurrence_over_masked_lists():
    def build():
        tokens = keras.Input((None,), dtype="int64", name="tokens")
        embedded = layers.Embedding(9, 4, mask_zero=True)(tokens)
        attended = layers.MultiHeadAttention(2, 2)(embedded, embedded)
        return compiled(keras.Model(tokens, layers.Dense(1)(layers.GRU(3)(attended))))

    lists = [[1 + (row + place) % 8 for place in range(1 + row % 4)] for row in range(8)]
    x, y = keras.utils.pad_sequences(lists, padding="post"), rows(8)["y"]
    result, model = assert_parity(build, {"tokens": lists, "y": y}, x, y, label="y", epochs=1, export="last")
    np.testing.assert_allclose(tk.predict(result, {"tokens": lists})["prediction"], model(x)[:, 0], atol=1e-5)


def test_dropout_differs_by_worker():
    def build():
        stack = [keras.Input((400,)), layers.Dropout(0.5), layers.Dense(1, kernel_initializer="zeros")]
        return compiled(keras.Sequential(stack))

    data = {"x": np.ones((2, 400)), "y": np.ones(2)}
    kernel = tk.fit(build, data, label="y", workers=2, **QUICK).model.get_weights()[0]
    # Each unit was kept by no worker, by one or by both.
    _, counts = np.unique(kernel, return_counts=True)
    np.testing.assert_allclose(counts / 400, [0.25, 0.5, 0.25], atol=0.08)


class Autoencoder(keras.Model):
    """A VAE's step, without the sampling that would make it incomparable."""

    def __init__(self):
        super().__init__()
        self.encoder = keras.Sequential([keras.Input((3,)), layers.Dense(4)])
        self.decoder = keras.Sequential([keras.Input((2,)), layers.Dense(3)])
        self.trackers = [keras.metrics.Mean(name) for name in ("loss", "kl")]

    @property
    def metrics(self):
        return self.trackers

    def train_step(self, x):
        with tf.GradientTape() as tape:
            mean, log_variance = ops.split(self.encoder(x), 2, axis=1)
            kl = ops.mean(ops.sum(mean**2 + ops.exp(log_variance) - 1 - log_variance, axis=1)) / 2
            loss = kl + ops.mean(keras.losses.mean_squared_error(x, self.decoder(mean)))
        gradients = tape.gradient(loss, self.trainable_weights)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        for tracker, value in zip(self.trackers, (loss, kl), strict=True):
            tracker.update_state(value)
        return {tracker.name: tracker.result() for tracker in self.trackers}


class Adversaries(keras.Model):
    def __init__(self):
        super().__init__()
        self.forger = keras.Sequential([keras.Input((3,)), layers.Dense(3)])
        self.judge = keras.Sequential([keras.Input((3,)), layers.Dense(1)])

    def compile(self, *_):
        super().compile()
        self.optimizers = [keras.optimizers.Adam(0.01), keras.optimizers.SGD(0.1)]

    def train_step(self, x):
        logs, entropy = {}, keras.losses.BinaryCrossentropy(from_logits=True)
        for name, optimizer in zip(("judge", "forger"), self.optimizers, strict=True):
            with tf.GradientTape() as tape:
                real, fake = self.judge(x), self.judge(self.forger(ops.sin(x)))
                logs[name] = entropy(ops.ones_like(real), real - fake if name == "judge" else fake)
            weights = getattr(self, name).trainable_weights
            optimizer.apply(tape.gradient(logs[name], weights), weights)
        return logs


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Autoencoder, Adversaries])
def test_a_train_step_with_no_call(kind):
    data = rows(22)
    assert_parity(lambda: compiled(kind(), None), data, data["x"], features="x")


class ByHand(Subclassed):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = ops.mean((self(x) - y) ** 2)
        for weight, gradient in zip(self.weights, tape.gradient(loss, self.weights), strict=True):
            self.subtract(weight, 0.05 * gradient)
        return {"error": loss}

    def subtract(self, weight, change):
        weight.assign_sub(change)


class BehindKeras(ByHand):
    def subtract(self, weight, change):
        weight.value.assign_sub(change)


@pytest.mark.parametrize("kind", [ByHand, BehindKeras])
def test_a_train_step_that_assigns_its_weights(kind):
    data = rows()
    assert_parity(lambda: compiled(kind(), None), data, data["x"], data["y"], label="y", features="x")


class OwnSum(Subclassed):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            total = tf.reduce_sum((self(x) - y) ** 2) / 16
            loss = total + tf.sqrt(keras.losses.MeanAbsoluteError()(y, self(x)))
        self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
        return {"total": total, "error": loss}


class OwnLoss(Subclassed):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return super().compute_loss(x, y, y_pred) + 0.1 * ops.sum(y_pred**2)


class WithGradientPenalty(Subclassed):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            with tf.GradientTape() as inner:
                inner.watch(x)
                predicted = self(x)
            loss = ops.mean((predicted - y) ** 2) + ops.mean(inner.gradient(predicted, x) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
        return {"error": loss}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [OwnSum, OwnLoss, WithGradientPenalty])
def test_a_models_own_loss_need_not_be_a_mean(kind):
    data = rows(22)
    given = {"label": "y", "features": "x", "splits": kind is not WithGradientPenalty}
    assert_parity(lambda: compiled(kind()), data, data["x"], data["y"], **given)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: keras.Sequential([layers.Dense(1)]), "not compiled. Call model.compile"),
        (lambda: None, "`build` returned None"),
        (lambda: compiled(around(), lambda y, p: ops.log(-(p**2) - 1)), "NaN or infinite.*learning rate"),
        (lambda: compiled(keras.Sequential([keras.Input((3,)), layers.Dense(2)]), "cce"), "cce"),
    ],
    ids=[
        "uncompiled",
        "no model",
        "nan",
        "unknown loss",
    ],
)
def test_refusals(build, message):
    refusal(message, build, rows(), label="y", features="x", workers=2)


def test_a_label_that_does_not_fit_the_output():
    def build():
        return compiled(keras.Sequential([keras.Input((3,)), layers.Dense(3)]), "categorical_crossentropy")

    refusal(r"(?s)[Ll]abel 'k'.*\(None,\).*\(None, 3\).*sparse_", build, rows(), label="k", features="x")
