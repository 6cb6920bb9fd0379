"""One start of the gang's nodes: the supervisor's end of their requests."""

import threading
from collections.abc import Callable
from typing import Any

from tensorkiln.cluster.job import Job, Service
from tensorkiln.cluster.net.wire import Channel
from tensorkiln.errors import PeerLostError, TensorkilnError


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

    def serve(self, index: int, channel: Channel, post: Callable[..., None]) -> None:
        """Answers one node until it, or this attempt, ends. `post` tells the supervisor how the node ended."""
        with self._changed:
            self._channels.append(channel)
            self.greeted.add(index)
        channel.send(self._job, None)
        meetings = 0
        while not self._is_over:
            request, *arguments = channel.receive()
            answer = error = None
            if request == "ask":
                answer, error = self._ask(*arguments)
            elif request == "meet":
                meetings += 1
                with self._changed:
                    values = self._meetings.setdefault(meetings, {})
                    values[index] = arguments[0]
                    self._changed.notify_all()
                answer = self._when_complete(values)
            elif request == "shards":
                answer = self._when_complete(self._notes)
            else:
                post(request, self.number, *arguments)
            del arguments  # a checkpoint is not to stay in memory until the next request
            channel.send(answer, error)

    def end(self) -> None:
        """Cuts the nodes off. Returns once the service is idle, so a stale node can never write again."""
        with self._changed:
            self._is_over = True
            self._changed.notify_all()
            for channel in self._channels:
                channel.close()
        with self._serving:
            pass

    def _ask(self, request: str, arguments: tuple[Any, ...]) -> tuple[Any, Exception | None]:
        with self._serving:
            if self._is_over:
                raise PeerLostError("the attempt is over")
            try:
                return self._service.serve(request, *arguments), None
            except TensorkilnError as error:
                return None, error
            except Exception as error:
                return None, TensorkilnError(f"The driver could not serve {request!r}: {error!r}")

    def _when_complete(self, values: dict[int, Any]) -> list[Any]:
        with self._changed:
            self._changed.wait_for(lambda: self._is_over or len(values) == self._job.nodes)
            if self._is_over:
                raise PeerLostError("the attempt is over")
            return [values[index] for index in range(self._job.nodes)]
