"""Puts a run's whole state into one checkpoint, and takes it out again."""

import time
from typing import Any

import numpy as np

from tensorkiln.model.snapshot import numbered, unnumbered
from tensorkiln.runs import Checkpoint
from tensorkiln.train import resume
from tensorkiln.train.callbacks import Callbacks
from tensorkiln.train.messages import Start
from tensorkiln.train.preparation import Prepared
from tensorkiln.train.resume import Progress
from tensorkiln.train.settings import Monitor
from tensorkiln.train.worker import Worker


class Checkpoints:
    def __init__(self, worker: Worker, prepared: Prepared, callbacks: Callbacks, start: Start) -> None:
        self._worker, self._prepared, self._callbacks = worker, prepared, callbacks
        self.run, self._stored = start.run, start.checkpoint
        self.progress = Progress.from_state(self._stored.state) if self._stored else Progress()
        self.best_weights: list[np.ndarray] = unnumbered("best", self._stored.arrays) if self._stored else []
        self.saved_at = time.monotonic()
        self._lacks_slots = False
        if self._stored:
            self._announce(self._stored)
            callbacks.prepare_to_resume()

    def restore(self) -> None:
        """Called after the hooks that begin training, and again after those that begin a half-done epoch.

        They have run once already for this state, and running twice may have scaled the learning rate twice.
        """
        if self._stored is None:
            return
        stored, changed = self._stored, self._prepared.changed
        keeps_rates = not {resume.LEARNING_RATE, "the optimizer"} & changed.keys()
        has_slots = self._prepared.state.restore(
            stored.arrays, stored.state["workers"], keeps_rates, keeps_slots="the optimizer" not in changed
        )
        self._callbacks.restore(stored.state["callbacks"], stored.arrays)
        self._lacks_slots = not has_slots

    def forget_stored(self) -> None:
        if self._stored and self._lacks_slots:
            self._worker.say("The optimizer's state does not fit the new settings, so it starts afresh.")
        self._stored = None

    def save(self) -> None:
        """Every worker must call this. The driver commits it while training goes on."""
        prepared, progress = self._prepared, self.progress
        prepared.state.check(progress.step)
        arrays = prepared.state.capture()
        if self._worker.is_chief:
            counters, kept = self._callbacks.capture()
            state = progress.to_state() | {
                "workers": self._worker.ring.size,
                "identity": prepared.identity,
                "arrangement": prepared.arrangement,
                "callbacks": counters,
            }
            prepared.summaries.send()
            arrays |= kept | numbered("best", self.best_weights)
            self._worker.node.ask("checkpoint", Checkpoint(self.run, progress.step, state, arrays))
        self.saved_at = time.monotonic()

    def consider(self, logs: dict[str, Any], monitor: Monitor | None) -> None:
        """Keeps the weights that the logs were measured with, if they are the best so far."""
        if monitor is None or not isinstance(logs.get(monitor.name), float):
            return
        best = self.progress.best
        if monitor.improves(
            logs[monitor.name], best["value"] if best and best["name"] == monitor.name else None
        ):
            self.progress.best = {
                "name": monitor.name,
                "value": logs[monitor.name],
                "step": self.progress.step,
            }
            if self._worker.is_chief:
                with self._prepared.averages.in_use():
                    self.best_weights = list(self._prepared.state.snapshot().weights)

    def _announce(self, stored: Checkpoint) -> None:
        progress, changed = self.progress, self._prepared.changed
        text = f"Resuming from step {progress.step}"
        text += f", with changes in {'; '.join(changed.values())}." if changed else "."
        reason = resume.reason_to_repeat(changed, stored.state["arrangement"], self._prepared.arrangement)
        if reason and progress.offset:
            progress.offset = 0
            text += f" Epoch {progress.epoch + 1} starts again with the weights so far, because {reason}."
        if "the validation data" in changed:
            progress.best = None  # scores on other rows cannot be compared
        self._worker.say(text)
