"""A gang that runs in the background while ordinary Spark jobs feed it."""

import contextlib
import functools
import itertools
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tensorkiln.cluster.job import Job, Service
from tensorkiln.cluster.launchers.spark import driver_address
from tensorkiln.cluster.net.addresses import allowed_ports
from tensorkiln.cluster.net.wire import Channel, Listener
from tensorkiln.cluster.policy import RestartsSpentError
from tensorkiln.compat._feed import dealing
from tensorkiln.compat._feed.detached import DetachedLauncher
from tensorkiln.compat._feed.ledger import Ledger
from tensorkiln.compat._feed.messages import (
    GetChunkSizes,
    GetFailure,
    HaveAllReturned,
    IsGraceOver,
    IsShuttingDown,
    NodeReady,
    ReserveChunk,
    RowsTaken,
    StopFeeding,
)
from tensorkiln.compat._spark_nodes import bound
from tensorkiln.errors import ClusterError, PeerLostError, TensorkilnError
from tensorkiln.messages import Request
from tensorkiln.spark.jobs import BackgroundJob, summary_of

logger = logging.getLogger("tensorkiln")
_POLL_SECONDS = 0.02
_CAUSE_SECONDS = 5.0


class _FeedService(Service):
    """What the nodes tell the driver."""

    def __init__(self, workers: int) -> None:
        self.nodes: dict[int, dict[str, Any]] = {}
        self.feed_ports: dict[int, int | None] = {}
        self.taken: list[Mapping[str, int]] = [{} for _ in range(workers)]
        self.terminated: set[int] = set()
        self.returned: dict[int, float] = {}
        self.is_feed_over = False
        self.grace: float | None = None
        """The evaluator's. It is not known until the driver shuts the cluster down."""

    def serve(self, request: Request[Any]) -> Any:
        have_all_returned = len(self.returned) == len(self.taken)
        match request:
            case NodeReady(index, info, feed_port):
                self.feed_ports[index] = feed_port
                self.nodes[index] = info
            case RowsTaken(index, taken):
                self.taken[index] = taken
                return self.is_feed_over
            case StopFeeding(index, on_purpose=True):
                self.terminated.add(index)
            case StopFeeding(index):
                self.returned[index] = time.monotonic()
            case HaveAllReturned():
                return have_all_returned
            case IsShuttingDown():
                return self.grace is not None
            case IsGraceOver():
                if self.grace is None or not have_all_returned:
                    return False
                return time.monotonic() >= max(self.returned.values()) + self.grace


class LiveCluster:
    def __init__(self, spark: Any, job: Job, on_driver: Sequence[int]) -> None:
        """Returns when every node is ready, and the slots are free again."""
        self._spark, self._job = spark, job
        self._service, self._ledger = _FeedService(job.workers), Ledger(job.workers)
        self._launcher, self._jobs = DetachedLauncher(spark, on_driver), itertools.count()
        self._error: BaseException | None = None
        self._feeding = threading.Lock()
        self._listener: Listener | None = None
        host, bind = driver_address(spark)
        self._thread = threading.Thread(target=self._supervise, daemon=True)
        self._thread.start()
        with self._ending_on_error():
            self._wait(lambda: len(self._service.nodes) == job.nodes)
            self._listener = Listener(bind, self._launcher.secret, self._serve, allowed_ports(job.network))
        self.nodes = [self._service.nodes[index] for index in range(job.nodes)]
        workers = [(self.nodes[n]["host"], self._service.feed_ports[n] or 0) for n in range(job.workers)]
        self._route = dealing.Route(
            (host, self._listener.port), workers, self._launcher.secret, job.timeouts.heartbeat
        )

    @property
    def has_stopped_reading(self) -> bool:
        return bool(self._service.terminated or self._service.returned) or not self._thread.is_alive()

    def feed(self, rdd: Any, epochs: int, queue: str, seconds: float) -> None:
        """Returns when the workers have read every row, or one of them wants no more."""
        with self._feeding, self._ending_on_error():
            self._raise_any_failure()
            if self._listener is None:
                raise ClusterError("The cluster has been shut down. Start another with TFCluster.run.")
            is_whole = not self.has_stopped_reading and self._run_feed(rdd, epochs, queue, seconds)
            if not is_whole:
                self._service.is_feed_over = True
                if not self._service.terminated:
                    early = self._job.name(min(self._service.returned))
                    logger.warning("The feed stops with rows left, because %s has returned.", early)

    def inference(self, rdd: Any, queue: str, seconds: float) -> Any:
        self._raise_any_failure()
        return bound(
            rdd.mapPartitionsWithIndex(functools.partial(dealing.infer, self._route, queue, seconds))
        )

    def finish(self, seconds: float | None, grace: float) -> None:
        """Ends the feed, and waits for the workers to return. Whatever is left is ended."""
        self._service.is_feed_over, self._service.grace = True, grace
        with self._ending_on_error():
            self._thread.join(seconds)
            if self._thread.is_alive():
                late = [
                    self._job.name(n) for n in range(self._job.workers) if n not in self._service.returned
                ]
                raise ClusterError(
                    f"{', '.join(late) or 'The evaluator'} had not returned after {seconds:g} s, so the nodes were "
                    "ended. Have each return once its feed's should_stop() is true, or raise `timeout`."
                )
            self._close()
            self._raise_any_failure()

    def _run_feed(self, rdd: Any, epochs: int, queue: str, seconds: float) -> bool:
        task = functools.partial(dealing.feed, self._route, queue, next(self._jobs))
        # The union comes last, or each row would pass through Python twice.
        passes = self._spark.sparkContext.union([bound(rdd.mapPartitions(task))] * epochs)
        running = BackgroundJob(self._spark, passes, "tensorkiln: feeding")
        last_read = dict.fromkeys(range(self._job.workers), (-1, 0.0))

        def is_done() -> bool:
            has_dealt_all, now = running.wait(0), time.monotonic()
            dealt = self._ledger.dealt.get(queue, [0] * self._job.workers)
            behind = {
                n: taken.get(queue, 0)
                for n, taken in enumerate(self._service.taken)
                if taken.get(queue, 0) < dealt[n]
            }
            for rank in last_read:
                if behind.get(rank) != last_read[rank][0]:
                    last_read[rank] = behind.get(rank, -1), now
                elif now > last_read[rank][1] + seconds:
                    raise ClusterError(
                        f"{self._job.name(rank).capitalize()} has read none of its rows for {seconds:g} s. Have it "
                        "call next_batch until should_stop(), or terminate(). If it is only slow, raise `feed_timeout`."
                    )
            return has_dealt_all and (running.error is not None or not behind)

        try:
            self._wait(lambda: self.has_stopped_reading or is_done())
            is_whole = running.wait(0) and running.error is None and is_done()
        finally:
            running.cancel()
            self._ledger.forget_chunks()
        if running.error is not None and not self.has_stopped_reading:
            if "PeerLostError" in str(running.error):
                self._thread.join(_CAUSE_SECONDS)  # a lost node explains more than the task that noticed it
                self._raise_any_failure()
            raise ClusterError(
                f"Spark failed while it fed the cluster. {summary_of(running.error)}"
            ) from running.error
        return is_whole

    def _supervise(self) -> None:
        try:
            self._launcher.run(self._job, self._service)
        except RestartsSpentError as error:
            message = error.failure.message
            self._error = ClusterError(
                f"{message[0].upper()}{message[1:]}. The rows that it held are lost: run again."
            )
        except BaseException as error:
            self._error = error

    def _serve(self, connection: socket.socket) -> None:
        with contextlib.closing(Channel(connection)) as channel, contextlib.suppress(PeerLostError):
            while True:
                match channel.receive():
                    case ReserveChunk(queue, source, number, count, digest):
                        channel.send(self._ledger.reserve(queue, source, number, count, digest))
                    case GetChunkSizes(source):
                        channel.send(self._ledger.sizes(source))
                    case GetFailure():
                        self._thread.join(_CAUSE_SECONDS)
                        channel.send(self._error and str(self._error))

    def _wait(self, condition: Callable[[], bool]) -> None:
        while self._thread.is_alive() and not condition():
            self._thread.join(_POLL_SECONDS)
        self._raise_any_failure()

    def _raise_any_failure(self) -> None:
        if self._error is not None:
            raise self._error

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            first = self._error or (error if isinstance(error, TensorkilnError) else None)
            self._close()
            self._error = first
            raise

    def _close(self) -> None:
        if self._launcher.gang:
            self._launcher.gang.close()
        self._thread.join(_CAUSE_SECONDS)
        if self._listener:
            self._listener.close()
            self._listener = None
