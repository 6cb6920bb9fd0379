"""What happens when a worker, or the driver, fails."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

import drivers
import psutil
import pytest

import tensorkiln as tk


def test_an_exception_arrives_with_its_traceback_ends_the_others_and_is_not_retried(tmp_path, caplog):
    def fail(ctx):
        if ctx.rank == 0:
            child = subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"])
            (tmp_path / "child").write_text(str(child.pid))
        ctx.all_reduce(0)
        if ctx.rank == 1:
            return 1 / 0
        return ctx.all_reduce(1) if ctx.rank else threading.Event().wait()

    with pytest.raises(tk.TensorkilnError, match=r"(?s)^Worker 1 failed.*return 1 / 0.*ZeroDivisionError"):
        tk.run(fail, workers=3, max_restarts=3)
    assert not caplog.messages
    with contextlib.suppress(psutil.NoSuchProcess):
        child = psutil.Process(int((tmp_path / "child").read_text()))
        drivers.wait_until(lambda: drivers.has_ended(child))


def test_a_failing_ps_fails_the_run():
    with pytest.raises(tk.TensorkilnError, match=r"(?s)^Ps 0 failed.*SystemExit: 4"):
        tk.run(lambda ctx: sys.exit(4) if ctx.role == "ps" else threading.Event().wait(), ps=1)


@pytest.mark.parametrize(
    ("number", "reason"), [(signal.SIGKILL, "was killed by SIGKILL"), (signal.SIGSTOP, "was frozen for 5 s")]
)
def test_a_lost_worker_restarts_the_gang_with_its_rows(tmp_path, monkeypatch, caplog, number, reason):
    def count(ctx):
        if ctx.rank == 1 and not (tmp_path / "once").exists():
            (tmp_path / "once").touch()
            signal.raise_signal(number)
        return ctx.all_reduce(sum(batch["x"].sum() for batch in ctx.batches(3)))

    monkeypatch.setenv("TENSORKILN_HEARTBEAT_TIMEOUT", "5")
    assert tk.run(count, workers=2, data={"x": list(range(10))}, max_restarts=1) == [45, 45]
    (message,) = caplog.messages
    assert message.startswith(f"Restart 1 of 1: worker 1 {reason}")


@pytest.mark.slow
def test_restarts_end_at_the_budget(caplog):
    with pytest.raises(tk.TensorkilnError, match="Worker 0 exited with code 9, and max_restarts=2"):
        tk.run(lambda ctx: os._exit(9), max_restarts=2)
    assert len(caplog.messages) == 2


@pytest.mark.slow
def test_a_slow_worker_is_not_a_hung_one(monkeypatch):
    def dawdle(ctx):
        if ctx.rank == 0:
            time.sleep(6)
        elif ctx.rank == 1:  # computes in C, with the interpreter's lock held
            sys.setswitchinterval(1000)
            deadline = time.monotonic() + 6
            while time.monotonic() < deadline:
                pass
        elif ctx.rank == 2:  # waits in C, with the lock held
            ctypes.PyDLL(None).sleep(6)
        return ctx.all_reduce(1)

    monkeypatch.setenv("TENSORKILN_HEARTBEAT_TIMEOUT", "3")
    assert tk.run(dawdle, workers=4) == [4] * 4


def test_a_process_that_cannot_start_shows_why(tmp_path, monkeypatch):
    drivers.write(tmp_path / "cloudpickle.py", "raise ImportError('a broken install')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(tk.TensorkilnError, match=r"(?s)could not start.*a broken install"):
        tk.run(print, max_restarts=3)


def test_a_killed_driver_leaves_no_temporary_model_dir(tmp_path):
    script = "from tensorkiln.storage import scratch_folder; print(scratch_folder(), flush=True); input()"
    with drivers.started(drivers.write(tmp_path / "job.py", script), TMPDIR=tmp_path) as driver:
        assert os.listdir(driver.stdout.readline().strip()) == []
        driver.kill()
    drivers.wait_until(lambda: os.listdir(tmp_path) == ["job.py"])


ENDLESS = """
    import os, sys, threading
    import tensorkiln as tk

    def wait(ctx):
        ctx.all_reduce(len(list(ctx.batches(10))))
        print(os.getpid())
        threading.Event().wait()

    try:
        tk.run(wait, workers=2, data=spark.range(99) if spark else {"id": list(range(99))})
    except KeyboardInterrupt:
        print(tk.run(lambda ctx: ctx.rank, workers=2, spark=spark), flush=True)
        sys.stdin.read()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
@pytest.mark.parametrize(
    "on_spark", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["local", "spark"]
)
def test_a_stopped_driver_leaves_no_process_and_no_file(tmp_path, on_spark, number):
    session = (
        [drivers.SESSION, "spark = builder.master('local[2]').getOrCreate()"]
        if on_spark
        else ["spark = None"]
    )
    # A shell ignores SIGINT in the commands that it runs in the background, and they inherit that.
    heeds = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    script = drivers.write(tmp_path / "job.py", heeds, *session, ENDLESS)
    disk = tmp_path / "disk"
    disk.mkdir()
    with drivers.started(script, TMPDIR=disk, SPARK_LOCAL_DIRS=disk) as driver:
        nodes = [psutil.Process(int(driver.stdout.readline().split()[-1])) for _ in range(2)]
        everyone = psutil.Process(driver.pid).children(recursive=True)
        assert len(list(disk.rglob("tensorkiln-*"))) == 2
        driver.send_signal(number)
        if number == signal.SIGINT:
            assert driver.stdout.readline() == "[0, 1]\n"
            drivers.wait_until(lambda: all(map(drivers.has_ended, nodes)))
            drivers.wait_until(lambda: not list(disk.rglob("tensorkiln-*")))
        driver.communicate(timeout=drivers.SECONDS)
    drivers.wait_until(lambda: all(map(drivers.has_ended, everyone)))
    assert not [path for path in disk.rglob("*") if path.name.startswith("tensorkiln") or path.is_file()]
