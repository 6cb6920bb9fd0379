"""Stands in for the `RunWriter` beside rank 0, when the executors cannot reach a Spark Connect client."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from tensorkiln.errors import StorageError
from tensorkiln.messages import Request, message
from tensorkiln.runs import CheckpointCopy, RunFolder
from tensorkiln.runs.commits import Reservation
from tensorkiln.storage import Files, TemporaryFolder, pieces
from tensorkiln.train.file_transfer import (
    FileService,
    ListFiles,
    Offer,
    ReadChunk,
    WriteChunk,
    WritePart,
    chunks_of,
)
from tensorkiln.train.messages import (
    AppendSummaries,
    FinishTraining,
    GetCallbackLog,
    GetStart,
    ReserveParts,
    SaveCheckpoint,
    SaveExport,
    Start,
    Status,
    WriteCallbackFile,
)


@message
class Restarted:
    reason: str


@message
class Stashed:
    """Stands for an upload that waits in the run's folder."""

    name: str


def place_for_workers(reserved: Reservation) -> str | None:
    """Returns where to write parts, unless that would send credentials over the wire."""
    return None if reserved.folder.has_credentials else str(reserved.folder)


def abandon(reserved: Reservation | None) -> None:
    """Removes the parts of a checkpoint that was never completed. What stays goes with the next lease."""
    if reserved:
        with contextlib.suppress(StorageError):
            reserved.folder.delete()


class RemoteRunWriter(FileService):
    """Commits checkpoints to a folder that both sides reach, or else holds the newest for the driver."""

    def __init__(
        self,
        start: Start,
        offers: Mapping[Offer, TemporaryFolder | None],
        shared: RunFolder | None,
        callback_logs: list[bytes | None],
    ) -> None:
        super().__init__()
        self._start = dataclasses.replace(start, takes_parts=shared is not None)
        self._shared, self._callback_logs = shared, callback_logs
        self._reserved: Reservation | None = None
        self.offers = dict(offers)
        # A checkpoint that can be read from here need not travel inside the task.
        self._is_stored = shared is not None and self.offers.pop("checkpoint", None) is not None
        weights = self.offers.pop("weights", None) if shared else None
        self._stashed_weights = shared.stash(weights) if shared and weights else None
        self._events: list[bytes] = []
        self._held: list[tuple[Any, Files]] = []
        """The requests for the driver, each with its upload."""

    def serve(self, request: Request[Any]) -> Any:
        match request:
            case WriteChunk() | WritePart() | ListFiles() | ReadChunk():
                return super().serve(request)
            case GetStart():
                if self._shared and self._is_stored and (found := self._shared.copy_latest(self._start.run)):
                    self.offers["checkpoint"] = found.arrays.files
                if self._shared and self._stashed_weights and not self._start.is_restart:
                    self.offers["weights"] = self._shared.stashed(self._stashed_weights)
                self._is_stored, self._stashed_weights = False, None
                return self._start
            case ReserveParts(step) if self._shared:
                self._reserved = self._shared.reserve(self._start.run, step)
                return place_for_workers(self._reserved)
            case Status():
                self._held += [(request, {})] if request.ends_epoch else []
                return False
            case AppendSummaries(events):
                self._events.append(events)
            case GetCallbackLog(number):
                for sent, files in reversed(self._held):
                    if isinstance(sent, WriteCallbackFile) and sent.number == number:
                        return b"".join(pieces(files[sent.name]))
                return self._callback_logs[number]
            case WriteCallbackFile(number, name, appends):
                if not appends:
                    self._forget(
                        lambda r: isinstance(r, WriteCallbackFile) and (r.number, r.name) == (number, name)
                    )
                self._held.append((request, self.take_upload()))
            case SaveCheckpoint():
                self._save(request, self.take_upload(with_parts=True))
            case FinishTraining(origin):
                self._hold(request, self.take_upload(with_parts=True))
                return origin is not None
            case SaveExport():
                self._hold(request, self.take_upload())
            case _:
                self._held.append((request, {}))

    def restarting(self, reason: str) -> None:
        super().restarting(reason)
        abandon(self._reserved)
        self._events, self._reserved = [], None
        self._held.append((Restarted(reason), {}))

    def report(self) -> Any:
        return [each for request, files in self._held for each in (*chunks_of(files), request)]

    def _hold(self, request: Any, files: TemporaryFolder) -> None:
        self._held += (
            [(Stashed(self._shared.stash(files)), {}), (request, {})] if self._shared else [(request, files)]
        )

    def _save(self, request: SaveCheckpoint, files: TemporaryFolder) -> None:
        events, self._events = b"".join(self._events), []
        self._start, self.offers = dataclasses.replace(self._start, is_restart=True), {"checkpoint": files}
        if self._shared:
            self._shared.append_summaries(self._start.run, events)
            reserved, self._reserved = self._reserved, None
            self._shared.save(CheckpointCopy.open(files), *self._start.retention, reserved)
            self._is_stored = reserved is not None  # the upload lacks the parts that workers wrote
        else:
            self._forget(lambda earlier: isinstance(earlier, SaveCheckpoint))
            self._held += [(AppendSummaries(events), {}), (request, files)]

    def _forget(self, is_outdated: Callable[[Any], bool]) -> None:
        self._held = [(request, files) for request, files in self._held if not is_outdated(request)]
