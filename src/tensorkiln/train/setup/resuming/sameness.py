"""Gathers the evidence that a call continues the run in its folder, and holds it against the run's own."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from tensorkiln.layers.sharding import HOLLOW, SHARDING, using
from tensorkiln.model.layers import all_layers, optimizers_of, sharded_layers
from tensorkiln.model.local_rows import LocalRows
from tensorkiln.model.snapshot import stored_tables
from tensorkiln.model.weights import read, replicated
from tensorkiln.train.callbacks import builtin
from tensorkiln.train.callbacks.python_code import Description
from tensorkiln.train.callbacks.user_state import has_users_code, named
from tensorkiln.train.feeds.dataset_feed import DatasetFeed
from tensorkiln.train.feeds.feed import Feed
from tensorkiln.train.messages import Start, Training
from tensorkiln.train.replica import Replica, built_by
from tensorkiln.train.setup.initialise import snapshot_in
from tensorkiln.train.setup.resuming import resume
from tensorkiln.train.setup.resuming.identity import computation_digest, digest, inputs_digest, traced_code
from tensorkiln.train.tables.transfer import DealtRows, fingerprint
from tensorkiln.train.worker import Worker

_SAMPLES = 6


class Sameness:
    """Only the chief looks, and only where a later call can find the run."""

    def __init__(self, worker: Worker, training: Training, start: Start, model: Any) -> None:
        """`model` is fresh from `build`."""
        self._worker, self._training, self._model = worker, training, model
        self._checkpoint, self._is_restart = start.checkpoint, start.is_restart
        self._looks = worker.is_chief and training.has_model_dir and not start.is_restart
        self._terms: dict[str, Any] = {}
        self._known = set(map(id, model.weights))
        if self._looks:
            self._terms[resume.FIRST_WEIGHTS], self._outline = _first_weights(model)

    def note_warm_start(self, start: Start) -> Start:
        """Returns `start` with the weights that this has read in place of their files."""
        old = start.warm_start
        if not self._looks:
            return start
        if old is None:
            self._terms[resume.WARM_START] = None if self._training.has_warm_start else "none"
            return start
        old = snapshot_in(old)
        tables, tokens = stored_tables(old.tables)
        self._terms[resume.WARM_START] = digest(
            list(old.names), tables, _of_arrays([*old.weights, *tokens.values()])
        )
        return replace(start, warm_start=old)

    def note_built(self) -> None:
        """Called when the model has made all its weights, and before any is restored or warm-started."""
        if self._training.has_model_dir and not self._is_restart and (layers := sharded_layers(self._model)):
            self._terms[resume.FIRST_ROWS] = digest(
                [fingerprint(LocalRows.of(k), self._worker.mesh) for k in layers]
            )
        if self._looks:
            scales = [
                each for each in all_layers(self._model) if isinstance(each, keras.layers.Normalization)
            ]
            known = self._known | {id(weight) for layer in scales for weight in layer.weights}
            late = [weight for weight in replicated(self._model.weights) if id(weight) not in known]
            self._terms["the first weights of layers that are built late"] = _of_arrays(read(late))

    def settle(
        self, replica: Replica, feeds: Sequence[Feed], arrangement: list[int], own_code: Any
    ) -> tuple[dict[str, Any] | None, dict[str, str]]:
        """Every worker must call this. Returns the evidence to store, and the changes that `resume=True` allows.

        `own_code` is the trace of the user's code, False if it cannot be traced, and None if there is none.
        """
        checkpoint, settings = self._checkpoint, self._training.settings
        stored = checkpoint.state.get("evidence") if checkpoint else None
        if self._is_restart or not self._training.has_model_dir:
            return stored, {}
        own = None
        if self._looks:
            terms = self._terms | self._of_data(feeds, arrangement) | _of_callbacks(self._training.callbacks)
            terms |= _of_best(self._training) | {resume.COMPUTATION: _of_computation(replica, own_code)}
            evidence: dict[str, Any] = {"terms": terms, "outline": self._outline, "totals": settings.totals}
            own = evidence, bool(stored and settings.resume == "auto" and self._is_by_chance(stored))
        evidence, is_by_chance = self._worker.mesh.broadcast(own)  # type: ignore[misc]
        if checkpoint is None:
            return evidence, {}
        now = evidence["terms"] | dict.fromkeys(
            evidence["terms"].keys() & {resume.FIRST_WEIGHTS, resume.FIRST_ROWS} if is_by_chance else ()
        )
        changed = resume.decisive_differences(stored["terms"], now) if stored else {}
        resume.require_resumable(changed, settings.resume, checkpoint.step)
        if settings.resume == "auto":
            # Weights that scored best on other rows could be returned after any amount of training.
            keeps_weights = any(name.startswith("callbacks/") for name in checkpoint.arrays)
            has_best = keeps_weights or bool(settings.monitor and checkpoint.state["best"])
            resume.require_shown(checkpoint.state, now, settings.totals, has_best)
        if stored and evidence["terms"][resume.WARM_START] is None:  # its files are gone
            evidence["terms"][resume.WARM_START] = stored["terms"][resume.WARM_START]
        return evidence, changed

    def _is_by_chance(self, stored: dict[str, Any]) -> bool:
        """Whether the first weights differ by another processor's rounding, or by a draw that no seed reaches."""
        first = self._terms[resume.FIRST_WEIGHTS]
        if first == stored["terms"][resume.FIRST_WEIGHTS]:
            return False
        (rules, sample), (old_rules, old_sample) = self._outline, stored["outline"]
        if (rules, len(sample)) == (old_rules, len(old_sample)) and np.allclose(
            sample, old_sample, rtol=1e-4, atol=1e-6, equal_nan=True
        ):
            return True
        with using(SHARDING, HOLLOW):
            return _first_weights(built_by(self._training.build, self._training.settings.seed))[0] != first

    def _of_data(self, feeds: Sequence[Feed], arrangement: list[int]) -> dict[str, Any]:
        terms: dict[str, Any] = {}
        gang = f" with workers={self._worker.mesh.size}"
        for feed in feeds:
            if isinstance(feed, DatasetFeed):
                terms[f"{resume.ROWS} of {feed.name}, which a function makes"] = None
                terms[f"the length or the first batch of {feed.name}{gang}"] = feed.glimpse()
            elif feed is feeds[0] and not self._training.settings.shuffle:
                terms[f"the order of {feed.name}{gang}"] = arrangement
        return terms


def _first_weights(model: Any) -> tuple[str, tuple[str, list[float]]]:
    """Returns their digest, and an outline that rounding hardly changes: the initializers still due, and a sample."""
    slots = [v for each in optimizers_of(model).values() for v in each.variables if v.name != "learning_rate"]
    values = read(replicated(model.trainable_weights)) + [array for array in read(slots) if array.any()]
    waiting = [value for layer in all_layers(model) if not layer.built for value in vars(layer).values()]
    rules = Description([each for each in waiting if isinstance(each, keras.Initializer)]).digest
    sample = [
        float(number)
        for array in values
        if array.size
        for number in (
            *array.flat[:: -(-array.size // _SAMPLES)],
            array.sum(dtype=np.float64) / math.sqrt(array.size),
        )
    ]
    return digest(_of_arrays(values), rules), (rules, sample)


def _of_arrays(arrays: Sequence[Any]) -> str:
    hashed = hashlib.sha256()
    for array in arrays:
        if isinstance(array, DealtRows):
            hashed.update(repr([stripe.crc32 for stripe in array.stored.stripes]).encode())
            continue
        is_text = array.dtype == object
        hashed.update(repr(array.tolist() if is_text else array.shape).encode())
        hashed.update(b"" if is_text else np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest(hashed.digest())


def _of_callbacks(callbacks: Sequence[Any]) -> dict[str, Any]:
    acting = {
        name: (each, Description(each))
        for name, each in named(callbacks).items()
        if type(each) in builtin.STEERING or has_users_code(each)
    }
    steering = [described.digest for each, described in acting.values() if type(each) in builtin.STEERING]
    return {resume.STEERING: digest(steering)} | {
        f"the callback {name}": described.digest if described.is_whole else None
        for name, (_, described) in acting.items()
    }


def _of_best(training: Training) -> dict[str, Any]:
    settings, monitor = training.settings, training.settings.monitor
    if monitor is None:
        return {resume.MONITOR: "none", resume.CANDIDATES: "none"}
    spacing = (
        [settings.checkpoint_steps, settings.checkpoint_seconds] if settings.evaluate_checkpoints else []
    )
    return {
        resume.MONITOR: f"{'highest' if monitor.higher_is_better else 'lowest'} {monitor.name}",
        resume.CANDIDATES: digest(spacing),
    }


def _of_computation(replica: Replica, own_code: Any) -> str | None:
    if own_code is False:
        return None
    if own_code is None:  # Keras's configs leave some things out, such as the weights that do not decay
        is_eager = replica.model.run_eagerly
        return "eager" if is_eager else computation_digest(traced_code(replica, replica.batch_size))
    return inputs_digest(own_code, replica.model)
