"""All that `fit` offers, on sharded tables: checkpoints, the best weights, averages, warm starts and exports."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import click_models as models
import keras
import numpy as np
import pytest
import tensorflow as tf
from click_models import (
    PLAIN,
    SHARDED,
    USERS,
    assert_same_bits,
    clicks,
    fit,
    looked_up,
    recommender,
    table,
    words,
)
from keras import layers
from oracle import assert_same_logs, assert_same_weights, refusal
from paths import FIXTURES

import tensorkiln as tk
from tensorkiln.runs import RunFolder

slow = pytest.mark.slow
build, DATA, HELD_OUT = functools.partial(recommender, SHARDED), clicks(), clicks(16, seed=1)
ONLY_TENSORFLOW = """
import json, sys, tensorflow as tf
given = {name: tf.constant(values, tf.int64) for name, values in json.loads(sys.argv[2]).items()}
(scores,) = tf.saved_model.load(sys.argv[1]).signatures["serving_default"](**given).values()
assert not any(name.startswith("tensorkiln") for name in sys.modules)
print(scores.numpy().tolist())
"""


def scores(model):
    return tk.predict(model, HELD_OUT)["prediction"]


def newest_parts(folder):
    return sorted(max((folder / "checkpoints").iterdir()).glob("part-*"))


def test_a_run_resumes_on_other_workers_past_a_damaged_part_and_is_exported(tmp_path, caplog):
    given = {"model_dir": tmp_path, "checkpoint_steps": 5, "ema_decay": 0.7}
    fit(build, DATA, workers=3, **given)
    parts = newest_parts(tmp_path)
    assert [part.name for part in parts] == [f"part-0000{rank}.bin" for rank in range(3)]
    parts[1].write_bytes(parts[1].read_bytes()[::-1])
    resumed = fit(build, DATA, workers=2, epochs=3, export="last", **given)
    assert "part-00001.bin fails its checksum" in caplog.text
    expected = fit(functools.partial(recommender, PLAIN), DATA, workers=1, epochs=3, ema_decay=0.7)
    assert_same_weights(resumed.model, expected.model)
    assert_same_logs(resumed.history, expected.history)
    np.testing.assert_allclose(scores(tmp_path), expected.model(models.features(HELD_OUT))[:, 0], atol=1e-5)
    assert RunFolder(tmp_path).latest().arrays["tables/0/Adagrad/accumulator"].shape[0] in (
        USERS,
        models.ITEMS,
    )


@slow
def test_every_way_to_a_trained_model_gives_the_same_scores(tmp_path):
    exported = fit(build, DATA, model_dir=tmp_path / "exported", export="last", validation=HELD_OUT)
    kept = fit(build, DATA, model_dir=tmp_path / "kept", workers=3, summaries="histograms")
    expected = exported.model(models.features(HELD_OUT))[:, 0]
    for model in (exported, kept, kept.export(tmp_path / "later")):
        np.testing.assert_allclose(scores(model), expected, atol=1e-5)
    for model, workers in ((kept, 2), (tmp_path / "kept", 1), (exported.export_dir, 3)):
        loss = tk.evaluate(model, HELD_OUT, workers=workers, verbose=False)["loss"]
        assert loss == pytest.approx(exported.metrics["val_loss"], rel=1e-5)
    given = json.dumps({name: values.tolist() for name, values in models.features(HELD_OUT).items()})
    printed = subprocess.check_output([sys.executable, "-c", ONLY_TENSORFLOW, exported.export_dir, given])
    np.testing.assert_allclose(np.ravel(json.loads(printed)), expected, atol=1e-6)
    with pytest.raises(tk.TensorkilnError, match=r"users.. takes ids from 0 to 10.*11"):
        tk.predict(exported, HELD_OUT | {"user": np.full(16, USERS)})
    again = fit(build, DATA, model_dir=tmp_path / "exported", export="last", validation=HELD_OUT)
    assert again.export_dir == exported.export_dir


class Halve(keras.callbacks.Callback):
    """Replaces the weights, and calls the model, as callbacks do."""

    def on_epoch_end(self, epoch, logs=None):
        self.model.set_weights([each / 2 for each in self.model.get_weights()])
        logs["score"] = float(self.model.predict(models.features(HELD_OUT), verbose=0).sum())


class KeepTheBest(keras.callbacks.Callback):
    least, kept = np.inf, None

    def on_epoch_end(self, epoch, logs=None):
        if logs["val_loss"] < self.least:
            self.least, self.kept = logs["val_loss"], self.model.get_weights()

    def on_train_end(self, logs=None):
        self.model.set_weights(self.kept)


BEST = {
    "the user's own best": lambda: {"callbacks": [KeepTheBest()]},
    "early stopping": lambda: {
        "callbacks": [keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True)]
    },
    "the best export": lambda: {"export": "best", "ema_decay": 0.5},
    "a callback of the user's": lambda: {"callbacks": [Halve()], "ema_decay": 0.9},
}


@slow
@pytest.mark.parametrize("way", BEST)
def test_weights_that_are_kept_or_replaced_survive_a_change_of_workers(way, tmp_path):
    expected = fit(functools.partial(recommender, PLAIN), DATA, validation=HELD_OUT, epochs=5, **BEST[way]())
    assert "callback" in way or np.argmin(expected.history["val_loss"]) < 3
    for workers, epochs in ((1, 3), (2, 4), (3, 5)):
        given = {"workers": workers, "epochs": epochs, "model_dir": tmp_path, "resume": True}
        result = fit(build, DATA, validation=HELD_OUT, **given, **BEST[way]())
    assert_same_weights(result.model, expected.model)
    assert_same_logs(result.history, expected.history)


@slow
@pytest.mark.parametrize(("old_kind", "kind"), [(SHARDED, SHARDED), (PLAIN, SHARDED), (SHARDED, PLAIN)])
def test_a_warm_start_moves_rows_with_their_tokens(old_kind, kind):
    monday, tuesday = words("aaabbcdde"), words("xxxxyyyeeb")

    def two_days(first, second, workers):
        old = fit(functools.partial(looked_up, first), monday, export="last", workers=workers)
        source = old.export_dir if first == second else old
        return fit(functools.partial(looked_up, second, 5), tuesday, warm_start=source, workers=workers + 1)

    ours, expected = two_days(old_kind, kind, 2).model, two_days(PLAIN, PLAIN, 1).model
    assert ours.get_layer("lookup").get_vocabulary() == ["[UNK]", "x", "y", "b", "e"]
    assert_same_weights(ours, expected)


@slow
def test_a_large_vocabulary_is_stored_in_arrays_and_is_continued(tmp_path):
    def day(first):
        ids = np.arange(first, first + 120_000)
        return {"word": [f"é{each}" for each in ids], "y": np.float32(ids % 2)}

    given = {"batch_size": 40_000, "epochs": 1, "export": "last"}
    large = functools.partial(looked_up, SHARDED, 130_001)
    fit(large, day(0), model_dir=tmp_path, **given)
    old = fit(large, day(0), model_dir=tmp_path, **given | {"epochs": 2})
    assert "é119999" not in (Path(old.export_dir) / "assets.extra/keras.json").read_text()
    assert len(RunFolder(tmp_path).latest().arrays["model/index"]) < 1000
    new = fit(large, day(20_000), warm_start=tmp_path, **given)
    then, now = (each.model.get_layer("lookup").get_vocabulary() for each in (old, new))
    assert then[1:] == sorted(day(0)["word"], reverse=True)
    assert set(day(20_000)["word"]) < set(now) and len(now) == 130_001
    absent = [n for n, token in enumerate(now) if n and int(token[1:]) < 20_000]
    assert len(absent) == 10_000 and [then[n] for n in absent] == [now[n] for n in absent]
    np.testing.assert_array_equal(*(each.model.get_weights()[0][absent] for each in (old, new)))
    some = {"word": ["é7", "é139999", "unknown"]}
    np.testing.assert_allclose(
        tk.predict(new, some)["prediction"], new.model(tf.constant(some["word"]))[:, 0], 1e-5
    )


@slow
def test_a_layer_in_bfloat16_keeps_its_table_in_float32():
    def halved(kind):
        user = keras.Input((), dtype="int64", name="user")
        model = keras.Model(user, layers.Dense(1)(table(kind, USERS, 2, dtype="mixed_bfloat16")(user)))
        model.compile("sgd", "mse")
        return model

    data = {name: DATA[name] for name in ("user", "y")}
    assert_same_weights(
        *(fit(functools.partial(halved, kind), data).model for kind in (SHARDED, PLAIN)), 1e-3
    )


@slow
def test_an_export_with_a_transform_is_evaluated_without_loading_its_tables_whole():
    def shifted(columns):
        return columns | {"user": (columns["user"] + 1) % USERS}

    result = fit(build, DATA, transform=shifted, export="last", validation=HELD_OUT)
    loss = tk.evaluate(result.export_dir, HELD_OUT, workers=2, verbose=False)["loss"]
    assert loss == pytest.approx(result.metrics["val_loss"], rel=1e-5)


@slow
def test_other_first_rows_are_another_run(tmp_path):
    def loading(value):
        model = build()
        model.get_layer("users").set_weights([np.full((USERS, 3), value)])
        return model

    first = fit(lambda: loading(0.1), DATA, model_dir=tmp_path, shuffle=True)
    assert_same_bits(fit(lambda: loading(0.1), DATA, model_dir=tmp_path, shuffle=True, workers=3), first)
    with pytest.raises(tk.TensorkilnError, match="the first rows of the sharded tables"):
        fit(lambda: loading(0.2), DATA, model_dir=tmp_path, shuffle=True, epochs=3)


def test_an_id_out_of_range_is_named_with_its_layer():
    data = DATA | {"seen": np.where(np.arange(120).reshape(40, 3) == 100, 7, DATA["seen"])}
    refusal("Layer 'items' takes ids from 0 to 6, but got the id 7", build, data, label="y", workers=2)


def huge():
    user = keras.Input((), dtype="int64", name="user")
    model = keras.Model(user, layers.Dense(1)(table(SHARDED, 10**11, 32)(user)))
    model.compile("adagrad", "mse")
    return model


def reading_the_table():
    class Scores(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.users = table(SHARDED, USERS, 1)

        def call(self, ids, training=False):
            return self.users(ids) + (0 if training else tf.reduce_sum(self.users.weights[0]))

    model = keras.Sequential([keras.Input((), dtype="int64", name="user"), Scores()])
    model.compile("sgd", "mse")
    return model


def stepping(use):
    class Model(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(self(data[0])) + use.get("loss", lambda _: 0)(self)
            gradients = use.get("gradients", list)(tape.gradient(loss, self.trainable_weights))
            self.optimizer.apply(gradients, self.trainable_weights)
            return {"loss": loss}

    model = Model([keras.Input((), dtype="int64", name="user"), table(SHARDED, USERS, 1)])
    model.compile("sgd")
    return model


REFUSED = {
    r"25,600\.0 GB of sharded tables.*Use [\d,]+ workers": (huge, {}),
    "RMSprop has no such form": (functools.partial(build, "RMSprop"), {}),
    "SGD with momentum has no": (functools.partial(build, "SGD", {"momentum": 0.5}), {}),
    "Pass ema_decay": (functools.partial(build, "SGD", {"use_ema": True}), {}),
    "ModelCheckpoint needs the whole": (build, {"callbacks": [keras.callbacks.ModelCheckpoint("no.keras")]}),
    "The model reads the table": (reading_the_table, {"export": "last"}),
    "The step reads the table": (
        lambda: stepping({"loss": lambda model: tf.nn.l2_loss(model.weights[0])}),
        {},
    ),
    "computes with the gradient": (
        lambda: stepping({"gradients": lambda g: tf.clip_by_global_norm(g, 1)[0]}),
        {},
    ),
    "within a tf.function": (
        lambda: stepping({"loss": lambda model: tf.function(model.layers[0])(tf.constant([0]))[0, 0]}),
        {},
    ),
}


@pytest.mark.parametrize(
    "match", [pytest.param(each, marks=[slow] * bool(n)) for n, each in enumerate(REFUSED)]
)
def test_what_needs_the_whole_table_is_refused(match):
    make, given = REFUSED[match]
    data = (
        DATA if make is build or isinstance(make, functools.partial) else {k: DATA[k] for k in ("user", "y")}
    )
    refusal(match, make, data, label="y", workers=2, **given)


def test_a_stored_run_in_parts_scores_and_resumes(tmp_path):
    """Three workers wrote it, as checkpoint 2 and export 4, with its tokens in arrays. Never write it again."""
    run, some = shutil.copytree(FIXTURES / "run-v2", tmp_path / "run"), {"word": ["a", "e", "z"]}
    expected = [1.7423923, 0.9829544, 0.5596128]
    np.testing.assert_allclose(tk.predict(run, some)["prediction"], expected, rtol=1e-6)
    result = fit(functools.partial(looked_up, SHARDED), words("aaabbcdde"), model_dir=run, resume=True)
    np.testing.assert_allclose(result.model(tf.constant(some["word"]))[:, 0], expected, rtol=1e-6)
