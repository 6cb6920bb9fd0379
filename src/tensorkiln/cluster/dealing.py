"""The Spark tasks of a live feed. They send chunks of a partition's rows to every worker."""

import contextlib
import hashlib
import itertools
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from tensorkiln.cluster.wire import Address, Channel, dial, keep_alive
from tensorkiln.errors import ClusterError, PeerLostError, WorkerError

_CHUNK_BYTES = 256 << 10
_FIRST_ROWS, _MOST_ROWS = 16, 4096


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
    """Each chunk as a pickle and a row count for every worker, who takes every `workers`-th row."""
    rows, given, size = iter(rows), iter(first_sizes), _FIRST_ROWS
    while chunk := list(itertools.islice(rows, next(given, size * workers))):
        shares = [chunk[offset::workers] for offset in range(workers)]
        packed = [(cloudpickle.dumps(share), len(share)) for share in shares]
        yield packed
        size = max(1, min(_MOST_ROWS, _CHUNK_BYTES * len(shares[0]) // len(packed[0][0])))


def feed(route: Route, queue: str, job: int, rows: Iterable[Any]) -> Iterator[Any]:
    from pyspark import TaskContext

    source = job, TaskContext.get().partitionId()
    with contextlib.ExitStack() as channels:
        driver = channels.enter_context(route.opened(route.driver))
        workers = [channels.enter_context(route.opened(address)) for address in route.workers]
        driver.send("sizes", source)
        (earlier,), done = driver.receive(), 0
        for shares in chunks_of(rows, len(workers), earlier):
            digest = hashlib.blake2b(b"".join(pickled for pickled, _ in shares)).digest()
            driver.send("reserve", queue, source, done, sum(count for _, count in shares), digest)
            (first,) = driver.receive()
            if first is None:
                raise _other_rows()
            for offset, share in enumerate(shares):
                workers[(first + offset) % len(workers)].send("rows", queue, source, done, *share)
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


def infer(route: Route, queue: str, seconds: float, partition: int, rows: Iterable[Any]) -> Iterator[Any]:
    count = len(route.workers)
    try:
        with contextlib.ExitStack() as channels:
            workers = [channels.enter_context(route.opened(address)) for address in route.workers]
            for number, shares in enumerate(chunks_of(rows, count), partition):
                ranks = [(number + offset) % count for offset in range(count)]
                for rank, share in zip(ranks, shares, strict=True):
                    workers[rank].send("infer", queue, *share, seconds)
                results: list[Any] = [None] * sum(rows for _, rows in shares)
                for offset, rank in enumerate(ranks):
                    (answer,) = workers[rank].receive()
                    if isinstance(answer, str):
                        raise PeerLostError(f"worker {rank} {answer}")
                    results[offset::count] = pickle.loads(answer)
                yield from results
    except PeerLostError as error:
        raise _explained(route, error) from None


def _explained(route: Route, error: PeerLostError) -> Exception:
    """The driver knows the traceback of a node that raised."""
    try:
        with route.opened(route.driver) as driver:
            driver.send("why")
            (cause,) = driver.receive()
    except PeerLostError:
        return ClusterError("The cluster is gone. inference() is lazy: act on its RDD before shutdown().")
    if cause:
        return WorkerError(cause)
    return ClusterError(
        f"Inference broke off: {error}. Each worker must call batch_results with one result for each row, "
        "until should_stop(). If it is only slow, raise `feed_timeout`."
    )
