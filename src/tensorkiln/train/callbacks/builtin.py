"""Runs Keras's built-in callbacks on several workers, and saves and restores their state."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tensorkiln.errors import ArgumentError
from tensorkiln.layers.sharded_embedding import layer_of
from tensorkiln.model.keras_hooks import CHECKPOINT_COUNTERS, TENSORBOARD_COUNTERS, is_from_keras
from tensorkiln.model.local_rows import LocalRows
from tensorkiln.model.snapshot import numbered, unnumbered
from tensorkiln.train.settings import Monitor
from tensorkiln.train.setup.resuming.resume import Progress

_kinds = keras.callbacks
CHIEF_ONLY = (
    _kinds.ModelCheckpoint,
    _kinds.CSVLogger,
    _kinds.TensorBoard,
    _kinds.RemoteMonitor,
    _kinds.ProgbarLogger,
)
STEERING = (
    _kinds.LearningRateScheduler,
    _kinds.ReduceLROnPlateau,
    _kinds.EarlyStopping,
    _kinds.SwapEMAWeights,
)
"""Keras's callbacks that change what a run learns."""
JUDGING = (_kinds.EarlyStopping, _kinds.ModelCheckpoint)
"""These keep or save the weights that the metrics were measured with."""
_MONITORING = (*JUDGING, _kinds.ReduceLROnPlateau)
_SCORES = ("best", "best_epoch", "wait", "stopped_epoch", "cooldown_counter")


def needs_hook(callback: Any, hook: str) -> bool:
    """Whether a callback does anything in a batch hook."""
    if isinstance(callback, _kinds.ModelCheckpoint) and is_from_keras(callback):
        return callback.save_freq != "epoch" and hook == "on_train_batch_end"
    if type(callback) is _kinds.TerminateOnNaN:  # training checks that itself, and raises
        return False
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(_kinds.Callback, hook)


def capture(callbacks: Sequence[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the callbacks' counters, such as the patience that is used up, and the weights that they keep."""
    counters = {}
    arrays: dict[str, Any] = {}
    for key, callback in _stateful(callbacks).items():
        names = (*_SCORES, *CHECKPOINT_COUNTERS, *TENSORBOARD_COUNTERS)
        counters[key] = {name: getattr(callback, name) for name in names if hasattr(callback, name)}
        if best := getattr(callback, "best_weights", None):
            pairs = _with_layers(best, callback)
            arrays |= numbered(f"callbacks/{key}", [LocalRows.of(k, own) if k else own for own, k in pairs])
    return counters, arrays


def restore(
    callbacks: Sequence[Any],
    counters: Mapping[str, Any],
    arrays: Mapping[str, np.ndarray],
    keeps_scores: bool,
) -> None:
    for key, callback in _stateful(callbacks).items():
        for name, value in counters.get(key, {}).items():
            if keeps_scores or name not in _SCORES:
                setattr(callback, name, value)
        if keeps_scores and (best_weights := unnumbered(f"callbacks/{key}", arrays)):
            pairs = _with_layers(best_weights, callback)
            callback.best_weights = [LocalRows.of(k).in_memory(v) if k else np.asarray(v) for v, k in pairs]


def prepare_to_resume(callbacks: Sequence[Any], progress: Progress, is_finished: bool) -> None:
    """Keeps the callbacks from emptying the logs of earlier epochs. Call it before on_train_begin."""
    for callback in callbacks:
        if isinstance(callback, _kinds.CSVLogger) and not callback.append:
            callback.append = True
            if not is_finished:
                _drop_rows_from(progress.epoch, callback.filename, callback.sep)
        if isinstance(callback, _kinds.ModelCheckpoint) and callback.save_freq != "epoch" and progress.epoch:
            # This saves nothing. It is where Keras settles whether a higher score is better.
            _kinds.ModelCheckpoint.on_epoch_end(callback, progress.epoch - 1, {})


def replay_history(callbacks: Sequence[Any], epochs: Sequence[Mapping[str, Any]]) -> None:
    for callback in callbacks:
        if isinstance(callback, _kinds.History):
            for epoch, logs in enumerate(epochs):
                _kinds.History.on_epoch_end(callback, epoch, dict(logs))


def settle_directions(callbacks: Sequence[Any], prefixes: Iterable[str]) -> None:
    """Resolves mode="auto" for validation sets with a prefix other than val_, on which Keras would raise."""
    for prefix in set(prefixes) - {"val_"}:
        for callback in callbacks:
            if (
                isinstance(callback, _MONITORING)
                and getattr(callback, "mode", None)
                == "auto"  # the ModelCheckpoint of Keras 3.10 has chosen by now
                and callback.monitor.startswith(prefix)
            ):
                try:
                    is_higher = Monitor.of(callback.monitor.removeprefix(prefix)).higher_is_better
                except ArgumentError:
                    raise ArgumentError(
                        f"The name does not tell whether a higher {callback.monitor!r} is better. "
                        f'Give {type(callback).__name__} mode="max" or mode="min".'
                    ) from None
                callback.mode = "max" if is_higher else "min"


def _with_layers(values: Sequence[Any], callback: Any) -> list[tuple[Any, Any]]:
    """Pairs the weights that a callback keeps with the sharded layers that they are of, or with None."""
    layers = list(map(layer_of, callback.model.weights))
    if any(layers) and len(values) != len(layers):
        raise ArgumentError(
            f"The best_weights of {type(callback).__name__} are not the model's, so a ShardedEmbedding's rows cannot "
            "be told among them. Keep them under another name."
        )
    return list(zip(values, layers if any(layers) else [None] * len(values), strict=True))


def _stateful(callbacks: Sequence[Any]) -> dict[str, Any]:
    """Returns those with counters, by keys that survive the adding or removing of other callbacks."""
    seen: Counter[str] = Counter()
    found = {}
    for callback in callbacks:
        if isinstance(callback, (*_MONITORING, _kinds.TensorBoard)):
            kind = f"{type(callback).__name__}-{getattr(callback, 'monitor', '')}"
            found[f"{seen[kind]}-{kind}"] = callback
            seen[kind] += 1
    return found


def _drop_rows_from(epoch: int, path: str, separator: str) -> None:
    """Removes a CSVLogger's rows for the epochs that are about to be trained again."""
    if not tf.io.gfile.exists(path):
        return
    with tf.io.gfile.GFile(path, "rb") as file:
        rows = list(csv.reader(io.StringIO(file.read().decode(), newline=""), delimiter=separator))
    wanted = [row for row in rows if not (row and row[0].isdigit() and int(row[0]) >= epoch)]
    if len(wanted) < len(rows):
        text = io.StringIO(newline="")
        csv.writer(text, delimiter=separator).writerows(wanted)
        with tf.io.gfile.GFile(f"{path}.tmp", "wb") as file:
            file.write(text.getvalue().encode())
        tf.io.gfile.rename(f"{path}.tmp", path, overwrite=True)
