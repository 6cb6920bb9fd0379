"""Which cores and which GPU each node gets."""

import contextlib
import math
import os
import resource
import shutil
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

from tensorkiln.errors import ClusterError
from tensorkiln.messages import message

# glibc would return each large tensor to the kernel, and fault its pages in again on the next step.
# Huge pages halve the time in which a large table's rows are reached.
_ALLOCATOR = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4294967296:glibc.malloc.hugetlb=1"


@message
class HostResources:
    """What an agent has to offer."""

    host: str
    cores: tuple[int, ...]
    quota: int | None = None
    """The cores' worth of time that a container allows."""
    gpu: str | None = None
    address_space: int | None = None

    @classmethod
    def here(cls, gpu: str | None) -> "HostResources":
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        address_space = None if limit == resource.RLIM_INFINITY else limit
        return cls(socket.gethostname(), tuple(sorted(cores)), _container_quota(), gpu, address_space)


@message
class Placement:
    threads: int
    pinned: tuple[int, ...] | None
    gpu: str | None

    def environment(self) -> dict[str, str]:
        threads = os.environ.get("TF_NUM_INTRAOP_THREADS", str(self.threads))
        return {
            "TF_NUM_INTRAOP_THREADS": threads,
            "OMP_NUM_THREADS": threads,
            "CUDA_VISIBLE_DEVICES": "-1" if self.gpu is None else self.gpu,
            "GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", _ALLOCATOR),
        }


def place(hosts: Sequence[HostResources], gpu_workers: int) -> list[Placement]:
    """Divides each host's cores among its nodes. The first `gpu_workers` nodes each need a GPU of their own."""
    placements = []
    for index, resources in enumerate(hosts):
        mates = [
            n
            for n, other in enumerate(hosts)
            if (other.host, other.cores) == (resources.host, resources.cores)
        ]
        usable = min(len(resources.cores), resources.quota or len(resources.cores))
        threads = max(1, usable // len(mates))
        # Under a quota the cores are shared with other containers, and the kernel knows which are free.
        can_pin = 1 < len(mates) <= usable == len(resources.cores)
        first = mates.index(index) * threads
        gpu = _own_gpu(hosts[:gpu_workers], index) if index < gpu_workers else None
        placements.append(
            Placement(threads, resources.cores[first : first + threads] if can_pin else None, gpu)
        )
    return placements


def pin(cores: Sequence[int] | None) -> None:
    """Keeps this process on `cores`, with the threads that NumPy has started already."""
    if cores and hasattr(os, "sched_setaffinity"):
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)


def visible_gpus() -> list[str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True, timeout=60, check=False)
        visible = "" if answer.returncode else ",".join(answer.stdout.split())
    return [gpu.strip() for gpu in (visible or "").split(",") if gpu.strip() not in ("", "-1")]


def local_gpus(workers: int) -> list[str]:
    gpus = visible_gpus()
    if len(gpus) < workers:
        raise ClusterError(
            f"gpus=True needs {workers} GPUs, one a worker, but this process can see {len(gpus)}. "
            "Lower `workers`, or check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    return gpus


def _own_gpu(hosts: Sequence[HostResources], index: int) -> str:
    resources = hosts[index]
    if (
        resources.gpu is None
        or sum((other.host, other.gpu) == (resources.host, resources.gpu) for other in hosts) > 1
    ):
        raise ClusterError(
            f"gpus=True, but worker {index} on {resources.host} was given no GPU of its own. On Spark, set "
            "spark.task.resource.gpu.amount=1, spark.executor.resource.gpu.amount and "
            "spark.executor.resource.gpu.discoveryScript."
        )
    return resources.gpu


def _container_quota() -> int | None:
    root = Path("/sys/fs/cgroup")
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = " ".join((root / name).read_text() for name in names).split()
            return math.ceil(int(quota) / int(period)) if int(quota) > 0 else None
        except (OSError, ValueError):  # not this version of cgroups, or no limit
            continue
    return None
