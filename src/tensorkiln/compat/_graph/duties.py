"""Writes the chief's checkpoints and summaries, and calls the checkpoints' listeners."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow.compat.v1 as tf

from tensorkiln.compat._graph.events import FileWriter, summary_of
from tensorkiln.compat._graph.mirror import Mirror
from tensorkiln.compat._graph.stored_graphs import remove_credentials

_PREFIX = "model.ckpt"


@dataclass(frozen=True)
class ChiefSchedule:
    """Says how often the chief saves, summarises and logs. None switches one off."""

    checkpoint_steps: int | None = None
    checkpoint_seconds: float | None = None
    summary_steps: int | None = None
    log_steps: int | None = None
    keep_checkpoints: int | None = 5
    keep_every_hours: float = 10_000
    saves_graph: bool = True

    @property
    def saves(self) -> bool:
        return bool(self.checkpoint_steps or self.checkpoint_seconds)


class Every:
    """A timer that is due at once, and then after so many steps or seconds."""

    def __init__(self, steps: int | None, seconds: float | None = None) -> None:
        self._steps, self._seconds = steps, seconds
        self.step: int | None = None
        self._time = 0.0

    def is_due(self, step: int) -> bool:
        if self.step is None or step == self.step:
            return self.step is None and bool(self._steps or self._seconds)
        if self._steps:
            return step >= self.step + self._steps
        return bool(self._seconds) and time.monotonic() >= self._time + (self._seconds or 0)

    def done(self, step: int) -> float | None:
        """Restarts the timer, and returns the steps a second since the last time."""
        now = time.monotonic()
        rate = None if self.step is None else (step - self.step) / max(now - self._time, 1e-9)
        self.step, self._time = step, now
        return rate


class Duties:
    def __init__(self, mirror: Mirror, schedule: ChiefSchedule, listeners: Sequence[Any]) -> None:
        self._mirror, self._schedule, self._listeners = mirror, schedule, listeners
        self._checkpoints = Every(schedule.checkpoint_steps, schedule.checkpoint_seconds)
        self._rates = Every(schedule.log_steps)
        self.summaries = Every(schedule.summary_steps)
        self._session: Any = None
        self._saver: Any = None
        self._writer: Any = None
        self._is_saved = False
        for listener in listeners:
            listener.begin()

    def start(self, session: Any, saver: Any, step: int, was_restored: bool) -> None:
        self._session, self._saver, self._is_saved = session, saver, was_restored
        self._writer = FileWriter(self._mirror.folder, session.graph, flush_secs=30)
        # TensorBoard then drops what a killed run wrote beyond this step.
        self._writer.add_session_log(tf.SessionLog(status=tf.SessionLog.START), step + 1)
        if self._schedule.saves:
            if self._schedule.saves_graph:
                graph = remove_credentials(session.graph.as_graph_def(add_shapes=True))
                tf.train.write_graph(graph, str(self._mirror.local), "graph.pbtxt")
            self._save(step)

    def summarise(self, summaries: Sequence[bytes], step: int) -> None:
        self.summaries.done(step)
        for summary in summaries:
            self._writer.add_summary(summary, step)

    def after_step(self, step: int) -> bool:
        """Logs and saves if that is due. Returns whether a listener asks to stop."""
        self._is_saved = False
        if self._rates.is_due(step) and (rate := self._rates.done(step)):
            self._writer.add_summary(summary_of({"global_step/sec": rate}), step)
            tf.logging.info("global_step/sec: %g", rate)
        return self._checkpoints.is_due(step) and self._save(step)

    def finish(self, step: int) -> None:
        if self._schedule.saves and (step != self._checkpoints.step or not self._is_saved):
            self._is_saved = False
            self._save(step)
        for listener in self._listeners:
            listener.end(self._session, step)

    def save_before_stopping(self, step: int) -> None:
        """Saves a checkpoint without what follows one, such as an evaluation: a kill may be near."""
        self._is_saved = self._is_saved and step == self._checkpoints.step
        self._write(step)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _save(self, step: int) -> bool:
        self._write(step)
        return any([listener.after_save(self._session, step) for listener in self._listeners])  # noqa: C419

    def _write(self, step: int) -> None:
        self._checkpoints.done(step)
        for listener in self._listeners:
            listener.before_save(self._session, step)
        # What was just restored is not written over itself: a kill then would leave no good checkpoint.
        if not self._is_saved:
            tf.logging.info("Saving checkpoints for %d into %s.", step, self._mirror.folder.shown)
            self._saver.save(self._session, str(self._mirror.local / _PREFIX), step)
            self._writer.flush()
            self._mirror.push()
            self._is_saved = True
