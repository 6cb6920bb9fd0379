"""Rows and failures on Spark. Each test runs on classic Spark and through Spark Connect."""

# ruff: noqa: F811

import datetime
import decimal
import itertools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import drivers
import numpy as np
import psutil
import pytest
from both_sparks import only_classic, quick_on, spark  # noqa: F401
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import Row
from pyspark.sql import functions as f

import tensorkiln as tk
from tensorkiln.data.sources.rdds import rdd_frame
from tensorkiln.spark.session import is_connect

only_connect = pytest.mark.parametrize("spark", ["connect"], indirect=True)


def shards(data, workers=2, **options):
    """Each worker's rows, in order, as tuples."""

    def read(ctx):
        columns = ([column.tolist() for column in batch.values()] for batch in ctx.batches(1000))
        return [row for batch in columns for row in zip(*batch, strict=True)]

    return tk.run(read, workers=workers, data=data, **options)


def rows_of(data, **options):
    return sorted(itertools.chain(*shards(data, **options)))


def every_type(spark):
    kinds = (
        "id long, tiny byte, real double, money decimal(9,2), flag boolean, word string, blob binary, "
        "moment timestamp, day date, grid array<array<float>>, ragged array<int>, gap float"
    )
    schema = spark.createDataFrame([], kinds).schema.add("vector", VectorUDT())
    moment = datetime.datetime(1970, 1, 2, microsecond=7, tzinfo=datetime.UTC)
    shared = -3, 0.1, decimal.Decimal("1.25"), True, "é", b"\0\xff\0", moment, datetime.date(1970, 1, 11)
    grid = [[1.0, 2.0], [3.0, 4.0]]
    rows = [
        (0, *shared, grid, [5, 6], None, Vectors.dense(1, 0, 2)),
        (1, *shared, grid, [7], 4.0, Vectors.sparse(3, {1: 8})),
    ]
    return spark.createDataFrame(rows, schema)


@pytest.mark.slow
def test_every_type_arrives(spark):
    shared = -3, 0.1, 1.25, True, "é", b"\0\xff\0", 86_400_000_007, 10, [[1, 2], [3, 4]]
    assert rows_of(every_type(spark), workers=1, fill={"gap": -1}, pad={"ragged": 9}) == [
        (0, *shared, [5, 6], -1, [1, 0, 2]),
        (1, *shared, [7, 9], 4, [0, 8, 0]),
    ]


@pytest.mark.slow
def test_every_type_trains_and_scores(spark):
    def transform(columns):
        import tensorflow as tf

        words = [tf.strings.length(columns.pop(name)) for name in ("word", "blob")]
        flat = [tf.reshape(tf.cast(x, tf.float32), (tf.shape(x)[0], -1)) for x in (*words, *columns.values())]
        return {"x": sum(tf.reduce_sum(x % 100, axis=1, keepdims=True) for x in flat)}

    def build():
        import keras

        x = keras.Input((1,), name="x")
        model = keras.Model(x, keras.layers.Dense(1, kernel_initializer="ones")(x))
        model.compile(keras.optimizers.SGD(0.0), "mae")
        return model

    data = every_type(spark).withColumn("moment", f.timestamp_micros(f.lit(7)))
    result = tk.fit(build, data, label="id", transform=transform, fill={"gap": 1}, workers=2)
    scored = tk.predict(result, data).orderBy("id").collect()
    shared = 97 + 0.1 + 1.25 + 1 + 2 + 3 + 7 + 10 + 10
    expected = [shared + 11 + 1 + 3, shared + 7 + 4 + 8]
    assert [row.prediction for row in scored] == pytest.approx(expected)
    assert result.metrics["loss"] == pytest.approx((sum(expected) - 1) / 2)
    assert [row[:-1] for row in scored] == [tuple(row) for row in data.orderBy("id").collect()]

    # Scoring ran in Spark's reused Python workers, and must not have changed what a later job inherits.
    assert "1" not in tk.run(lambda ctx: os.environ.get("TF_NUM_INTEROP_THREADS"), workers=4, spark=spark)


@pytest.mark.slow
def test_shards_are_the_same_whatever_the_lineage(spark):
    whole = spark.range(0, 3000, 1, 1)
    lineages = [
        spark.range(1000, 3000).union(spark.range(1000)).coalesce(2),
        whole.repartition(7, f.col("id") < 5),
        whole.orderBy(f.desc("id")),
    ]
    expected = shards(whole, workers=3)
    assert sorted(itertools.chain(*expected)) == [(id,) for id in range(3000)]
    for shard in expected:  # sorted data is mixed between the workers and within each
        assert 900 < len(shard) < 1100 and 1200 < np.mean(shard[:100]) < 1800
    for lineage in lineages:
        assert shards(lineage, workers=3) == expected


@pytest.mark.slow
@only_classic
def test_rows_that_a_plain_hash_confuses_keep_their_order(spark):
    twins = [
        *[(a, b, [1.0], [2.0], [[1]]) for a, b in [(None, 1), (1, None)]],
        *[(0, 0, c, [2.0], [[1]]) for c in [[None, 1.0], [1.0, None]]],
        *[(0, 0, c, d, [[1]]) for c, d in [([1.0, 2.0], [3.0]), ([1.0], [2.0, 3.0])]],
    ]
    deep = [(0, 0, [1.0], [2.0], e) for e in ([[1], [2]], [[1, 2]])]
    schema = "a int, b int, c array<double>, d array<double>, e array<array<int>>"
    for rows, dropped in [(twins, "e"), (deep, "d")]:
        frames = [
            spark.createDataFrame(each, schema).drop(dropped).coalesce(1) for each in (rows, rows[::-1])
        ]
        forwards, backwards = (shards(frame, workers=1, fill={"a": -1, "b": -1, "c": -1}) for frame in frames)
        assert forwards == backwards and len(forwards[0]) == len(rows)


@pytest.mark.slow
def test_fewer_rows_than_workers_beside_a_ps(spark):
    def count(ctx):
        return ctx.role == "worker" and ctx.all_reduce(sum(len(batch["a.b`"]) for batch in ctx.batches(9)))

    assert tk.run(count, workers=3, ps=1, data=spark.range(1).toDF("a.b`")) == [1, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("repeats", [1000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_repeated_rows_are_all_kept(spark, repeats):
    def count(ctx):
        return ctx.all_reduce(
            sum(np.bincount(b["id"], minlength=10) for b in ctx.batches(65536, shuffle=True))
        )

    data = spark.range(10 * repeats).select((f.col("id") % 10).alias("id"))
    assert tk.run(count, workers=2, data=data)[0].tolist() == [repeats] * 10


@pytest.mark.slow
def test_local_data_is_dealt_on_spark_as_it_is_locally(spark):
    data = {"id": np.arange(50), "x": np.arange(100.0).reshape(50, 2)}
    assert shards(data, spark=spark) == shards(data)


@pytest.mark.parametrize("condition", ["false", "id < 0"])
def test_empty_data_is_named(spark, condition):
    with pytest.raises(tk.TensorkilnError, match="empty"):
        shards(spark.range(10).where(condition))


@quick_on("classic")
def test_nulls_and_unusable_columns_are_named(spark):
    with pytest.raises(tk.TensorkilnError, match="'x' has 5 nulls"):
        shards(spark.range(10).selectExpr("if(id < 5, null, id) as x"))
    with pytest.raises(tk.TensorkilnError, match=r"'m'.*map"):
        shards(spark.range(10).selectExpr("id", "map(1, 2) as m"))


def test_too_few_slots_gives_both_numbers(spark):
    with pytest.raises(tk.TensorkilnError, match=r"needs 5 task slots.*has 4\. Lower `workers`"):
        tk.run(print, workers=4, ps=1, spark=spark)


@pytest.mark.slow
def test_busy_slots_are_an_error_and_two_jobs_run_at_once(spark, tmp_path, monkeypatch):
    def hold(ctx):
        (tmp_path / f"{os.getpid()}.up").touch()
        drivers.wait_until((tmp_path / "release").exists, drivers.SECONDS)
        return ctx.all_reduce(ctx.rank + 1)

    with ThreadPoolExecutor() as pool:
        try:
            jobs = [pool.submit(tk.run, hold, workers=2, spark=spark) for _ in range(2)]
            drivers.wait_until(lambda: len(list(tmp_path.glob("*.up"))) == 4 or any(j.done() for j in jobs))
            assert not [job.result() for job in jobs if job.done()]
            monkeypatch.setenv("TENSORKILN_START_TIMEOUT", "2")
            for data in (spark.range(9), {"x": [1]}):
                with pytest.raises(tk.TensorkilnError, match=r"needs 2 free task slots.*started 0"):
                    shards(data, spark=spark)
        finally:
            (tmp_path / "release").touch()
    assert [job.result() for job in jobs] == [[3, 3], [3, 3]]


@pytest.mark.slow
def test_failures_leave_the_session_usable(spark, caplog):
    broken = spark.range(9).select(f.udf(lambda id: 1 // 0, "long")("id").alias("id"))
    with pytest.raises(tk.TensorkilnError, match="ZeroDivisionError"):
        shards(broken, max_restarts=2)
    with pytest.raises(tk.TensorkilnError, match="ZeroDivisionError"):
        tk.fit(lambda: None, broken, shuffle=False)
    with pytest.raises(tk.TensorkilnError, match=r"(?s)Worker 1 failed.*KeyError"):
        tk.run(lambda ctx: {}[0] if ctx.rank else threading.Event().wait(), workers=2, spark=spark)
    assert not [message for message in caplog.messages if message.startswith("Restart")]
    assert rows_of(spark.range(3), workers=4) == [(0,), (1,), (2,)]


def sum_after_killing(victim, marker):
    def add(ctx):
        if ctx.rank == 1 and not marker.exists():
            marker.touch()
            os.kill(os.getppid() if victim == "task" else os.getpid(), signal.SIGKILL)
            threading.Event().wait()
        print("adding")
        return ctx.all_reduce(sum(batch["id"].sum() for batch in ctx.batches(7)))

    return add


@quick_on("classic")
def test_a_lost_task_submits_the_stage_again(spark, tmp_path, caplog):
    add = sum_after_killing("task", tmp_path / "once")
    assert tk.run(add, workers=2, data=spark.range(100), max_restarts=1) == [4950, 4950]
    (message,) = caplog.messages
    assert message.startswith("Restart 1 of 1: the executor of worker 1")


@pytest.mark.slow
@only_connect
@pytest.mark.parametrize("victim", ["task", "worker"])
def test_executors_that_cannot_reach_the_client_recover(spark, tmp_path, monkeypatch, capfd, caplog, victim):
    monkeypatch.setenv("TENSORKILN_DRIVER_HOST", "none")
    add = sum_after_killing(victim, tmp_path / "once")
    assert tk.run(add, workers=2, data=spark.range(100), max_restarts=1) == [4950, 4950]
    out, err = capfd.readouterr()
    assert "[worker 1] adding" in out and "Restart" in err + caplog.text
    assert "cannot reach this Spark Connect client" in caplog.messages[0]


@pytest.mark.slow
@only_connect
def test_executors_that_cannot_reach_the_client_report_errors(spark, monkeypatch):
    monkeypatch.setenv("TENSORKILN_DRIVER_HOST", "none")
    with pytest.raises(tk.TensorkilnError, match=r"(?s)Worker 1 failed.*ZeroDivisionError"):
        tk.run(lambda ctx: 1 / (1 - ctx.rank), workers=2, spark=spark)
    with pytest.raises(tk.TensorkilnError, match="empty"):
        shards(spark.range(10).where("id < 0"))


@only_connect
@pytest.mark.slow
def test_a_long_job_out_of_the_clients_sight_is_not_taken_for_a_queued_one(spark, monkeypatch):
    monkeypatch.setenv("TENSORKILN_DRIVER_HOST", "none")
    monkeypatch.setenv("TENSORKILN_START_TIMEOUT", "25")
    assert tk.run(lambda ctx: time.sleep(30) or ctx.rank, workers=2, data=spark.range(9)) == [0, 1]


@only_connect
@pytest.mark.slow
def test_executors_that_cannot_reach_the_client_resume_from_s3(spark, s3_uri, tmp_path, monkeypatch, capfd):
    import keras

    def build():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dropout(0.3), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        return model

    class KillTheTaskOnce(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 2 and os.environ["TENSORKILN_RANK"] == "0" and not (tmp_path / "once").exists():
                (tmp_path / "once").touch()
                psutil.Process().parent().parent().kill()  # the task, above the fork server

    monkeypatch.setenv("TENSORKILN_DRIVER_HOST", "none")
    data = spark.range(100).selectExpr("id / 100 as x", "id / 50 as y")
    options = {
        "label": "y",
        "workers": 2,
        "epochs": 3,
        "checkpoint_steps": 3,
        "callbacks": [KillTheTaskOnce()],
    }
    disturbed = tk.fit(build, data, model_dir=s3_uri, **options)
    assert "Resuming from step 6" in capfd.readouterr().err
    calm = tk.fit(build, data, **options)
    assert disturbed.history == calm.history
    np.testing.assert_equal(disturbed.model.get_weights(), calm.model.get_weights())


@quick_on("connect")
def test_unshuffled_rows_train_as_in_plain_keras(spark, tmp_path, monkeypatch):
    """Through Connect the executors cannot reach the client, and the run is resumed."""
    import keras

    def build():
        import keras

        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="ones")])
        model.compile(keras.optimizers.SGD(0.05, momentum=0.5), "mse")
        return model

    monkeypatch.setenv("TENSORKILN_DRIVER_HOST", "none")
    data = spark.range(0, 53, 1, 3).selectExpr("sin(id) as a", "cos(id) as b", "id / 50 as y")
    local = data.toPandas()
    validation = {"far": data.where("y > 0.5"), "near": local[:7]}
    options = {"features": ["a", "b"], "label": "y", "batch_size": 10, "shuffle": False, "workers": 2}
    for epochs in (1, 2) if is_connect(spark) else (2,):
        result = tk.fit(build, data, validation=validation, epochs=epochs, model_dir=tmp_path, **options)

    plain = build()
    history = plain.fit(
        local[["a", "b"]], local["y"], batch_size=10, epochs=2, shuffle=False, verbose=0
    ).history
    assert isinstance(result.model, keras.Model)
    for ours, theirs in zip(result.model.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert result.history["loss"] == pytest.approx(history["loss"], abs=1e-5)
    for name, rows in (("far", local[local["y"] > 0.5]), ("near", local[:7])):
        loss = plain.evaluate(rows[["a", "b"]], rows["y"], verbose=0)
        assert result.metrics[f"{name}_loss"] == pytest.approx(loss, abs=1e-5)
    assert os.path.exists(os.path.join(result.export_dir, "saved_model.pb"))


@pytest.mark.slow
@only_classic
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda n: (n, n or 0.5, "w"), lambda n: (n, n or 0.5, "w")),
        (lambda n: Row(id=n, v=Vectors.sparse(2, {1: n})), lambda n: (n, [0, n])),
        (lambda n: (np.full((2, 1), n, np.uint8), np.float32(n)), lambda n: ([[n], [n]], n)),
    ],
    ids=["tuples", "rows", "numpy"],
)
def test_rdds(spark, make, expected):
    assert rows_of(spark.sparkContext.parallelize(range(5), 7).map(make)) == [expected(n) for n in range(5)]


@pytest.mark.slow
@only_classic
@pytest.mark.parametrize("width", [3, 100_000])
def test_an_rdds_vectors_may_differ_in_kind_and_wide_ones_stay_sparse(spark, width):
    vectors = [Vectors.sparse(width, {2: 5}), Vectors.dense(np.ones(width)), None]
    rows = spark.sparkContext.parallelize(list(enumerate(vectors)), 3)
    stored = [row[1] for row in rdd_frame(rows).collect()]
    assert stored == (vectors if width > 3 else [[0, 0, 5], [1, 1, 1], None])
    assert hasattr(stored[0], "indices") == (width > 3)
    found = rows_of(rows.filter(lambda row: row[0] < 2), workers=1)
    assert [(len(values), values[2]) for _, values in found] == [(width, 5), (width, 1)]


@only_classic
@pytest.mark.parametrize(
    ("rows", "message"),
    [([], "empty"), ([(1,), (1, 2)], "rows differ"), ([(1,), ("a",)], "one type"), ([(len,)], "no column")],
)
def test_bad_rdds_are_named(spark, rows, message):
    with pytest.raises(tk.TensorkilnError, match=message):
        shards(spark.sparkContext.parallelize(rows, 2))


@pytest.mark.slow
def test_local_data_may_outgrow_a_spark_task(spark):
    def total(ctx):
        return sum(int(batch["x"][:, -1].sum()) for batch in ctx.batches(100))

    rows = np.random.default_rng(0).integers(2**40, size=(4000, 5000))  # 160 MB
    assert tk.run(total, data={"x": rows}, spark=spark) == [rows[:, -1].sum()]


@pytest.mark.slow
@only_classic
def test_ten_thousand_rows_may_outgrow_an_arrow_array(spark):
    def size(ctx):
        return sum(len(text) for batch in ctx.batches(10) for text in batch["text"])

    setting = "spark.sql.execution.arrow.maxRecordsPerBatch"
    try:
        rows = spark.range(9000, numPartitions=1).selectExpr("lpad(id, 250000, 'x') AS text")
        assert tk.run(size, data=rows) == [9000 * 250_000]
    finally:
        spark.conf.unset(setting)
