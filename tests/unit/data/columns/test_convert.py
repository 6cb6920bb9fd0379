"""Decimals, mixed cells and times on their way to arrays."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from tensorkiln.data.columns.convert import ColumnSpec, to_numpy
from tensorkiln.data.sources.tables import table_source, to_arrow
from tensorkiln.errors import DataError

DAY = 86_400_000_000


@pytest.mark.parametrize("kind", [pa.decimal32(9, 2), pa.decimal64(18, 2), pa.decimal256(60, 2)], ids=str)
def test_decimals_of_any_width_become_integers_if_whole(kind):
    assert to_numpy(pa.array([Decimal("7.00")], kind), ColumnSpec("c", "int32")).tolist() == [7]
    with pytest.raises(DataError, match="'c' has fractions"):
        to_numpy(pa.array([Decimal("7.01")], kind), ColumnSpec("c", "int32"))


def test_cells_of_several_types_are_not_changed_to_share_one():
    assert to_arrow([np.array([2**60 + 1]), np.array([])]).to_pylist() == [[2**60 + 1], []]
    cells = {
        "ids": [np.array([2**60 + 1]), np.array([1.0])],
        "times": [dt.date(2020, 1, 1), dt.datetime(2020, 1, 1, 5)],
        "days": np.array([0, 2**40], "datetime64[D]"),
    }
    assert list(table_source(cells).unusable) == list(cells)


def times(values, kind):
    return pa.array(values, pa.int32() if kind == pa.date32() else pa.int64()).cast(kind)


@pytest.mark.parametrize(
    ("column", "meaning", "expected"),
    [
        (times([-1, 2], pa.date32()), "timestamps", [-DAY, 2 * DAY]),
        (times([86_400_000], pa.date64()), "timestamps", [DAY]),
        (times([3], pa.timestamp("s")), "timestamps", [3_000_000]),
        (times([-DAY * 1000], pa.timestamp("ns")), "dates", [-1]),
        (times([15 * 3600], pa.timestamp("s", "Asia/Tokyo")), "dates", [1]),
        (pa.array([5]), "timestamps", [5]),
        (times([2], pa.date32()), None, [2]),
        (times([1], pa.timestamp("s")), "dates", "time of day"),
        (times([1], pa.duration("s")), "timestamps", "holds durations"),
        (times([1], pa.timestamp("s")), "numbers", "trained on numbers"),
        (times([2**62], pa.timestamp("s")), "timestamps", "64-bit microseconds"),
        (times([2**62], pa.duration("ms")), None, "64-bit microseconds"),
        (times([2**31 - 1], pa.date32()), "timestamps", "64-bit microseconds"),
    ],
)
def test_times_are_counted_in_the_unit_of_training(column, meaning, expected):
    wanted = ColumnSpec("c", "int64", meaning=meaning)
    if isinstance(expected, str):
        with pytest.raises(DataError, match=f"'c' .*{expected}"):
            to_numpy(column, wanted)
    else:
        assert to_numpy(column, wanted).tolist() == expected
