import numpy as np
import pytest
import sessions
import tensorflow as tf
from sample_images import COLOURS, classifier, encoded, write
from saved_models import save, spec

import tensorkiln as tk
from tensorkiln.cli import main
from tensorkiln.data.sources.files import file_source

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def spark():
    with sessions.classic("local[2]") as session:
        yield session


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_what_spark_wrote_is_read_as_spark_reads_it(spark, tmp_path, kind):
    rows = spark.range(50).selectExpr(
        "id", "id / 3 AS x", r"""concat('a "b", \\', id) AS text""", "id % 3 AS day"
    )
    rows.write.partitionBy("day").option("header", True).format(kind).save(str(tmp_path / "out"))
    source = file_source(tmp_path / "out")
    found = [row for batch in source.read(source.columns) for row in batch.to_pylist()]
    assert sorted(found, key=lambda row: row["id"]) == [row.asDict() for row in rows.collect()]


def test_sparks_types_survive_the_predict_command(spark, tmp_path):
    from pyspark.ml.feature import VectorAssembler

    rows = spark.range(4).selectExpr(
        *(
            "id",
            "-id AS x",
            "int(id % 2) AS day",
            "timestamp'2024-01-31 10:00:00' AS at",
            "date'1500-01-01' AS old",
        ),
        *("timestamp_ntz'2024-01-31 10:00:00' AS local", "interval 3 days AS span", "1.50 AS price"),
        *("map('a', array(timestamp'2024-01-31')) AS nested", "tinyint(id) AS small"),
    )
    rows = VectorAssembler(inputCols=["id", "x"], outputCol="v").transform(rows)
    for way in ("Write", "Read"):  # Spark 4's default. Spark 3.5 refuses so old a date without it.
        spark.conf.set(f"spark.sql.parquet.datetimeRebaseModeIn{way}", "CORRECTED")
    rows.write.partitionBy("day").parquet(str(tmp_path / "in"))
    model = save(tmp_path / "model", serving_default=(lambda v: {"y": tf.abs(v)}, spec("float32", 2)))
    assert main(["predict", str(model), str(tmp_path / "in"), "-o", str(tmp_path / "o.parquet")]) == 0
    given, scored = (spark.read.parquet(str(tmp_path / name)).sort("id") for name in ("in", "o.parquet"))
    assert scored.drop("prediction", "day").schema == given.drop("day").schema
    assert scored.drop("prediction").collect() == given.collect()
    assert [row.prediction for row in scored.collect()] == [[n, n] for n in range(4)]


def test_executors_read_a_csv_as_told(spark, tmp_path):
    (tmp_path / "t").write_bytes("Łódź:1,5\nOława:2\n".encode("cp1250"))
    data = tk.csv(tmp_path / "t", sep=":", header=False, names=["city", "x"], encoding="cp1250")
    [batch] = tk.run(lambda context: next(iter(context.batches(2))), data=data, spark=spark)
    assert sorted(zip(batch["x"], batch["city"], strict=True)) == [
        (1.5, "Łódź"),
        (2, "Oława"),
    ]


def test_a_binary_column_trains_and_executors_read_their_own_files(spark, tmp_path):
    write(tmp_path, {f"{name}.{n}.png": encoded(c) for name, c in COLOURS.items() for n in range(4)})
    write(tmp_path / "more", {"red.9.png": b"\x89PNG"})
    files = spark.read.format("binaryFile").load([str(tmp_path), str(tmp_path / "more")])
    files = files.selectExpr("*", r"regexp_extract(path, '([a-z]+)\\.\\d', 1) AS kind")
    images = tk.images(files, column="content", corrupt="skip")
    on_disk = tk.images(tmp_path / "*.png", labels=None)
    with pytest.raises(tk.TensorkilnError, match="no column 'kind'"):
        tk.fit(classifier, images, label="kind", validation=on_disk)
    files = files.withColumnsRenamed({"content": "image", "kind": "label"})
    images = tk.images(files, column="image", corrupt="skip")
    result = tk.fit(classifier, images, label="label", validation=tmp_path / "*.png", workers=2, epochs=6)
    assert result.metrics["val_accuracy"] == 1
    scored = tk.predict(result, images).collect()
    assert len(scored) == 12
    assert all(result.classes[np.argmax(row.prediction)] == row.label for row in scored)


def test_run_hands_over_decoded_images(spark, tmp_path):
    write(tmp_path, {f"{name}/{n}.png": encoded(c) for name, c in COLOURS.items() for n in range(2)})

    def look(ctx):
        return [(int(b["label"][0]), b["image"].shape, b["image"][0, 0, 0].tolist()) for b in ctx.batches(1)]

    shares = tk.run(look, data=tk.images(tmp_path, (2, 5)), workers=2, spark=spark)
    expected = [(number, (1, 2, 5, 3), list(colour)) for number, colour in enumerate(COLOURS.values())]
    assert shares == [expected, expected]
