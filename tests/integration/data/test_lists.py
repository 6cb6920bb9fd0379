"""Lists of varying length, one and two levels deep, through fit, evaluate and predict."""

import json

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sessions
import tensorflow as tf
from keras import layers, ops
from oracle import QUICK

import tensorkiln as tk

# Keras says so of every masked LSTM that returns only its last state.
pytestmark = [
    pytest.mark.filterwarnings("ignore:Layer 'lstm.* does not support"),
]
GIVEN = {"label": "y", "pad": {"y": -1}, "batch_size": 4, "shuffle": False, "workers": 2}


def lists(count):
    """Each batch of four has longer lists than the one before."""
    rng = np.random.default_rng(0)
    rows = []
    for number in range(count):
        most = 2 + number // 4
        titles = [
            list(rng.choice(list("abc"), rng.integers(most + 1))) for _ in range(rng.integers(most + 1))
        ]
        history = rng.integers(1, 5, rng.integers(2 * most)).tolist()
        rows.append({"history": history, "titles": titles, "y": rng.random(len(titles)).tolist()})
    return pa.Table.from_pylist(rows)


def note(path, *values):
    with open(path, "a") as file:
        print(json.dumps(values), file=file)


class Watching(layers.Layer):
    """Notes each trace, and with `notes_shapes` the shapes of each run."""

    def __init__(self, folder, notes_shapes, **keywords):
        super().__init__(**keywords)
        self.folder, self.notes_shapes = folder, notes_shapes

    def call(self, history, words):
        if not tf.executing_eagerly():
            note(f"{self.folder}/traces", *history.shape, *words.shape)
            if self.notes_shapes:
                shapes = [tf.shape(history)[1], tf.shape(words)[1], tf.shape(words)[2]]
                tf.print(*shapes, output_stream=f"file://{self.folder}/shapes")
        return history, words

    def compute_output_spec(self, history, words):
        return tuple(keras.KerasTensor(each.shape, each.dtype) for each in (history, words))


def masked_error(y, scores):
    return ops.sum(ops.where(y >= 0, (y - scores) ** 2, 0), axis=1)


def builder(folder, notes_shapes=False):
    def build():
        history = keras.Input((None,), dtype="int64", name="history")
        titles = keras.Input((None, None), dtype="string", name="titles")
        words = layers.StringLookup(vocabulary=list("abc"), mask_token="")(titles)
        ids, words = Watching(str(folder), notes_shapes)(history, words)
        taste = layers.LSTM(3)(layers.Embedding(5, 3, mask_zero=True)(ids))
        items = ops.sum(layers.Embedding(5, 3)(words) * ops.cast(words > 0, "float32")[..., None], axis=2)
        scores = ops.sum(items * (1 + taste[:, None, :]), axis=2)
        model = keras.Model([history, titles], {"scores": scores, "taste": taste})
        model.compile("sgd", {"scores": masked_error})
        return model

    return build


def fitted(folder, data, notes_shapes=False, **given):
    return tk.fit(builder(folder, notes_shapes), data, **(GIVEN | QUICK | {"label": {"scores": "y"}} | given))


def taken(path):
    lines = path.read_text().splitlines()
    path.unlink()
    return lines


@pytest.mark.slow
def test_each_batch_is_padded_to_its_own_longest_lists_and_no_length_is_traced(tmp_path):
    data, expected, traces = lists(22), [], []
    for first in range(0, 22, 4):
        batch = data[first : first + 4].to_pydict()
        titles = [title for row in batch["titles"] for title in row]
        widths = [max([1, *map(len, each)]) for each in (batch["history"], batch["titles"], titles)]
        expected += [" ".join(map(str, widths))] * 2  # once in each worker
    assert len(set(expected)) == 6

    for rows, shapes in [(data[:4], expected[:2]), (data, expected)]:
        result = fitted(tmp_path, rows, notes_shapes=True)
        assert sorted(taken(tmp_path / "shapes")) == sorted(shapes)
        traces.append(taken(tmp_path / "traces"))
        tk.evaluate(result, rows, workers=2, verbose=False)
        assert sorted(taken(tmp_path / "shapes")) == sorted(shapes)
        traces.append(taken(tmp_path / "traces"))
    assert traces[:2] == traces[2:]
    assert {each for run in traces for each in run} == {json.dumps([None] * 5)}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return fitted(tmp_path_factory.mktemp("notes"), lists(8), export="last", workers=1)


def assert_scored_alone(model, rows):
    for row in rows:
        titles = tf.ragged.constant([row["titles"] or [[]]], tf.string, ragged_rank=2)
        alone = model([tf.constant([row["history"] or [0]]), titles.to_tensor("", [1, None, 20])])
        assert len(row["scores"]) == len(row["titles"])
        np.testing.assert_allclose(row["scores"], alone["scores"][0, : len(row["titles"])], atol=1e-6)
        np.testing.assert_allclose(row["taste"], alone["taste"][0], atol=1e-6)


def test_predict_cuts_scores_to_the_candidates_and_traces_nothing(trained, monkeypatch):
    tk.predict(trained, lists(1))
    with monkeypatch.context() as patch:
        patch.setattr(tf.Graph, "__init__", lambda *_: pytest.fail("traced again"))
        scored = tk.predict(trained, lists(24)).to_pylist()
    assert_scored_alone(trained.model, scored)


@pytest.mark.slow
def test_predict_on_spark_cuts_them_too(trained, tmp_path):
    pq.write_table(lists(24), tmp_path / "lists.parquet")
    with sessions.classic("local[1]") as spark:
        frame = spark.read.parquet(str(tmp_path / "lists.parquet")).repartition(2)
        scored = [row.asDict() for row in tk.predict(trained, frame).collect()]
    assert len(scored) == 24
    assert_scored_alone(trained.model, scored)
