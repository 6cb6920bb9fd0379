"""Reads from the environment which cluster a platform started, and which of its nodes this process is."""

import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorkiln.cluster.net.addresses import PORTS, allowed_ports, endpoint
from tensorkiln.cluster.net.wire import Address
from tensorkiln.errors import ClusterError

Environment = Mapping[str, str]
JOIN = "TENSORKILN_JOIN"
"""With "0", a process takes no notice of the cluster around it."""
SECRET = "TENSORKILN_SECRET"
"""Only the nodes that have the same one can join."""
_TRAINERS = ("chief", "master", "worker")
_ROLES = (*_TRAINERS, "ps", "evaluator")
_GEMINI_ADDRESS = re.compile(r"GEMINI_IP_taskrole1_(\d+)|GEMINI_taskrole1_(\d+)_http_PORT")
_GEMINI_COUNT = "GEMINI_TASK_ROLE_TASK_COUNT_taskrole1"
_GEMINI_RANKS = ("TENSORKILN_RANK", "GEMINI_CURRENT_TASK_ROLE_CURRENT_TASK_INDEX", "RANK")
_SLURM_PORTS = range(20_000, 30_000)
"""Below those that the kernel hands out."""
_MOST_NODES = 100_000
_NAME = r"[\w-]{1,63}(?:\.[\w-]{1,63})*\.?"
_IPV6 = r"[0-9a-fA-F]*:[0-9a-fA-F]*:[\w:.%]*"


@dataclass(frozen=True)
class Task:
    """One node, as the platform calls it."""

    role: str
    index: int
    address: Address | None
    """None only for an evaluator that the cluster does not list."""

    def __str__(self) -> str:
        return f"{self.role} {self.index}"

    @property
    def endpoint(self) -> str:
        assert self.address
        return endpoint(*self.address)


@dataclass(frozen=True)
class Platform:
    source: str
    """What describes the cluster, for messages."""
    tasks: tuple[Task, ...]
    """The chief, the other workers, the parameter servers, the evaluators."""
    own: Task

    @property
    def position(self) -> int:
        """This node's place in `tasks`. For a worker, that is its rank."""
        return self.tasks.index(self.own)

    @property
    def workers(self) -> int:
        """With the chief."""
        return sum(task.role in _TRAINERS for task in self.tasks)

    @property
    def servers(self) -> int:
        return sum(task.role == "ps" for task in self.tasks)

    @property
    def cluster_spec(self) -> dict[str, list[str]]:
        """By the platform's own roles."""
        groups = itertools.groupby(self.tasks, lambda task: task.role)
        return {role: [task.endpoint for task in tasks] for role, tasks in groups}

    @property
    def digest(self) -> str:
        """The same on all nodes of one cluster."""
        return hashlib.sha256(json.dumps(self.cluster_spec).encode()).hexdigest()


def tf_config(cluster: Mapping[str, Sequence[str]], role: str, index: int, **more: str) -> str:
    """The value of TF_CONFIG for one node of `cluster`."""
    return json.dumps({"cluster": cluster, "task": {"type": role, "index": index}, **more})


def detect(environment: Environment, even_alone: bool = False) -> Platform | None:
    """None if this process is on its own. The first platform that describes a cluster decides."""
    switch = environment.get(JOIN) or "1"
    if switch not in ("0", "1"):
        raise ClusterError(f"{JOIN} is {switch!r}. Set it to 0, to run apart from the cluster, or to 1.")
    if switch == "0":
        return None
    found = _tf_config(environment) or _gemini(environment) or _slurm(environment)
    if found is None or (found.tasks == (found.own,) and not even_alone):
        return None
    first: dict[Address | None, Task] = {}
    for task in found.tasks:
        if first.setdefault(task.address, task) != task:
            raise ClusterError(
                f"{found.source} gives {first[task.address]} and {task} the same address, {task.endpoint}. "
                "Give each node a port of its own."
            )
    return found


def _tf_config(environment: Environment) -> Platform | None:
    text = environment.get("TF_CONFIG", "").strip() or "{}"
    try:
        config = json.loads(text)
    except ValueError as error:
        raise _bad_config(f"is not JSON ({error}): {text[:200]!r}") from None
    if not isinstance(config, dict) or not isinstance(config.get("cluster") or {}, dict):
        raise _bad_config(f'must be an object whose "cluster" is an object, but it is {text[:200]!r}')
    cluster = {role: nodes for role, nodes in (config.get("cluster") or {}).items() if nodes}
    if not cluster:
        return None
    if unknown := [role for role in cluster if role not in _ROLES]:
        raise _bad_config(f"has the role {unknown[0]!r}, which is none of {', '.join(_ROLES)}")
    tasks = tuple(
        Task(role, index, _address(given, f"{role} {index}"))
        for role in _ROLES
        for index, given in enumerate(_endpoints(role, cluster.get(role, [])))
    )
    if tasks[0].role not in _TRAINERS:
        raise _bad_config("has no chief and no worker")
    if sum(task.role in ("chief", "master") for task in tasks) > 1:
        raise _bad_config("has more than one chief or master")
    return Platform("TF_CONFIG", tasks, _own_task(config.get("task"), tasks))


def _endpoints(role: str, nodes: Any) -> Sequence[Any]:
    if isinstance(nodes, dict) and set(nodes) == set(map(str, range(len(nodes)))):
        return [nodes[str(index)] for index in range(len(nodes))]
    if not isinstance(nodes, list):
        raise _bad_config(f"must list the address of every {role}, but it has {repr(nodes)[:200]}")
    return nodes


def _address(given: Any, name: str) -> Address:
    parts = re.fullmatch(rf"(?:\[({_IPV6})\]|({_NAME})):([0-9]{{1,5}})", str(given))
    if not parts or not 0 < int(parts[3]) < 65536:
        raise _bad_config(f"gives {name} the address {repr(given)[:200]}, which is not host:port")
    return parts[1] or parts[2], int(parts[3])


def _own_task(given: Any, tasks: Sequence[Task]) -> Task:
    if not given and len(tasks) == 1:
        return tasks[0]
    if not isinstance(given, dict) or "type" not in given:
        raise _bad_config('has no "task" with a "type" and an "index", which say which node this is')
    role, index = given["type"], given.get("index")
    alike = [task for task in tasks if task.role == role]
    if role == "evaluator" and not alike:
        return Task(role, 0, None)
    if index is None and len(alike) == 1:
        return alike[0]
    for task in alike:
        if str(task.index) == str(index):
            return task
    raise _bad_config(
        f"has a task of type {role!r} and index {index!r}, but its cluster lists {len(alike)} of that type"
    )


def _bad_config(fault: str) -> ClusterError:
    example = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'
    return ClusterError(f"TF_CONFIG {fault}. Unset it to run alone, or write it like {example}.")


def _gemini(environment: Environment) -> Platform | None:
    numbers = [int(found[1] or found[2]) for found in map(_GEMINI_ADDRESS.fullmatch, environment) if found]
    if environment.get(_GEMINI_COUNT):
        count = _number(environment, _GEMINI_COUNT, 1, _MOST_NODES)
    else:
        count = max(numbers, default=-1) + 1
    if count < 2:
        return None
    tasks = tuple(
        Task(
            "worker",
            index,
            (
                _host(environment, f"GEMINI_IP_taskrole1_{index}"),
                _number(environment, f"GEMINI_taskrole1_{index}_http_PORT", 1, 65535),
            ),
        )
        for index in range(count)
    )
    variable = next((name for name in _GEMINI_RANKS if environment.get(name)), None)
    if variable is None:
        raise ClusterError(
            f"The GEMINI_* variables describe {count} nodes, but none says which of them this is. "
            f"Set one of {', '.join(_GEMINI_RANKS)} to its rank, from 0."
        )
    return Platform("GEMINI_*", tasks, tasks[_number(environment, variable, 0, count - 1)])


def _slurm(environment: Environment) -> Platform | None:
    # A batch script is told the size of the allocation too, but only `srun` starts more than one task.
    is_step = any(environment.get(name) for name in ("SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST"))
    if not is_step and environment.get("SLURM_PROCID", "0") in ("", "0"):
        return None
    count = _number(environment, "SLURM_STEP_NUM_TASKS", 1, _MOST_NODES)
    if count == 1:
        return None
    hosts = expand_hosts(_text(environment, "SLURM_STEP_NODELIST"))
    counts = _tasks_per_host(_text(environment, "SLURM_STEP_TASKS_PER_NODE"))
    if len(counts) != len(hosts) or sum(counts) != count:
        raise ClusterError(
            f"SLURM_STEP_TASKS_PER_NODE puts {sum(counts)} tasks on {len(counts)} hosts, but SLURM_STEP_NUM_TASKS "
            f"is {count} and SLURM_STEP_NODELIST names {len(hosts)}. Leave them as `srun` sets them."
        )
    port = _first_slurm_port(environment, max(counts))
    hosts = ["127.0.0.1"] if len(hosts) == 1 else hosts
    addresses = [(host, port + n) for host, here in zip(hosts, counts, strict=True) for n in range(here)]
    tasks = tuple(Task("worker", index, address) for index, address in enumerate(addresses))
    if not (environment.get("SLURM_NODEID") and environment.get("SLURM_LOCALID")):
        return Platform("Slurm", tasks, tasks[_number(environment, "SLURM_PROCID", 0, count - 1)])
    # Unlike SLURM_PROCID, these say where the task runs however the tasks are distributed.
    host = _number(environment, "SLURM_NODEID", 0, len(hosts) - 1)
    rank = sum(counts[:host]) + _number(environment, "SLURM_LOCALID", 0, counts[host] - 1)
    return Platform("Slurm", tasks, tasks[rank])


def _first_slurm_port(environment: Environment, needed: int) -> int:
    """Slurm grants no port. The job and the step choose, so that those which share a host seldom meet."""
    ports = allowed_ports(environment) or _SLURM_PORTS
    if len(ports) < needed:
        raise ClusterError(
            f"Slurm puts {needed} tasks on one host, but {PORTS} has only {len(ports)}. Widen it."
        )
    job, step = (
        _number(environment, name, 0, 2**64) if environment.get(name) else 0
        for name in ("SLURM_JOB_ID", "SLURM_STEP_ID")
    )
    return ports[(job * 1009 + step * 131) % (len(ports) - needed + 1)]


def expand_hosts(hostlist: str) -> list[str]:
    """Slurm's `a[08-10,12],b` is a08, a09, a10, a12 and b."""
    name = r"(?:[\w.-]|\[[0-9]+(?:-[0-9]+)?(?:,[0-9]+(?:-[0-9]+)?)*\])+"
    fault = ClusterError(
        f"SLURM_STEP_NODELIST is {hostlist[:200]!r}, which is no list like gpu[01-04,07],cpu1."
    )
    if not re.fullmatch(f"{name}(?:,{name})*", hostlist):
        raise fault
    hosts: list[str] = []
    for pattern in re.findall(name, hostlist):
        names = [""]
        for number, part in enumerate(re.split(r"[\[\]]", pattern)):
            endings = [] if number % 2 else [part]
            for span in part.split(",") if number % 2 else ():
                first, _, last = span.partition("-")
                values = range(int(first), int(last or first) + 1)
                if not values or (values.stop - values.start) * len(names) > _MOST_NODES:
                    raise fault
                endings += [str(value).zfill(len(first)) for value in values]
            names = [start + ending for start in names for ending in endings]
        hosts += names
    return hosts


def _tasks_per_host(text: str) -> list[int]:
    groups = [re.fullmatch(r"([0-9]{1,5})(?:\(x([0-9]{1,5})\))?", part) for part in text.split(",")]
    if not all(groups):
        raise ClusterError(f"SLURM_STEP_TASKS_PER_NODE is {text[:200]!r}, which is no list like 2(x3),1.")
    return [int(group[1]) for group in groups if group for _ in range(int(group[2] or 1))]


def _text(environment: Environment, variable: str) -> str:
    if text := environment.get(variable, "").strip():
        return text
    raise ClusterError(
        f"{variable} is not set, though other variables describe a cluster. Set it, or set {JOIN}=0 to run alone."
    )


def _host(environment: Environment, variable: str) -> str:
    text = _text(environment, variable)
    if not re.fullmatch(f"{_NAME}|{_IPV6}", text):
        raise ClusterError(
            f"{variable} is {text[:200]!r}. Set it to an IP address or a host's name, with no port."
        )
    return text


def _number(environment: Environment, variable: str, least: int, most: int) -> int:
    text = _text(environment, variable)
    if not (re.fullmatch(r"[0-9]{1,20}", text) and least <= int(text) <= most):
        raise ClusterError(f"{variable} is {text[:200]!r}. Set it to a whole number from {least} to {most}.")
    return int(text)
