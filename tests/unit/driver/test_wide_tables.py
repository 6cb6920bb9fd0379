"""The driver's work grows linearly with the number of columns. These count the work, and time nothing."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tensorkiln.data.columns.convert import ColumnSpec
from tensorkiln.data.sources.source import source_of
from tensorkiln.driver.sets import gather_sets
from tensorkiln.model.call_sizes import CallSizes
from tensorkiln.scoring.plan import _fed
from tensorkiln.scoring.scorer import Choice, Scorer
from tensorkiln.train.settings import Columns

WIDTH = 300


def table_of(columns, rows):
    return pa.table(dict.fromkeys(map(str, range(columns)), pa.array(np.zeros(rows))))


@pytest.fixture
def names():
    """The columns' names, which count how often they are compared."""

    class Name(str):
        comparisons = 0
        __hash__ = str.__hash__

        def __eq__(self, other):
            Name.comparisons += 1
            return str.__eq__(self, other)

    yield [Name(number) for number in range(WIDTH)]
    assert 0 < Name.comparisons < 20 * WIDTH


def test_fit_does_not_search_all_columns_for_each(names):
    _, _, (source,) = gather_sets(table_of(WIDTH, 2), None, Columns(names, fill=dict.fromkeys(names, 0)))
    assert len(source.columns) == WIDTH


def test_predict_does_not_search_all_columns_for_each(names):
    scorer = Scorer("", "", print, Choice(), None, {name: ColumnSpec(name, "float32") for name in names})
    features = {name: name for name in names[::2]}
    assert len(_fed(scorer, source_of(table_of(WIDTH, 2)), features, is_ours=True).columns) == WIDTH


def test_more_columns_make_no_more_batches(tmp_path):
    def counts(columns):
        table = table_of(columns, 4000)
        pq.write_table(table, tmp_path / "wide.parquet")
        sources = source_of(table), source_of(tmp_path)
        specs = {name: ColumnSpec(name, "float32") for name in table.column_names}
        calls = CallSizes.of_columns(table, specs, {}, 0, None).calls()
        return [sum(1 for _ in each) for each in (calls, *(source.deal(0, 1, 0) for source in sources))]

    assert counts(2400) == counts(600)
