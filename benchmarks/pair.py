"""Two worker processes started without tensorkiln, for the training baselines."""

import json
import multiprocessing
import os
import socket
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path

from benchmarks import network
from benchmarks.clock import WORKERS

Worker = Callable[[Path, int], None]

# What tensorkiln gives its workers: large tensors reuse the heap, and are not mapped afresh in every step.
ALLOCATOR = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4294967296:glibc.malloc.hugetlb=1"


def run(worker: Worker, folder: Path, *, tuned: bool) -> None:
    """Calls `worker(folder, rank)` in fresh processes; `tuned` gives them our workers' settings."""
    if tuned:
        os.environ.setdefault("GLIBC_TUNABLES", ALLOCATOR)
    context = multiprocessing.get_context("spawn")
    processes = [
        context.Process(target=_enter, args=(worker, folder, rank, tuned), daemon=True)
        for rank in range(WORKERS)
    ]
    for process in processes:
        process.start()
    running = {process.sentinel: process for process in processes}
    while running:  # the launcher holds the deadline
        for sentinel in wait(list(running)):
            process = running.pop(sentinel)
            process.join()
            if process.exitcode:
                raise RuntimeError(f"A worker ended with status {process.exitcode}.")


def run_mirrored(worker: Worker, folder: Path, *, tuned: bool) -> None:
    """The same, with the `TF_CONFIG` that `MultiWorkerMirroredStrategy` reads."""
    network.require_loopback_only()
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        addresses = [f"127.0.0.1:{server.getsockname()[1]}" for server in (first, second)]
    os.environ.update(TF_CONFIG=json.dumps({"cluster": {"worker": addresses}}), TF_USE_LEGACY_KERAS="1")
    run(worker, folder, tuned=tuned)


def _enter(worker: Worker, folder: Path, rank: int, tuned: bool) -> None:
    if tuned:
        cores = sorted(os.sched_getaffinity(0))
        share = max(1, len(cores) // WORKERS)
        os.sched_setaffinity(0, cores[rank * share : (rank + 1) * share] or cores)
        for name in ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS"):
            os.environ[name] = str(share)
    if "TF_CONFIG" in os.environ:
        config = json.loads(os.environ["TF_CONFIG"])
        os.environ["TF_CONFIG"] = json.dumps({**config, "task": {"type": "worker", "index": rank}})
    worker(folder, rank)
    os._exit(0)  # TensorFlow's shutdown takes seconds, and is no part of any figure
