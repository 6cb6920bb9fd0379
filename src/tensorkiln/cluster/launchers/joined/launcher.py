"""Runs a job on a cluster that a platform started. Each script runs one node, and the chief's judges them all."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import psutil

from tensorkiln.cluster.job import Job, Loader, Service
from tensorkiln.cluster.launchers.joined.node import Membership
from tensorkiln.cluster.launchers.joined.peers import Mail, PeerGroup, kind_name, kind_named
from tensorkiln.cluster.launchers.local import run_locally
from tensorkiln.cluster.net.addresses import PORTS
from tensorkiln.cluster.placement import HostResources, Placement, local_gpus, place
from tensorkiln.cluster.policy import Cause, Failure, RestartsSpentError, decide
from tensorkiln.errors import ClusterError, PeerLostError, TensorkilnError, WorkerError
from tensorkiln.spark.code import PackagedFunction

logger = logging.getLogger("tensorkiln")
_ECHO_SECONDS = 10.0
_LOOPBACK_PORTS = "49152-65535"
"""For the channel between a script and its node, which must not use up a port that the firewall opens."""
_Fault = tuple[int, str, str]
"""A `Failure` as data."""


def run_joined(
    peers: PeerGroup, job: Job, service: Service, loader_for: Callable[[int], Loader]
) -> list[Any]:
    """The workers' values by rank, on every node. Nodes beyond the job's start no process, and only wait."""
    platform = peers.platform
    placement = _placement(peers, job) if platform.position < job.nodes else None
    for restarts in itertools.count():
        prefix = f"attempt {restarts}: "
        secret = peers.new_secret(prefix + "secret")
        with contextlib.ExitStack() as stack:
            if placement:
                own_job = _own_job(
                    job, Membership(job, platform, peers.host, secret, placement.pinned), placement
                )
                stack.callback(_OwnNode(peers, prefix, job.nodes, own_job, service, loader_for).end)
            verdict = peers.from_chief(prefix + "end", functools.partial(_judge, peers, prefix + "end", job))
        if isinstance(verdict, list):
            return [peers.codec.loads(value) for value in verdict]
        failure = Failure(Cause(verdict[0]), verdict[1], kind_named(verdict[2]))
        decide(failure, restarts, job.max_restarts)
        logger.warning("Restart %d of %d: %s.", restarts + 1, job.max_restarts, failure.message)
        service.restarting(failure.message)
    raise AssertionError("the count never ends")


def own_gpu(offers: Sequence[tuple[str, Sequence[str]]], rank: int) -> str:
    """`offers` holds each worker's host and visible GPUs. Those that see the same ones share them out."""
    host, visible = offers[rank]
    mates = [number for number, offer in enumerate(offers) if offer == offers[rank]]
    if len(visible) == 1:  # a platform that isolates each task's GPU calls them all 0
        return visible[0]
    if len(visible) < len(mates):
        raise ClusterError(
            f"gpus=True, but {len(mates)} workers on {host} share {len(visible)} GPUs. Start one worker a GPU."
        )
    return visible[mates.index(rank)]


def _placement(peers: PeerGroup, job: Job) -> Placement:
    position = peers.platform.position
    visible = local_gpus(1) if job.gpus and position < job.workers else []
    everyone = peers.gather("seats", (dataclasses.astuple(HostResources.here(None)), visible), job.nodes)
    hosts = [HostResources(*fields) for fields, _ in everyone]
    offers = [(resources.host, gpus) for resources, (_, gpus) in zip(hosts, everyone, strict=True)]
    return dataclasses.replace(place(hosts, 0)[position], gpu=own_gpu(offers, position) if visible else None)


@dataclass(frozen=True)
class _OwnJob(Job):
    title: str = ""

    def name(self, index: int) -> str:
        return self.title


def _own_job(job: Job, membership: Membership, placement: Placement) -> Job:
    return _OwnJob(
        PackagedFunction.of(membership, {}),
        workers=1,
        environment={**placement.environment(), PORTS: job.network.get(PORTS), **job.environment},
        network={PORTS: _LOOPBACK_PORTS},
        exits_at_once=job.exits_at_once,
        title=str(membership.platform.own),
    )


def _judge(peers: PeerGroup, topic: str, job: Job) -> list[bytes] | _Fault:
    def faults(ends: Mail) -> list[_Fault]:
        return [end for end in ends.values() if isinstance(end, tuple)]

    def have_ended(ends: Mail) -> bool:
        return all(rank in ends for rank in range(job.workers))

    def is_explained(ends: Mail) -> bool:
        return have_ended(ends) or any(cause < Cause.PEER_SILENT for cause, _, _ in faults(ends))

    peers.wait(topic, lambda ends: have_ended(ends) or faults(ends))
    ends = peers.wait(topic, is_explained, _ECHO_SECONDS)
    returned = [rank for rank in range(job.workers) if isinstance(ends.get(rank), bytes)]
    if len(returned) == job.workers:
        return [ends[rank] for rank in returned]
    cause, message, kind = min(faults(ends), key=lambda fault: fault[0])
    if cause == Cause.PEER_SILENT and returned and not job.max_restarts:
        early = peers.platform.tasks[returned[0]]
        message += f", because {early} had already returned. All workers must make the same all_reduce calls."
        return int(Cause.ERROR), message, WorkerError.__name__
    return cause, message, kind


class _OwnNode(Service):
    """One attempt of this script's node, supervised from a thread. It reports its end to the chief."""

    def __init__(
        self,
        peers: PeerGroup,
        prefix: str,
        nodes: int,
        job: Job,
        service: Service,
        loader_for: Callable[[int], Loader],
    ) -> None:
        self._peers, self._prefix, self._nodes, self._service = peers, prefix, nodes, service
        self._meetings = itertools.count()
        self._process: psutil.Process | None = None
        self._is_over = False
        self._thread = threading.Thread(target=self._run, args=(job, loader_for), daemon=True)
        self._thread.start()

    def end(self) -> None:
        """Returns when the node is gone, and the service idle."""
        self._is_over = True
        self._peers.abandon(self._prefix)
        if self._process:
            with contextlib.suppress(psutil.Error):
                self._process.kill()
        self._thread.join()

    def serve(self, request: str, *arguments: Any) -> Any:
        if request == "began":
            self._process = psutil.Process(*arguments)
            self._peers.port.close()
            if self._is_over:
                raise PeerLostError("the attempt is over")
            return None
        if request == "meet":
            return self._peers.gather(f"{self._prefix}{next(self._meetings)}", arguments[0], self._nodes)
        return self._service.serve(request, *arguments)

    def say(self, text: str, stream: str = "stderr") -> None:
        self._service.say(text, stream)

    def _run(self, job: Job, loader_for: Callable[[int], Loader]) -> None:
        end: bytes | _Fault
        position = self._peers.platform.position
        try:
            (value,) = run_locally(job, self, lambda _: loader_for(position))
            end = self._peers.codec.dumps(value if position < self._peers.platform.workers else None)
        except RestartsSpentError as error:
            end = (int(error.failure.cause), error.failure.message, ClusterError.__name__)
        except TensorkilnError as error:
            end = (int(Cause.ERROR), str(error), kind_name(type(error)))
        except BaseException as error:
            end = (int(Cause.ERROR), f"{job.name(0).capitalize()} failed: {error!r}", ClusterError.__name__)
        self._peers.report(self._prefix + "end", end)
