"""The driver's side of `fit`. Only it writes the run's folder, so workers need no shared disk or credentials."""

import secrets
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tensorkiln.api.result import Location, Result, weights_of
from tensorkiln.cluster.job import Service
from tensorkiln.driver.callback_files import earlier_log, receive
from tensorkiln.driver.display import Display
from tensorkiln.driver.remote_writer import RemoteRunWriter, Restarted
from tensorkiln.errors import StorageError, TensorkilnError
from tensorkiln.messages import Request
from tensorkiln.model.saved_model.manifest import Manifest
from tensorkiln.model.snapshot import Snapshot
from tensorkiln.runs import Checkpoint, RunFolder
from tensorkiln.storage import Folder
from tensorkiln.train.messages import (
    AppendSummaries,
    CallbackPath,
    FinishTraining,
    GetCallbackLog,
    GetStart,
    Outcome,
    SaveCheckpoint,
    SaveExport,
    ShowNote,
    Start,
    Status,
    Stored,
    WriteCallbackFile,
)
from tensorkiln.train.settings import Settings


class RunWriter(Service):
    def __init__(
        self,
        folder: RunFolder,
        settings: Settings,
        display: Display,
        warm_start: Result | Location | None,
        callback_paths: Sequence[CallbackPath],
    ):
        """The caller holds the folder's lease, and calls `close` before releasing it."""
        self._folder, self._settings, self._display = folder, settings, display
        self._callback_paths = callback_paths
        found = None if settings.resume is False else folder.latest()
        self.resumes, self.first_step = found is not None, found.step if found else 0
        self.snapshot: Snapshot | None = None
        self.export_dir: str | None = None
        self.is_training = self.must_stop = False
        self._run = found.run if found else time.strftime("%Y%m%d-%H%M%S-") + secrets.token_hex(3)
        self._first_sequence = found.sequence if found else None
        self._retention = folder.retention(settings.keep_checkpoints, found)
        self._warm_start = None if warm_start is None else self._read(warm_start)
        self._start: Start | None = self._starting_from(found)
        # Training goes on while a checkpoint is committed. One thread keeps the writes in order.
        self._writer = ThreadPoolExecutor(1, "tensorkiln-writer")
        self._writes: list[Future[None]] = []

    def serve(self, request: Request[Any]) -> Any:
        match request:
            case GetStart():
                return self._current_start()
            case ShowNote(text):
                self._display.say(text)
            case Status():
                self.is_training, self._start = True, None
                self._settle(waits=False)
                self._display.show(request)
                return self.must_stop
            case AppendSummaries(events):
                self._writes.append(self._writer.submit(self._folder.append_summaries, self._run, events))
            case GetCallbackLog(number):
                return earlier_log(self._callback_paths[number])
            case WriteCallbackFile(number, name, content, appends):
                receive(self._callback_paths[number], name, content, appends)
            case SaveCheckpoint(checkpoint):
                self.save_checkpoint(checkpoint)
            case FinishTraining(snapshot, origin):
                self._settle()
                self.snapshot, self.export_dir = snapshot, self._export_of(origin) if origin else None
                return origin is not None and self.export_dir is None
            case SaveExport(files):
                self.export_dir = self.export_dir or self._folder.publish_export(files)
            case _:
                return super().serve(request)

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._settle()  # so that at most two are in memory
        self._writes.append(self._writer.submit(self._folder.save, checkpoint, *self._retention))

    def keep_final_weights(self, outcome: Outcome) -> None:
        """Stores the weights that `fit` returns unless an export holds them. A checkpoint has those of training."""
        if self.snapshot is None or self.export_dir or self._export_of(outcome.origin):
            self._folder.drop_final()
            return
        state = {
            "recipe": outcome.recipe.to_json(),
            "batch_size": self._settings.batch_size,
            "origin": outcome.origin,
            "architecture": outcome.architecture,
        }
        self._folder.save_final(
            Checkpoint(self._run, outcome.progress.step, state, self.snapshot.to_arrays())
        )

    def say(self, text: str, stream: str = "stderr") -> None:
        self._display.say(text, stream)

    def restarting(self, reason: str) -> None:
        self._settle()
        self._start, self.is_training = None, False
        self._display.close()
        self._folder.record_restart(self._run, reason)

    def remote(self) -> Service:
        shared = None if self._folder.folder.is_local else self._folder
        return RemoteRunWriter(self._current_start(), shared, list(map(earlier_log, self._callback_paths)))

    def take_report(self, report: Any) -> None:
        for request in report:
            if isinstance(request, Restarted):
                self.restarting(request.reason)
            else:
                self.serve(request)
        self._start = None

    def close(self) -> None:
        """Returns when everything is committed."""
        self._writer.shutdown()
        self._settle()

    def _read(self, warm_start: Result | Location) -> Stored | None:
        """Returns None if the run has begun, and the weights that it began with may be gone."""
        if self.resumes and not isinstance(warm_start, Result) and Folder(warm_start) == self._folder.folder:
            return None
        try:
            return weights_of(warm_start, "warm_start")
        except TensorkilnError:
            if not self.resumes:
                raise
            return None

    def _export_of(self, origin: Mapping[str, Any]) -> str | None:
        """Returns the newest export if it holds these very weights."""
        newest = self._folder.latest_export()
        try:
            manifest = Manifest.of(newest) if newest else None
        except StorageError:  # a damaged export is no reason not to write a whole one
            manifest = None
        return str(newest) if manifest and manifest.origin == origin else None

    def _current_start(self) -> Start:
        if self._start is None:
            self._settle()
            self._start = self._starting_from(self._folder.latest(self._run))
        return self._start

    def _starting_from(self, checkpoint: Checkpoint | None) -> Start:
        self._folder.rewind_summaries(self._run, checkpoint)
        is_restart = checkpoint is not None and checkpoint.sequence != self._first_sequence
        return Start(
            self._run, checkpoint, is_restart, None if is_restart else self._warm_start, self._retention
        )

    def _settle(self, waits: bool = True) -> None:
        """Raises the error of a write that failed."""
        while self._writes and (waits or self._writes[0].done()):
            self._writes.pop(0).result()
