"""The logic that needs no process: schedules, orders, conversion, digests and statistics."""

import itertools
import tempfile
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorkiln.data.columns.convert import ColumnSpec, to_numpy
from tensorkiln.data.shards import order
from tensorkiln.data.shards.batches import batches
from tensorkiln.data.shards.fingerprint import fingerprint
from tensorkiln.data.shards.schedule import Schedule
from tensorkiln.data.shards.shard import Shard, Spill
from tensorkiln.data.sources.tables import table_source, to_arrow
from tensorkiln.errors import DataError
from tensorkiln.train.setup.adapting.statistics import Moments, Quantiles

LISTS = st.lists(st.lists(st.integers(-9, 9), max_size=4), min_size=1, max_size=20)
SEEDS = st.none() | st.tuples(st.integers(0, 9))


def shard_of(table, rows_per_batch=3):
    with tempfile.TemporaryFile() as file:
        spill = Spill(file, {})
        for batch in table.to_batches(rows_per_batch):
            spill.add(batch)
        return Shard(file.fileno(), *spill.finish())


def lists_of(values):
    return pa.array(values, pa.list_(pa.int64()))


@given(st.lists(st.integers(0, 60), min_size=1, max_size=6).filter(any), st.integers(1, 20))
def test_a_schedule_uses_every_row_once_in_full_batches(shard_rows, batch_size):
    schedule = Schedule(shard_rows, batch_size)
    positions = schedule.positions(0, schedule.steps)
    sizes = np.diff(positions, axis=0)
    assert (sizes >= 0).all()
    assert sizes.sum(axis=0).tolist() == shard_rows
    assert (sizes.sum(axis=1)[:-1] == batch_size).all()
    for step in range(schedule.steps):
        assert (schedule.positions(step, 1) == positions[step : step + 2]).all()


def test_a_schedule_holds_for_more_rows_than_32_bits_count():
    schedule = Schedule([3 * 10**11, 10**11 + 7], 1000)
    assert schedule.positions(schedule.steps, 0).tolist() == [[3 * 10**11, 10**11 + 7]]


@given(LISTS, SEEDS, st.integers(1, 8))
def test_an_epoch_can_be_entered_at_any_row(lists, seed, capacity):
    count = len(lists)
    shard = shard_of(pa.table({"id": range(count), "items": lists_of(lists)}))
    with mock.patch.object(order, "WINDOW_ROWS", capacity):
        whole = shard.cursor(["id", "items"], seed).take(count)
        ids = whole["id"].to_pylist()
        assert (sorted(ids) if seed else ids) == list(range(count))
        assert whole["items"].to_pylist() == [lists[row] for row in ids]
        for start in range(count):
            assert (
                shard.cursor(["id", "items"], seed, start).take(count - start)["id"].to_pylist()
                == ids[start:]
            )


def test_every_window_of_sorted_rows_resembles_the_whole():
    for window in order.windows(100_000, 5000, (0,)):
        rows = np.concatenate([np.arange(*pair) for pair in window.ranges])
        assert len(rows) <= 5000 + order.BLOCKS_PER_WINDOW
        assert np.mean(rows < 50_000) == pytest.approx(0.5, abs=0.02)


@given(LISTS, st.integers(1, 5))
def test_a_batch_is_padded_to_its_own_longest_list(lists, size):
    spec = ColumnSpec("items", "int64", (None,), pad=-99)
    found = batches(shard_of(pa.table({"items": lists_of(lists)})), {"items": spec}, size, None)
    for first, batch in zip(range(0, len(lists), size), found, strict=True):
        some = lists[first : first + size]
        width = max(1, *map(len, some))
        assert batch["items"].tolist() == [[*each, *[-99] * (width - len(each))] for each in some]


@given(st.lists(st.lists(st.lists(st.none() | st.integers(0, 9), max_size=3), max_size=3), min_size=2))
def test_nested_lists_are_filled_and_padded(cells):
    array = pa.array(cells, pa.list_(pa.list_(pa.int8())))[1:]
    expected = np.full((len(array), 3, 3), -1.0)
    for row, cell in enumerate(cells[1:]):
        for place, items in enumerate(cell):
            expected[row, place, : len(items)] = [77 if item is None else item for item in items]
    np.testing.assert_array_equal(to_numpy(array, ColumnSpec("c", "float32", (3, 3), 77, -1)), expected)


@pytest.mark.parametrize(
    ("array", "shape"),
    [
        (lists_of([[], []]), (2,)),
        (lists_of([None, []]), (2,)),
        (pa.nulls(2), (2,)),
        (pa.array([[], []]), (1, 2)),
    ],
)
def test_rows_with_no_value_are_all_padding(array, shape):
    values = to_numpy(array, ColumnSpec("c", "float32", shape, fill=5, pad=5))
    assert values.dtype == np.float32
    np.testing.assert_array_equal(values, np.full((2, *shape), 5))


@given(st.lists(st.floats(allow_nan=False), min_size=1))
def test_floats_round_trip(values):
    assert to_numpy(to_arrow(values), ColumnSpec("c", "float64")).tolist() == values


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([300], "uint8"),
        ([-1], "uint8"),
        ([2], "bool"),
        ([0.5], "int32"),
        ([1e300], "float32"),
        (["1"], "int64"),
        ([2.0**63], "int64"),
        ([np.inf], "int64"),
        ([1], "string"),
        ([2**53 + 1], "float64"),
    ],
)
def test_a_conversion_that_would_change_a_value_is_refused(values, dtype):
    with pytest.raises(DataError, match="Column 'c'"):
        to_numpy(pa.array(values), ColumnSpec("c", dtype))


def test_dense_and_sparse_vectors_share_a_column():
    dense = {"type": 1, "size": None, "indices": None, "values": [1.0, 2.0, 3.0]}
    sparse = {"type": 0, "size": 3, "indices": [2], "values": [7.0]}
    array = pa.array([dense, sparse, sparse | {"indices": [], "values": []}, None, dense])[1:]
    expected = [[0, 0, 7], [0, 0, 0], [9, 9, 9], [1, 2, 3]]
    assert to_numpy(array, ColumnSpec("v", "float32", (3,), fill=9)).tolist() == expected


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (np.array(["1970-01-02"], "datetime64[D]"), [1]),
        (np.array([3000], "datetime64[ns]"), [3]),
        (np.array([2], "timedelta64[s]"), [2_000_000]),
        (np.array([1, 2], ">i4"), [1, 2]),
        (np.arange(6).reshape(3, 2).T, [[0, 2, 4], [1, 3, 5]]),
        (np.ma.array([1, 2], mask=[False, True]), [1, -1]),
        (pa.chunked_array([[1], [], [2]], pa.int8()), [1, 2]),
        (pa.array([5, 5]).dictionary_encode(), [5, 5]),
        (range(2), [0, 1]),
        ([np.array([1]), np.array([2, 3])], [[1, 0], [2, 3]]),
    ],
)
def test_forms_of_a_column(column, expected):
    spec = ColumnSpec("c", "int64", np.shape(expected)[1:], fill=-1, pad=0)
    assert to_numpy(table_source({"c": column}).table["c"], spec).tolist() == expected


@given(LISTS, st.integers(1, 4), st.integers(0, 9))
def test_the_digest_of_content_ignores_how_rows_are_dealt(lists, workers, seed):
    source = table_source({"items": lists_of(lists), "name": [str(each) for each in lists]})
    shards = [
        shard_of(pa.Table.from_batches(source.deal(rank, workers, seed), source.table.schema))
        for rank in range(workers)
    ]
    whole = fingerprint(shard_of(source.table, 100), source.columns)
    assert sum(fingerprint(shard, source.columns).content for shard in shards) % 2**64 == whole.content


def test_digests_tell_data_apart():
    tables = [
        {"a": [1, 2], "b": [3, 4]},
        {"a": [2, 1], "b": [3, 4]},
        {"a": [3, 4], "b": [1, 2]},
        {"a": [1, None], "b": [3, 4]},
        {"a": [1, 0], "b": [3, 4]},
        *({"a": a, "b": [3, 4]} for a in ([[1, 2], []], [[2, 1], []], [[1], [2]], [[1, 2, 0], []])),
        *({"a": [a, [0.0, 0.0]], "b": [3, 4]} for a in ([1.0, 2.0], [-1.0, -2.0])),
        {"a": [2, 1], "b": [4, 3]},
    ]
    *others, reordered = prints = [fingerprint(shard_of(pa.table(table)), "ab") for table in tables]
    assert len({each.content for each in others}) == len(others)
    assert reordered.content == prints[0].content
    assert reordered.arrangement != prints[0].arrangement


def merged(make, values, cuts):
    total = make()
    for first, stop in itertools.pairwise([0, *sorted(cuts), len(values)]):
        part = make()
        if len(values[first:stop]):
            part.add(values[first:stop])
        total.merge(part)
    return total


@given(st.lists(st.integers(0, 40), max_size=4))
def test_statistics_do_not_depend_on_the_split(cuts):
    values = np.random.default_rng(0).normal(1e8, 1, (40, 2))
    moments = merged(lambda: Moments([-1]), values, cuts)
    np.testing.assert_allclose([moments.mean, moments.variance], [values.mean(0), values.var(0)], rtol=1e-6)
    assert merged(Quantiles, values, cuts).boundaries(2) == [np.quantile(values, 0.5, method="lower")]


def test_quantiles_of_many_sorted_values_stay_close():
    values = np.linspace(0, 1, 1_000_000)
    np.testing.assert_allclose(
        merged(Quantiles, values, [10, 600_000]).boundaries(4), [0.25, 0.5, 0.75], atol=1e-3
    )
