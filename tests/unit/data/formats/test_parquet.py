"""Parquet is read in batches whose size follows their decoded bytes."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tensorkiln.data.sources.files import file_source

LONG = "c " * 50_000
TEXTS = [LONG if n == 77 else " ".join("abd"[: 1 + n % 3]) for n in range(1000)]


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
