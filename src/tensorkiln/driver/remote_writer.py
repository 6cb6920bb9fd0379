"""Stands in for the keeper beside rank 0, when the executors cannot reach a Spark Connect client."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tensorkiln.cluster.job import Service
from tensorkiln.model.snapshot import Snapshot
from tensorkiln.runs import Checkpoint, RunFolder
from tensorkiln.storage import Files
from tensorkiln.train.messages import Start, Status


class RemoteRunWriter(Service):
    """It commits checkpoints to a folder that both sides reach, or else holds the newest for the driver."""

    def __init__(self, start: Start, shared: RunFolder | None, callback_logs: list[bytes | None]) -> None:
        self._shared, self._callback_logs = shared, callback_logs
        # A checkpoint that can be read from here need not travel inside the task.
        self._is_stored = shared is not None and start.checkpoint is not None
        self._start = dataclasses.replace(start, checkpoint=None) if self._is_stored else start
        self._events: list[bytes] = []
        self._requests: list[tuple[Any, ...]] = []

    def on_start(self) -> Start:
        if self._shared and self._is_stored:
            self._start = dataclasses.replace(self._start, checkpoint=self._shared.latest(self._start.run))
            self._is_stored = False
        return self._start

    def on_note(self, text: str) -> None:
        self._requests.append(("note", text))

    def on_status(self, status: Status) -> bool:
        if status.ends_epoch:
            self._requests.append(("status", status))
        return False

    def on_summaries(self, events: bytes) -> None:
        self._events.append(events)

    def on_callback_log(self, number: int) -> bytes | None:
        """Returns the newest content of a CSVLogger's file."""
        sent = [request[3] for request in self._requests if request[:2] == ("callback_file", number)]
        return sent[-1] if sent else self._callback_logs[number]

    def on_callback_file(self, number: int, name: str, content: bytes, appends: bool) -> None:
        file = "callback_file", number, name
        if not appends:
            self._requests = [request for request in self._requests if request[:3] != file]
        self._requests.append((*file, content, appends))

    def on_checkpoint(self, checkpoint: Checkpoint) -> None:
        events, self._events = b"".join(self._events), []
        self._start = dataclasses.replace(
            self._start, checkpoint=checkpoint, is_restart=True, warm_start=None
        )
        if self._shared:
            self._shared.append_summaries(checkpoint.run, events)
            self._shared.save(checkpoint, *self._start.retention)
        else:
            earlier = [request for request in self._requests if request[0] != "checkpoint"]
            self._requests = [*earlier, ("summaries", events), ("checkpoint", checkpoint)]

    def on_trained(self, snapshot: Snapshot, origin: Mapping[str, Any] | None) -> bool:
        self._requests.append(("trained", snapshot, origin))
        return origin is not None

    def on_export(self, files: Files) -> None:
        self._requests.append(("export", files))

    def restarting(self, reason: str) -> None:
        self._events = []
        self._requests.append(("restarting", reason))

    def report(self) -> Any:
        return self._requests
