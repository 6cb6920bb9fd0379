"""A model that reads its padding gets one length, in training, validation, `evaluate` and the export."""

import json
from pathlib import Path

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from keras import layers, ops
from oracle import QUICK, assert_same_logs, assert_same_weights, refusal, seeded
from paths import FIXTURES

import tensorkiln as tk
from tensorkiln.api.result import unwrapped
from tensorkiln.model.saved_model.manifest import MANIFEST

GIVEN = {"label": {"score": "y"}, "batch_size": 4, "shuffle": False}


def lists(*lengths):
    rng = np.random.default_rng(len(lengths))
    return {
        "items": [rng.integers(1, 6, n).tolist() for n in lengths],
        "y": rng.random(len(lengths)).tolist(),
    }


TRAINING, HELD_OUT = lists(1, 2, 1, 2, 3, 0, 5, 1, 2, 2), lists(1, 6, 2, 1, 3)
LONGER = lists(2, 9, 1, 7, 9, 3, 8)


def dense(rows, width, filler=0):
    return np.array([row + [filler] * (width - len(row)) for row in rows])


def averaging(masks=False, kernel=1):
    items = keras.Input((None,), dtype="int64", name="items")
    vectors = layers.Embedding(6, 3, mask_zero=masks, embeddings_initializer="he_normal")(items)
    pooled = layers.GlobalAveragePooling1D()(layers.Conv1D(3, kernel)(vectors) if kernel > 1 else vectors)
    dense_layer = layers.Dense(1)
    model = keras.Model(items, {"score": dense_layer(pooled), "each": dense_layer(vectors)})
    model.compile("sgd", {"score": "mse"})
    return model


def alone(model, rows, width):
    """Plain Keras's score for each row by itself, padded to at least `width`."""
    return np.array([model(dense([row], width))["score"][0, 0] for row in rows["items"]])


def error(scores, rows):
    return pytest.approx(np.mean((np.asarray(scores) - rows["y"]) ** 2), rel=1e-5)


def lengths_of(result):
    return unwrapped(result).recipe.lengths


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return tk.fit(
        averaging, TRAINING, validation=HELD_OUT, workers=2, model_dir=folder, verbose=False, **GIVEN
    )


def test_it_trains_as_keras_does_on_lists_padded_to_the_longest(trained):
    model = seeded(averaging)
    x, held_out = ((dense(rows["items"], 6), {"score": np.array(rows["y"])}) for rows in (TRAINING, HELD_OUT))
    history = model.fit(*x, validation_data=held_out, batch_size=4, shuffle=False, verbose=0).history
    assert_same_weights(trained.model, model)
    assert_same_logs({"val_loss": trained.history["val_loss"]}, {"val_loss": history["val_loss"]})


@pytest.mark.parametrize("rows", [HELD_OUT, TRAINING, LONGER])
def test_predict_pads_to_that_length_and_never_beyond(trained, rows):
    scored = tk.predict(trained, pa.table(rows))
    np.testing.assert_allclose(scored["score"], alone(trained.model, rows, 6), atol=1e-6)
    assert list(map(len, scored["each"].to_pylist())) == list(map(len, rows["items"]))


def test_any_server_gives_the_score_of_training(trained, tmp_path):
    for path in (trained.export_dir, trained.export(tmp_path)):
        serve = tf.saved_model.load(path).signatures["serving_default"]
        for items in ([3, 1], [2] * 8):
            served, expected = serve(items=tf.constant([items], tf.int64)), trained.model(dense([items], 6))
            np.testing.assert_allclose(served["score"], expected["score"], atol=1e-6)
            np.testing.assert_allclose(served["each"], expected["each"][:, : len(items)], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "by_path"), [(1, False), (3, True)])
def test_evaluate_agrees_with_predict_on_longer_lists_too(trained, workers, by_path):
    model = trained.export_dir if by_path else trained
    logs = tk.evaluate(model, LONGER, workers=workers, verbose=False)
    assert logs["loss"] == error(alone(trained.model, LONGER, 6), LONGER)


def test_evaluate_scores_rows_at_their_own_lengths_for_an_export_without_one():
    export = FIXTURES / "export-v1-unmasked"
    loss = tk.evaluate(export, LONGER, workers=2, verbose=False)["loss"]
    assert loss == error(tk.predict(export, LONGER)["score"], LONGER)


def test_a_model_that_masks_gets_no_length():
    assert lengths_of(tk.fit(lambda: averaging(masks=True), HELD_OUT, **GIVEN, **QUICK)) == {}


@pytest.mark.slow
def test_lists_that_training_never_pads_get_no_length():
    held_out = lists(3, 8, 1, 4, 5)
    result = tk.fit(lambda: averaging(kernel=3), lists(*[4] * 6), validation=held_out, **GIVEN, **QUICK)
    assert lengths_of(result) == {}
    assert result.metrics["val_loss"] == error(alone(result.model, held_out, 3), held_out)


@pytest.mark.slow
def test_a_loss_that_reads_padding_fixes_the_lists_that_are_in_step_and_not_the_export(tmp_path):
    def tagger():
        items, other = (keras.Input((None,), dtype="int64", name=name) for name in ("items", "other"))
        taste = layers.GlobalAveragePooling1D()(layers.Embedding(6, 1, mask_zero=True)(other))
        model = keras.Model([items, other], ops.squeeze(layers.Embedding(6, 1)(items), -1) + taste)
        model.compile("sgd", "mse")
        return model

    rows = {"items": HELD_OUT["items"], "other": [[1], [2, 3], [4], [5], [1, 1]]}
    rows["y"] = [[0.5] * len(items) for items in rows["items"]]
    result = tk.fit(tagger, rows, label="y", pad={"y": 0}, validation=rows, batch_size=2, **QUICK)
    assert lengths_of(result) == {"feature:items": (6,), "label:y": (6,)}
    manifest = json.loads((Path(result.export(tmp_path)) / MANIFEST).read_text())
    assert manifest["batching"]["lengths"] == {}
    rows["truth"] = rows.pop("y")
    short = {name: values[2:] for name, values in rows.items()}
    expected = result.model.evaluate(
        [dense(short["items"], 6), dense(short["other"], 2)], dense(short["truth"], 6), verbose=0
    )
    assert tk.evaluate(result, short, label="truth", verbose=False)["loss"] == pytest.approx(
        expected, rel=1e-5
    )


def as_dataset(rows):
    ragged = {"items": tf.ragged.constant(rows["items"], tf.int64), "y": rows["y"]}
    return tf.data.Dataset.from_tensor_slices(ragged).map(lambda row: row)


def test_a_dataset_is_read_once_for_its_longest_list(capsys):
    def shard(ctx):
        return as_dataset(TRAINING).shard(ctx.size, ctx.rank)

    result = tk.fit(averaging, shard, workers=2, **GIVEN, **(QUICK | {"verbose": True}))
    assert lengths_of(result) == {"feature:items": (5,)}
    assert "".join(capsys.readouterr()).count("every step pads 'items' to 5") == 1


@pytest.mark.slow
def test_an_endless_dataset_is_refused_unless_it_pads_its_own_batches():
    given = {"label": {"score": "y"}, "max_steps": 2}
    remedy = r"padding of 'items'.*repeats for ever.*fixed length"
    refusal(remedy, averaging, lambda ctx: as_dataset(TRAINING).repeat(), **given)
    result = tk.fit(averaging, lambda ctx: as_dataset(TRAINING).padded_batch(4).repeat(), **given, **QUICK)
    assert (result.step, lengths_of(result)) == (2, {})


@pytest.mark.slow
def test_a_resumed_run_keeps_its_length_on_shorter_lists(tmp_path):
    tk.fit(averaging, HELD_OUT, model_dir=tmp_path, **GIVEN, **QUICK)
    result = tk.fit(averaging, lists(1, 2, 3), model_dir=tmp_path, epochs=2, resume=True, **GIVEN, **QUICK)
    assert (result.step, lengths_of(result)) == (3, {"feature:items": (6,)})


def of_texts(*last, loss="mse"):
    words, vectors = layers.TextVectorization(vocabulary=list("abc")), layers.Embedding(5, 1, "he_normal")
    model = keras.Sequential([keras.Input((), dtype="string", name="text"), words, vectors, *last])
    model.compile("sgd", loss)
    return model


@pytest.mark.slow
def test_texts_that_are_not_masked_are_validated_as_they_are_scored():
    rows = {"text": ["a", "b c a b", "c a", "b", "a a a"], "y": [0.0, 1, 2, 1, 0]}
    given = {"label": "y", "validation": rows, "batch_size": 3, "workers": 2}
    result = tk.fit(lambda: of_texts(layers.GlobalAveragePooling1D()), rows, **given, **QUICK)
    assert result.metrics["val_loss"] == error(tk.predict(result, rows, batch_size=1)["prediction"], rows)


def test_labels_stay_as_long_as_the_texts_that_the_model_pads_by_itself():
    rows = {"text": ["a", "b c", "c a b a", "b"], "y": [[1.0], [0, 1], [1, 1, 0, 0], [0]]}
    given = {"label": "y", "pad": {"y": 0}, "batch_size": 2, "shuffle": False}
    result = tk.fit(of_texts, rows, **given, **QUICK)
    assert (result.step, lengths_of(result)) == (2, {})


def test_a_loss_that_compares_rows_keeps_its_batch_whole():
    def build():
        model = averaging()
        model.compile("sgd", {"score": lambda y, score: ops.square(score - ops.flip(score, 0))})
        return model

    held_out = lists(2, 5, 1, 3)
    result = tk.fit(build, lists(*[3] * 4), validation=held_out, **GIVEN, **QUICK)
    scores = alone(result.model, held_out, 5)
    assert result.metrics["val_loss"] == pytest.approx(np.mean((scores - scores[::-1]) ** 2), rel=1e-5)


@pytest.mark.slow
def test_a_stateful_model_is_exported_without_its_state_and_fit_says_so(capsys):
    def build():
        model = keras.Sequential(
            [keras.Input(batch_shape=(4, 2, 1), name="x"), layers.LSTM(1, stateful=True)]
        )
        model.compile("sgd", "mse")
        return model

    rows = {"x": np.linspace(-1, 1, 16, dtype="float32").reshape(8, 2, 1), "y": np.ones(8)}
    result = tk.fit(build, rows, label="y", batch_size=4, shuffle=False, summaries=False)
    assert "the export keeps no state" in "".join(capsys.readouterr())
    result.model.layers[0].reset_state()
    scored = tk.predict(result, {"x": rows["x"][:7]})["prediction"]
    np.testing.assert_allclose(scored[3:], result.model(rows["x"][3:7])[:, 0], atol=1e-6)
