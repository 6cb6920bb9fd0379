"""A driver that kills its own workers, or itself: `killed_driver.py MODEL_DIR PLAN`.

The plan is a JSON list of kills. Each is noted in PLAN.done before it strikes, so a new driver goes on with the next.
"""

import json
import os
import signal
import sys
import threading
from pathlib import Path

import keras
import stateful

from tensorkiln.driver.run_writer import RunWriter

EPOCH_ROWS, EPOCHS, CHECKPOINT_STEPS = 1600, 32, 30


class Killer:
    def __init__(self, model_dir, plan):
        self._checkpoints, self._done = model_dir / "checkpoints", plan.with_suffix(".done")
        self._folder = plan.parent
        self._done.touch()
        self._waiting = json.loads(plan.read_text())[len(self._done.read_text().splitlines()) :]
        self._is_ready, self._on_write = True, None

    def install(self):
        def before(owner, name, hook):
            original = getattr(owner, name)
            setattr(owner, name, lambda *arguments: (hook(*arguments), original(*arguments))[1])

        before(RunWriter, "save_checkpoint", lambda writer, checkpoint: self._arm(checkpoint.step))
        before(RunWriter, "restarting", lambda *_: setattr(self, "_is_ready", True))
        before(os, "fsync", lambda descriptor: self._writing())

    def _arm(self, step):
        if not (self._is_ready and self._waiting and step >= self._waiting[0]["step"]):
            return
        self._is_ready, kill = False, self._waiting.pop(0)
        if kill["moment"] == "any":
            threading.Timer(kill["delay"], self._strike, [kill]).start()
        elif kill["moment"] == "handover":
            self._strike(kill)
        else:
            self._on_write = kill

    def _writing(self):
        kill = self._on_write
        if kill and threading.current_thread().name.startswith("tensorkiln-writer") and self._is_saving():
            kill["syncs"] -= 1
            if kill["syncs"] < 0:
                self._on_write = None
                self._strike(kill)

    def _is_saving(self):
        return any(self._checkpoints.glob(".tensorkiln-*"))

    def _strike(self, kill):
        victim = (
            os.getpid() if kill["victim"] == "driver" else int((self._folder / kill["victim"]).read_text())
        )
        with self._done.open("a") as file:
            print(json.dumps(kill | {"saving": kill["moment"] == "handover" or self._is_saving()}), file=file)
        os.kill(victim, signal.SIGKILL)


if __name__ == "__main__":
    model_dir, plan = map(Path, sys.argv[1:])
    Killer(model_dir, plan).install()
    stateful.fit(
        model_dir,
        keras.callbacks.LambdaCallback(
            on_train_begin=lambda logs: (plan.parent / f"worker {stateful.rank()}").write_text(
                str(os.getpid())
            )
        ),
        data=stateful.rows(EPOCH_ROWS),
        epochs=EPOCHS,
        checkpoint_steps=CHECKPOINT_STEPS,
        keep_checkpoints=1,
        max_restarts=20,
        export="best",
        verbose=False,
    )
