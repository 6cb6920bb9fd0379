"""Runs the user's Keras callbacks in every worker, so that all workers act alike."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from tensorkiln.collective.ring import Ring
from tensorkiln.errors import ArgumentError
from tensorkiln.model.snapshot import numbered, unnumbered
from tensorkiln.model.weights import read, write
from tensorkiln.train.settings import Monitor
from tensorkiln.train.state import Averages, State

_kinds = keras.callbacks
_CHIEF_ONLY = (
    _kinds.ModelCheckpoint,
    _kinds.CSVLogger,
    _kinds.TensorBoard,
    _kinds.RemoteMonitor,
    _kinds.ProgbarLogger,
)
_JUDGING = (_kinds.EarlyStopping, _kinds.ModelCheckpoint)
_MONITORING = (*_JUDGING, _kinds.ReduceLROnPlateau)
_REMEMBERED = ("best", "best_epoch", "wait", "stopped_epoch", "cooldown_counter")
_BATCH_HOOKS = {
    "train": ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end"),
    "test": ("on_test_batch_begin", "on_test_batch_end"),
}


class Callbacks:
    def __init__(
        self,
        given: Sequence[Any],
        model: Any,
        ring: Ring,
        state: State,
        averages: Averages,
        params: dict[str, Any],
    ) -> None:
        self._given, self._model, self._ring, self._averages = given, model, ring, averages
        self._running = [each for each in given if ring.rank == 0 or not isinstance(each, _CHIEF_ONLY)]
        self._rates = state.learning_rates
        for callback in self._running:
            callback.set_params(params)
            callback.set_model(model)
        model.stop_training = False

    def has_batch_hooks(self, mode: str) -> bool:
        return any(_overrides(callback, hook) for callback in self._given for hook in _BATCH_HOOKS[mode])

    def call(self, hook: str, *arguments: Any) -> None:
        """Afterwards, all workers have the chief's learning rate, and all stop if any wants to."""
        if not self._given:
            return
        for callback in self._running:
            # These keep or save the weights that the metrics were measured with.
            judges = hook == "on_epoch_end" and isinstance(callback, _JUDGING)
            with self._averages.in_use() if judges else contextlib.nullcontext():
                getattr(callback, hook)(*arguments)
        if self._ring.size > 1:
            rates = read(self._rates)
            stops, everyone = zip(*self._ring.gather((self._model.stop_training, rates)), strict=True)
            self._model.stop_training = any(stops)
            if not np.array_equal(rates, everyone[0]):
                write(self._rates, everyone[0])

    def judge_again(self, epoch: int, logs: Mapping[str, Any]) -> None:
        """Shows EarlyStopping a last, partial epoch, which its state in the checkpoint has not seen."""
        for callback in self._running:
            if isinstance(callback, _kinds.EarlyStopping):
                with self._averages.in_use():
                    callback.on_epoch_end(epoch, dict(logs))

    def prepare_to_resume(self) -> None:
        for callback in self._running:
            if isinstance(callback, _kinds.CSVLogger):
                callback.append = True

    def capture(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The counters of Keras's own callbacks, such as the patience that is used up."""
        counters = {}
        arrays: dict[str, np.ndarray] = {}
        for key, callback in self._stateful().items():
            counters[key] = {name: getattr(callback, name) for name in _REMEMBERED if hasattr(callback, name)}
            arrays |= numbered(f"callbacks/{key}", getattr(callback, "best_weights", None) or [])
        return counters, arrays

    def restore(self, counters: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        for key, callback in self._stateful().items():
            for name, value in counters.get(key, {}).items():
                setattr(callback, name, value)
            if best_weights := unnumbered(f"callbacks/{key}", arrays):
                callback.best_weights = best_weights

    def _stateful(self) -> dict[str, Any]:
        """By keys that survive the adding or removing of other callbacks."""
        seen: Counter[str] = Counter()
        found = {}
        for callback in self._given:
            if isinstance(callback, _MONITORING):
                kind = f"{type(callback).__name__}-{callback.monitor}"
                found[f"{seen[kind]}-{kind}"] = callback
                seen[kind] += 1
        return found


def settle_directions(callbacks: Sequence[Any], prefixes: Iterable[str]) -> None:
    """Keras's mode="auto" knows only the prefix val_, and would raise after the first epoch on any other."""
    for prefix in set(prefixes) - {"val_"}:
        for callback in callbacks:
            if (
                isinstance(callback, _MONITORING)
                and callback.mode == "auto"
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


def _overrides(callback: Any, hook: str) -> bool:
    if isinstance(callback, _kinds.ModelCheckpoint) and type(callback).__module__.startswith("keras."):
        return callback.save_freq != "epoch" and hook == "on_train_batch_end"
    if type(callback) is _kinds.TerminateOnNaN:  # training checks that itself, and raises
        return False
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(_kinds.Callback, hook)
