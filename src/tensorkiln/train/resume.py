"""Decides whether, and from where, a run continues. It touches no model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from tensorkiln.errors import ArgumentError

DATA = "the training data"
VOCABULARIES = "the vocabularies that `build` sets"
FROZEN = "the frozen weights"
OPTIMIZER = "the optimizer"
VALIDATION = "the validation data"
COLUMNS = "`features`, `label`, `weight`, `fill` or `pad`"
CODE = "what the model, its loss, its metrics or `transform` compute"
KERAS_SETTINGS = "Keras's global settings"
IMAGES = "how images are decoded"
_ORDERING = (DATA, "batch_size", "seed", "shuffle")
_SCORING = (KERAS_SETTINGS, VALIDATION, COLUMNS, CODE, "compile's loss", "compile's loss_weights")


@dataclass
class Progress:
    """How far a run has come, and what it has measured. It is JSON."""

    step: int = 0
    epoch: int = 0
    offset: int = 0
    """Steps into the epoch."""
    epochs: list[dict[str, Any]] = field(default_factory=list)
    """The logs of each whole epoch."""
    unfinished: dict[str, Any] | None = None
    """The logs of an epoch that was cut short. They give way to the whole epoch's if the run goes on."""
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    stopped_at: list[float] | None = None
    """The totals under which a callback stopped the run."""
    running: dict[str, Any] = field(default_factory=dict)
    best: dict[str, Any] | None = None

    @property
    def history(self) -> dict[str, list[Any]]:
        rows = [*self.epochs, *([self.unfinished] if self.unfinished else [])]
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: [row.get(name, math.nan) for row in rows] for name in names}

    @property
    def metrics(self) -> dict[str, Any]:
        return dict(self.unfinished or (self.epochs[-1] if self.epochs else {}))

    def is_finished(self, totals: tuple[float, float]) -> bool:
        if self.stopped_at and all(new <= old for new, old in zip(totals, self.stopped_at, strict=True)):
            return True
        # SIGTERM can fall between the last step and its validation, which is then still owed.
        is_measured = not self.offset or self.unfinished is not None
        return self.epoch >= totals[0] or (self.step >= totals[1] and is_measured)

    def to_state(self) -> dict[str, Any]:
        return asdict(self) | {"history": self.history, "metrics": self.metrics}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Progress":
        return cls(**{name: state[name] for name in cls.__dataclass_fields__})


def differences(stored: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """A phrase for each thing in `now` that is not as stored."""
    phrases = {}
    for name, value in now.items():
        before = stored.get(name)
        if before != value and not (name.startswith(OPTIMIZER) and name not in stored):
            is_opaque = any(
                str(each).startswith("digest ") or len(str(each)) > 80 for each in (before, value)
            )
            phrases[name] = name if is_opaque else f"{name} ({before} then, {value} now)"
    return phrases


def require_resumable(changed: Mapping[str, str], resume: bool | str, step: int) -> None:
    if changed and resume == "auto":
        raise ArgumentError(
            f"model_dir holds a run at step {step} that differs from this call in {'; '.join(changed.values())}. "
            "Pass resume=True to continue it with the changes, resume=False to start afresh (its exports are "
            "kept), or use another model_dir."
        )
    if VOCABULARIES in changed:
        raise ArgumentError(
            "`build` sets other vocabularies than those of the run in model_dir, so the embeddings would no "
            "longer match their tokens. Train in another model_dir, with warm_start= this one."
        )


def keeps_rates(changed: Mapping[str, str]) -> bool:
    """Whether the stored learning rates, which callbacks may have moved, go before those that `build` sets."""
    settings = ("'s learning_rate", "'s inner_optimizer")  # a LossScaleOptimizer's rate is its inner one's
    return not any(name == OPTIMIZER or name.endswith(settings) for name in changed)


def scores_compare(changed: Mapping[str, str], validates: bool) -> bool:
    """Whether the best score so far says anything about the scores to come."""
    return not any(name in changed for name in (*_SCORING, *(() if validates else (DATA,))))


def reason_to_repeat(changed: Mapping[str, str], before: Sequence[int], now: Sequence[int]) -> str | None:
    """Why a position within an epoch means nothing any more, if it does not. The lists are the shards' digests."""
    if len(before) != len(now):
        return f"the number of workers changed from {len(before)} to {len(now)}"
    for name in _ORDERING:
        if name in changed:
            return f"{name} changed"
    return None if list(before) == list(now) else "the rows are dealt to the workers in another order"
