"""Counting tokens in tables, in files and on Spark, and handing them to Keras."""

import json
import subprocess
import sys

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sessions
from keras import layers

import tensorkiln as tk

TABLE = pa.table(
    {
        "a.b": ["b", "é", None, "B", "", "[UNK]", "b", "\U0001f600", "\uffee"],
        "tags": [["x", None], None, [], ["y", "x"], ["b"], [], [], [], [""]],
        "titles": [[["x"], []], [None, ["y", "y"]], None, [], [], [], [], [], [["z"]]],
        "id": pa.array([10, 9, None, -1, -1, 0, -5, 10, 9], pa.int32()),
        "ids": [[2**62], [], [3, 3], None, [], [], [], [], []],
        "gappy": [2.0, float("nan"), 2.0, None, 1.0, -1.0, 0.0, -0.0, 0.0],
        "raw": [b"caf\xc3\xa9", b"a", b"a", None, None, None, None, None, None],
        "latin": [b"caf\xe9"] * 9,
        "price": [0.5] * 9,
        "flag": [True] * 9,
    }
)
COUNTED = [
    ("a.b", {}, ["b", "B", "é", "\uffee", "\U0001f600"]),
    ("a.b", {"max_size": 3}, ["b", "B", "é"]),
    ("a.b", {"min_count": 2}, ["b"]),
    ("titles", {}, ["y", "x", "z"]),
    (["tags", "titles", "a.b"], {"min_count": 2, "max_size": 10**12}, ["b", "x", "y"]),
    (["id", "ids"], {"dtype": "int64"}, [3, 9, 10, -5, 0, 2**62]),
    ("gappy", {}, [0, 2, 1]),
    ("raw", {}, ["a", "café"]),
]
REFUSED = [
    ("Tags", {}, "no column 'Tags'. Did you mean 'tags'"),
    (["id", "tags"], {}, "both the text of 'tags' and the numbers of 'id'"),
    ("latin", {}, "not UTF-8"),
    ("price", {}, "floats such as 0.5"),
    ("flag", {}, "'flag' holds bool"),
    ("tags", {"min_count": 3}, "no token that occurs 3 times"),
    ("id", {"dtype": "string"}, "tokens of 'id' are int64"),
    ("tags", {"max_size": 0}, "`max_size` must be"),
    ([], {}, "`column` must be"),
    (None, {}, "Name the `?column`? to count"),
]


def assert_counts(data, counted=COUNTED, refused=REFUSED):
    for column, options, expected in counted:
        tokens = tk.vocabulary(data, column, **options)
        assert tokens == expected
        assert type(tokens[0]) is type(expected[0])
    for column, options, message in refused:
        with pytest.raises(tk.TensorkilnError, match=message):
            tk.vocabulary(data, column, **options)


def test_counts_in_a_table_and_in_its_files(tmp_path):
    assert_counts(TABLE)
    pq.write_table(TABLE[:4], tmp_path / "first.parquet")
    pq.write_table(TABLE[4:], tmp_path / "second.parquet")
    assert_counts(tmp_path)
    frame = pd.DataFrame({"kind": pd.Categorical(["b", "a", "b"], ["a", "b", "unused"]), "id": [7, None, 7]})
    assert (tk.vocabulary(frame, "kind"), tk.vocabulary(frame, "id")) == (["b", "a"], [7])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["classic", "connect"])
def test_spark_counts_the_same_and_its_text_output_is_read(kind, tmp_path):
    pq.write_table(TABLE, tmp_path / "table.parquet")
    with (
        sessions.classic("local[2]") if kind == "classic" else sessions.connect("local[2]", tmp_path) as spark
    ):
        frame = spark.read.parquet(str(tmp_path / "table.parquet")).repartition(2)
        # Each query costs a second, so the two kinds share the cases.
        half = slice(kind == "connect", None, 2)
        assert_counts(frame, COUNTED[half], REFUSED[half])
        if not sessions.IS_SPARK_3:  # which has no collations
            caseless = frame.selectExpr("`a.b` COLLATE UTF8_LCASE AS word")
            assert tk.vocabulary(caseless, "word") == COUNTED[0][2]
        numbers = spark.range(0, 30, 1, 3).selectExpr("string(29 - id)")
        numbers.write.text(str(tmp_path / "out"), compression="gzip")
    assert tk.vocabulary(tmp_path / "out", dtype="int64") == list(range(29, -1, -1))


def test_keras_takes_it_although_the_data_holds_its_own_tokens():
    words = tk.vocabulary({"c": ["", "", "", "[UNK]", "[UNK]", "a", "b"]}, "c")
    assert layers.StringLookup(vocabulary=words)(["a", "b", "?"]).numpy().tolist() == [1, 2, 0]
    masking = layers.StringLookup(vocabulary=words, mask_token="")
    assert masking(["a", "", "[UNK]"]).numpy().tolist() == [2, 0, 1]
    assert layers.StringLookup(vocabulary=words, invert=True)([2]).numpy().tolist() == [b"b"]
    assert layers.TextVectorization(vocabulary=words)(["B, a c"]).numpy().tolist() == [[3, 2, 1]]
    ids = tk.vocabulary({"c": [-1, -1, 0, 8]}, "c")
    assert layers.IntegerLookup(vocabulary=ids)([0, 8, -1]).numpy().tolist() == [1, 2, 0]


ONLY_TENSORFLOW = """
import sys
sys.modules.update(tensorkiln=None, pyarrow=None, cloudpickle=None)
import tensorflow as tf
sys.modules.update({name: None for name in ["keras", *sys.modules] if name.split(".")[0] == "keras"})
serve = tf.saved_model.load(sys.argv[1]).signatures["serving_default"]
print(serve(words=tf.constant([["café", "the", "?", ""]]))["prediction"].numpy()[0].tolist())
"""


@pytest.mark.slow
def test_tokens_and_vectors_travel_to_the_workers_and_inside_the_export(tmp_path):
    source = tmp_path / "vectors.txt"
    source.write_text("the 1.0 2.0\ncafé 3.0 4.0\n")
    words = tk.vocabulary(source)
    vectors = words.embeddings(source, layers.StringLookup(vocabulary=words, mask_token=""))
    source.unlink()

    def build():
        given = keras.Input((None,), dtype="string", name="words")
        indices = layers.StringLookup(vocabulary=words, mask_token="")(given)
        embedded = layers.Embedding(*vectors.shape, weights=vectors, trainable=False)(indices)
        model = keras.Model(given, layers.Dense(1, kernel_initializer="ones")(embedded)[:, :, 0])
        model.compile(keras.optimizers.SGD(0.0), "mse")
        return model

    data = {"words": [["the"], ["café", "x"]], "y": [[1.0], [0.0, 1.0]]}
    result = tk.fit(build, data, label="y", pad={"y": 0}, validation=data, verbose=False)
    done = subprocess.run([sys.executable, "-c", ONLY_TENSORFLOW, result.export_dir], capture_output=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [7, 3, 0, 0]
    np.testing.assert_allclose(tk.evaluate(result.export_dir, data)["loss"], result.metrics["val_loss"], 1e-6)
