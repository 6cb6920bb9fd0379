"""Shows callbacks the model's metrics over all workers' rows, though each worker counts only its own."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorkiln.model.weights import read, write
from tensorkiln.train.callbacks.swaps import are_equal
from tensorkiln.train.replica import Replica

Totals = tuple[list[Any], list[np.ndarray]]
"""The metrics' variables, and their values over all workers."""


def metric_totals(replica: Replica) -> Totals:
    """Returns the metrics' variables and their values over all workers. Every worker must call this."""
    variables, summed = replica.metrics.variables, set(map(id, replica.metrics.summed))
    columns = zip(*replica.mesh.all_gather(read(variables)), strict=True)
    return variables, [
        np.sum(parts, axis=0, dtype=parts[0].dtype) if id(variable) in summed else parts[0]
        for variable, parts in zip(variables, columns, strict=True)
    ]


@contextlib.contextmanager
def showing(totals: Totals) -> Iterator[None]:
    variables, values = totals
    own = read(variables)
    write(variables, values)
    yield
    write(variables, own)


@contextlib.contextmanager
def showing_running_metrics(replica: Replica) -> Iterator[None]:
    """Gives the metrics their totals over all workers for a block. Every worker must call this.

    What a callback does to them meanwhile, such as reset_metrics(), stays.
    """
    if replica.mesh.size == 1:
        yield
        return
    variables, values = metric_totals(replica)
    own = read(variables)
    write(variables, values)
    yield
    if are_equal(read(variables), values):
        write(variables, own)
    elif replica.mesh.rank:  # the chief carries the sums on
        summed = replica.metrics.summed
        write(summed, map(np.zeros_like, read(summed)))
