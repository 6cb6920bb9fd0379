"""Runs a job to its end: launches the agents, starts the nodes, and does what the policy says on a failure."""

import dataclasses
import logging
import pickle
import secrets
from collections.abc import Callable
from typing import Any, Protocol

from tensorkiln.cluster.gang import Event, Gang
from tensorkiln.cluster.job import CUT_OFF, TICK_SECONDS, Job, Service, SupervisorAddress
from tensorkiln.cluster.policy import Action, Cause, Failure, decide, describe_exit, root_cause
from tensorkiln.errors import WorkerError

logger = logging.getLogger("tensorkiln")
_ECHO_SECONDS = 2.0
_EXIT_SECONDS = 10.0


class Launch(Protocol):
    """The agents' threads, or their Spark job."""

    def check(self, arrived: int) -> Failure | None:
        """Called on every tick until all agents have arrived. If they never will, it says why or raises."""

    def end(self, succeeded: bool) -> None:
        """Called after the agents' channels have closed. Returns when the agents are gone."""


def supervise(
    job: Job,
    service: Service,
    launch: Callable[[SupervisorAddress], Launch],
    host: str,
    bind: str | None = None,
) -> list[Any]:
    """The workers' return values, by rank."""
    return [pickle.loads(value) for value in Supervisor(job, service).run(launch, host, bind or host)]


class Supervisor:
    def __init__(self, job: Job, service: Service, restarts: int = 0) -> None:
        self._job, self._service = job, service
        self.restarts = restarts

    def run(self, launch: Callable[[SupervisorAddress], Launch], host: str, bind: str) -> list[bytes]:
        while True:
            gang = Gang(self._job, self._service, host, bind, secrets.token_bytes(32))
            agents, outcome = None, None
            try:
                agents = launch(gang.ticket)
                outcome = self.run_gang(gang, agents)
            finally:
                gang.close()
                if agents:
                    agents.end(succeeded=isinstance(outcome, list))
            if isinstance(outcome, list):
                return outcome

    def run_gang(self, gang: Gang, agents: Launch) -> list[bytes] | Failure:
        """The workers' pickled values, or the failure for which the agents must be launched again."""
        failure = self._gather(gang, agents)
        while True:
            if failure is None:
                outcome = _Watch(self._job, self._service, gang).until_the_end()
                if isinstance(outcome, list):
                    return outcome
                failure = outcome
            gang.stop_nodes()
            if self.recover(failure) is Action.RELAUNCH_AGENTS:
                return failure
            failure = None

    def recover(self, failure: Failure) -> Action:
        is_final = (failure.exit_code or 0) > 0 and not self._job.restarts_after_exits
        action = decide(failure, self.restarts, 0 if is_final else self._job.max_restarts)
        self.restarts += 1
        logger.warning("Restart %d of %d: %s.", self.restarts, self._job.max_restarts, failure.message)
        self._service.restarting(failure.message)
        return action

    def _gather(self, gang: Gang, agents: Launch) -> Failure | None:
        arrived = 0
        for event in gang.events():
            arrived += event.kind == "arrived"
            if arrived == self._job.nodes:
                break
            if event.kind == "tick" and (failure := agents.check(arrived)):
                return failure
            if event.kind in ("lost", "agent failed"):
                return _agent_failure(self._job, gang, event)
        return None


class _Watch:
    """Follows one attempt's events."""

    def __init__(self, job: Job, service: Service, gang: Gang) -> None:
        self._job, self._service, self._gang = job, service, gang
        self._attempt = gang.start_nodes()
        self._values: dict[int, bytes] = {}
        self._exited: set[int] = set()
        self._failures: list[Failure] = []
        self._failed: set[int] = set()

    def until_the_end(self) -> list[bytes] | Failure:
        workers, waited = self._job.awaited, 0.0
        for event in self._gang.events():
            was_well = not self._failures
            self._note(event)
            if was_well and self._failures:
                self._gang.call_roll()
            has_returned = workers <= self._values.keys()
            if event.kind == "tick" and (has_returned or self._failures):
                waited += TICK_SECONDS
            # A node's last lines arrive just before word of its exit, so that is waited for, briefly.
            if has_returned and (workers <= self._exited or waited > _EXIT_SECONDS):
                return [self._values[rank] for rank in sorted(workers)]
            if self._failures and not has_returned:
                failure = root_cause(self._failures)
                is_settled = failure.cause < Cause.PEER_SILENT and self._failed <= self._exited
                # A host that is dying or cut off takes its node first, and must cost only one restart.
                may_be_worse = failure.cause > Cause.AGENT_LOST and bool(self._gang.unheard)
                if (is_settled or waited > _ECHO_SECONDS) and not may_be_worse:
                    return self._explained(failure)
        raise AssertionError("events never end")

    def _note(self, event: Event) -> None:
        index, name = event.index, self._job.name(event.index)
        if event.kind == "line":
            stream, line = event.details
            self._gang.last_lines[index].append(line)
            self._service.say(f"[{name}] {line}", stream)
        elif event.kind in ("lost", "agent failed"):
            self._exited.add(index)
            self._failures.append(_agent_failure(self._job, self._gang, event))
        elif event.kind == "tick" or event.details[0] != self._attempt.number:
            return
        elif event.kind == "returned":
            self._values[index] = event.details[1]
        elif event.kind == "failed":
            self._failures.append(event.details[1])
            self._failed.add(index)
        elif event.kind == "frozen":
            seconds = self._job.timeouts.heartbeat
            self._failures.append(Failure(Cause.NODE_LOST, f"{name} was frozen for {seconds:.0f} s"))
        elif event.kind == "exited":
            self._exited.add(index)
            if index not in self._values and index not in self._failed:
                self._failures.append(self._death(index, event.details[1]))

    def _death(self, index: int, code: int) -> Failure:
        name = self._job.name(index)
        if code == 1 and index not in self._attempt.greeted:
            lines = "\n".join(self._gang.last_lines[index])
            return Failure(Cause.ERROR, f"The process of {name} could not start:\n{lines}")
        if code == CUT_OFF:
            return Failure(Cause.PEER_SILENT, f"{name} lost its connection to the driver")
        return Failure(Cause.NODE_LOST, f"{name} {describe_exit(code)}", exit_code=code)

    def _explained(self, failure: Failure) -> Failure:
        if failure.cause is Cause.PEER_SILENT and self._job.max_restarts == 0 and self._values:
            early = self._job.name(min(self._values))
            remedy = "Every worker must make the same all_reduce calls."
            message = f"{failure.message}, because {early} had already returned. {remedy}"
            return Failure(Cause.ERROR, message, WorkerError)
        limits = [
            resources.address_space for resources in self._gang.hosts.values() if resources.address_space
        ]
        if limits and (failure.cause is Cause.NODE_LOST or failure.kind is WorkerError):
            hint = (
                f" (the workers' address space is limited to {min(limits) >> 20} MiB, and TensorFlow reserves "
                "several GiB: if memory ran out, unset spark.executor.pyspark.memory or `ulimit -v`)"
            )
            return dataclasses.replace(failure, message=failure.message + hint)
        return failure


def _agent_failure(job: Job, gang: Gang, event: Event) -> Failure:
    if event.kind == "agent failed":
        return event.details[0]
    where = f"the executor of {job.name(event.index)} on {gang.hosts[event.index].host}"
    return Failure(Cause.AGENT_LOST, f"{where} {event.details[0]}")
