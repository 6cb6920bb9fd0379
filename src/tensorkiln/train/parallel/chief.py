"""Runs a step that cannot be split: the chief runs it on the global batch, and the others copy the result."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tensorkiln.collective.mesh import Mesh
from tensorkiln.model.weights import read
from tensorkiln.train.feeds.feed import StepRows
from tensorkiln.train.parallel.local_batch import places


def gathered(step_rows: StepRows, mesh: Mesh) -> StepRows:
    """Gathers all workers' rows for the same steps, in the order in which one worker would have them."""
    sizes = np.where(step_rows.shares > 0, np.diff(step_rows.bounds), 0)
    is_real = np.repeat(sizes > 0, np.diff(step_rows.bounds))
    own = {}
    for key, values in step_rows.arrays.items():
        widest = step_rows.widths[key].max(axis=0) if key in step_rows.widths else ()
        own[key] = values[: len(is_real)][is_real][:, *map(slice, widest)]
    everyone = mesh.all_gather((sizes, own))
    counts = np.stack([theirs for theirs, _ in everyone], axis=1)
    bounds = np.concatenate([[0], np.cumsum(step_rows.totals)]).astype(np.int32)
    by_step = [
        np.split(first + places(step, int(lead)), np.cumsum(step)[:-1])
        for first, step, lead in zip(bounds[:-1], counts, step_rows.leads, strict=True)
    ]
    order = np.argsort(np.concatenate([step[rank] for rank in range(mesh.size) for step in by_step]))
    arrays = {key: np.concatenate([theirs[key] for _, theirs in everyone])[order] for key in own}
    return StepRows(
        arrays, bounds, np.ones_like(step_rows.shares), step_rows.widths, step_rows.totals, step_rows.leads
    )


@contextlib.contextmanager
def following_the_chief(mesh: Mesh, variables: Callable[[], Sequence[Any]]) -> Iterator[None]:
    """Afterwards every worker has the chief's values of the variables that it has changed or made."""
    before = (
        {}
        if mesh.rank
        else {id(each): value for each, value in zip(variables(), read(variables()), strict=True)}
    )
    yield
    now, changed = variables(), {}
    for number, value in enumerate([] if mesh.rank else read(now)):
        if id(now[number]) not in before or not np.array_equal(value, before[id(now[number])]):
            changed[number] = value
    for number, value in mesh.broadcast(changed).items():
        if mesh.rank:
            now[number].assign(value)
