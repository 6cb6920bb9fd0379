"""A frame gives the rows that it gives `collect`, whichever columns are used. Spark's own `collect` is the oracle."""

import random

import pytest
import sessions
from pyspark.sql import Window
from pyspark.sql import functions as f

import tensorkiln as tk
from tensorkiln.data.sources.frames import FrameSource, frame_source, gang_frame

# Small enough that the unused column decides how a shuffle is divided, and how a join is made.
SIZES = {
    "spark.sql.shuffle.partitions": "6",
    "spark.sql.adaptive.advisoryPartitionSizeInBytes": "12000",
    "spark.sql.adaptive.coalescePartitions.minPartitionSize": "1000",
    "spark.sql.autoBroadcastJoinThreshold": "12000",
}


@pytest.fixture(scope="module", params=["classic", pytest.param("connect", marks=pytest.mark.slow)])
def spark(request, tmp_path_factory):
    folder, is_classic = tmp_path_factory.mktemp("spark"), request.param == "classic"
    with sessions.classic("local[2]") if is_classic else sessions.connect("local[2]", folder) as session:
        for key, value in SIZES.items():
            session.conf.set(key, value)
        yield session


def table(spark):
    return spark.range(0, 600, 1, 2).selectExpr("id", "id % 7 AS k", "sha2(string(id), 512) AS `a.note`")


def ids(rows):
    return sorted(row[0] for row in rows)


def dealt(spark, *frames, seed=0):
    """For each frame, the ids that reach the workers when no other column is used."""
    sets = [(frame_source(frame).select(["id"]), seed) for frame in frames]
    rows = gang_frame(spark, sets, 2, 2)[0].collect()
    return [ids(row for row in rows if len(frames) == 1 or row["set"] == n) for n in range(len(frames))]


def other(rows):
    return rows.selectExpr("599 - id AS id", "`a.note` AS more")


SENSITIVE = {
    "sample": lambda rows: rows.repartition(3).sample(0.7, seed=1),
    "rand": lambda rows: rows.repartition(3).where(f.rand(1) < 0.7),
    "join": lambda rows: rows.join(other(rows), "id").sample(0.7, seed=1),
    "numbered": lambda rows: rows.repartition(3).withColumn("id", f.col("id") * f.spark_partition_id()),
    "first": lambda rows: rows.repartition(3).dropDuplicates(["k"]).select(rows.columns[0], "`a.note`"),
    "limit": lambda rows: rows.repartition(3).limit(50),
    "coalesced": lambda rows: rows.repartition("id").sample(0.7, seed=1),
    "window": lambda rows: rows.withColumn("n", f.count("k").over(Window.partitionBy("k"))).sample(
        0.7, seed=1
    ),
    "stratified": lambda rows: rows.repartition(3).sampleBy("k", {1: 0.5, 2: 0.5}, seed=1),
    "map": lambda rows: rows.withColumn("m", f.create_map("id", "k")).repartition(3).sample(0.7, seed=1),
}
QUICK = ("sample", "rand", "join")


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[] if kind in QUICK else pytest.mark.slow) for kind in SENSITIVE]
)
def test_an_unused_column_changes_no_row(spark, kind):
    frame = SENSITIVE[kind](table(spark))
    assert dealt(spark, frame) == [ids(frame.collect())]


@pytest.mark.parametrize("seed", [0, pytest.param(None, marks=pytest.mark.slow)])
def test_another_set_changes_no_row(spark, seed):
    few = spark.range(0, 600, 1, 2).groupBy("id").count().sample(0.5, seed=1)
    many = spark.range(0, 5000, 1, 2).groupBy("id").count().sample(0.5, seed=2)
    assert dealt(spark, few, many, seed=seed) == [ids(few.collect()), ids(many.collect())]


def test_a_malformed_field_drops_its_row_although_it_is_unused(spark, tmp_path):
    (tmp_path / "rows.csv").write_text("1,1\n2,x\n3,3\n")
    assert dealt(spark, spark.read.csv(str(tmp_path), "id long, k long", mode="DROPMALFORMED")) == [[1, 3]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda rows: rows.where("k > 2").sample(0.5, seed=1),
        lambda rows: rows.repartition(3).join(other(rows), "id").orderBy("k"),
        pytest.param(
            lambda rows: rows.join(rows.groupBy("k").agg(f.avg("id")), "k").drop("k"), marks=pytest.mark.slow
        ),
        pytest.param(lambda rows: rows.repartition(3).sample(0.7, seed=1).cache(), marks=pytest.mark.slow),
    ],
    ids=["sampled files", "joined", "aggregated", "cached"],
)
def test_an_ordinary_frame_never_computes_an_unused_column(spark, make, tmp_path):
    table(spark).write.parquet(str(tmp_path / "rows"))
    frame = make(spark.read.parquet(str(tmp_path / "rows")))
    costly = frame.withColumn("unused", f.raise_error("computed").cast("long"))
    assert dealt(spark, costly) == [ids(frame.collect())]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, None])
def test_an_indicator_that_differs_at_each_reading_parts_the_rows(spark, seed):
    marked = table(spark).withColumn("held", f.expr("reflect('java.lang.Math', 'random') < '0.3'"))
    source = FrameSource(marked.withColumn("again", f.col("held")), ["id", "again"], {}, indicator="held")
    frame = gang_frame(spark, [(source, seed), (source, 0)], 2, 2)[0]
    rows = frame.select("c0", "c1", "set", f.spark_partition_id()).collect()
    assert ids(rows) == list(range(600))
    assert {(row[1], row[2]) for row in rows} == {(False, 0), (True, 1)}


@pytest.mark.slow
def test_unshuffled_rows_take_turns_whatever_is_held_out_between_them(spark):
    held = set(random.Random(0).sample(range(600), 200))
    source = FrameSource(table(spark).withColumn("v", f.col("id").isin(held)), ["id"], {}, indicator="v")
    frame = gang_frame(spark, [(source, None), (source, 0)], 2, 2)[0]
    rows = frame.select("c0", "set", f.spark_partition_id()).collect()
    kept = sorted(set(range(600)) - held)
    assert [[row[0] for row in rows if row[1:] == (0, rank)] for rank in (0, 1)] == [kept[::2], kept[1::2]]


@pytest.mark.slow
def test_every_public_call_sees_the_sample_that_collect_shows(spark, tmp_path):
    def build():  # always answers 0, so the loss is the mean of the labels
        import keras

        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
        model.compile(keras.optimizers.SGD(0.0), "mae")
        return model

    rows = table(spark).repartition(3)
    train = rows.sample(0.7, seed=1)
    kept = ids(train.collect())
    result = tk.fit(build, train, validation=rows.subtract(train), label="id", features="k")
    mean = sum(kept) / len(kept)
    assert result.metrics["loss"] == pytest.approx(mean, abs=1e-3)
    assert result.metrics["val_loss"] == pytest.approx(
        (sum(range(600)) - sum(kept)) / (600 - len(kept)), abs=1e-3
    )
    assert tk.evaluate(result, train)["loss"] == pytest.approx(mean, abs=1e-3)
    assert ids(tk.predict(result, train).select("id").collect()) == kept
    assert sorted(tk.vocabulary(train, "id")) == kept
    tk.write_tfrecords(train, tmp_path / "records")
    assert sorted(tk.read_tfrecords(tmp_path / "records")["id"].to_pylist()) == kept
