"""Runs a user's script as a process of its own, and watches what it starts."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

SECONDS = 280
SESSION = """
from pyspark.sql import SparkSession

builder = SparkSession.builder.config("spark.ui.enabled", "false").config("spark.ui.showConsoleProgress", "false")
"""


def write(path, *parts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(map(textwrap.dedent, parts)))
    return path


def environment(**changes):
    """Ours, with the changes. None removes a variable."""
    merged = {**os.environ, "SPARK_CONNECT_MODE_ENABLED": None, "TF_CPP_MIN_LOG_LEVEL": None, **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


@contextlib.contextmanager
def started(script, launcher=(sys.executable,), stderr=None, **changes):
    command = [*launcher, script]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr, "text": True}
    with subprocess.Popen(command, cwd=script.parent, env=environment(**changes), **options) as driver:
        try:
            yield driver
        finally:
            if driver.poll() is None:
                for process in [*psutil.Process(driver.pid).children(recursive=True), driver]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()


def finished(script, launcher=(sys.executable,), **changes):
    """The standard output and error of a script that must succeed."""
    with started(script, launcher, subprocess.PIPE, **changes) as driver:
        out, err = driver.communicate(timeout=SECONDS)
    assert driver.returncode == 0, out + err
    return out, err


def loopback_only():
    """A command's prefix. The command gets a network of its own, where every port is free and no host reaches it."""
    prefix = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if sys.platform != "linux" or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    return prefix


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)


def has_ended(process):
    """An orphan stays a zombie in a container whose first process collects none."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
