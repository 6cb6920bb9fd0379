"""Orders a shard's rows for an epoch, from the seed and the epoch alone and in bounded memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

WINDOW_BYTES = 16 << 20
WINDOW_ROWS = 1 << 17
BLOCKS_PER_WINDOW = 128


@dataclass(frozen=True)
class Window:
    """Rows that are in memory together: `ranges` of the shard, end to end, visited in `order`."""

    ranges: list[tuple[int, int]]
    order: np.ndarray | range


def window_rows(rows: int, size: int) -> int:
    return max(1, min(WINDOW_ROWS, WINDOW_BYTES * rows // max(size, 1)))


def windows(rows: int, capacity: int, seed: tuple[int, ...] | None, start: int = 0) -> Iterator[Window]:
    """Yields the epoch's windows from its `start`-th row on. With no seed the rows keep their order."""
    if seed is None:
        for first in range(start, rows, capacity):
            stop = min(first + capacity, rows)
            yield Window([(first, stop)], range(stop - first))
        return
    for number, ranges in enumerate(_shuffled_blocks(rows, capacity, np.random.default_rng(seed))):
        count = sum(stop - first for first, stop in ranges)
        if start < count:
            yield Window(ranges, np.random.default_rng((*seed, number + 1)).permutation(count)[start:])
        start = max(0, start - count)


def _shuffled_blocks(rows: int, capacity: int, rng: np.random.Generator) -> Iterator[list[tuple[int, int]]]:
    """Gives each window a random block from every stretch of the shard, so that it resembles the whole.

    That matters for long runs of identical rows, which sorting by a hash keeps together.
    """
    count = -(-rows // capacity)
    if count <= 1:
        yield [(0, rows)]
        return
    stretches = min(BLOCKS_PER_WINDOW, capacity)
    blocks = stretches * count
    for chosen in rng.permuted(np.arange(blocks).reshape(stretches, count), axis=1).T:
        ranges = [(block * rows // blocks, (block + 1) * rows // blocks) for block in chosen.tolist()]
        yield [(first, stop) for first, stop in ranges if first < stop]
