"""A `Result`: its scores, its optimizer and its timings, from `fit` and from `load`."""

import functools
import json
import os
import shutil
import time

import drivers
import keras
import linear
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from paths import FIXTURES

import tensorkiln as tk
from tensorkiln.errors import ArgumentError, ModelError, StorageError
from tensorkiln.timings import PHASES

ROWS, OTHER = linear.rows(), linear.rows(seed=1, slope=1)
X = np.column_stack([ROWS["a"], ROWS["b"]])


def build(**options):
    model = linear.build()
    model.compile(keras.optimizers.Adam(0.1, **options), "mse")
    return model


def state(model):
    return [np.asarray(each) for each in (*model.weights, *model.optimizer.variables)]


def assert_same_state(ours, theirs):
    for own, expected in zip(state(ours), state(theirs), strict=True):
        np.testing.assert_allclose(own, expected, atol=1e-5)


def facts(result):
    return result.step, result.metrics, result.history, result.evaluations, result.scores


@pytest.mark.parametrize("export", ["last", False])
def test_a_run_is_loaded_whole_in_a_new_process(export, tmp_path):
    run = tmp_path / "run"
    result = linear.fit(run, build, validation=OTHER, epochs=2, shuffle=False, export=export)
    code = f"import sys, tensorkiln as tk; print(tk.load({str(run)!r}).history, 'tensorflow' in sys.modules)"
    assert f"{result.history} False" in drivers.finished(drivers.write(tmp_path / "next.py", code))[0]
    loaded = tk.load(run)
    assert (*facts(loaded), loaded.timings, loaded.export_dir) == (
        *facts(result),
        result.timings,
        result.export_dir,
    )
    keras.utils.set_random_seed(0)
    oracle = build()
    oracle.fit(X, ROWS["y"], batch_size=10, epochs=2, shuffle=False, verbose=0)
    assert_same_state(result.model, oracle)
    assert_same_state(loaded.model, oracle)
    assert tk.evaluate(loaded, OTHER)["loss"] == pytest.approx(result.scores["val_loss"])

    copy = tk.load(loaded.export(tmp_path / "copy"))
    assert (facts(copy), int(copy.model.optimizer.iterations)) == (facts(result), 0)
    np.testing.assert_allclose(tk.predict(copy, ROWS)["prediction"], oracle(X)[:, 0], atol=1e-5)


def test_an_optimizers_state_that_is_gone_is_reported(tmp_path):
    linear.fit(tmp_path, build, export="last")
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.warns(UserWarning, match="optimizer starts afresh"):
        assert int(tk.load(tmp_path).model.optimizer.iterations) == 0


@pytest.mark.slow
def test_a_sharded_tables_accumulators_come_with_the_model(tmp_path):
    def with_table():
        stack = [keras.Input((), dtype="int64"), tk.layers.ShardedEmbedding(7, 2), layers.Dense(1)]
        model = keras.Sequential(stack)
        model.compile(keras.optimizers.Adagrad(0.1), "mse")
        return model

    ids = np.arange(40) % 5
    result = linear.fit(
        tmp_path, with_table, {"id": ids, "y": ROWS["y"]}, workers=2, shuffle=False, export="last"
    )
    keras.utils.set_random_seed(0)
    oracle = with_table()
    oracle.fit(ids, ROWS["y"], batch_size=10, shuffle=False, verbose=0)
    assert_same_state(result.model, oracle)
    assert_same_state(tk.load(tmp_path).model, oracle)


class TwoOptimizers(keras.Model):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.other = layers.Dense(3), layers.Dense(1), keras.optimizers.Adam(0.01)

    def call(self, x):
        return self.second(self.first(x))

    def train_step(self, data):
        for layer, optimizer in ((self.first, self.other), (self.second, self.optimizer)):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(data[0])[:, 0] - data[1]) ** 2)
            optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
        return {"loss": loss}


def test_every_optimizer_of_a_models_own_step_has_its_state(tmp_path):
    def own():
        model = TwoOptimizers()
        model.compile("rmsprop")
        return model

    linear.fit(tmp_path, own, features=["a", "b"], export="last")
    model = tk.load(tmp_path, build=own).model
    assert (int(model.optimizer.iterations), int(model.other.iterations)) == (4, 4)
    assert all(np.any(each) for each in (*model.optimizer.variables, *model.other.variables))


def test_what_is_no_finished_run_is_refused(tmp_path):
    with pytest.raises(StorageError, match="SavedModel"):
        tk.load(tmp_path)
    with pytest.raises(ArgumentError, match="a path or a URI"):
        tk.load(None)
    shutil.copytree(FIXTURES / "export-v1", tmp_path / "other", ignore=shutil.ignore_patterns("assets.extra"))
    with pytest.raises(ModelError, match="made otherwise"):
        tk.load(tmp_path / "other")


def test_an_export_of_the_first_format_is_loaded():
    loaded = tk.load(FIXTURES / "export-v1")
    assert loaded.step > 0
    assert (loaded.metrics, loaded.export_dir) == ({}, str(FIXTURES / "export-v1"))
    assert loaded.model.get_weights()


def test_a_folder_without_its_record_tells_only_of_the_weights_that_are_loaded(tmp_path, monkeypatch):
    first, second = (linear.fit(tmp_path, build, validation=OTHER, epochs=n, export="last") for n in (1, 2))
    for record in tmp_path.rglob("result.json"):  # as a run that was made before there were any
        record.unlink()
    assert facts(tk.load(first.export_dir)) == facts(first)
    assert facts(tk.load(tmp_path)) == facts(second)

    cluster = {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 1}}))
    with pytest.raises(ArgumentError, match="is_chief"):
        tk.load(tmp_path).publish(tmp_path / "served")


ENDINGS = {
    "best": {"export": "best"},
    "early": {
        "callbacks": [keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)],
        "workers": 2,
    },
    "average": {"build": functools.partial(build, use_ema=True, ema_momentum=0.9)},
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_scores_are_those_of_the_weights_that_it_holds(ending):
    result = linear.fit(**{"build": build, "validation": OTHER, "epochs": 9} | ENDINGS[ending])
    assert result.scores == {
        "val_loss": pytest.approx(linear.loss_of(linear.weights(result), OTHER), rel=1e-4)
    }
    assert result.scores["val_loss"] != pytest.approx(result.metrics["val_loss"], rel=1e-2)


def test_time_is_counted_in_the_phase_where_it_is_spent():
    """Sleeping sets only a floor, so a slow machine cannot fail this."""

    def slow_in_worker_1(*_):
        time.sleep(0.1 * int(os.environ["TENSORKILN_RANK"]))

    callbacks = [
        keras.callbacks.LambdaCallback(
            on_train_batch_begin=slow_in_worker_1, on_test_begin=lambda _: time.sleep(0.3)
        )
    ]
    own = functools.partial(linear.build, layers=lambda: [layers.Normalization()])
    began = time.perf_counter()
    timings = linear.fit(None, own, validation=OTHER, workers=2, callbacks=callbacks, export="last").timings
    assert sum(timings.values()) <= time.perf_counter() - began
    assert tuple(timings) == PHASES
    assert [name for name, seconds in timings.items() if seconds <= 0] == ["slots"]
    assert timings["validating"] >= 0.3
