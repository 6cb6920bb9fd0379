"""Memory follows the bytes of the data, and never rows x the longest value."""

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from keras import layers
from saved_models import save, spec
from test_batch_mates import exported, of_texts, served

import tensorkiln as tk
from tensorkiln.data.columns.convert import ColumnSpec
from tensorkiln.data.sources.files import file_source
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


def repeated(rows=10_000):
    """200 MB once decoded, all of it after the first rows."""
    return pa.DictionaryArray.from_arrays(np.int32(np.arange(rows) >= 2000), ["", "n" * 25_000])


def lists_of(values, empty):
    return pa.ListArray.from_arrays(np.int32([*[0] * empty, *range(len(values) + 1)]), values)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (repeated, {}),
        (repeated, {"store_schema": False}),
        (lambda: lists_of(repeated(), 3000), {"store_schema": False}),
        (
            lambda: pa.StructArray.from_arrays([np.arange(10_000), repeated()], ["n", "a.b"]),
            {"store_schema": False},
        ),
        (
            lambda: repeated().cast(pa.string()),
            {"use_dictionary": False, "column_encoding": {"a.note": "DELTA_BYTE_ARRAY"}},
        ),
        (lambda: pa.FixedSizeListArray.from_arrays(np.zeros(15_000_000), 1000), {}),
    ],
    ids=["categorical", "dictionary", "lists", "struct", "prefixes", "constant numbers"],
)
def test_parquet_that_is_far_larger_once_decoded_is_read_in_small_batches(tmp_path, make, options):
    column = make()
    pq.write_table(
        pa.table({"n": np.arange(len(column)), "a.note": column}), tmp_path / "a.parquet", **options
    )
    done = 0
    for batch in file_source(tmp_path).read(["a.note", "n"]):
        assert batch.nbytes < 75e6
        assert batch["n"].to_pylist() == list(range(done, done + batch.num_rows))
        done += batch.num_rows
        assert batch["a.note"][-1].as_py() == column[done - 1].as_py()
    assert done == len(column)


def test_one_long_value_leaves_the_batches_of_parquet_large(tmp_path):
    pq.write_table(pa.table({"t": TEXTS * 10}), tmp_path / "a.parquet")
    (batch,) = file_source(tmp_path).read(["t"])
    assert batch["t"].to_pylist() == TEXTS * 10


def test_parquet_of_other_byte_arrays_is_read_as_it_is(tmp_path):
    table = pa.table(
        {
            "map": pa.array([[("k", "v")], None] * 50, pa.map_(pa.string(), pa.string())),
            "json": pa.array(["{}"] * 100, pa.json_()),
            "nulls": pa.nulls(100, pa.string()),
            "empty": pa.array([[]] * 100, pa.list_(pa.binary())),
            "view": pa.array(["a"] * 100, pa.string_view()),
            "pair": pa.array([["a", ""]] * 100, pa.list_(pa.string(), 2)),
            "a.b": ["text"] * 100,
            "a": [{"b": "field"}] * 100,
        }
    )
    pq.write_table(table, tmp_path / "a.parquet")
    (batch,) = file_source(tmp_path).read(table.column_names)
    assert batch.to_pylist() == table.to_pylist()
