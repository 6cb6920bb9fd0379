"""Fields of structs as columns, and vectors by their non-zeros."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from pyspark.ml.linalg import Vectors

import tensorkiln as tk
from tensorkiln.data.columns.nesting import unnest
from tensorkiln.data.columns.vectors import non_zeros, vectors_of_cells
from tensorkiln.data.shards.fingerprint import row_hashes
from tensorkiln.data.sources.source import source_with_fields
from tensorkiln.data.sources.tables import to_arrow
from tensorkiln.errors import DataError

EVENT = pa.struct({"item": pa.int64(), "tags": pa.list_(pa.struct({"name": pa.string()}))})
USER = pa.struct({"age": pa.int64(), "events": pa.list_(EVENT), "by": pa.map_(pa.string(), pa.int64())})
numbers = st.none() | st.integers(0, 9)


def structs(**members):
    return st.none() | st.fixed_dictionaries(members)


def lists(items):
    return st.none() | st.lists(items, max_size=3)


def walked(value, steps):
    if value is None or not steps:
        return value
    return (
        [walked(item, steps) for item in value]
        if isinstance(value, list)
        else walked(value[steps[0]], steps[1:])
    )


def read(source):
    return pa.Table.from_batches(source.deal(0, 1, None)).to_pydict()


tags = lists(structs(name=st.none() | st.text("ab", max_size=2)))


@given(st.lists(structs(age=numbers, events=lists(structs(item=numbers, tags=tags))), min_size=2))
def test_a_field_is_what_walking_each_row_gives(users):
    got = read(source_with_fields(pa.table({"user": pa.array(users, USER)[1:]})))
    assert list(got) == ["user.age", "user.events.item", "user.events.tags.name"]
    for name, values in got.items():
        assert values == [walked(user, name.split(".")[1:]) for user in users[1:]]


def test_files_and_pandas_give_the_same_fields(tmp_path):
    rows = [{"y": n, "user": {"age": 20 + n, "events": [{"item": k} for k in range(n)]}} for n in range(3)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    pd.DataFrame(rows).to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    expected = {"y": [0, 1, 2], "user.age": [20, 21, 22], "user.events.item": [[], [0], [0, 1]]}
    for data in (pd.DataFrame(rows), tmp_path / "rows.parquet", tmp_path / "rows.jsonl"):
        assert read(source_with_fields(data)) == expected


def test_a_column_keeps_its_name_and_a_name_of_two_fields_is_neithers():
    data = {"a.x": [1], "a": [{"x": 2, "b.c": 3, "d": 5}], "a.b": [{"c": 4}]}
    assert read(source_with_fields(data)) == {"a.x": [1], "a.d": [5]}


@given(
    st.lists(
        st.none()
        | st.tuples(st.booleans(), st.lists(st.sampled_from([0.0, 0.0, 2.5]), min_size=4, max_size=4))
    )
)
def test_non_zeros_are_those_of_the_dense_rows(rows):
    def cell(is_sparse, values):
        return (
            Vectors.sparse(4, dict(enumerate(values[:3])))
            if is_sparse and not values[3]
            else Vectors.dense(values)
        )

    dense = [row and row[1] for row in rows]
    expected = [row and np.flatnonzero(row).tolist() for row in dense]
    vectors = vectors_of_cells([None, *(row and cell(*row) for row in rows)])[1:]
    as_lists = pa.array(dense, pa.list_(pa.float32()))
    assert (
        row_hashes(vectors).tolist() == row_hashes(as_lists).tolist()
    )  # so a run on either resumes on the other
    for column in (vectors, as_lists):
        indices, values = non_zeros(column, 4, "v")
        assert indices.to_pylist() == expected
        assert values.to_pylist() == [row and [2.5] * len(row) for row in expected]


def test_wide_vectors_and_matrices_are_never_made_dense():
    width = 10**9
    matrix = scipy.sparse.coo_matrix(([1.0, 2.0, 3.0], ([0, 0, 0], [width - 1, 7, 7])), (2, width))
    cells = pd.Series([Vectors.sparse(width, {7: 5.0, width - 1: 1.0}), Vectors.sparse(width, {})])
    for column in (matrix, cells):
        indices, values = non_zeros(to_arrow(column), width, "v")
        assert (indices.to_pylist(), values.to_pylist()) == ([[7, width - 1], []], [[5, 1], []])
    with pytest.raises(DataError, match="1,000,000,000 values, but the model takes 8"):
        non_zeros(to_arrow(matrix), 8, "v")


def vector(size=None, indices=None, values=(1.0, 2.0), kind=None):
    return {
        "type": int(size is None) if kind is None else kind,
        "size": size,
        "indices": indices,
        "values": values,
    }


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([vector(), vector(2.0, [1], [4.0])], [[1, 2], [0, 4]]),
        ([vector(kind=1.0), vector(2, [0.0], [4.0], kind=0.0)], [[1, 2], [4, 0]]),
        ([vector(), vector(indices=[])], [[1, 2], [1, 2]]),
        ([vector(), vector()], [[1, 2], [1, 2]]),
        ([vector(2, [], []), vector(2, [], [])], [[0, 0], [0, 0]]),
    ],
)
def test_vectors_as_dicts_may_have_the_types_that_pandas_and_json_leave(cells, expected):
    array = to_arrow(pd.Series(cells))
    assert unnest(array)[1].to_numpy().reshape(2, 2).tolist() == expected
    indices, values = non_zeros(array, 2, "v")
    assert indices.to_pylist() == [np.flatnonzero(row).tolist() for row in expected]
    assert values.to_pylist() == [list(filter(None, row)) for row in expected]
    assert len(row_hashes(array)) == 2


@pytest.mark.parametrize("indices", [[0, 2], [-1, 1], [0], [0, None], [0, 0.5], None], ids=str)
def test_an_index_outside_its_vector_never_reaches_the_next_row(indices):
    array = to_arrow([vector(2, [0, 1]), vector(2, indices), vector(2, [], [])])
    for read in (unnest, lambda array: non_zeros(array, 2, "v")):
        with pytest.raises(DataError, match=r"one index for each value|whole numbers"):
            read(array)


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        (vector(3, [1, 1]), "index twice"),
        (vector(3, [1, 0, 1], [1.0, 2.0, 3.0]), "index twice"),
        (vector(3, [2, 0], kind=1), "type is not 0"),
        (vector(3, [2, 0]) | {"type": None}, "type is not 0"),
    ],
)
def test_a_vector_that_can_be_read_in_two_ways_is_refused(cell, cause):
    array = to_arrow([vector(3, [0, 1]), cell])
    for read in (unnest, lambda array: non_zeros(array, 3, "v")):
        with pytest.raises(DataError, match=cause):
            read(array)


def test_indices_may_come_in_any_order_and_again_in_the_next_row():
    array = to_arrow([vector(3, [1, 0]), vector(3, [2, 1])])
    assert unnest(array)[1].to_pylist() == [2, 1, 0, 0, 2, 1]


def test_tfrecords_hold_sparse_cells_as_lists(tmp_path):
    tk.write_tfrecords({"v": [Vectors.sparse(3, {1: 2.0}), None, Vectors.dense(1, 0, 4)]}, tmp_path / "out")
    assert tk.read_tfrecords(tmp_path / "out")["v"].to_pylist() == [[0, 2, 0], None, [1, 0, 4]]
