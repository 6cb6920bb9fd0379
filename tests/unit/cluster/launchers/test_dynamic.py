"""How long a gang that forms from an ordinary stage is waited for. test_dynamic_hosts.py has a real master."""

from types import SimpleNamespace
from unittest import mock

import pytest

from tensorkiln.cluster.job import TICK_SECONDS, Job, Timeouts
from tensorkiln.cluster.launchers import stage
from tensorkiln.errors import ClusterError

DYNAMIC = {
    "spark.master": "yarn",
    "spark.dynamicAllocation.enabled": "true",
    "spark.default.parallelism": "8",
}


def session(**settings):
    return SimpleNamespace(conf=DYNAMIC | {f"spark.{key}": value for key, value in settings.items()})


def seconds_until_refused(monkeypatch, states):
    """`states` holds, for each tick, the agents that have arrived and the tasks that are running."""
    monkeypatch.setattr(stage, "BackgroundJob", mock.Mock())
    waiting = stage.Stage(session(), mock.Mock(), None, Job(None, 3, timeouts=Timeouts(start=5)))
    for tick, (arrived, active) in enumerate(states):
        waiting.running.active_tasks.return_value = active
        try:
            waiting.watch_for_slots(arrived)
        except ClusterError:
            return tick * TICK_SECONDS
    return None


@pytest.mark.parametrize(
    ("states", "seconds"),
    [
        pytest.param([(0, 0)] * 99, 5, id="no executor comes"),
        pytest.param([(0, 2)] * 99, None, id="a long shuffle"),
        pytest.param([(1, 3)] * 99, None, id="two tasks still sort their rows"),
        pytest.param([(1, 1)] * 8 + [(2, 2)] * 99, 9.5, id="each arrival starts the time again"),
        pytest.param([(1, None)] * 99, 5.5, id="a server that tells nothing"),
    ],
)
def test_only_time_without_progress_counts(monkeypatch, states, seconds):
    assert seconds_until_refused(monkeypatch, states) == seconds


def test_the_limit_on_executors_refuses_only_what_can_never_fit():
    limited = {"dynamicAllocation.maxExecutors": "3", "task.cpus": "2"}
    stage.require_slots(session(**limited), 99)  # an executor may have any number of cores
    stage.require_slots(session(**limited, **{"executor.cores": "5"}), 6)
    with pytest.raises(ClusterError, match=r"needs 7 .* has 6\..*maxExecutors"):
        stage.require_slots(session(**limited, **{"executor.cores": "5"}), 7)
