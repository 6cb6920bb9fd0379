"""Decides what a failure means. It starts and stops nothing."""

import enum
import signal
from collections.abc import Sequence

from tensorkiln.errors import ClusterError, TensorkilnError, WorkerError
from tensorkiln.messages import message, sendable


@sendable
class Cause(enum.IntEnum):
    """In order of how much each explains: of several failures, the lowest is the one to act on."""

    ERROR = 0
    """Code raised, and would raise again."""
    AGENT_LOST = 1
    NODE_LOST = 2
    PEER_SILENT = 3
    """A node lost touch with another: an echo of one of the above, or else a cut link."""


class Action(enum.Enum):
    RESTART_NODES = enum.auto()
    RELAUNCH_AGENTS = enum.auto()


@message
class Failure:
    cause: Cause
    message: str
    kind: type[TensorkilnError] = ClusterError
    exit_code: int | None = None
    """Of the process that failed: negative for a signal."""
    restarts: int = 0
    """How many the job had by then, if a supervisor on an executor has counted them."""


class FailureError(Exception):
    """Carries a failure, in its own words, out of a node's program or a supervisor on an executor."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure


class RestartsSpentError(ClusterError):
    failure: Failure
    """The one that found no restart left."""


def root_cause(failures: Sequence[Failure]) -> Failure:
    return min(failures, key=lambda failure: failure.cause)


def left_waiting(failure: Failure, early: str) -> Failure:
    """Explains a lost peer by the worker `early`, which returned while the others were still exchanging."""
    remedy = "Every worker must make the same all_reduce calls."
    return Failure(
        Cause.ERROR, f"{failure.message}, because {early} had already returned. {remedy}", WorkerError
    )


def decide(failure: Failure, restarts: int, max_restarts: int) -> Action:
    """The way to recover. Raises the error for the user if there is none."""
    if failure.cause is Cause.ERROR:
        raise failure.kind(failure.message)
    if restarts >= max_restarts:
        error = RestartsSpentError(
            f"{failure.message[0].upper()}{failure.message[1:]}, and max_restarts={max_restarts} allows no "
            "further restart. Remove the cause, or raise `max_restarts`."
        )
        error.failure = failure
        raise error
    return Action.RELAUNCH_AGENTS if failure.cause is Cause.AGENT_LOST else Action.RESTART_NODES


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return f"was killed by {name}" + (" (as happens when memory runs out)" if -code == signal.SIGKILL else "")
