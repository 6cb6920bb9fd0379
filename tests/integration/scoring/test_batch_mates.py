"""A row's score does not depend on the rows that `predict` or `serve` gets with it, and rows still share calls."""

import json
import os
import warnings

import canned_models
import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from canned_models import COLUMNS, TAG, X
from keras import layers, ops
from paths import FIXTURES
from saved_models import save, save_v1, spec, v1
from untrained_exports import exported, of_texts, served

import tensorkiln as tk
from tensorkiln.compat import estimator
from tensorkiln.model.saved_model.export import export_note
from tensorkiln.model.saved_model.loader import Signature
from tensorkiln.serve.versions import Versions
from tensorkiln.storage import Folder

TEXTS = ["a b", "c " * 9, "d", "a b"]
NUMBERS = np.random.default_rng(0).normal(size=(5, 2, 3)).astype("float32")


@pytest.fixture
def sizes(monkeypatch):
    """The rows in each call of a model."""
    seen, call = [], Signature.__call__
    monkeypatch.setattr(
        Signature,
        "__call__",
        lambda s, x, *rest: seen.append(len(next(iter(x.values())))) or call(s, x, *rest),
    )
    return seen


@pytest.mark.parametrize("masks", [False, True])
def test_texts_share_a_call_only_if_their_padding_is_masked(tmp_path, sizes, masks):
    model = of_texts(masks, layers.GlobalAveragePooling1D(), layers.Dense(1))
    expected = [model(tf.constant([text]))[0, 0] for text in TEXTS]
    exported(model, tmp_path, t=TEXTS)
    with warnings.catch_warnings(record=True, action="always") as said:
        np.testing.assert_allclose(tk.predict(tmp_path, {"t": TEXTS})["prediction"], expected, atol=1e-6)
    assert sum("row by row" in str(each.message) for each in said) == (not masks)
    answers = served(tmp_path, *({"t": np.array(texts, object)} for texts in (TEXTS[:3], TEXTS[3:])))
    np.testing.assert_allclose([v for a in answers for v in a["prediction"][:, 0]], expected, atol=1e-6)
    assert sizes == ([4, 4] if masks else [1] * 8)


def test_results_of_unequal_lengths_are_filled_up_within_a_request(tmp_path):
    model = of_texts(False)
    (answer,) = served(exported(model, tmp_path, t=TEXTS), {"t": np.array(["d", "a b"], object)})
    short, long = (model(tf.constant([text]))[0].numpy() for text in ("d", "a b"))
    np.testing.assert_array_equal(answer["prediction"], [[short[0], np.zeros(3)], long])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - tf.reduce_mean(x),
        lambda x: tf.cumsum(x),
        lambda x: tf.cond(tf.reduce_max(x) > 900, lambda: 0 * x, lambda: x),
        lambda x: x * tf.cast(tf.size(x), tf.float32),
    ],
    ids=["centred", "running", "rare", "counting"],
)
def test_anothers_model_that_mixes_rows_gets_single_rows_and_whole_requests(tmp_path, function):
    save(tmp_path, serving_default=(lambda x: {"y": function(x)}, spec("float32")))
    x = np.float32([1, 2, 1000, 4])
    with pytest.warns(UserWarning, match="row by row"):
        scored = tk.predict(tmp_path, {"x": x})["prediction"]
    assert scored.tolist() == [function(x[n : n + 1])[0] for n in range(4)]
    for part, answer in zip((x[:2], x[2:]), served(tmp_path, {"x": x[:2]}, {"x": x[2:]}), strict=True):
        np.testing.assert_array_equal(answer["y"], function(part))


def test_an_output_that_is_not_asked_for_may_mix_rows(tmp_path, sizes):
    save(tmp_path, serving_default=(lambda x: {"twice": 2 * x, "running": tf.cumsum(x)}, spec("float32")))
    assert tk.predict(tmp_path, {"x": [1, 2, 3]}, outputs="twice")["prediction"].tolist() == [2, 4, 6]
    assert sizes == [3]


def test_a_signature_with_no_shapes_is_judged_by_the_ranks_that_it_gets(tmp_path, sizes):
    def signatures():
        x = v1.placeholder(tf.float32)
        return {"mine": ({"x": x}, {"y": tf.nn.softmax(x)}, "predict")}

    model = save_v1(tmp_path / "model", signatures)
    assert [each["y"].tolist() for each in served(model, *[{"x": np.ones((1, 2))}] * 2)] == [[[0.5, 0.5]]] * 2
    assert [each["y"].tolist() for each in served(model, *[{"x": np.ones(1)}] * 2)] == [[1]] * 2
    assert sizes == [2, 1, 1]


def test_an_input_that_takes_its_default_keeps_rows_together(tmp_path, sizes):
    three = tf.constant(3.0)
    serve = tf.function(
        lambda x, scale=three: x * scale, [spec("float32"), tf.TensorSpec([])], autograph=False
    )
    tf.saved_model.save(tf.Module(), str(tmp_path), signatures=serve)
    assert tk.predict(tmp_path, {"x": [1, 2]})["prediction"].tolist() == [3, 6]
    assert sizes == [2]


@pytest.mark.parametrize(
    "layer",
    [
        lambda: layers.Flatten(),
        lambda: layers.Lambda(lambda x: ops.reshape(x, (4, 6)), output_shape=(6,)),
        lambda: layers.Lambda(lambda x: ops.reshape(x, (x.shape[0] * 1, -1)), output_shape=(6,)),
        lambda: layers.Bidirectional(layers.LSTM(2, stateful=True)),
    ],
    ids=["plain", "written", "computed", "stateful"],
)
def test_a_model_with_a_fixed_batch_size_scores_any_rows(tmp_path, layer):
    model = keras.Sequential([keras.Input(batch_shape=(4, 2, 3), name="x"), layer(), layers.Dense(1)])
    is_stateful, expected = getattr(model.layers[0], "stateful", False), []
    for row in NUMBERS:
        if is_stateful:
            model.layers[0].reset_state()
        expected.append(model(np.stack([row] * 4))[0, 0])
    exported(model, tmp_path, x=NUMBERS.tolist())
    for _ in range(2):
        np.testing.assert_allclose(tk.predict(tmp_path, {"x": NUMBERS})["prediction"], expected, atol=1e-6)
    assert ("keeps no state" in (export_note(model) or "")) == is_stateful


@pytest.mark.parametrize("name", ["masked", "unmasked"])
def test_an_export_with_no_recorded_verdict_scores_as_it_did_and_is_batched(sizes, name):
    """The scores are those that `predict` gave in the release that wrote the exports."""
    export = FIXTURES / f"export-v1-{name}"
    rows = [json.loads(line) for line in export.with_suffix(".jsonl").read_text().splitlines()]
    scored = tk.predict(export, pa.Table.from_pylist(rows).select(["items", "text"])).to_pylist()
    for found, row in zip(scored, rows, strict=True):
        for output in ("score", "each"):
            np.testing.assert_allclose(found[output], row[output], atol=1e-6)
    assert len(sizes) == (1 if name == "masked" else 6)  # the lists have six lengths

    sizes.clear()
    single = [row for row in rows if len(row["items"]) == 1]
    requests = [
        {"items": np.array([row["items"]]), "text": np.array([row["text"]], object)} for row in single
    ]
    answers = served(export, *(each if name == "masked" else {"items": each["items"]} for each in requests))
    np.testing.assert_allclose([a["score"][0, 0] for a in answers], [r["score"] for r in single], atol=1e-6)
    assert sizes == [len(single)] != [1]


@pytest.mark.parametrize("rows", [lambda x: 4, lambda x: x.shape[0] * 1], ids=["written", "computed"])
def test_a_model_that_needs_a_batch_size_which_it_does_not_declare_scores_any_rows(tmp_path, rows):
    class Summing(keras.Model):
        def call(self, x):
            return ops.sum(ops.reshape(x, (rows(x), 6)), axis=1)

    exported(Summing(), tmp_path, batch_size=4, x=NUMBERS.tolist())
    np.testing.assert_allclose(tk.predict(tmp_path, {"x": NUMBERS})["prediction"], NUMBERS.sum((1, 2)), 1e-5)


def test_an_export_of_images_with_no_recorded_verdict_is_batched():
    signature = Versions(Folder(FIXTURES / "export-v2")).newest.model.signature(None)
    assert signature.batching(dict.fromkeys(signature.inputs, 1), signature.outputs).mixing is None


def test_the_export_of_an_estimator_is_batched(tmp_path, sizes):
    columns = [*COLUMNS, tf.feature_column.embedding_column(TAG, 2)]
    model = estimator.DNNClassifier([3], columns, str(tmp_path), batch_norm=True)
    model.train(canned_models.rows(X > 0), max_steps=1)
    features = tf.feature_column.make_parse_example_spec(columns)
    receiver = estimator.export.build_parsing_serving_input_receiver_fn(features)
    export = os.fsdecode(model.export_saved_model(str(tmp_path / "out"), receiver))
    data = pa.table({"x": [0.5, -1, 2], "tag": [["a", "b"], [], ["b"]]})
    for signature in ("serving_default", "regression", "predict"):
        sizes.clear()
        together, alone = (tk.predict(export, data, signature=signature, batch_size=n) for n in (None, 1))
        assert sizes == [3, 1, 1, 1]
    np.testing.assert_allclose(together["logistic"], alone["logistic"], atol=1e-6)
