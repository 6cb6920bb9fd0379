"""Who holds a lease, and whether that process can be seen to be alive."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path

import psutil

from tensorkiln.runs.checkpoint import timestamp


@dataclass(frozen=True)
class Holder:
    host: str
    pid: int
    pid_space: str
    created: float
    booted: float
    since: str

    @classmethod
    def this_process(cls) -> "Holder":
        created = psutil.Process().create_time()
        return cls(socket.gethostname(), os.getpid(), _pid_space(), created, psutil.boot_time(), timestamp())

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}, since {self.since}"

    def is_alive(self) -> bool | None:
        """None when it cannot be told from here."""
        if self.pid_space != _pid_space():
            return None
        try:
            process = psutil.Process(self.pid)
            if process.status() == psutil.STATUS_ZOMBIE:
                return False
            shift = process.create_time() - self.created
        except psutil.NoSuchProcess:
            return False
        except psutil.Error:
            return None
        # On Linux, setting the clock moves the boot time and every creation time with it.
        return min(abs(shift), abs(shift - (psutil.boot_time() - self.booted))) < 1


def _pid_space() -> str:
    """Equal for two processes only if each can look the other up by its pid."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        namespace = os.readlink("/proc/self/ns/pid")
    except OSError:
        boot, namespace = str(round(psutil.boot_time())), ""
    # The user is part of it because /proc may hide the processes of others.
    return f"{socket.gethostname()} {boot} {namespace} {os.getuid()}"
