"""A worker's part of a step's rows, and their places in the global batch."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class BatchShare(NamedTuple):
    """This worker's share of a step's global batch, as scalar tensors."""

    share: Any
    """Of the step's rows. It is 0 in a worker that has only a stand-in."""
    total: Any
    """The rows in all workers."""
    lead: Any
    """As in `StepRows.leads`."""


@dataclass(frozen=True)
class LocalBatch:
    tensors: Any
    prepare: Callable[[Any], Any]
    """Makes Keras's (x, y, weight) of them."""


class Unsplittable(BaseException):
    """Ends the trace of a step that must run whole, with the reason. Keras would rewrap an Exception."""


class NeedsExchange(BaseException):
    """Ends a trace for XLA, which cannot compile an exchange."""


CURRENT_BATCH: ContextVar[Any] = ContextVar("global_batch", default=None)
"""The GlobalBatch of the split step that is being traced. It is kept here, so that `tk.all_gather` loads no Keras."""


def places(counts: Sequence[int], lead: int) -> np.ndarray:
    """Each row's place in the global batch, for the rows of one worker after another."""
    if lead < 0:
        return np.arange(sum(counts))
    workers = len(counts)
    turns = [(rank - lead) % workers + workers * np.arange(count) for rank, count in enumerate(counts)]
    return np.argsort(np.argsort(np.concatenate(turns)))
