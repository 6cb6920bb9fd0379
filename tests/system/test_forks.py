"""Nodes that are forks of a server, and jobs that follow each other on the same agents."""

import contextlib
import os
import resource
import signal
import sys
import threading

import drivers
import numpy as np
import psutil
import pytest

from tensorkiln.cluster import forks
from tensorkiln.cluster.job import Job, Service
from tensorkiln.cluster.launchers.local import LocalLauncher
from tensorkiln.errors import ClusterError, WorkerError
from tensorkiln.spark.code import PackagedFunction

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="nodes are forked only on Linux")


class Counted:
    files, loads = 1, 0

    def load(self, files, is_cancelled):
        self.loads += 1
        files[0].write(b"rows")
        files[0].flush()


def job(program, workers=1, preload=("colorsys",), **more):
    return Job(PackagedFunction.of(program, {}), workers, preload=preload, exits_at_once=True, **more)


def run(*arguments, **more):
    return LocalLauncher(lambda _: Counted()).run(job(*arguments, **more), Service())


@pytest.fixture(autouse=True)
def no_servers():
    yield
    forks.retire_servers()


def test_jobs_follow_each_other_on_the_same_rows_and_share_no_state():
    def program(node):
        colorsys = sys.modules["colorsys"]
        colorsys.visits = getattr(colorsys, "visits", 0) + 1
        rows = os.pread(node.shards().descriptors[0], 9, 0)
        return (colorsys.visits, rows), os.getppid(), np.random.randint(2**62)

    loader = Counted()
    with LocalLauncher(lambda _: loader).group() as group:
        seen, parents, draws = zip(
            *(v for _ in range(2) for v in group.run(job(program, 2), Service())), strict=True
        )
    assert set(seen) == {(1, b"rows")}
    assert loader.loads == 2
    assert len(set(parents)) == 1 and os.getpid() not in parents
    assert len(set(draws)) == 4


def test_a_fork_sees_what_a_new_process_would(monkeypatch, tmp_path):
    (tmp_path / "reads_at_import.py").write_text("import os\nFLAVOUR = os.environ['FLAVOUR']")
    monkeypatch.syspath_prepend(tmp_path)

    def look(node):
        return (
            sys.modules["reads_at_import"].FLAVOUR,
            os.getcwd(),
            signal.getsignal(signal.SIGTERM) == signal.SIG_DFL,
        )

    for flavour, folder in (("one", tmp_path), ("two", tmp_path), ("two", tmp_path.parent)):
        monkeypatch.setenv("FLAVOUR", flavour)
        monkeypatch.chdir(folder)
        assert run(look, preload=["reads_at_import"]) == [(flavour, str(folder), True)]


@pytest.mark.parametrize(
    "source",
    ["import threading\nthreading.Thread(target=threading.Event().wait, daemon=True).start()", "1 / 0"],
)
def test_imports_that_start_a_thread_or_fail_are_not_inherited(monkeypatch, tmp_path, source):
    (tmp_path / "unfit.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert run(lambda node: {"unfit", "colorsys"} & set(sys.modules), preload=["colorsys", "unfit"]) == [
        set()
    ]


def test_on_yarn_a_node_is_no_fork(monkeypatch):
    monkeypatch.setenv("CONTAINER_ID", "container_1_0001_01_000002")
    assert run(lambda node: os.getppid()) == [os.getpid()]


def test_a_forks_end_is_reported_as_it_was():
    with pytest.raises(ClusterError, match="Worker 0 exited with code 7"):
        run(lambda node: os._exit(7))
    with pytest.raises(ClusterError, match="killed by SIGTERM"):
        run(lambda node: (os.kill(os.getpid(), signal.SIGTERM), threading.Event().wait()))
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        run(lambda node: 1 / 0)


def test_a_server_that_is_killed_costs_one_restart_and_an_idle_one_none():
    def program(node):
        if not node.job.restarts:
            os.kill(os.getppid(), signal.SIGKILL)
            threading.Event().wait()
        return os.getppid()

    server = psutil.Process(*run(program, max_restarts=1))
    server.kill()
    drivers.wait_until(lambda: not server.is_running())
    assert run(lambda node: os.getppid()) != [server.pid]


def test_a_server_that_crashes_in_its_imports_is_reported(monkeypatch, tmp_path, capsys):
    source = "import os, signal\nos.write(2, b'no AVX')\nos.kill(os.getpid(), signal.SIGILL)"
    (tmp_path / "crashes.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ClusterError, match="killed by SIGILL"):
        run(print, preload=["crashes"])
    assert "[worker 0] no AVX" in capsys.readouterr().err


def test_a_driver_with_many_open_files_forks_too():
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 2048:
        pytest.skip("needs a higher limit on open files")
    with contextlib.ExitStack() as files:
        for _ in range(1100):
            files.enter_context(open(os.devnull))
        assert run(lambda node: "colorsys" in sys.modules) == [True]


def test_a_retired_server_ends():
    server = psutil.Process(*run(lambda node: os.getppid()))
    forks.retire_servers()
    drivers.wait_until(lambda: drivers.has_ended(server))


def test_a_variable_that_the_users_imports_set_comes_before_any_library():
    def program(node):
        with node.importing():
            os.environ["READ_BY_A_LIBRARY"] = "1"
        return "this" in sys.modules, os.pread(node.shards().descriptors[0], 9, 0)

    assert run(lambda node: "this" in sys.modules, preload=("this",)) == [True]
    assert run(program, 2, preload=("this",)) == [(False, b"rows")] * 2


def test_a_server_is_not_used_after_keras_settings_have_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    parents = [run(lambda node: os.getppid()) for _ in range(2)]
    (tmp_path / "keras.json").write_text('{"floatx": "float64"}')
    assert parents[0] == parents[1] != run(lambda node: os.getppid())
