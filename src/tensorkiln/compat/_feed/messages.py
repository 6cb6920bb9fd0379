"""What the nodes, the feeding tasks and the driver of a live feed tell each other."""

from collections.abc import Mapping
from typing import Any

from tensorkiln.messages import Request, message

Partition = tuple[int, int]
"""The number of a feeding job, and of one of its partitions."""


# From a node to the driver.


@message
class NodeReady(Request[None]):
    index: int
    info: dict[str, Any]
    feed_port: int | None


@message
class RowsTaken(Request[bool]):
    """The answer is whether the feed is over."""

    index: int
    taken: Mapping[str, int]


@message
class StopFeeding(Request[None]):
    index: int
    on_purpose: bool


@message
class HaveAllReturned(Request[bool]):
    pass


@message
class IsShuttingDown(Request[bool]):
    pass


@message
class IsGraceOver(Request[bool]):
    pass


# From a task to the driver.


@message
class GetChunkSizes:
    source: Partition


@message
class ReserveChunk:
    queue: str
    source: Partition
    number: int
    count: int
    digest: bytes


@message
class GetFailure:
    pass


# From a task to a worker. The rows are the user's objects, and so are pickled.


@message
class PutRows:
    queue: str
    source: Partition
    number: int
    pickled: bytes
    count: int


@message
class GetBatchSize:
    queue: str
    seconds: float


@message
class InferRows:
    queue: str
    pickled: bytes
    count: int
    seconds: float
