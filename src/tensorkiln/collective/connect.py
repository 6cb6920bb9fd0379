"""Connects a job's workers in a ring."""

import os

from tensorkiln.cluster.launchers.joined.node import JoinedNode
from tensorkiln.cluster.net.wire import Address
from tensorkiln.cluster.node import Node
from tensorkiln.collective.ring import Ring


def connect_ring(node: Node) -> Ring:
    """Every node must call this. Parameter servers stay out of the ring."""
    job = node.job
    os.environ["TENSORKILN_RANK"] = str(node.index) if node.index < job.workers else ""
    if node.index >= job.workers:
        node.meet(None)
        return Ring()
    if isinstance(node, JoinedNode):
        return _granted_ring(node)
    ring = Ring(node.index, job.workers)
    ring.connect(node.host, node.secret, job.timeouts.heartbeat, node.meet)
    return ring


def _granted_ring(node: JoinedNode) -> Ring:
    """On the platform's ports, which are free again afterwards."""

    def meet(_: Address) -> list[Address]:
        node.meet(None)
        return node.addresses

    ring = Ring(node.index, node.job.workers)
    ring.connect(node.host, node.secret, node.job.timeouts.heartbeat, meet, node.addresses[node.index][1])
    return ring
