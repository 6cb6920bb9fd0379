"""`tk.run`: any function, on every node."""

from collections.abc import Callable, Mapping
from typing import Any

from tensorkiln.api.context import Context
from tensorkiln.arguments import require, require_count
from tensorkiln.driver.function_job import run_function
from tensorkiln.driver.launch import Compute
from tensorkiln.train.settings import Columns


def run(
    fn: Callable[[Context], Any],
    *,
    workers: int | None = None,
    ps: int = 0,
    data: Any = None,
    fill: Mapping[str, Any] | None = None,
    pad: Mapping[str, Any] | None = None,
    seed: int = 0,
    spark: Any = None,
    gpus: bool = False,
    max_restarts: int = 0,
) -> list[Any]:
    """Runs `fn(ctx)` in a fresh process on every node, and returns the workers' values by rank.

    `data` is mixed and divided among the workers, who read it with `ctx.batches` or `ctx.dataset`.
    The `ps` parameter servers are ended when the workers have returned. A restart calls `fn` from its start.
    In a cluster that a platform started, every node's script makes this call and gets all the values.
    """
    require(callable(fn), "fn", fn, "a function of the context")
    require_count("ps", ps, least=0)
    require_count("seed", seed, least=0)
    compute = Compute(workers, gpus, spark, max_restarts)
    columns = Columns(fill={} if fill is None else fill, pad={} if pad is None else pad)
    return run_function(fn, Context, data, columns, seed, ps, compute)
