"""`run` in scripts that a platform started, and the calls that do not join."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
from joined_nodes import gemini, require_success, run_everywhere, tf_configs

import tensorkiln as tk
from tensorkiln.driver import team as joined
from tensorkiln.errors import ArgumentError, ClusterError

SCRIPT = """
import socket

def work(ctx):
    host, port = ctx.cluster_spec[ctx.role][ctx.rank].split(":")
    with socket.create_server((host, int(port))):
        while ctx.role == "ps":
            time.sleep(1)
    rows = np.concatenate([batch["n"] for batch in ctx.batches(4)])
    return [NODE, ctx.rank, ctx.size, rows, ctx.all_reduce({"n": rows.sum()}), ctx.cluster_spec]

def fail(ctx):
    if NODE == 1:
        raise KeyError("the cause")
    time.sleep(600)

numbers = np.arange(11)
tell_error("order", lambda: tk.run(work, data={"n": np.roll(numbers, NODE)}))
tell_error("call", lambda: tk.evaluate("run", {"n": numbers}) if NODE == 1 else tk.run(work))
tell("values", tk.run(work, data={"n": numbers}, workers=2))
tell_error("failure", lambda: tk.run(fail))
"""


def test_every_node_gets_all_the_values_or_the_same_error(tmp_path):
    cluster = tf_configs(chief=1, worker=1, ps=1)
    nodes = run_everywhere(tmp_path, SCRIPT, cluster)
    require_success(nodes)
    given = json.loads(cluster[0]["TF_CONFIG"])["cluster"]
    spec = {"worker": given["chief"] + given["worker"], "ps": given["ps"]}
    for node in nodes:
        first, second = node.told["values"]
        assert (first[:3], second[:3]) == ([0, 0, 2], [1, 1, 2])
        assert sorted(first[3] + second[3]) == list(range(11))
        assert first[4:] == second[4:] == [{"n": 55}, spec]
        assert node.told["order"].startswith("DataError: The nodes differ in column 'n' of the data")
        assert "chief 0 has tk.run, and worker 0 has tk.evaluate" in node.told["call"]
        assert re.match(r"WorkerError: Worker 0 failed.*in fail.*the cause", node.told["failure"], re.DOTALL)


FAULTS = """
def die_once(ctx):
    if ctx.rank == 1 and not os.path.exists("died"):
        open("died", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    return ctx.all_reduce(1)

tell("restarted", tk.run(die_once, max_restarts=1))
tell_error("spent", lambda: tk.run(lambda ctx: os._exit(3) if ctx.rank else ctx.all_reduce(1)))
tell_error("early", lambda: tk.run(lambda ctx: ctx.rank and ctx.all_reduce(1)))
tell_error("value", lambda: tk.run(lambda ctx: ctx.rank and range(3)))
"""


@pytest.mark.slow
def test_a_node_that_dies_is_restarted_while_its_script_lives(tmp_path):
    nodes = run_everywhere(tmp_path, FAULTS, gemini(2))
    require_success(nodes)
    for node in nodes:
        assert node.told["restarted"] == [2, 2]
        assert "Restart 1 of 1: worker 1 was killed by SIGKILL" in node.log
        assert "Worker 1 exited with code 3, and max_restarts=0" in node.told["spent"]
        assert "worker 0 had already returned" in node.told["early"]
        assert "A range cannot be sent" in node.told["value"]


@pytest.mark.slow
def test_a_script_of_tensorkiln_run_joins(tmp_path):
    script = (
        "import tensorkiln as tk\nprint(tk.run(lambda ctx: ctx.all_reduce(ctx.rank + 1) * 10 + ctx.rank))"
    )
    (tmp_path / "script.py").write_text(script)
    command = [sys.executable, "-m", "tensorkiln", "run", "-n", "2", "script.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=280)
    assert sorted(done.stdout.splitlines()) == ["[worker 0] [30, 31]", "[worker 1] [30, 31]"], done.stderr


def test_a_call_that_cannot_join_is_refused_at_once(monkeypatch):
    config = json.loads(tf_configs(chief=1, worker=2)[0]["TF_CONFIG"])
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    rows = {"x": np.ones(3), "y": np.ones(3)}
    for call in (
        lambda: tk.fit(lambda: None, rows, label="y", workers=2),
        lambda: tk.evaluate("nowhere", rows, workers=2),
        lambda: tk.run(print, workers=2),
    ):
        with pytest.raises(ArgumentError, match=r"workers=2, but .* TF_CONFIG describes has 3, counting the"):
            call()
    with pytest.raises(ArgumentError, match=r"ps=1, but .* has 0"):
        tk.run(print, ps=1)
    monkeypatch.setenv("TF_CONFIG", json.dumps(config | {"task": {"type": "evaluator", "index": 0}}))
    with pytest.raises(ClusterError, match=r"evaluator .* cannot join tk\.fit"):
        tk.fit(lambda: None, rows, label="y")
    assert type(joined.team_for("evaluate", [], None, None)) is joined.Team


def test_spark_goes_before_the_platform(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", "not even JSON")
    monkeypatch.setattr(joined, "spark_for", lambda sources, spark, nodes: spark)
    team = joined.team_for("fit", [], "a session", 5)
    assert (type(team), team.workers) == (joined.Team, 5)


def test_a_cluster_of_one_runs_as_usual_and_a_call_within_a_node_is_on_its_own(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", tf_configs(worker=1)[0]["TF_CONFIG"])
    assert tk.run(lambda ctx: joined.team_for("fit", [], None, None).workers + ctx.size, workers=2) == [3, 3]
