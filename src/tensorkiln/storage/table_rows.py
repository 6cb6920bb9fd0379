"""Arrays that are too large for one process, and so are read and written a block of rows at a time."""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorkiln.dtypes import dtype_name, dtype_named
from tensorkiln.storage.content import CHUNK_BYTES
from tensorkiln.storage.failures import DamagedError

Block = tuple[np.ndarray, np.ndarray]
"""Some rows' numbers in the whole array, and those rows."""
ReadRange = Callable[[str, int, int], bytes]
"""Takes a file's name, an offset and a size."""
_SIDES: tuple[Any, ...] = ("left", "right")


class TableRows:
    shape: tuple[int, ...]
    dtype: np.dtype

    def blocks(self) -> Iterator[Block]:
        """Yields every row once, in any order."""
        raise NotImplementedError

    def own_blocks(self) -> Iterator[Block]:
        """Yields at least the rows that belong to this worker."""
        return self.blocks()

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape[1:])

    def spans(self, count: int, most_bytes: int = CHUNK_BYTES) -> Iterator[tuple[int, int]]:
        """Cuts `count` rows into blocks."""
        step = max(1, most_bytes // self.row_bytes)
        return ((first, min(first + step, count)) for first in range(0, count, step))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        whole = np.empty(self.shape, dtype or self.dtype)
        for ids, rows in self.blocks():
            whole[ids] = rows
        return whole


class Stripe(NamedTuple):
    """The rows `start`, `start + step` and so on of an array, end to end in a file."""

    file: str
    offset: int
    start: int
    step: int
    rows: int
    crc32: int


@dataclass(frozen=True)
class StoredRows(TableRows):
    shape: tuple[int, ...]
    dtype: np.dtype
    stripes: Sequence[Stripe]
    read: ReadRange | None = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], read: ReadRange | None) -> "StoredRows":
        stripes = [Stripe(*each) for each in stored["stripes"]]
        return cls(tuple(stored["shape"]), np.dtype(dtype_named(stored["dtype"])), stripes, read)

    def to_json(self) -> dict[str, Any]:
        return {"dtype": dtype_name(self.dtype, "if"), "shape": self.shape, "stripes": self.stripes}

    def blocks(self) -> Iterator[Block]:
        """Damage shows as a DamagedError after the last block of its stripe."""
        for stripe in self.stripes:
            checksum = 0
            for first, stop in self.spans(stripe.rows):
                rows = self._rows(stripe, first, stop)
                checksum = zlib.crc32(bytes_of(rows), checksum)
                yield stripe.start + stripe.step * np.arange(first, stop), rows
            if checksum != stripe.crc32:
                raise DamagedError(f"{stripe.file} fails its checksum")

    def between(self, first: int, stop: int) -> np.ndarray:
        """Reads neighbouring rows, from all the stripes that have some."""
        block = np.empty((stop - first, *self.shape[1:]), self.dtype)
        for stripe in self.stripes:
            low, high = (
                min(len(range(stripe.start, end, stripe.step)), stripe.rows) for end in (first, stop)
            )
            if low < high:
                place = stripe.start + low * stripe.step - first
                block[place :: stripe.step][: high - low] = self._rows(stripe, low, high)
        return block

    def _rows(self, stripe: Stripe, first: int, stop: int) -> np.ndarray:
        assert self.read
        size = (stop - first) * self.row_bytes
        data = self.read(stripe.file, stripe.offset + first * self.row_bytes, size)
        if len(data) != size:
            raise DamagedError(f"{stripe.file} is cut short")
        return np.frombuffer(data, self.dtype).reshape(-1, *self.shape[1:])


class MovedRows(TableRows):
    """Rows in new places. `sources` has each one's old place, or a negative number for a row that is left out."""

    def __init__(self, old: TableRows, sources: np.ndarray) -> None:
        self._old, self._sources = old, sources
        self.shape, self.dtype = (len(sources), *old.shape[1:]), old.dtype

    def blocks(self) -> Iterator[Block]:
        order = np.argsort(self._sources)
        for ids, rows in self._old.blocks():
            first, stop = (np.searchsorted(self._sources, ids, side, order) for side in _SIDES)
            taken = np.repeat(np.arange(len(ids)), stop - first)  # a row may be the source of several
            ahead = np.arange(len(taken)) - np.searchsorted(taken, taken)
            yield order[first[taken] + ahead], rows[taken]


def sizes_of_files(tables: Iterable[StoredRows]) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    for table in tables:
        for stripe in table.stripes:
            sizes[stripe.file] += stripe.rows * table.row_bytes
    return dict(+sizes)


def bytes_of(rows: np.ndarray) -> memoryview:
    return np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data
