"""One start of the gang's nodes: the supervisor's end of their requests."""

import itertools
import pickle
import threading
from collections.abc import Callable
from typing import Any

from tensorkiln.cluster.job import Job, Service
from tensorkiln.cluster.messages import AwaitShards, Meet, NodeFailed, NodeReturned, Response
from tensorkiln.cluster.net.wire import Channel
from tensorkiln.errors import PeerLostError, TensorkilnError
from tensorkiln.messages import Request


class Attempt:
    def __init__(
        self, number: int, job: Job, service: Service, notes: dict[int, Any], changed: threading.Condition
    ) -> None:
        """`notes` fills as the agents load; `changed` guards it and is notified when it does."""
        self.number = number
        self.greeted: set[int] = set()
        self._job, self._service, self._notes, self._changed = job, service, notes, changed
        self._meetings: dict[int, dict[int, Any]] = {}
        self._channels: list[Channel] = []
        self._serving = threading.Lock()
        self._is_over = False

    def serve(self, index: int, channel: Channel, post: Callable[[NodeReturned | NodeFailed], None]) -> None:
        """Answers one node until it, or this attempt, ends. `post` tells the supervisor how the node ended."""
        with self._changed:
            self._channels.append(channel)
            self.greeted.add(index)
        channel.send(Response(pickle.dumps(self._job)))
        meetings = itertools.count()
        while not self._is_over:
            match channel.receive():
                case Meet(value):
                    with self._changed:
                        values = self._meetings.setdefault(next(meetings), {})
                        values[index] = value
                        self._changed.notify_all()
                    channel.send(Response(self._when_complete(values)))
                case AwaitShards():
                    channel.send(Response(self._when_complete(self._notes)))
                case NodeReturned() | NodeFailed() as end:
                    post(end)
                    channel.send(Response())
                case request:
                    self._answer(request, channel)

    def end(self) -> None:
        """Cuts the nodes off. Returns once the service is idle, so a stale node can never write again."""
        with self._changed:
            self._is_over = True
            self._changed.notify_all()
            for channel in self._channels:
                channel.close()
        with self._serving:
            pass

    def _answer(self, request: Request[Any], channel: Channel) -> None:
        try:
            with self._serving:
                if self._is_over:
                    raise PeerLostError("the attempt is over")
                value = self._service.serve(request)
            channel.send(Response(value))
        except TensorkilnError as error:
            channel.send(Response(error=error))
        except Exception as error:
            fault = TensorkilnError(f"The driver could not serve {type(request).__name__}: {error!r}")
            channel.send(Response(error=fault))

    def _when_complete(self, values: dict[int, Any]) -> list[Any]:
        with self._changed:
            self._changed.wait_for(lambda: self._is_over or len(values) == self._job.nodes)
            if self._is_over:
                raise PeerLostError("the attempt is over")
            return [values[index] for index in range(self._job.nodes)]
