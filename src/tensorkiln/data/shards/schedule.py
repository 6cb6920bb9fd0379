"""Decides how many of each step's rows come from each worker."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Schedule:
    """Draws `batch_size` rows for every step but the last, from the shards in proportion to their size.

    So all workers take the same number of steps and use up their rows together, however uneven the shards.
    """

    shard_rows: Sequence[int]
    batch_size: int

    @property
    def rows(self) -> int:
        return sum(self.shard_rows)

    @property
    def steps(self) -> int:
        return -(-self.rows // self.batch_size)

    @property
    def is_in_turn(self) -> bool:
        workers = len(self.shard_rows)
        return all(rows == len(range(rank, self.rows, workers)) for rank, rows in enumerate(self.shard_rows))

    def leads(self, first_step: int, steps: int) -> np.ndarray:
        """Returns the worker that has each step's first row, or -1 if the rows were not dealt in turn."""
        firsts = np.arange(first_step, first_step + steps, dtype=np.int64) * self.batch_size
        return firsts % len(self.shard_rows) if self.is_in_turn else np.full(steps, -1)

    def positions(self, first_step: int, steps: int) -> np.ndarray:
        """Returns the rows that each worker has used before each of `steps + 1` steps, as [step, worker]."""
        workers, total = len(self.shard_rows), self.rows
        # Python's integers, because rows times rows can overflow 64 bits.
        used = np.minimum(np.arange(first_step, first_step + steps + 1) * self.batch_size, total).astype(
            object
        )
        if self.is_in_turn:
            # Rows that were dealt in turn are drawn in turn, which keeps their order when nothing is shuffled.
            columns = [(used + workers - 1 - rank) // workers for rank in range(workers)]
        else:
            columns = []
            for rows in self.shard_rows:
                columns.append((2 * used * rows + total) // max(2 * total, 1))
                used, total = used - columns[-1], total - rows
        return np.stack(columns, axis=1).astype(np.int64)
