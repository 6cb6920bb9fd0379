"""Defines what every file format gives: a schema, and pieces that can be read apart, on any machine."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import pyarrow as pa


def batch_bytes(columns: int) -> int:
    """Returns a batch's size in bytes. Each column of each batch costs time, so wide tables get larger batches."""
    return max(4 << 20, columns << 13)


def grouped(
    batches: Iterable[pa.RecordBatch],
    size_of: Callable[[pa.RecordBatch], int],
    size: int,
    rows: float = math.inf,
) -> Iterator[list[pa.RecordBatch]]:
    """Gathers neighbouring batches until they have this size or this many rows."""
    group, own_size, own_rows = [], 0, 0
    for batch in batches:
        group.append(batch)
        own_size, own_rows = own_size + size_of(batch), own_rows + batch.num_rows
        if own_size >= size or own_rows >= rows:
            yield group
            group, own_size, own_rows = [], 0, 0
    if group:
        yield group


class Piece(Protocol):
    """A run of whole rows. It is small and can be pickled."""

    @property
    def size(self) -> int:
        """About how many bytes reading it costs."""

    def read(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yields these columns, with the types of the data set's schema, in batches of a few megabytes."""


class FileSet(Protocol):
    @property
    def schema(self) -> pa.Schema: ...

    def pieces(self, count: int) -> Sequence[Piece]:
        """Divides all rows, in order, into about `count` pieces or more, if there are that many rows."""
