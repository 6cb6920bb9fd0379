"""Stands in for the `RunWriter` beside rank 0, when the executors cannot reach a Spark Connect client."""

import dataclasses
from collections.abc import Callable
from typing import Any

from tensorkiln.cluster.job import Service
from tensorkiln.messages import Request, message
from tensorkiln.runs import RunFolder
from tensorkiln.train.messages import (
    AppendSummaries,
    FinishTraining,
    GetCallbackLog,
    GetStart,
    SaveCheckpoint,
    Start,
    Status,
    WriteCallbackFile,
)


@message
class Restarted:
    reason: str


class RemoteRunWriter(Service):
    """It commits checkpoints to a folder that both sides reach, or else holds the newest for the driver."""

    def __init__(self, start: Start, shared: RunFolder | None, callback_logs: list[bytes | None]) -> None:
        self._shared, self._callback_logs = shared, callback_logs
        # A checkpoint that can be read from here need not travel inside the task.
        self._is_stored = shared is not None and start.checkpoint is not None
        self._start = dataclasses.replace(start, checkpoint=None) if self._is_stored else start
        self._events: list[bytes] = []
        self._requests: list[Any] = []

    def serve(self, request: Request[Any]) -> Any:
        match request:
            case GetStart():
                if self._shared and self._is_stored:
                    self._start = dataclasses.replace(
                        self._start, checkpoint=self._shared.latest(self._start.run)
                    )
                    self._is_stored = False
                return self._start
            case Status():
                self._requests += [request] if request.ends_epoch else []
                return False
            case AppendSummaries(events):
                self._events.append(events)
            case GetCallbackLog(number):
                sent = [
                    r.content
                    for r in self._requests
                    if isinstance(r, WriteCallbackFile) and r.number == number
                ]
                return sent[-1] if sent else self._callback_logs[number]
            case WriteCallbackFile(number, name, appends=False):
                self._forget(
                    lambda r: isinstance(r, WriteCallbackFile) and (r.number, r.name) == (number, name)
                )
                self._requests.append(request)
            case SaveCheckpoint():
                self._save(request)
            case FinishTraining():
                self._requests.append(request)
                return request.origin is not None
            case _:
                self._requests.append(request)

    def restarting(self, reason: str) -> None:
        self._events = []
        self._requests.append(Restarted(reason))

    def report(self) -> Any:
        return self._requests

    def _save(self, request: SaveCheckpoint) -> None:
        checkpoint, events, self._events = request.checkpoint, b"".join(self._events), []
        self._start = dataclasses.replace(
            self._start, checkpoint=checkpoint, is_restart=True, warm_start=None
        )
        if self._shared:
            self._shared.append_summaries(checkpoint.run, events)
            self._shared.save(checkpoint, *self._start.retention)
        else:
            self._forget(lambda earlier: isinstance(earlier, SaveCheckpoint))
            self._requests += [AppendSummaries(events), request]

    def _forget(self, is_outdated: Callable[[Any], bool]) -> None:
        self._requests = [request for request in self._requests if not is_outdated(request)]
