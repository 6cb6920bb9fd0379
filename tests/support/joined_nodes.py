"""Plays a platform: starts one script as every node of a cluster on loopback, each in a folder of its own."""

import contextlib
import json
import os
import random
import socket
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from paths import SUPPORT

SECONDS = 600
PRELUDE = """
import json, os, signal, sys, time
import numpy as np
import tensorkiln as tk

NODE = int(sys.argv[1])

def tell(name, value):
    print("told", json.dumps([name, value], default=lambda array: array.tolist()), flush=True)

def tell_error(name, call):
    try:
        call()
    except tk.TensorkilnError as error:
        tell(name, f"{type(error).__name__}: {error}")
"""


@dataclass
class Ended:
    code: int
    told: dict
    log: str
    folder: Path


def free_ports(count):
    """Consecutive, and below those that the kernel hands out to the tests that run meanwhile."""
    while True:
        first = random.SystemRandom().randrange(10_000, 20_000)
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            for port in range(first, first + count):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return list(range(first, first + count))


def tf_configs(**counts):
    ports = iter(free_ports(sum(counts.values())))
    cluster = {role: [f"127.0.0.1:{next(ports)}" for _ in range(count)] for role, count in counts.items()}
    tasks = [{"type": role, "index": index} for role, count in counts.items() for index in range(count)]
    return [{"TF_CONFIG": json.dumps({"cluster": cluster, "task": task})} for task in tasks]


def gemini(count):
    shared = {f"GEMINI_IP_taskrole1_{n}": "127.0.0.1" for n in range(count)}
    shared |= {f"GEMINI_taskrole1_{n}_http_PORT": str(port) for n, port in enumerate(free_ports(count))}
    return [shared | {"GEMINI_CURRENT_TASK_ROLE_CURRENT_TASK_INDEX": str(n)} for n in range(count)]


def slurm(hosts):
    shared = {
        "SLURM_STEP_NUM_TASKS": str(hosts),
        "SLURM_STEP_NODELIST": f"127.0.0.[1-{hosts}]",
        "SLURM_STEP_TASKS_PER_NODE": f"1(x{hosts})",
        "TENSORKILN_PORTS": str(free_ports(1)[0]),
    }
    return [shared | {"SLURM_PROCID": str(n)} for n in range(hosts)]


def run_everywhere(root, script, environments, *arguments):
    (root / "script.py").write_text(PRELUDE + textwrap.dedent(script))
    folders = [root / f"node-{number}" for number in range(len(environments))]
    with contextlib.ExitStack() as stack:
        processes = []
        for number, (folder, variables) in enumerate(zip(folders, environments, strict=True)):
            folder.mkdir(exist_ok=True)
            processes.append(
                subprocess.Popen(
                    [sys.executable, root / "script.py", str(number), *map(str, arguments)],
                    cwd=folder,
                    env=os.environ | {"PYTHONPATH": str(SUPPORT)} | variables,
                    stdout=stack.enter_context(folder.with_suffix(".log").open("w")),
                    stderr=subprocess.STDOUT,
                )
            )
            stack.callback(processes[-1].wait)
            stack.callback(processes[-1].kill)
        codes = [process.wait(SECONDS) for process in processes]
    logs = [folder.with_suffix(".log").read_text() for folder in folders]
    told = [
        dict(json.loads(line[5:]) for line in log.splitlines() if line.startswith("told ")) for log in logs
    ]
    return [Ended(*each) for each in zip(codes, told, logs, folders, strict=True)]


def require_success(nodes):
    assert not any(node.code for node in nodes), "\n".join(node.log[-3000:] for node in nodes)
