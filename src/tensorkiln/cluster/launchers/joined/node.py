"""A node of a joined cluster. Its own script is its driver, and knows of no other node."""

import os
from dataclasses import dataclass, field
from typing import Any

from tensorkiln.cluster.job import Job, SpilledShards
from tensorkiln.cluster.node import Node
from tensorkiln.cluster.placement import pin
from tensorkiln.cluster.platforms import Platform
from tensorkiln.messages import Reply, Request, message


@message
class NodeBegan(Request[None]):
    pid: int


@message
class MeetPeers(Request[list[Any]]):
    """Meets the nodes of the other scripts."""

    value: Any


@dataclass(frozen=True)
class Membership:
    """The program of a script's job of one node: it runs that node's part of the whole cluster's job."""

    job: Job
    platform: Platform
    host: str
    secret: bytes = field(repr=False)
    pinned: tuple[int, ...] | None

    def __call__(self, own: Node) -> Any:
        own.ask(NodeBegan(os.getpid()))
        pin(self.pinned)
        return self.job.program.open()(JoinedNode(own, self))


class JoinedNode(Node):
    """What the job's program sees. Only on the chief does `ask` reach the service that keeps the run."""

    def __init__(self, own: Node, membership: Membership) -> None:
        self._own, self.job, self.scratch = own, membership.job, own.scratch
        self.index, self.secret, self.host = membership.platform.position, membership.secret, membership.host
        self._anew = None  # the script has imported the user's code, and so has passed its variables on
        self._tasks = membership.platform.tasks[: self.job.nodes]
        self.addresses = [task.address for task in self._tasks if task.address]

    def ask(self, request: Request[Reply]) -> Reply:
        return self._own.ask(request)

    def meet(self, value: Any) -> list[Any]:
        return self._own.ask(MeetPeers(value))

    def meet_at_free_ports(self) -> list[str]:
        self.meet(None)  # by now every node has stopped listening for the mesh
        return [task.endpoint for task in self._tasks]

    def shards(self) -> SpilledShards:
        own = self._own.shards()
        return SpilledShards(own.descriptors, self.meet(own.notes[0]))
