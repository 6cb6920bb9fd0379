import collections
import gzip
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorkiln as tk
from tensorkiln.data.sources.files import file_source, owners_of
from tensorkiln.errors import DataError, StorageError
from tensorkiln.storage import find_files


def numbers(rows):
    return pa.table(
        {
            "n": np.arange(rows),
            "x": np.arange(rows, dtype="float32") / 8,
            "text": [f"row {n}" for n in range(rows)],
        }
    )


def csv_of(table):
    return table.to_pandas().to_csv(index=False).encode()


WRITERS = {
    "csv": lambda table, path: path.write_bytes(csv_of(table)),
    "csv.gz": lambda table, path: path.write_bytes(gzip.compress(csv_of(table), 1)),
    "jsonl": lambda table, path: table.to_pandas().to_json(path, orient="records", lines=True),
    "one row group": pq.write_table,
    "row groups": lambda table, path: pq.write_table(table, path, row_group_size=3000),
    "tfrecords": tk.write_tfrecords,
}


@pytest.mark.parametrize("kind", WRITERS)
def test_one_file_is_divided_evenly_and_each_row_is_read_once(tmp_path, kind):
    WRITERS[kind](numbers(60_000), tmp_path / "data")
    source = file_source(tmp_path / "data")
    shares = [pa.Table.from_batches(source.deal(rank, 3, 0)) for rank in range(3)]
    assert pa.concat_tables(shares).sort_by("n").to_pydict() == numbers(60_000).to_pydict()
    assert all(15_000 < share.num_rows < 25_000 for share in shares)
    in_turn = pa.Table.from_batches(source.select(["n"]).deal(1, 3, None))
    assert in_turn["n"].to_pylist() == list(range(1, 60_000, 3))


def test_a_worker_opens_only_its_own_files(tmp_path):
    for part in range(4):
        pq.write_table(numbers(40).slice(10 * part, 10), tmp_path / f"part-{part}")
    source = file_source(tmp_path)
    pieces = source.files.pieces(2)
    for piece, owner in zip(pieces, owners_of(pieces, 2), strict=True):
        if owner != 0:
            (tmp_path / piece.file.name).unlink()
    assert pa.Table.from_batches(source.deal(0, 2, 0)).num_rows == 20


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 1000), max_size=40), st.integers(1, 6))
def test_no_worker_gets_much_more_than_its_share(sizes, workers):
    loads = collections.Counter()
    for size, owner in zip(sizes, owners_of([SimpleNamespace(size=n) for n in sizes], workers), strict=True):
        loads.update(dict.fromkeys(range(workers), size / workers) if owner is None else {owner: size})
    assert max(loads.values(), default=0) <= 1.1001 * sum(sizes) / workers


def test_paths_globs_and_lists(tmp_path):
    names = ["a/1.csv", "a/2.tsv", "a/b/3.csv", "[x]/4.csv", "a/_day=1/5.csv"]
    for name in [*names, "a/_SUCCESS", "a/.1.csv.crc", "a/_temporary/0/6.csv", "a/.git/7.csv"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("x")

    def found(*paths):
        return "".join(file.name.rpartition("/")[2][0] for file in find_files([tmp_path / p for p in paths]))

    assert found("a") == "1253"
    assert found("a/*.csv") == "1"
    assert found("a/**/*.csv") == "153"
    assert found("[x]", "a/2.tsv", "a/[12].*") == "421"
    assert found("[x]/*.csv") == "4"
    for path, message in (("c", "no file or folder"), ("a/*.parquet", "No file matches")):
        with pytest.raises(StorageError, match=message):
            found(path)


def test_partition_folders_become_columns_and_schemas_are_merged(tmp_path):
    for folder, table in {
        "day=3/city=S%C3%A3o": pa.table({"x": pa.array([1], pa.int32())}),
        "day=12/city=__HIVE_DEFAULT_PARTITION__": pa.table({"x": [0.5], "tags": [["a"]]}),
    }.items():
        (tmp_path / folder).mkdir(parents=True)
        pq.write_table(table, tmp_path / folder / "part-0")
    source = file_source(tmp_path)
    assert pa.Table.from_batches(source.read(source.columns)).to_pylist() == [
        {"x": 0.5, "tags": ["a"], "day": 12, "city": None},
        {"x": 1.0, "tags": None, "day": 3, "city": "São"},
    ]


def test_folders_that_would_be_misread_are_refused(tmp_path):
    pq.write_table(numbers(3), tmp_path / "a.parquet")
    whole = (tmp_path / "a.parquet").read_bytes()
    for content, message in ((b"n\n1\n", "different formats"), (whole[:-9], "b.parquet cannot be read as")):
        (tmp_path / "b.parquet").write_bytes(content)
        with pytest.raises(DataError, match=message):
            file_source(tmp_path)
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(DataError, match="Delta Lake"):
        file_source(tmp_path)


@pytest.mark.parametrize("named", ["", "table/day=1", "table/day=1/a.parquet"])
def test_a_delta_table_is_refused_from_above_and_below(tmp_path, named):
    for folder in ("table/day=1", "table/_delta_log"):
        (tmp_path / folder).mkdir(parents=True)
    pq.write_table(numbers(3), tmp_path / "table/day=1/a.parquet")
    with pytest.raises(DataError, match="table is a Delta Lake"):
        file_source(tmp_path / named)
