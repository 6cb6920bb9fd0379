"""Timing of workers on one host, which talk to each other through files in the side's folder."""

import os
import time
from pathlib import Path
from types import ModuleType
from typing import Any

WORKERS = 2
UNTIL_STOPPED = 100_000  # epochs; `epoch_clock` ends the run


def meet(folder: Path, name: str, rank: int) -> None:
    """Returns once every worker has called it with this name."""
    (folder / f"{name}-{rank}").touch()
    deadline = time.monotonic() + 120
    while not all((folder / f"{name}-{other}").exists() for other in range(WORKERS)):
        if time.monotonic() > deadline:
            raise TimeoutError(f"A worker did not reach {name!r}.")
        time.sleep(0.002)


def epoch_clock(keras: ModuleType, folder: Path, seconds: float, rank: int | None = None) -> Any:
    """A callback that logs when rank 0 ends each epoch, and stops about `seconds` after the first.

    It has no batch-level hook, which would slow every side. At least two epochs follow the first.
    """
    log, plan = folder / "epochs", folder / "last-epoch"

    class EpochClock(keras.callbacks.Callback):
        def on_epoch_end(self, epoch: int, logs: object = None) -> None:
            if (int(os.environ["TENSORKILN_RANK"]) if rank is None else rank) == 0:
                with log.open("a") as file:
                    print(time.monotonic(), file=file)
                ends = _read(log)
                # Announced an epoch ahead, so that every worker has seen it in time.
                if epoch and not plan.exists() and 2 * ends[-1] - ends[-2] - ends[0] >= seconds:
                    plan.write_text(str(epoch + 1))
            if plan.exists() and plan.read_text() == str(epoch):
                self.model.stop_training = True

    return EpochClock()


def timed_fit(build: Any, data: Any, batch_size: int, folder: Path, seconds: float) -> None:
    """Runs `tk.fit` under `epoch_clock`, on the column "label"."""
    import keras

    import tensorkiln as tk

    given: dict[str, Any] = {"workers": WORKERS, "epochs": UNTIL_STOPPED, "export": False, "verbose": False}
    timer = epoch_clock(keras, folder, seconds)
    tk.fit(build, data, label="label", batch_size=batch_size, callbacks=[timer], **given)


def seconds_per_epoch(folder: Path) -> float:
    """The mean over the whole span after the first epoch, so that work between epochs counts too."""
    ends = _read(folder / "epochs")
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def _read(log: Path) -> list[float]:
    return [float(line) for line in log.read_text().split()]
