"""TFRecords on the executors, of classic Spark and through Spark Connect."""

import datetime
from decimal import Decimal

import pyarrow as pa
import pytest
import sessions
from pyspark.ml.linalg import Vectors
from pyspark.sql import types
from records import example, feature_lists, framed
from written_records import EVERY_TYPE, FROZEN, names_in

import tensorkiln as tk
from tensorkiln.data.formats.tfrecord import on_spark
from tensorkiln.data.formats.tfrecord.spark_types import for_spark
from tensorkiln.errors import DataError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["classic", "connect"])
def spark(request, tmp_path_factory):
    master, folder = "local[2,2]", tmp_path_factory.mktemp("spark")  # Each task may fail once.
    with (
        sessions.classic(master)
        if request.param == "classic"
        else sessions.connect(master, folder) as session
    ):
        yield session


def test_every_type_passes_through_spark(spark, tmp_path):
    frame = tk.read_tfrecords(FROZEN, spark)
    assert dict(frame.dtypes)["clock"] == "timestamp_ntz"
    tk.write_tfrecords(frame, tmp_path, compression="gzip")
    nearest = pa.schema([(field.name, for_spark(field.type)) for field in EVERY_TYPE.schema])
    assert tk.read_tfrecords(tmp_path).equals(EVERY_TYPE.cast(nearest))
    row = tk.read_tfrecords(tmp_path, spark).first()
    assert (row.unsigned, row.day, row.one) == (Decimal(2**64 - 1), datetime.date(1969, 12, 31), [1])


def test_vectors_become_arrays(spark, tmp_path):
    frame = spark.createDataFrame([(Vectors.dense(1, 2),), (Vectors.sparse(3, {1: 5}),), (None,)], ["v"])
    with pytest.warns(UserWarning, match="32-bit"):
        tk.write_tfrecords(frame, tmp_path)
    assert tk.read_tfrecords(tmp_path).to_pydict() == {"v": [[1, 2], [0, 5, 0], None]}


@pytest.mark.filterwarnings("ignore:TFRecords hold 32-bit")
def test_an_id_in_one_partition_keeps_its_column_exact_in_all(spark, tmp_path):
    frame = spark.range(0, 4, 1, 2).selectExpr(
        "double(if(id = 3, 123456789, id)) AS user", "CAST(id / 100 AS decimal(10, 2)) AS price"
    )
    tk.write_tfrecords(frame, tmp_path / "day=2024-01-31")
    back = tk.read_tfrecords(tmp_path, spark).collect()
    assert list(map(tuple, back)) == [(*row, datetime.date(2024, 1, 31)) for row in frame.collect()]
    (tmp_path / "day=2024-01-31/_tensorkiln.json").unlink()
    assert tk.read_tfrecords(tmp_path).schema.types[:2] == [pa.float32(), pa.int64()]


def test_a_retried_task_writes_its_rows_once_over_its_own_input(spark, tmp_path, monkeypatch):
    died, folder = tmp_path / "died", tmp_path / "data"

    def die_once(batches):
        yield from batches
        if not died.exists():
            died.touch()
            raise RuntimeError("lost")

    tk.write_tfrecords({"id": list(range(30_000))}, folder)
    monkeypatch.setattr(on_spark, "_LEAST_TASK_BYTES", 400_000)
    tk.write_tfrecords(
        tk.read_tfrecords(folder, spark).mapInArrow(die_once, "id long"), folder, overwrite=True
    )
    assert died.exists()
    assert names_in(folder) == ["_SUCCESS", "_tensorkiln.json", *(f"part-r-0000{n}.tfrecord" for n in (0, 1))]
    assert tk.read_tfrecords(folder)["id"].to_pylist() == list(range(30_000))


def test_a_failed_write_names_the_column_and_leaves_no_data(spark, tmp_path):
    with pytest.raises(DataError, match="'m' is a map<int,int>"):
        tk.write_tfrecords(spark.sql("SELECT map(1, 2) AS m"), tmp_path)
    with pytest.raises(DataError, match=r"^Column 'x' has a null inside a list"):
        tk.write_tfrecords(spark.range(0, 4, 1, 2).selectExpr("array(nullif(id, 3)) AS x"), tmp_path)
    assert not (tmp_path / "_SUCCESS").exists()
    tk.write_tfrecords(spark.range(0), tmp_path)
    assert tk.read_tfrecords(tmp_path, spark).collect() == []


def test_the_executors_infer_a_schema_and_find_damage(spark, tmp_path):
    (tmp_path / "part-r-00000").write_bytes(framed(example(x=[1], raw=[b"a"])))
    (tmp_path / "part-r-00001").write_bytes(framed(example(x=[2, 3]) + feature_lists(words=[[b"w"]])))
    frame = tk.read_tfrecords(tmp_path, spark, schema={"raw": types.BinaryType()})
    assert frame.dtypes == [("raw", "binary"), ("words", "array<array<string>>"), ("x", "array<bigint>")]
    assert [tuple(row) for row in frame.collect()] == [(b"a", None, [1]), (None, [["w"]], [2, 3])]

    (tmp_path / "part-r-00002").write_bytes(framed(example(x=[1]))[:-1])
    with pytest.raises(DataError, match=r"^The record at offset 0 of .*00002 is truncated"):
        tk.read_tfrecords(tmp_path, spark)
    lazy = tk.read_tfrecords(tmp_path, spark, schema=frame.schema)
    with pytest.raises(Exception, match="00002 is truncated"):
        lazy.collect()
