"""A worker's end of a live feed: rows that Spark tasks have sent, and the results that they wait for."""

import contextlib
import io
import itertools
import pickle
import socket
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorkiln.cluster.net.wire import Channel
from tensorkiln.compat._feed.messages import GetBatchSize, InferRows, PutRows
from tensorkiln.errors import ArgumentError, PeerLostError

ROOM_BYTES = 4 << 20


@dataclass
class _Chunk:
    pickled: bytes
    count: int
    results: list[Any] | None
    """A list if a task waits for them."""
    rows: Iterator[Any] = field(default_factory=lambda: iter(()))
    used: int = 0


class Inbox:
    def __init__(self) -> None:
        self.taken = 0
        """Training rows that the program has read."""
        self._chunks: deque[_Chunk] = deque()
        self._unanswered: deque[_Chunk] = deque()
        self._last: dict[Hashable, int] = {}
        self._bytes = self._progress = self._batch_size = 0
        self._is_ended = False
        self._changed = threading.Condition()

    def put(self, source: Hashable, number: int, pickled: bytes, count: int) -> None:
        """Takes the rows at once, and returns when there is room for more.

        So a task never holds back one worker's rows for another's sake, which would stall workers that are in step.
        """
        with self._changed:
            if number > self._last.get(source, -1):  # or else a retried task is sending it again
                self._last[source] = number
                self._add(_Chunk(pickled, count, None))
            self._changed.wait_for(lambda: self._bytes <= ROOM_BYTES or self._is_ended)

    def batch_size(self, seconds: float) -> int | str:
        """How many rows the program asks for at a time, or why that is not known."""
        with self._changed:
            self._changed.wait_for(lambda: self._batch_size or self._is_ended, seconds)
            return self._batch_size or "has not called next_batch"

    def answer(self, pickled: bytes, count: int, seconds: float) -> list[Any] | str:
        """A result for each row, or why there is none."""
        results: list[Any] = []
        with self._changed:
            self._add(_Chunk(pickled, count, results))
            while len(results) < count:
                if self._is_ended:
                    return "has stopped reading its feed"
                progress = self._progress
                if not self._changed.wait_for(lambda: self._progress != progress or self._is_ended, seconds):  # noqa: B023
                    return f"gave {len(results)} results for {count} rows, and then none for {seconds:g} s"
        return results

    def take(self, most: int) -> tuple[list[Any], bool]:
        """Rows, and whether the feed has ended. Rows that await results are not kept waiting for a full batch."""
        rows: list[Any] = []
        with self._changed:
            if not self._batch_size:
                self._batch_size = most
                self._changed.notify_all()
            while len(rows) < most:
                if not self._chunks and self._is_ended:
                    return rows, True
                if not self._chunks:
                    self._changed.wait()
                    continue
                chunk = self._chunks[0]
                if not chunk.used:
                    chunk.rows = _rows_in(chunk.pickled)
                    self._unanswered.extend([] if chunk.results is None else [chunk])
                some = list(itertools.islice(chunk.rows, most - len(rows)))
                rows += some
                chunk.used += len(some)
                self.taken += len(some) if chunk.results is None else 0
                self._progress += 1
                if chunk.used == chunk.count:
                    self._bytes -= len(self._chunks.popleft().pickled)
                    self._changed.notify_all()
                    if chunk.results is not None:
                        break
        return rows, False

    def give(self, results: Iterable[Any]) -> None:
        """The results of the rows that were taken, in their order."""
        results = list(results)
        with self._changed:
            owed = sum(chunk.used - len(chunk.results or ()) for chunk in self._unanswered)
            if len(results) > owed:
                raise ArgumentError(
                    f"batch_results got {len(results)} results, but {owed} rows wait for one. Give one for each "
                    "row of the batch, and only under cluster.inference()."
                )
            while results:
                chunk = self._unanswered[0]
                assert chunk.results is not None
                room = chunk.count - len(chunk.results)
                chunk.results += results[:room]
                results = results[room:]
                if len(chunk.results) == chunk.count:
                    self._unanswered.popleft()
            self._progress += 1
            self._changed.notify_all()

    def end(self, drops_rows: bool = False) -> None:
        with self._changed:
            self._is_ended = True
            if drops_rows:
                self._chunks.clear()
            self._changed.notify_all()

    def _add(self, chunk: _Chunk) -> None:
        if chunk.count and not self._is_ended:
            self._chunks.append(chunk)
            self._bytes += len(chunk.pickled)
            self._changed.notify_all()


def _rows_in(pickles: bytes) -> Iterator[Any]:
    stream = io.BytesIO(pickles)
    while stream.tell() < len(pickles):
        yield from pickle.load(stream)


def serving(inboxes: Mapping[str, Inbox]) -> Callable[[socket.socket], None]:
    """For a Listener: answers one task."""

    def serve(connection: socket.socket) -> None:
        import cloudpickle

        with contextlib.closing(Channel(connection)) as channel, contextlib.suppress(PeerLostError):
            while True:
                answer: Any
                match channel.receive():
                    case PutRows(queue, source, number, pickled, count):
                        inboxes[queue].put(source, number, pickled, count)
                        answer = None
                    case InferRows(queue, pickled, count, seconds):
                        answer = inboxes[queue].answer(pickled, count, seconds)
                    case GetBatchSize(queue, seconds):
                        answer = inboxes[queue].batch_size(seconds)
                try:
                    channel.send(answer if isinstance(answer, str) else cloudpickle.dumps(answer))
                except (pickle.PicklingError, TypeError) as error:
                    channel.send(f"gave results that cannot be pickled ({error})")

    return serve
