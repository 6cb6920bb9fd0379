"""A node of `tensorkiln run`. The script is its child, so it runs exactly as it would under `python`."""

import contextlib
import hmac
import importlib.util
import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from tensorkiln.cluster.job import TICK_SECONDS, Job
from tensorkiln.cluster.net.addresses import ALLOWED_HOSTS, address_of, allowed_hosts
from tensorkiln.cluster.node import Node
from tensorkiln.cluster.platforms import SECRET, tf_config
from tensorkiln.cluster.policy import Cause, Failure, FailureError, describe_exit
from tensorkiln.errors import ClusterError
from tensorkiln.messages import Request, message

GRACE_SECONDS = 20


@message
class IsStopping(Request[bool]):
    """Asks whether the command has had SIGTERM."""


@dataclass(frozen=True)
class Script:
    path: Path
    arguments: Sequence[str]
    working_folder: Path
    files: Mapping[str, bytes]
    """For executors: the script and its modules, by path from its folder."""
    platform: str | None = None
    legacy_keras: bool = False

    def __call__(self, node: Node) -> None:
        if self.legacy_keras and importlib.util.find_spec("tf_keras") is None:
            raise ClusterError(
                f"--legacy-keras needs tf_keras, which {sys.executable} lacks. Install tensorkiln's extra "
                "`legacy`: pip install 'tensorkiln[legacy]'."
            )
        path, folder = self.placed(node.scratch)
        _, rank = node.job.task(node.index)
        command = [sys.executable, str(path), *(each.replace("{rank}", str(rank)) for each in self.arguments)]
        variables = cluster_variables(node.job, node.index, node.meet_at_free_ports(), self.platform)
        variables[SECRET] = hmac.digest(node.secret, b"scripts", "sha256").hex()
        if node.ask(IsStopping()):
            return
        child = subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, env=os.environ | variables)
        _follow(child, node)

    def placed(self, scratch: Path) -> tuple[Path, Path | None]:
        """The script and the folder to run it in: the user's own wherever this host has them."""
        if all(_holds(self.path.parent / name, content) for name, content in self.files.items()):
            return self.path, self.working_folder if self.working_folder.is_dir() else None
        for name, content in self.files.items():
            copy = scratch / "script" / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
        return scratch / "script" / self.path.name, None


def cluster_variables(job: Job, index: int, addresses: Sequence[str], platform: str | None) -> dict[str, str]:
    role, rank = job.task(index)
    cluster = job.cluster_spec(addresses)
    variables = {
        "TF_CONFIG": tf_config(cluster, role, rank),
        "TENSORKILN_RANK": str(rank) if role == "worker" else "",
    }
    if job.has_evaluator:  # it is not in the cluster, and the servers must answer it too
        variables[ALLOWED_HOSTS] = ",".join([*allowed_hosts(os.environ), address_of(addresses[-1])[0]])
    if platform == "gemini":
        for number, address in enumerate(cluster["worker"]):
            host, _, port = address.rpartition(":")
            variables[f"GEMINI_IP_taskrole1_{number}"] = host
            variables[f"GEMINI_taskrole1_{number}_http_PORT"] = port
    return variables


def _follow(child: "subprocess.Popen[bytes]", node: Node) -> None:
    """Returns when the script has ended well, or was told to. The node's exit ends whatever is left."""
    name, limit = node.job.name(node.index), node.job.timeouts.heartbeat
    # A wait with a timeout polls, and the first failure must be reported before those that it causes.
    waiter = threading.Thread(target=child.wait, daemon=True)
    waiter.start()
    frozen = 0.0
    while not node.ask(IsStopping()):
        if child.returncode == 0:
            return
        if code := child.returncode:
            raise FailureError(Failure(Cause.NODE_LOST, f"{name} {describe_exit(code)}", exit_code=code))
        frozen = frozen + TICK_SECONDS if _is_suspended(child.pid) else 0
        if frozen > limit:
            raise FailureError(Failure(Cause.NODE_LOST, f"{name} was frozen for {limit:.0f} s"))
        waiter.join(TICK_SECONDS)
    child.terminate()
    waiter.join(GRACE_SECONDS)


def _is_suspended(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False


def _holds(path: Path, content: bytes) -> bool:
    with contextlib.suppress(OSError):
        return path.read_bytes() == content
    return False
