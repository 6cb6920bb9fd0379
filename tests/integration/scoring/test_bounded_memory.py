"""Memory follows the bytes of the data, and never rows x the longest value."""

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from keras import layers
from saved_models import save, spec
from untrained_exports import exported, of_texts, served

import tensorkiln as tk
from tensorkiln.data.columns.convert import ColumnSpec
from tensorkiln.model.call_sizes import CallSizes, places_in
from tensorkiln.model.saved_model.loader import Signature
from tensorkiln.serve.refusals import Refusal
from tensorkiln.train.setup.adapting.counting import _without_long_padding

LONG = "c " * 50_000
TEXTS = [LONG if n == 77 else " ".join("abd"[: 1 + n % 3]) for n in range(1000)]


@pytest.fixture
def calls(monkeypatch):
    """For each call of a model, its rows and their length once padded: items of a list, or bytes of a text."""
    seen, call = [], Signature.__call__

    def noting(signature, inputs, *rest):
        (values,) = inputs.values()
        seen.append((len(values), max(map(len, values))))
        return call(signature, inputs, *rest)

    monkeypatch.setattr(Signature, "__call__", noting)
    return seen


@pytest.fixture(scope="module")
def text_model(tmp_path_factory):
    """An export, and its score for each of TEXTS alone."""
    model = of_texts(True, layers.GlobalAveragePooling1D(), layers.Dense(1))
    scores = {text: model(tf.constant([text]))[0, 0] for text in set(TEXTS)}
    return exported(model, tmp_path_factory.mktemp("text"), t=["a"]), [scores[text] for text in TEXTS]


def assert_few_calls_and_little_padding(calls, longest):
    assert len(calls) <= 3
    assert max(rows * length for rows, length in calls) <= 3 * longest


@pytest.mark.parametrize("batch_size", [None, 1000])
def test_predict_keeps_a_long_text_from_the_short_ones(text_model, calls, batch_size):
    scored = tk.predict(text_model[0], {"t": TEXTS}, batch_size=batch_size)
    np.testing.assert_allclose(scored["prediction"], text_model[1], atol=1e-5)
    assert_few_calls_and_little_padding(calls, len(LONG))


@pytest.mark.parametrize("batch_size", [None, 1000])
def test_predict_keeps_a_long_list_from_the_short_ones(tmp_path, calls, batch_size):
    save(tmp_path, serving_default=(lambda x: {"y": 2 * x}, spec("int64", None)))
    lists = [[n] * (50_000 if n == 77 else 1 + n % 3) for n in range(1000)]
    scored = tk.predict(tmp_path, pa.table({"x": lists}), batch_size=batch_size)
    assert scored["prediction"].to_pylist() == [[2 * item for item in each] for each in lists]
    assert_few_calls_and_little_padding(calls, 50_000)


@pytest.mark.parametrize("request_rows", [1, 4, 200])
def test_the_server_keeps_a_long_text_from_the_short_ones(text_model, calls, request_rows):
    requests = np.array(TEXTS[:200], object).reshape(-1, request_rows)
    answers = served(text_model[0], *({"t": texts} for texts in requests))
    scores = np.concatenate([answer["prediction"][:, 0] for answer in answers])
    np.testing.assert_allclose(scores, text_model[1][:200], atol=1e-5)
    assert_few_calls_and_little_padding(calls, len(LONG))


def test_the_server_refuses_an_answer_that_is_nearly_all_filling(tmp_path):
    export = exported(of_texts(False), tmp_path, t=["a"])
    with pytest.raises(Refusal, match="requests of their own"):
        served(export, {"t": np.array(TEXTS[:200], object)})


@pytest.mark.parametrize("seed", range(10))
def test_every_row_gets_one_call_whose_padding_is_bounded(seed):
    rng = np.random.default_rng(seed)
    count, batch_size = int(rng.integers(1, 3000)), [None, 7, 5000][seed % 3]
    padded = [[1 + rng.pareto(0.8, count).astype(int) for _ in range(1 + seed % 2)] for _ in range(2)]
    sizes = CallSizes(count, 5, padded, batch_size)

    def values(rows):
        return len(rows) * (5 + 64 * sum(np.prod([axis[rows].max() for axis in axes]) for axes in padded))

    calls = list(sizes.calls())
    order, places = np.concatenate([np.r_[call] for call in calls]), places_in(calls)
    assert (order if places is None else order[places]).tolist() == list(range(count))
    for rows in (np.r_[call] for call in calls):
        assert len(rows) <= (batch_size or 10_000)
        assert values(rows) <= max(4 * sizes.budget, 2 * sum(values([row]) for row in rows))


@pytest.mark.parametrize(
    ("short", "long", "column"),
    [
        ("a b", LONG, ColumnSpec("x", "string")),
        (["a b"], [LONG, None], ColumnSpec("x", "string", (None,))),
        ([[1]], [[1] * 200] * 200, ColumnSpec("x", "int64", (None, None))),
    ],
    ids=["text", "texts", "nested"],
)
def test_adapting_cuts_its_rows_around_a_long_one(short, long, column):
    rows = [*[short] * 2000, long, *[short] * 2000]
    parts = [part["x"].to_pylist() for part in _without_long_padding({"x": pa.array(rows)}, [column])]
    assert [row for part in parts for row in part] == rows
    assert len(parts) == 3
    assert len(parts[1]) < 50


def test_adapting_behind_a_padded_split_counts_every_token():
    def build():
        given = keras.Input((None,), dtype="string", name="words")
        vectors = layers.Embedding(8, 1, mask_zero=True)(
            layers.StringLookup(mask_token="", name="ids")(given)
        )
        model = keras.Model(given, layers.GlobalAveragePooling1D()(vectors))
        model.compile("sgd", "mse")
        return model

    def transform(columns):
        return {"words": tf.strings.split(columns["t"]).to_tensor()}

    data, quick = {"t": TEXTS, "y": np.zeros(1000)}, {"export": False, "summaries": False, "verbose": False}
    result = tk.fit(build, data, label="y", transform=transform, max_steps=1, **quick)
    assert result.model.get_layer("ids").get_vocabulary()[2:] == ["c", "a", "b", "d"]
