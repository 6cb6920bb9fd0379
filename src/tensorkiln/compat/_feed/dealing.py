"""The Spark tasks of a live feed. They send chunks of a partition's rows to every worker."""

import contextlib
import hashlib
import itertools
import pickle
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from tensorkiln.cluster.net.wire import Address, Channel, dial, keep_alive
from tensorkiln.compat._feed.messages import (
    GetBatchSize,
    GetChunkSizes,
    GetFailure,
    InferRows,
    PutRows,
    ReserveChunk,
)
from tensorkiln.errors import ClusterError, PeerLostError, WorkerError

_CHUNK_BYTES = 256 << 10
_FIRST_ROWS, _ROWS_A_PICKLE, _MOST_ROWS = 16, 64, 4096
_MOST_ROWS_TO_INFER = 256


@dataclass(frozen=True)
class Route:
    driver: Address
    workers: Sequence[Address]
    secret: bytes = field(repr=False)
    silence: float

    @contextlib.contextmanager
    def opened(self, address: Address) -> Iterator[Channel]:
        connection = dial(address, self.secret)
        keep_alive(connection, self.silence)
        with contextlib.closing(Channel(connection)) as channel:
            yield channel


def chunks_of(
    rows: Iterable[Any], workers: int, first_sizes: Sequence[int] = ()
) -> Iterator[list[tuple[bytes, int]]]:
    """Each chunk as pickles and a row count for every worker, who takes every `workers`-th row."""
    rows, given, size = iter(rows), iter(first_sizes), _FIRST_ROWS
    while True:
        chunk = itertools.islice(rows, next(given, size * workers))
        pickles: list[list[bytes]] = [[] for _ in range(workers)]
        count = 0
        # A few at a time: rows that are held for long set off full runs of the garbage collector.
        while some := list(itertools.islice(chunk, _ROWS_A_PICKLE * workers)):
            count += len(some)
            for offset, own in enumerate(pickles):
                own.append(cloudpickle.dumps(some[offset::workers]))
        if not count:
            return
        shares = [(b"".join(own), len(range(offset, count, workers))) for offset, own in enumerate(pickles)]
        yield shares
        size = max(1, min(_MOST_ROWS, _CHUNK_BYTES * shares[0][1] // len(shares[0][0])))


def feed(route: Route, queue: str, job: int, rows: Iterable[Any]) -> Iterator[Any]:
    from pyspark import TaskContext

    source = job, TaskContext.get().partitionId()
    with contextlib.ExitStack() as channels:
        driver = channels.enter_context(route.opened(route.driver))
        workers = [channels.enter_context(route.opened(address)) for address in route.workers]
        driver.send(GetChunkSizes(source))
        earlier, done = driver.receive(), 0
        for shares in chunks_of(rows, len(workers), earlier):
            digest = hashlib.sha256(b"".join(pickled for pickled, _ in shares)).digest()
            driver.send(ReserveChunk(queue, source, done, sum(count for _, count in shares), digest))
            first = driver.receive()
            if first is None:
                raise _other_rows()
            for offset, share in enumerate(shares):
                workers[(first + offset) % len(workers)].send(PutRows(queue, source, done, *share))
            for worker in workers:
                worker.receive()
            done += 1
    if done < len(earlier):
        raise _other_rows()
    return iter(())


def _other_rows() -> ClusterError:
    return ClusterError(
        "Spark ran a partition again, and it gave other rows than those that were already fed. Cache or "
        "checkpoint the RDD, so that no row is fed twice or left out."
    )


def blocks_of(rows: Iterable[Any], batch_size: int) -> Iterator[tuple[bytes, int]]:
    """Whole batches, so that only a partition's last one is short.

    A program that reads single rows makes batches of its own, of a size unknown to us: it gets the whole partition.
    """
    rows, size = iter(rows), batch_size if batch_size > 1 else None
    while block := list(itertools.islice(rows, size)):
        pickled = cloudpickle.dumps(block)
        yield pickled, len(block)
        size = batch_size * max(
            1, min(_MOST_ROWS_TO_INFER, _CHUNK_BYTES * len(block) // len(pickled)) // batch_size
        )


def infer(route: Route, queue: str, seconds: float, partition: int, rows: Iterable[Any]) -> Iterator[Any]:
    try:
        with contextlib.ExitStack() as channels:
            workers = [channels.enter_context(route.opened(address)) for address in route.workers]

            def answer_of(rank: int) -> Any:
                answer = workers[rank].receive()
                if isinstance(answer, str):
                    raise PeerLostError(f"worker {rank} {answer}")
                return pickle.loads(answer)

            workers[0].send(GetBatchSize(queue, seconds))
            busy: deque[int] = deque()
            for number, block in enumerate(blocks_of(rows, answer_of(0)), partition):
                if len(busy) == len(workers):
                    yield from answer_of(busy.popleft())
                busy.append(number % len(workers))
                workers[busy[-1]].send(InferRows(queue, *block, seconds))
            for rank in busy:
                yield from answer_of(rank)
    except PeerLostError as error:
        raise _explained(route, error) from None


def _explained(route: Route, error: PeerLostError) -> Exception:
    """The driver knows the traceback of a node that raised."""
    try:
        with route.opened(route.driver) as driver:
            driver.send(GetFailure())
            cause = driver.receive()
    except PeerLostError:
        return ClusterError("The cluster is gone. inference() is lazy: act on its RDD before shutdown().")
    if cause:
        return WorkerError(cause)
    return ClusterError(
        f"Inference broke off: {error}. Each worker must call batch_results with one result for each row, "
        "until should_stop(). If it is only slow, raise `feed_timeout`."
    )
