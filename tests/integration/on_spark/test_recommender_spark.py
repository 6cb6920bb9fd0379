"""Spark's own columns, and what a recommender needs around training, on classic Spark, Connect and in the stage."""

import keras
import numpy as np
import pytest
from both_sparks import only_classic, quick_on, spark  # noqa: F401
from keras import layers
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql.types import StructType

import tensorkiln as tk
from tensorkiln.ml import KerasEstimator

pytestmark = pytest.mark.spark
WIDTH = 1 << 20


def frame(spark, partitions):  # noqa: F811
    rows = [
        (
            n,
            None if n == 7 else (n / 40,),
            [(1 + k, [(k,)]) for k in range(1 + n % 3)],
            ["skip", "buy", "view"][n % 3],
            float(n % 2),
            Vectors.sparse(WIDTH, {n * 1000: 1.0, WIDTH - 1: n / 40}),
        )
        for n in range(40)
    ]
    ddl = "id long, user struct<`the age`: double>, events array<struct<item: long, tags: array<struct<id: long>>>>"
    schema = spark.createDataFrame([], f"{ddl}, action string, w double").schema
    return spark.createDataFrame(rows, StructType([*schema]).add("words", VectorUDT())).repartition(
        partitions
    )


def build():
    age, items = keras.Input((1,), name="age"), keras.Input((None,), dtype="int64", name="events.item")
    words = keras.Input((WIDTH,), sparse=True, name="words")
    recent = layers.GlobalAveragePooling1D(name="recent")(layers.Embedding(4, 2, mask_zero=True)(items))
    joined = layers.Concatenate()([age, recent, layers.Dense(1)(words)])
    model = keras.Model([age, items, words], layers.Dense(3, "softmax", name="action")(joined))
    model.compile(keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy")
    return model


ARGUMENTS = {
    "features": {"age": "user.the age"},
    "label": {"action": "action"},
    "weight": {"action": "w"},
    "fill": {"user.the age": 0.5},
    "validation": 0.3,
    "signatures": {"recent": lambda model: model.get_layer("recent")},
}


@quick_on("classic")
def test_every_new_argument_works_and_the_share_ignores_partitions_and_workers(spark, monkeypatch):  # noqa: F811
    monkeypatch.setenv("TENSORKILN_DRIVER_HOST", "none")
    result = tk.fit(build, frame(spark, 5), workers=2, **ARGUMENTS)
    debugged = tk.fit(build, frame(spark, 1), debug=True, export=False, **ARGUMENTS)
    assert debugged.metrics == pytest.approx(result.metrics, rel=1e-5)
    assert result.classes == ["buy", "skip", "view"]
    assert min(result.timings[name] for name in ("reading", "training", "exporting")) > 0

    scored = tk.predict(result, frame(spark, 2), class_column="name").orderBy("id")
    assert scored.columns == [*frame(spark, 1).columns, "prediction", "name"]
    rows = scored.collect()
    local = {name: [row.asDict(True)[name] for row in rows] for name in ("user", "events", "words")}
    expected = tk.predict(result, local)["prediction"]
    np.testing.assert_allclose([row.prediction for row in rows], expected, atol=1e-6)
    assert [row.name for row in rows] == [result.classes[n] for n in expected.argmax(axis=1)]
    assert (
        len(tk.predict(result, frame(spark, 2).select("events"), signature="recent").first().prediction) == 2
    )
    assert tk.vocabulary(frame(spark, 2), "events.tags.id") == [0, 1, 2]


@only_classic
@pytest.mark.slow
@pytest.mark.parametrize("debug", [False, True])
def test_the_stage_takes_them_too(spark, debug):  # noqa: F811
    model = KerasEstimator(build=build, fitArgs=ARGUMENTS | {"debug": debug}).fit(frame(spark, 2))
    assert list(model.history) == ["loss", "val_loss"]
    rows = model.setClassCol("name").transform(frame(spark, 2)).collect()
    assert [row.name for row in rows] == [model.classes[int(row.prediction)] for row in rows]
    tower = model.setParams(classCol=None, signature="recent", outputType="tensors")
    assert len(tower.transform(frame(spark, 2).select("events")).first().prediction) == 2
