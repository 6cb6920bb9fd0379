"""tk.predict on classic Spark and on Connect: columns, order, streams, and the model's life on the executors."""

import datetime
import decimal
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import saved_models
import sessions
import tensorflow as tf
from pyspark.ml.linalg import Vectors
from saved_models import save, save_v1, spec, v1

import tensorkiln as tk
from tensorkiln.storage import content

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["classic", "connect"])
def spark(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with (
        sessions.classic("local[1]")
        if request.param == "classic"
        else sessions.connect("local[1]", folder) as session
    ):
        yield session


def test_every_column_and_the_order_are_kept(spark, tmp_path):
    others = {
        "a.b `c`": "é",
        "map": {"k": 1},
        "when": datetime.datetime(2020, 1, 2, 3, 4, 5),
        "money": decimal.Decimal("1.50"),
        "bytes": b"\xff",
        "vector": Vectors.sparse(3, [1], [2.0]),
    }
    frame = spark.createDataFrame([{"x.y": float(n * 7 % 50)} | others for n in range(50)])
    frame = frame.selectExpr("*", "named_struct('inner', array(1, null)) AS nested", "null AS nothing")
    model = saved_models.scaling(tmp_path, 2)
    for rows in (frame, frame.limit(1), frame.limit(0)):
        scored, before = tk.predict(model, rows, features="x.y", batch_size=7), rows.collect()
        assert scored.schema.fields[:-1] == frame.schema.fields
        assert [tuple(row) for row in scored.collect()] == [(*row, 2 * row["x.y"]) for row in before]


def test_a_model_of_several_chunks_arrives_whole(spark, tmp_path, monkeypatch):
    model = saved_models.scaling(tmp_path, 7)
    monkeypatch.setattr(content, "CHUNK_BYTES", (tmp_path / "saved_model.pb").stat().st_size // 3)
    assert tk.predict(model, spark.sql("SELECT 2.0 AS x")).first().prediction == 14


def test_examples_lists_and_several_outputs(spark, tmp_path):
    rows = [(10, 2, ["a", "bc"]), (20, None, []), (30, 4, None)]
    frame = spark.createDataFrame(rows, "area int, rooms int, tags array<string>")
    model = saved_models.of_examples(tmp_path / "model")
    scored = tk.predict(model, frame, features={"size": "area"})
    assert [(row.classes, row.scores[1]) for row in scored.collect()] == [
        (["low", "high"], n) for n in (25, 41, 64)
    ]
    scored = tk.predict(model, scored, signature="predict", features={"size": "area"}, outputs={"twice": "t"})
    assert [row.t for row in scored.collect()] == [50, 82, 128]


def test_a_model_with_no_shapes(spark, tmp_path):
    def signatures():
        x = v1.placeholder(tf.float32)
        return {"mine": ({"x": x}, {"y": 2 * x}, "predict")}

    frame = spark.createDataFrame([([1.0, 2.0],), ([3.0],)], "x array<double>")
    scored = tk.predict(save_v1(tmp_path / "model", signatures), frame)
    assert [row.prediction for row in scored.collect()] == [[2, 4], [6]]


def test_a_process_loads_the_model_once(spark, tmp_path):
    root = tf.Module()
    root.calls = tf.Variable(0)
    save(
        tmp_path,
        root,
        serving_default=(lambda id: 0 * tf.cast(id, "int32") + root.calls.assign_add(1), spec("int64")),
    )
    calls = [
        row.prediction for _ in range(4) for row in tk.predict(tmp_path, spark.range(0, 3, 1, 3)).collect()
    ]
    # Each load counts from 1. Spark takes turns with the processes that earlier jobs left, which are at most three.
    assert calls.count(1) <= 3 < max(calls)


def test_a_stream_keeps_the_version_of_its_call(spark, tmp_path):
    models, source = tmp_path / "models", tmp_path / "source"
    source.mkdir()
    saved_models.scaling(models / "1", 2)
    scored = tk.predict(models, spark.readStream.schema("x double").parquet(str(source)))
    assert scored.isStreaming
    query = scored.writeStream.format("memory").queryName("scores").start()
    try:
        for number in (1, 2):
            pq.write_table(pa.table({"x": [float(number)]}), tmp_path / "part")
            (tmp_path / "part").rename(source / f"{number}.parquet")
            query.processAllAvailable()
            saved_models.scaling(models / str(number + 1), 10)
            shutil.rmtree(models / str(number))
        assert sorted(map(tuple, spark.table("scores").collect())) == [(1, 2), (2, 4)]
    finally:
        query.stop()
    assert tk.predict(models, spark.sql("SELECT 1.0 AS x")).first().prediction == 10
