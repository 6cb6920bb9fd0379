"""Where a worker's rows stand in the global batch."""

import numpy as np
import pytest

from tensorkiln.data.shards.schedule import Schedule
from tensorkiln.train.parallel.local_batch import places


@pytest.mark.parametrize(("workers", "batch_size"), [(1, 4), (2, 5), (3, 7), (4, 2)])
def test_gathered_rows_have_the_tables_order(workers, batch_size):
    shards = [np.arange(23)[rank::workers] for rank in range(workers)]
    schedule = Schedule([len(shard) for shard in shards], batch_size)
    used = schedule.positions(0, schedule.steps)
    for step, lead in enumerate(schedule.leads(0, schedule.steps)):
        parts = [shard[first:stop] for shard, first, stop in zip(shards, *used[step : step + 2], strict=True)]
        found = places([len(part) for part in parts], lead)
        np.testing.assert_equal(found + step * batch_size, np.concatenate(parts))
