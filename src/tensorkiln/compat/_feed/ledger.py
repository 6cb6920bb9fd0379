"""The driver's account of a live feed. It deals the rows evenly, and lets a retried task repeat none."""

import threading
from collections.abc import Hashable
from typing import NamedTuple


class _Entry(NamedTuple):
    rows: int
    digest: bytes
    first: int


class Ledger:
    def __init__(self, workers: int) -> None:
        self.dealt: dict[str, list[int]] = {}
        """By queue, each worker's rows."""
        self._workers = workers
        self._chunks: dict[Hashable, list[_Entry]] = {}
        self._lock = threading.Lock()

    def sizes(self, source: Hashable) -> list[int]:
        """Of the chunks that earlier attempts dealt. A retry cuts its rows alike, so that they can be compared."""
        with self._lock:
            return [entry.rows for entry in self._chunks.get(source, ())]

    def reserve(self, queue: str, source: Hashable, number: int, rows: int, digest: bytes) -> int | None:
        """The worker that gets the chunk's first row. None if an earlier attempt had other rows in that chunk."""
        with self._lock:
            chunks = self._chunks.setdefault(source, [])
            if number == len(chunks):
                dealt = self.dealt.setdefault(queue, [0] * self._workers)
                first = sum(dealt) % self._workers
                for offset in range(self._workers):
                    dealt[(first + offset) % self._workers] += len(range(offset, rows, self._workers))
                chunks.append(_Entry(rows, digest, first))
            return chunks[number].first if number < len(chunks) and chunks[number].digest == digest else None

    def forget_chunks(self) -> None:
        with self._lock:
            self._chunks.clear()
