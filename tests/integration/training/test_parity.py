"""N workers give the weights, loss and metrics of plain Keras."""

import functools
import os
import subprocess
import sys

import drivers
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from oracle import QUICK, assert_parity, rows
from paths import SUPPORT

import tensorkiln as tk
from tensorkiln.data.shards.schedule import Schedule
from tensorkiln.data.sources.tables import TableSource

REDUCTIONS = ["sum_over_batch_size", "sum", "mean", "mean_with_sample_weight", "none"]


def classifier(**options):
    model = keras.Sequential([keras.Input((3,)), layers.Dense(4, "tanh"), layers.Dense(1, "sigmoid")])
    metrics = ["accuracy", keras.metrics.AUC(name="auc"), keras.metrics.RootMeanSquaredError()]
    options = {"metrics": metrics, "weighted_metrics": ["mae"]} | options
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "binary_crossentropy", **options)
    return model


def plain(loss="mse", optimizer=None, activation=None, middle=(), **options):
    model = keras.Sequential(
        [keras.Input((3,)), layers.Dense(4, "tanh"), *middle, layers.Dense(1, activation)]
    )
    model.compile(optimizer or keras.optimizers.SGD(0.05), loss, **options)
    return model


@pytest.mark.parametrize(
    ("workers", "count", "batch_size"),
    [(1, 23, 7), (2, 22, 7), (3, 23, 7), (3, 2, 7), (2, 5, 1)],
    ids=["alone", "last batch of one row", "three", "fewer rows than workers", "one row a step"],
)
def test_any_number_of_workers(workers, count, batch_size):
    data = rows(count)
    given = {"label": "c", "weight": "w", "features": "x", "workers": workers, "batch_size": batch_size}
    assert_parity(classifier, data, data["x"], data["c"], data["w"], validates=True, **given)


def test_skewed_and_empty_shards(monkeypatch):
    data, starts = rows(), [0, 0, 20, 23]

    def deal(self, rank, workers, seed):
        return self.table.slice(starts[rank], starts[rank + 1] - starts[rank]).to_batches()

    monkeypatch.setattr(TableSource, "deal", deal)
    schedule = Schedule(np.diff(starts).tolist(), 5)
    used = schedule.positions(0, schedule.steps) + starts[:-1]
    order = np.concatenate([np.arange(a, b) for a, b in zip(used[:-1].flat, used[1:].flat, strict=True)])
    assert sorted(order) == list(range(23))
    assert_parity(
        plain, data, data["x"][order], data["y"][order], label="y", features="x", workers=3, batch_size=5
    )


def every_reduction():
    x = keras.Input((3,), name="x")
    hidden = layers.Dense(4, "tanh")(x)
    model = keras.Model(x, [layers.Dense(1, name=name)(hidden) for name in REDUCTIONS])
    model.compile(keras.optimizers.SGD(0.005), [keras.losses.MeanSquaredError(name) for name in REDUCTIONS])
    return model


@pytest.mark.slow
@pytest.mark.parametrize("weight", [None, "w"])
def test_every_loss_reduction(weight):
    data = rows(22)
    label = dict.fromkeys(REDUCTIONS, "y")
    weights = weight and [data[weight]] * 5
    assert_parity(every_reduction, data, data["x"], [data["y"]] * 5, weights, label=label, weight=weight)


def test_class_weights():
    def build():
        model = keras.Sequential([keras.Input((3,), name="x"), layers.Dense(3, "softmax")])
        model.compile("adam", "sparse_categorical_crossentropy", weighted_metrics=["accuracy"])
        return model

    data = rows()
    assert_parity(build, data, data["x"], data["k"], label="k", class_weight={0: 3.0, 2: 0.5})


def root_of_mean(y, predicted):
    return ops.sqrt(ops.mean(ops.square(y - predicted)))


def centred(y, predicted):
    """A value per row, each of which depends on the other rows."""
    return ops.mean(ops.square(y - predicted + ops.mean(predicted, axis=0)), axis=-1)


def contrastive(y, predicted):
    return ops.logsumexp(ops.matmul(predicted, ops.transpose(y)), axis=1) - (predicted * y)[:, 0]


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["dice", root_of_mean, centred, contrastive])
def test_losses_of_the_whole_batch(loss):
    data = rows(22)
    build = functools.partial(plain, loss, activation="sigmoid")
    assert_parity(build, data, data["x"], data["c"], label="c", features="x")


def padded(lists, value=0):
    width = max(map(len, lists))
    return np.array([[*each, *[value] * (width - len(each))] for each in lists])


@pytest.mark.slow
@pytest.mark.parametrize("masks", ["by the embedding", "by ignore_class"])
def test_masked_losses_on_padded_lists(masks):
    is_masked = masks == "by the embedding"

    def build():
        tokens = keras.Input((None,), dtype="int32", name="tokens")
        model = keras.Model(tokens, layers.Dense(3)(layers.Embedding(9, 4, mask_zero=is_masked)(tokens)))
        loss = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=None if is_masked else -1)
        model.compile(keras.optimizers.SGD(0.5), loss, weighted_metrics=["accuracy"] if is_masked else None)
        return model

    rng = np.random.default_rng(0)
    # Each batch has a list of five, so Keras's batches are as wide as ours.
    tokens = [rng.integers(1, 9, rng.integers(1, 4) if row % 7 else 5).tolist() for row in range(22)]
    data, filler = (
        {"tokens": tokens, "tags": [[token % 3 for token in each] for each in tokens]},
        is_masked - 1,
    )
    x, y = padded(tokens), padded(data["tags"], filler)
    assert_parity(build, data, x, y, label="tags", pad={"tags": filler})


class Penalty(layers.Layer):
    def __init__(self, penalty):
        super().__init__()
        self.penalty = penalty

    def call(self, x):
        self.add_loss(self.penalty(x))
        return x


PENALTIES = {
    "mean": lambda x: 0.1 * ops.mean(x**2),
    "sum": lambda x: 0.01 * ops.sum(x**2),
    "sum and mean": lambda x: 0.01 * ops.sum(x**2) + 0.1 * ops.mean(ops.abs(x)),
    "sum over the row count": lambda x: ops.sum(x**2) / ops.cast(ops.shape(x)[0], "float32"),
    "of a mean": lambda x: ops.sum(ops.square(ops.mean(x, axis=0) - 0.3)),
    "of the largest": lambda x: ops.max(x),
    "by row": lambda x: 0.01 * ops.sum(x**2, axis=1),
    "masked mean": lambda x: ops.sum(ops.relu(x)) / (1 + ops.sum(ops.cast(x > 0, "float32"))),
}


def test_regularisers_added_losses_constraints_clipping_and_schedules():
    def build():
        regularised = layers.Dense(
            4,
            kernel_regularizer=keras.regularizers.L2(0.1),
            activity_regularizer=keras.regularizers.L1(0.01),
            kernel_constraint=keras.constraints.MaxNorm(0.7),
        )
        rate = keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
        optimizer = keras.optimizers.SGD(rate, global_clipnorm=1.0, weight_decay=0.01)
        return plain(optimizer=optimizer, middle=[regularised, Penalty(PENALTIES["mean"])])

    data = rows(22)
    assert_parity(build, data, data["x"], data["y"], label="y", features="x", validates=True)


@pytest.mark.slow
def test_added_losses_of_any_form():
    data = rows(22)
    build = lambda: plain(middle=list(map(Penalty, PENALTIES.values())))  # noqa: E731
    assert_parity(build, data, data["x"], data["y"], label="y", features="x")


class WorstError(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="worst")
        self.worst = self.add_variable((), "zeros")

    def update_state(self, y, predicted, sample_weight=None):
        self.worst.assign(ops.maximum(self.worst, ops.max(ops.abs(y - predicted))))

    def result(self):
        return ops.copy(self.worst.value)


@pytest.mark.slow
def test_metrics_that_are_no_sum():
    def build():
        own = [keras.metrics.R2Score(), keras.metrics.PearsonCorrelation(axis=0)]
        return plain(metrics=[WorstError(), root_of_mean, *own])

    data = rows(24)
    assert_parity(build, data, data["x"], data["y"], label="y", features="x", validates=True)


@pytest.mark.parametrize("form", [list, dict])
def test_several_named_inputs_and_outputs(form):
    def build():
        inputs = {"x": keras.Input((3,), name="x"), "extra": keras.Input((1,), name="extra")}
        hidden = layers.Concatenate()(list(inputs.values()))
        outputs = {
            "value": layers.Dense(1, name="value")(hidden),
            "kind": layers.Dense(3, name="kind")(hidden),
        }
        model = keras.Model(*(each if form is dict else list(each.values()) for each in (inputs, outputs)))
        loss = {"value": "mse", "kind": keras.losses.SparseCategoricalCrossentropy(from_logits=True)}
        model.compile("sgd", loss, loss_weights={"value": 0.5, "kind": 2.0}, metrics={"kind": ["accuracy"]})
        return model

    data = rows(22)
    x, y = {"x": data["x"], "extra": data["w"][:, None]}, {"value": data["y"], "kind": data["k"]}
    x, y = (each if form is dict else list(each.values()) for each in (x, y))
    label = {"kind": "k", "value": "y"}
    result, model = assert_parity(build, data, x, y, label=label, features={"extra": "w"}, export="last")
    scored, expected = tk.predict(result, data), model(x)
    np.testing.assert_allclose(scored["kind"], expected["kind" if form is dict else 1], atol=1e-5)
    np.testing.assert_allclose(scored["value"], expected["value" if form is dict else 0][:, 0], atol=1e-5)


def embedding(size=10):
    model = keras.Sequential(
        [keras.Input((), dtype="int32", name="k"), layers.Embedding(size, 4), layers.Dense(1)]
    )
    model.compile(keras.optimizers.Adam(0.05), "mse")
    return model


@pytest.mark.slow
def test_embeddings_under_adam():
    data = rows(22)
    assert_parity(embedding, data, data["k"], data["y"], label="y", workers=3)


class Traffic(keras.callbacks.Callback):
    """Logs the bytes that this worker's mesh sent in the last step."""

    def on_train_batch_begin(self, batch, logs=None):
        frame = sys._getframe()
        while "worker" not in frame.f_locals:
            frame = frame.f_back
        self.mesh = frame.f_locals["worker"].mesh
        self.before = self.mesh.bytes_sent

    def on_train_batch_end(self, batch, logs=None):
        self.sent = self.mesh.bytes_sent - self.before

    def on_epoch_end(self, epoch, logs=None):
        logs["sent"] = self.sent


@pytest.mark.slow
def test_the_exchange_does_not_grow_with_the_table():
    given = {"label": "y", "workers": 2, "batch_size": 8, "callbacks": [Traffic()], **QUICK}
    small, large = (tk.fit(functools.partial(embedding, size), rows(), **given) for size in (10, 100_000))
    assert 0 < small.metrics["sent"] == large.metrics["sent"]


@pytest.mark.slow
@pytest.mark.parametrize("option", ["jit_compile", "run_eagerly"])
def test_ways_to_run_a_step(option):
    def build():
        middle = [Penalty(PENALTIES["sum"])]
        return plain(keras.losses.MeanSquaredError("sum"), middle=middle, **{option: True})

    data = rows(22)
    assert_parity(
        build, data, data["x"], data["y"], label="y", features="x", epochs=1, splits=option == "jit_compile"
    )


@pytest.mark.slow
def test_mixed_precision_with_loss_scaling():
    def build():
        stack = [keras.Input((3,), name="x"), layers.Dense(4, dtype="mixed_float16"), layers.Dense(1)]
        model = keras.Sequential(stack)
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.05), 128.0), "mse")
        return model

    data = rows(22)
    assert_parity(build, data, data["x"], data["y"], label="y", tolerance=3e-3)  # float16 has 11 bits


@pytest.mark.slow
def test_a_step_that_must_exchange_midway_runs_uncompiled(capsys):
    data = rows(22)
    build = functools.partial(plain, "dice", activation="sigmoid", jit_compile=True)
    assert_parity(build, data, data["x"], data["c"], label="c", features="x", epochs=1, verbose=True)
    assert "runs without jit_compile" in capsys.readouterr().err


@pytest.mark.slow
def test_gradient_accumulation():
    def build():
        return plain(optimizer=keras.optimizers.Adam(0.01, gradient_accumulation_steps=3))

    data = rows(22)
    assert_parity(build, data, data["x"], data["y"], label="y", features="x")


class Recorder(layers.Layer):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def call(self, ids, training=False):
        def record(values):
            with open(f"{self.folder}/{training}-{os.getpid()}", "a") as file:
                print(*values[:, 0].astype(int), file=file)

        with tf.control_dependencies(
            [tf.numpy_function(record, [ids], [])] if tf.is_symbolic_tensor(ids) else []
        ):
            return tf.identity(ids)

    def compute_output_shape(self, shape):
        return shape


def test_every_row_once_per_epoch_in_a_new_order(tmp_path):
    def build():
        model = keras.Sequential([keras.Input((1,)), Recorder(str(tmp_path)), layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.0), "mse")
        return model

    data = {"id": np.arange(101), "y": np.zeros(101)}
    tk.fit(build, data, label="y", validation=data, workers=3, epochs=2, batch_size=16, **QUICK)
    orders = []
    for training in (True, False):
        steps = [path.read_text().splitlines() for path in tmp_path.glob(f"{training}-*")]
        assert [len(lines) for lines in steps] == [
            14
        ]  # nothing is known of Python code, so the chief runs it
        for epoch in (slice(7), slice(7, 14)):
            orders.append([int(row) for lines in steps for line in lines[epoch] for row in line.split()])
            assert sorted(orders[-1]) == list(range(101))
    assert orders[0] != orders[1]


ON_COLLECTIVES = """
import numpy as np, oracle, test_parity, tensorkiln as tk
data = oracle.rows(22)
oracle.assert_parity(test_parity.classifier, data, data["x"], data["c"], label="c", features="x", validates=True)
"""


@pytest.mark.slow
def test_tensorflows_collectives_as_on_gpus():
    isolated = drivers.loopback_only()
    environment = os.environ | {
        "TENSORKILN_EXCHANGE": "tensorflow",
        "PYTHONPATH": os.pathsep.join([os.path.dirname(__file__), str(SUPPORT)]),
    }
    done = subprocess.run(
        [*isolated, sys.executable, "-c", ON_COLLECTIVES], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
