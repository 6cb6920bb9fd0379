import os
import subprocess
import sys

import pytest

# RLIMIT_DATA bounds a process's own memory, and not the files that it maps for reading.
READER = """
import resource, tempfile
import numpy as np, pyarrow as pa
from tensorkiln.data.shards.batches import batches
from tensorkiln.data.shards.shard import Shard, Spill
from tensorkiln.data.sources.tables import to_arrow

LIMIT, WIDTH, CHUNK, CHUNKS = 500 << 20, 1024, 1000, 250
resource.setrlimit(resource.RLIMIT_DATA, (LIMIT, LIMIT))
with tempfile.TemporaryFile() as file:
    spill = Spill(file, {})
    for first in range(0, CHUNK * CHUNKS, CHUNK):
        ids = np.arange(first, first + CHUNK, dtype=np.float32)
        spill.add(pa.record_batch({"x": to_arrow(np.repeat(ids[:, None], WIDTH, axis=1))}))
    shard = Shard(file.fileno(), *spill.finish())
    assert file.tell() > 1.9 * LIMIT
    epoch = batches(shard, {"x": shard.profile.natural_spec("x")}, 500, seed=(0,))
    seen = np.concatenate([batch["x"][:, -1].copy() for batch in epoch])
assert np.array_equal(np.sort(seen), np.arange(CHUNK * CHUNKS))
assert abs(seen[:2000].mean() / seen.mean() - 1) < 0.1
"""


@pytest.mark.slow
def test_a_shard_twice_the_size_of_memory_is_shuffled_whole():
    # Allocators and thread pools that reserve address space would count against the limit.
    lean = {"ARROW_DEFAULT_MEMORY_POOL": "system", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", READER], env=os.environ | lean, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
