import itertools
import signal

import pytest

from tensorkiln.cluster.job import Timeouts
from tensorkiln.cluster.policy import Action, Cause, Failure, decide, describe_exit, root_cause
from tensorkiln.errors import ArgumentError, ClusterError, DataError


def test_an_error_is_raised_as_it_is_and_never_retried():
    with pytest.raises(DataError, match=r"^no rows$"):
        decide(Failure(Cause.ERROR, "no rows", DataError), 0, 3)


@pytest.mark.parametrize(
    ("cause", "action"),
    [
        (Cause.AGENT_LOST, Action.RELAUNCH_AGENTS),
        (Cause.NODE_LOST, Action.RESTART_NODES),
        (Cause.PEER_SILENT, Action.RESTART_NODES),
    ],
)
def test_a_loss_is_retried_until_the_budget_is_spent(cause, action):
    failure = Failure(cause, "worker 1 vanished")
    assert [decide(failure, restarts, 2) for restarts in (0, 1)] == [action, action]
    with pytest.raises(ClusterError, match="Worker 1 vanished, and max_restarts=2"):
        decide(failure, 2, 2)


def test_the_cause_wins_over_its_echoes_in_any_order():
    failures = [Failure(cause, cause.name) for cause in Cause]
    for first in range(len(failures)):
        assert {root_cause(order) for order in itertools.permutations(failures[first:])} == {failures[first]}


def test_of_equal_failures_the_first_is_reported():
    assert root_cause([Failure(Cause.ERROR, "first"), Failure(Cause.ERROR, "second")]).message == "first"


def test_exits_are_described():
    assert describe_exit(3) == "exited with code 3"
    assert describe_exit(-signal.SIGSEGV) == "was killed by SIGSEGV"
    assert "memory" in describe_exit(-signal.SIGKILL)
    assert describe_exit(-40) == "was killed by signal 40"


@pytest.mark.parametrize("text", ["soon", "", "0", "-5", "inf", "nan"])
def test_a_senseless_timeout_is_refused(monkeypatch, text):
    monkeypatch.setenv("TENSORKILN_HEARTBEAT_TIMEOUT", text)
    with pytest.raises(ArgumentError, match="TENSORKILN_HEARTBEAT_TIMEOUT"):
        Timeouts()
