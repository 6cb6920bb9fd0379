"""A unit test fails if it, or one of its fixtures, tries to start a process."""

import contextlib
import sys

import pytest

_STARTS = {"os.exec", "os.fork", "os.forkpty", "os.posix_spawn", "os.system", "subprocess.Popen"}
_ADVICE = "A unit test starts no process. Move it to tests/integration or tests/system."
_attempts = None  # A list while a unit test runs. An audit hook cannot be removed.


def _audit(event, arguments):
    if _attempts is not None and event in _STARTS:  # in this order, since globals are None at exit
        _attempts.append(f"{event}{arguments[:2]}")
        pytest.fail(f"{_ADVICE} It called {_attempts[-1]}")


sys.addaudithook(_audit)


@contextlib.contextmanager
def _no_processes():
    global _attempts
    _attempts = attempts = []
    try:
        yield
    finally:
        _attempts = None
    assert not attempts, _ADVICE  # The first failure was caught, or was in another thread.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    with _no_processes():
        return (yield)


pytest_runtest_call = pytest_runtest_teardown = pytest_runtest_setup
