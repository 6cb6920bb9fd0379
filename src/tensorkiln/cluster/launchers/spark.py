"""Chooses where a Spark job's supervisor runs: on the driver or, if that is out of reach, beside rank 0."""

import contextlib
import itertools
import logging
import os
import pickle
import secrets
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from tensorkiln.cluster.gang import Gang
from tensorkiln.cluster.job import TICK_SECONDS, Job, Service, SupervisorAddress
from tensorkiln.cluster.launchers.stage import AgentTask, MakeLoader, Stage
from tensorkiln.cluster.net.addresses import DRIVER_HOST, driver_host
from tensorkiln.cluster.net.wire import Address, Listener, dial
from tensorkiln.cluster.supervisor import Supervisor, supervise
from tensorkiln.errors import ClusterError, DataError, PeerLostError, TensorkilnError
from tensorkiln.spark.session import is_connect, is_dynamic, is_on_this_machine, setting

logger = logging.getLogger("tensorkiln")
_PART_BYTES = 1 << 20
_MOST_LINES = 10_000
_NOWHERE = "none"


def run_on_spark(job: Job, service: Service, spark: Any, frame: Any, make_loader: MakeLoader) -> list[Any]:
    """`frame` has a partition for each node."""
    host, bind = driver_address(spark)
    if is_connect(spark) and not _is_reachable(job, spark, host):
        return _run_hosted(job, service, spark, frame, make_loader)
    launches = itertools.count()

    def launch(ticket: SupervisorAddress) -> Stage:
        return Stage(spark, frame, AgentTask(ticket, make_loader), job, follows_loss=next(launches) > 0)

    return supervise(job, service, launch, host, bind)


def driver_address(spark: Any) -> tuple[str, str]:
    """What the executors dial, and what the driver binds."""
    chosen = os.environ.get(DRIVER_HOST)
    if chosen == _NOWHERE and not is_connect(spark):
        chosen = None  # classic executors always reach their driver
    if chosen or is_connect(spark) or is_on_this_machine(spark):
        host = bind = driver_host(chosen) if chosen else "127.0.0.1"
    else:
        host = setting(spark, "spark.driver.host")
        bind = setting(spark, "spark.driver.bindAddress", host)
    return host, bind


def _is_reachable(job: Job, spark: Any, host: str) -> bool:
    """Has every slot dial the driver. That also finds missing slots before any data is shuffled."""
    secret = secrets.token_bytes(32)
    with contextlib.ExitStack() as cleanup:
        address = None
        if host != _NOWHERE:
            listener = Listener(host, secret, lambda connection: connection.close())
            cleanup.callback(listener.close)
            address = (host, listener.port)
        stage = Stage(spark, spark.range(0, job.nodes, 1, job.nodes), lambda _: _probe(address, secret), job)
        cleanup.callback(stage.end, succeeded=False)
        if not stage.running.wait(job.timeouts.start):
            raise stage.too_few_slots(0)
        stage.raise_on_failure()
        return all(row[0] for row in stage.running.rows)


def _probe(address: Address | None, secret: bytes) -> Iterator[pa.RecordBatch]:
    if address:
        with contextlib.suppress(PeerLostError):
            dial(address, secret, seconds=5).close()
            return _as_rows([b"reached"])
    return _as_rows([b""])


def _run_hosted(job: Job, service: Service, spark: Any, frame: Any, make_loader: MakeLoader) -> list[Any]:
    if is_dynamic(spark):
        raise ClusterError(
            "The executors cannot reach this Spark Connect client, and under dynamic allocation they cannot "
            "find each other either. Set TENSORKILN_DRIVER_HOST to an address of this machine that they reach."
        )
    logger.warning(
        "The executors cannot reach this Spark Connect client, so output and results arrive when the job "
        "ends, and checkpoints outlast a lost executor only in a model_dir such as s3://. If they can reach "
        "this machine at some address, set TENSORKILN_DRIVER_HOST to it."
    )
    supervisor = Supervisor(job, service)
    while True:
        task = _HostedTask(job, service.deputy(), make_loader, supervisor.restarts, secrets.token_bytes(32))
        stage = Stage(spark, frame, task, job, follows_loss=supervisor.restarts > 0)
        try:
            while not stage.running.wait(TICK_SECONDS):
                stage.watch_for_slots(0)
        finally:
            stage.end(succeeded=False)
        if loss := stage.loss():
            supervisor.recover(loss)
            continue
        stage.raise_on_failure()
        if not stage.running.rows:
            raise DataError("The data set is empty: Spark found no rows in it.")
        outcome, lines, report = pickle.loads(b"".join(row[0] for row in stage.running.rows))
        for line in lines:
            service.say(*line)
        service.take_report(report)
        if isinstance(outcome, TensorkilnError):
            raise outcome
        if isinstance(outcome, list):
            return [pickle.loads(value) for value in outcome]
        supervisor.restarts = outcome


@dataclass(frozen=True)
class _HostedTask:
    job: Job
    service: Service
    make_loader: MakeLoader
    restarts: int
    secret: bytes

    def __call__(self, batches: Iterable[Any]) -> Iterator[pa.RecordBatch]:
        from pyspark import BarrierTaskContext

        context = BarrierTaskContext.get()
        host = context.getTaskInfos()[0].address.rpartition(":")[0].strip("[]")
        if context.partitionId():
            ticket = SupervisorAddress((host, int(context.allGather("")[0])), self.secret, self.job.timeouts)
            return AgentTask(ticket, self.make_loader)(batches)
        relay = _Relay(self.service)
        gang = Gang(self.job, relay, host, host, self.secret)
        context.allGather(str(gang.ticket.address[1]))
        outcome: list[Any] = []
        thread = threading.Thread(target=lambda: outcome.append(self._supervise(gang, relay)), daemon=True)
        thread.start()
        AgentTask(gang.ticket, self.make_loader)(batches)
        thread.join()
        pickled = pickle.dumps((outcome[0], relay.lines[-_MOST_LINES:], self.service.report()))
        return _as_rows(pickled[first : first + _PART_BYTES] for first in range(0, len(pickled), _PART_BYTES))

    def _supervise(self, gang: Gang, service: Service) -> list[bytes] | TensorkilnError | int:
        """The values, or the error, or the restarts used so far if the stage must be submitted again."""
        supervisor = Supervisor(self.job, service, self.restarts)
        try:
            outcome = supervisor.run_gang(gang, _Launched(self.job))
        except TensorkilnError as error:
            return error
        finally:
            gang.close()
        return outcome if isinstance(outcome, list) else supervisor.restarts


class _Launched:
    def __init__(self, job: Job) -> None:
        self._deadline = time.monotonic() + job.timeouts.start

    def check(self, arrived: int) -> None:
        if time.monotonic() > self._deadline:
            raise ClusterError("The executors cannot reach each other. Open the firewall between them.")

    def end(self, succeeded: bool) -> None:
        """Spark ends the tasks."""


class _Relay(Service):
    """Serves through the deputy, and keeps the output for the driver."""

    def __init__(self, deputy: Service) -> None:
        self.lines: list[tuple[str, str]] = []
        self._deputy = deputy

    def serve(self, request: str, *arguments: Any) -> Any:
        return self._deputy.serve(request, *arguments)

    def say(self, text: str, stream: str = "stderr") -> None:
        self.lines.append((text, stream))
        if len(self.lines) > 2 * _MOST_LINES:
            del self.lines[:_MOST_LINES]

    def restarting(self, reason: str) -> None:
        self.say(f"Restarted: {reason}.")
        self._deputy.restarting(reason)


def _as_rows(parts: Iterable[bytes]) -> Iterator[pa.RecordBatch]:
    return (pa.record_batch([pa.array([part], pa.binary())], ["part"]) for part in parts)
