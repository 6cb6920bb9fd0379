"""A node's process, as its agent sees it."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

from tensorkiln.cluster.job import SupervisorAddress
from tensorkiln.cluster.lines import LONGEST_LINE, lines_of
from tensorkiln.cluster.placement import Placement
from tensorkiln.noise import without_noise

# Waits for its agent's pipe to close, however the agent ends. Unlike a thread of the node it works when
# the node is frozen or holds the interpreter's lock, and it ends the node's children too.
_WATCHDOG = 'trap "" HUP INT TERM; read -r line; kill -s KILL -- "-$1" 2>/dev/null; rm -rf -- "$2"'


@dataclass(frozen=True)
class Orders:
    """What a node reads from its standard input."""

    ticket: SupervisorAddress
    index: int
    attempt: int
    placement: Placement
    descriptors: Sequence[int]
    pulse: int
    scratch: str
    import_path: Sequence[str]


class NodeProcess:
    def __init__(
        self,
        ticket: SupervisorAddress,
        index: int,
        attempt: int,
        placement: Placement,
        variables: Mapping[str, str | None],
        descriptors: Sequence[int],
        folder: str | None,
        relay: Callable[[str, str], None],
    ) -> None:
        self.attempt = attempt
        scratch = tempfile.mkdtemp(prefix="tensorkiln-node-", dir=folder)
        self._pulse, pulse = os.pipe()
        os.set_blocking(self._pulse, False)
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-P", "-m", "tensorkiln.cluster.node"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=_environment(placement, variables),
            pass_fds=[pulse, *descriptors],
            start_new_session=True,
        )
        os.close(pulse)
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "tensorkiln-watchdog", str(self._process.pid), scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._cpu_seconds = 0.0
        self._relays = [
            threading.Thread(
                target=_relay_lines, args=(getattr(self._process, name), name, relay), daemon=True
            )
            for name in ("stdout", "stderr")
        ]
        for thread in self._relays:
            thread.start()
        assert self._process.stdin
        orders = Orders(ticket, index, attempt, placement, descriptors, pulse, scratch, sys.path)
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(pickle.dumps(orders))

    def wait(self) -> int:
        """Blocks until the node has ended, and its last lines are relayed. Returns its exit code."""
        code = self._process.wait()
        self.end()
        for thread in self._relays:
            thread.join(2)
        return code

    def shows_life(self) -> bool:
        """Whether it has beaten or computed since the last call: C code that holds the lock cannot beat."""
        has_beaten = False
        with contextlib.suppress(BlockingIOError):
            has_beaten = bool(os.read(self._pulse, 1 << 16))
        previous = self._cpu_seconds
        with contextlib.suppress(psutil.Error, OSError):
            self._cpu_seconds = _cpu_seconds(self._process.pid)
        return has_beaten or self._cpu_seconds > previous or self._process.returncode is not None

    def end(self) -> None:
        assert self._watchdog.stdin
        self._process.kill()
        self._watchdog.stdin.close()
        for process in (self._watchdog, self._process):
            with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in the kernel: it dies when it can
                process.wait(10)

    def close(self) -> None:
        self.end()
        os.close(self._pulse)


def _cpu_seconds(pid: int) -> float:
    if sys.platform == "linux":
        # The clock that clock_getcpuclockid(3) names. psutil counts in 10 ms, and so misses the brief wakings
        # of threads that wait for the interpreter's lock.
        return time.clock_gettime(~pid << 3 | 2)
    return sum(psutil.Process(pid).cpu_times()[:2])


def _environment(placement: Placement, variables: Mapping[str, str | None]) -> dict[str, str]:
    merged = {"TF_CPP_MIN_LOG_LEVEL": "2", **os.environ, **placement.environment(), **variables}
    merged["PYTHONIOENCODING"] = "utf-8:backslashreplace"
    return with_our_source({name: value for name, value in merged.items() if value is not None})


def with_our_source(variables: Mapping[str, str]) -> dict[str, str]:
    """So that a child finds this package even where it is not installed."""
    home = Path(__file__).parents[2]
    if home.name in ("site-packages", "dist-packages"):
        return dict(variables)
    return {
        **variables,
        "PYTHONPATH": os.pathsep.join(filter(None, (variables.get("PYTHONPATH"), str(home)))),
    }


def _relay_lines(pipe: IO[bytes], stream: str, relay: Callable[[str, str], None]) -> None:
    with pipe:
        lines = lines_of(iter(lambda: os.read(pipe.fileno(), LONGEST_LINE), b""))
        for line in without_noise(lines) if stream == "stderr" else lines:
            relay(stream, line)
