"""Seconds from a worker's SIGKILL to the end of the next training step, against the same run's start-up.

Two local workers train the MLP with a checkpoint every 50 steps. Rank 1 kills itself once, after step 120.
Start-up runs from the call of `tk.fit` to the end of the first step. Recovery includes noticing the death,
starting both workers again, restoring the checkpoint and tracing the step.
"""

import os
import signal
import time
from pathlib import Path

from benchmarks import clock, mlp

FATAL_STEP = 120


def ours(folder: Path) -> dict[str, float]:
    import keras

    import tensorkiln as tk

    started, killed, resumed = folder / "started", folder / "killed", folder / "resumed"

    class KillOnce(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: object = None) -> None:
            if os.environ["TENSORKILN_RANK"] != "1":
                return
            _stamp_once(resumed if killed.exists() else started)
            if batch + 1 >= FATAL_STEP and not killed.exists():
                _stamp_once(killed)
                os.kill(os.getpid(), signal.SIGKILL)

    data = mlp.data()
    called = time.monotonic()
    tk.fit(
        mlp.build,
        data,
        label="label",
        workers=clock.WORKERS,
        batch_size=mlp.BATCH,
        callbacks=[KillOnce()],
        model_dir=str(folder / "run"),
        checkpoint_steps=50,
        export=False,
        verbose=False,
    )
    return {
        "startup_s": float(started.read_text()) - called,
        "recovery_s": float(resumed.read_text()) - float(killed.read_text()),
    }


def _stamp_once(path: Path) -> None:
    if not path.exists():
        path.write_text(str(time.monotonic()))
