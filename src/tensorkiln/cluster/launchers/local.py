"""Runs a job on this machine, with agents that are threads of the driver."""

import threading
from collections.abc import Callable
from typing import Any

from tensorkiln.cluster.agent import run_agent
from tensorkiln.cluster.job import Job, Loader, Service, SupervisorAddress
from tensorkiln.cluster.placement import local_gpus
from tensorkiln.cluster.supervisor import supervise
from tensorkiln.errors import ClusterError


def run_locally(job: Job, service: Service, loader_for: Callable[[int], Loader]) -> list[Any]:
    gpus = dict(enumerate(local_gpus(job.workers))) if job.gpus else {}
    return supervise(job, service, lambda ticket: _Threads(ticket, job.nodes, loader_for, gpus), "127.0.0.1")


class _Threads:
    def __init__(
        self, ticket: SupervisorAddress, nodes: int, loader_for: Callable[[int], Loader], gpus: dict[int, str]
    ):
        self._error: Exception | None = None
        self._threads = [
            threading.Thread(target=self._run, args=(ticket, n, loader_for(n), gpus.get(n)), daemon=True)
            for n in range(nodes)
        ]
        for thread in self._threads:
            thread.start()

    def check(self, arrived: int) -> None:
        if self._error:
            raise ClusterError(f"A worker could not be started: {self._error}") from self._error

    def end(self, succeeded: bool) -> None:
        for thread in self._threads:
            thread.join(30)

    def _run(self, ticket: SupervisorAddress, index: int, loader: Loader, gpu: str | None) -> None:
        try:
            run_agent(ticket, index, loader, gpu)
        except Exception as error:
            self._error = error
