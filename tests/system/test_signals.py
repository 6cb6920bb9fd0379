"""A first SIGTERM waits for a save, and a second one does not."""

import signal
import subprocess
import sys

import drivers
import psutil
import pytest
from joined_nodes import tf_configs

BLOCK = """
import ctypes, multiprocessing, sys, threading, time
from tensorkiln.cluster import signals

signals._SAVE_SECONDS, signals._UNWIND_SECONDS = 1.1, 0.2

def request_stop():
    print("asked", flush=True)
    return True
"""


def end_by_repeating(process, number):
    """Signals again until it has ended, since two that arrive together count as one."""

    def has_ended():
        process.send_signal(number)
        try:
            return process.wait(1.5) is not None
        except subprocess.TimeoutExpired:
            return False

    drivers.wait_until(has_ended)


@pytest.mark.parametrize("duplicate_seconds", [0, 1], ids=["later", "at once"])
def test_a_second_sigterm_unwinds_a_block_that_hangs(tmp_path, duplicate_seconds):
    program = f"""
    signals._DUPLICATE_SECONDS, signals._UNWIND_SECONDS = {duplicate_seconds}, 600
    with signals.deferring_sigterm(request_stop):
        try:
            print("ready", flush=True)
            while True:
                time.sleep(0.01)
        finally:
            print("unwound", flush=True)
    """
    with drivers.started(drivers.write(tmp_path / "job.py", BLOCK, program)) as process:
        for line in ("ready\n", "asked\n"):
            assert process.stdout.readline() == line
            process.terminate()
        assert process.communicate(timeout=drivers.SECONDS)[0] == "unwound\n"
    assert process.returncode == -signal.SIGTERM


def test_a_second_sigterm_ends_a_process_that_hangs_in_c(tmp_path):
    program = """
    libc, lock = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_mutex_lock(lock)
    with signals.deferring_sigterm(request_stop):
        threading.Timer(0.5, print, ["ready"], {"flush": True}).start()
        libc.pthread_mutex_lock(lock)
    """
    with drivers.started(drivers.write(tmp_path / "job.py", BLOCK, program)) as process:
        assert process.stdout.readline() == "ready\n"
        end_by_repeating(process, signal.SIGTERM)
    assert process.returncode == -signal.SIGTERM


def test_sigterm_still_ends_a_forked_child_and_is_no_request_to_its_parent(tmp_path):
    program = """
    fork = multiprocessing.get_context("fork")
    with signals.deferring_sigterm(request_stop):
        for _ in range(3):
            began = fork.Event()
            child = fork.Process(target=lambda: (began.set(), time.sleep(600)))
            child.start()
            began.wait()
            child.terminate()
            child.join()
            print(child.exitcode)
    """
    assert drivers.finished(drivers.write(tmp_path / "job.py", BLOCK, program))[0] == "-15\n" * 3


HUNG = """
import os, signal, sys, time
import tensorkiln as tk

signal.signal(signal.SIGINT, signal.default_int_handler)  # a test runner in the background ignores it

def hang(*_):
    print("hangs", flush=True)
    while True:
        time.sleep(600)

def build():
    import keras

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    reset = model.reset_metrics
    model.reset_metrics = lambda: hang() if int(model.optimizer.iterations) > 4 else reset()
    return model

rows = {"x": [1.0] * 64, "y": [1.0] * 64}
"""
CALLS = {
    "fit": "tk.fit(build, rows, label='y', epochs=9)",
    "evaluate": "tk.evaluate(tk.fit(build, rows, label='y', export=False), hang)",
    "run": "tk.run(hang)",
    "command": "signal.signal(signal.SIGTERM, signal.SIG_IGN); hang()",
}


def await_hang(process):
    assert any(line.endswith("hangs\n") for line in process.stdout)
    return psutil.Process(process.pid).children(recursive=True)


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS)
def test_a_repeated_sigterm_ends_a_run_whose_worker_hangs(tmp_path, call):
    launcher = [sys.executable, *(["-m", "tensorkiln", "run"] if call == "command" else [])]
    with drivers.started(drivers.write(tmp_path / "job.py", HUNG, CALLS[call]), launcher) as driver:
        family = await_hang(driver)
        end_by_repeating(driver, signal.SIGTERM)
    assert driver.returncode == -signal.SIGTERM
    drivers.wait_until(lambda: all(map(drivers.has_ended, family)))


@pytest.mark.slow
@pytest.mark.parametrize(("number", "victim"), [(signal.SIGTERM, 1), (signal.SIGINT, 0)])
def test_a_signal_to_one_joined_node_ends_all_whose_workers_hang(tmp_path, number, victim):
    script, cluster = drivers.write(tmp_path / "job.py", HUNG, CALLS["fit"]), tf_configs(worker=2)
    with drivers.started(script, **cluster[0]) as chief, drivers.started(script, **cluster[1]) as worker:
        nodes = [chief, worker]
        family = [*await_hang(chief), *psutil.Process(worker.pid).children(recursive=True)]
        end_by_repeating(nodes[victim], number)
        assert (nodes[victim].returncode, nodes[1 - victim].wait(drivers.SECONDS)) == (-number, 1)
    drivers.wait_until(lambda: all(map(drivers.has_ended, family)))
