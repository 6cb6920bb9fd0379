"""Divides files into runs of records, and reads them."""

import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pyarrow as pa

from tensorkiln.data.formats.tfrecord import framing
from tensorkiln.data.formats.tfrecord.compression import BLOCK_BYTES, inflated, inflated_size, is_compressed
from tensorkiln.data.formats.tfrecord.framing import (
    FOOTER,
    HEADER,
    MAX_RECORD_BYTES,
    BadRecord,
    Records,
    length_at,
)
from tensorkiln.errors import DataError
from tensorkiln.storage import InputFile

T = TypeVar("T")

# Each decompresses all that lies before it, so more would cost more than they share out.
_MOST_COMPRESSED_RANGES = 16
_SEARCH_BYTES = 64 << 10
_PROOF_BYTES = 1 << 20


@dataclass(frozen=True)
class Range:
    """The records that start from `start` and before `stop`. Offsets count decompressed bytes."""

    file: InputFile
    size: int
    start: int = 0
    stop: int | None = None

    def map(self, work: Callable[[Records], T]) -> Iterator[T]:
        """Calls `work` on a few megabytes of checked records at a time."""
        compressed = is_compressed(self.file)
        with self.file.open() as stream:
            for offset, data, bounds in self._runs(stream, compressed):
                try:
                    yield work(framing.checked(data, bounds))
                except BadRecord as bad:
                    raise self._error(offset + bounds[bad.row], bad.problem, compressed) from None

    def _runs(self, stream: pa.NativeFile, compressed: bool) -> Iterator[tuple[int, bytes, np.ndarray]]:
        offset = 0 if compressed else self.start
        stop = math.inf if self.stop is None else self.stop
        blocks = inflated(stream) if compressed else _blocks(stream, offset, self.stop or self.file.size)
        waiting: list[bytes] = []
        held, needed = 0, HEADER
        try:
            for block in blocks:
                waiting.append(block)
                held += len(block)
                if held < needed:
                    continue
                data = b"".join(waiting)
                bounds = framing.boundaries(data)
                first, last = np.searchsorted(bounds[:-1], [self.start - offset, stop - offset])
                if first < last:
                    yield offset, data, bounds[first : last + 1]
                offset += int(bounds[-1])
                if offset >= stop:
                    return
                waiting = [data[bounds[-1] :]]
                held, needed = len(waiting[0]), self._needed(waiting[0], offset, compressed)
        except zlib.error as error:
            problem = f"is truncated or corrupt: decompressing fails ({error}). Copy or write the file again."
            raise self._error(offset, problem, compressed) from None
        if held and self.stop is not None and not compressed:
            raise self._error(offset, _NESTED, compressed)
        if held or (not compressed and offset < self.file.size):
            raise self._error(
                offset, "is truncated: the file ends in it. Copy or write it again.", compressed
            )

    def _needed(self, start: bytes, offset: int, compressed: bool) -> int:
        if len(start) < HEADER:
            return HEADER
        length = length_at(start)
        if length is None:
            raise self._error(offset, framing.corrupt("length"), compressed)
        if length > MAX_RECORD_BYTES:
            problem = f"has {length:,} bytes, and {framing.LIMIT}. Write smaller records."
            raise self._error(offset, problem, compressed)
        return HEADER + length + FOOTER

    def _error(self, offset: int, problem: str, compressed: bool) -> DataError:
        where = f"offset {offset}{' (after decompression)' if compressed else ''}"
        return DataError(f"The record at {where} of {self.file.shown} {problem}")


_NESTED = (
    "overlaps what looks like another record. Either the file is damaged, or its values are themselves "
    "large TFRecord files: then compress it, so that it is read from its start."
)


def _blocks(stream: pa.NativeFile, start: int, stop: int) -> Iterator[bytes]:
    stream.seek(start)
    for place in range(start, stop, BLOCK_BYTES):
        yield stream.read(min(BLOCK_BYTES, stop - place))


def divide(files: Sequence[InputFile], count: int) -> list[Range]:
    total = sum(file.size for file in files)
    return [part for file in files if file.size for part in _divide(file, -(-count * file.size // total))]


def _divide(file: InputFile, count: int) -> list[Range]:
    if count <= 1:
        return [Range(file, file.size)]
    if is_compressed(file):
        size, count = inflated_size(file), min(count, _MOST_COMPRESSED_RANGES)
        starts = sorted({size * number // count for number in range(count)})
    else:
        size, starts = file.size, [0]
        with file.open() as stream:
            for number in range(1, count):
                if starts[-1] < (place := size * number // count):
                    starts.append(_next_record(stream, place, size))
        starts = [start for start in starts if start < size]
    return [
        Range(file, ((stop or size) - start) * file.size // max(size, 1), start, stop)
        for start, stop in itertools.zip_longest(starts, starts[1:])
    ]


def _next_record(stream: pa.NativeFile, place: int, size: int) -> int:
    """Finds the first header from here on, or returns `size`. The range before confirms it by ending there."""
    for offset in range(place, min(size, place + MAX_RECORD_BYTES + _SEARCH_BYTES), _SEARCH_BYTES):
        data = stream.read_at(_SEARCH_BYTES + HEADER - 1, offset)
        if len(data) < HEADER:
            break
        words = np.ndarray((len(data) - 3,), "<u4", data, strides=(1,))
        likely = (words[:-8] <= MAX_RECORD_BYTES) & (words[4:-4] == 0) & (words[8:] != 0)
        for found in np.flatnonzero(likely).tolist():
            if length_at(data, found) is not None and _leads_on(stream, offset + found, size):
                return offset + found
    return size


def _leads_on(stream: pa.NativeFile, place: int, size: int) -> bool:
    """Returns whether a chain of records starts here. A header within some record's value starts one that breaks."""
    place += int(framing.boundaries(stream.read_at(min(_PROOF_BYTES, size - place), place))[-1])
    for _ in range(2):
        if place >= size:
            break
        if (length := length_at(stream.read_at(HEADER, place))) is None:
            return False
        place += HEADER + length + FOOTER
    return place <= size
