"""`tk.run`: any function, on every node."""

import functools
import json
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from tensorkiln.api.context import Context, joined_ring
from tensorkiln.arguments import require, require_count
from tensorkiln.cluster.job import Job, Service
from tensorkiln.cluster.node import Node
from tensorkiln.cluster.platforms import JOIN
from tensorkiln.data.columns.nesting import listed
from tensorkiln.data.columns.profile import Profile, with_fill_and_pad
from tensorkiln.data.formats.image_files import LABEL
from tensorkiln.data.shards.shard import Shard
from tensorkiln.data.sources.files import FileSource
from tensorkiln.data.sources.reading import Images, Reading, reading_of
from tensorkiln.data.sources.source import FunctionSource, source_of
from tensorkiln.driver.launch import check_gang, check_rows
from tensorkiln.driver.team import team_for
from tensorkiln.errors import ArgumentError, DataError
from tensorkiln.spark.code import PackagedFunction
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
    check_gang(workers, gpus, max_restarts)
    columns = Columns(fill={} if fill is None else fill, pad={} if pad is None else pad)
    source = None if data is None else source_of(data)
    if isinstance(source, FunctionSource):
        raise ArgumentError("`data` for tk.run must hold rows. Call a function of your own from `fn`.")
    if source is None and (fill or pad):
        raise ArgumentError("`fill` and `pad` apply to `data`, which is not given.")
    if isinstance(source, FileSource):
        source.require_unambiguous()
    if source is not None:
        check_rows(
            source, "the data", [*source.columns, *source.unusable, *columns.fill, *columns.pad], columns.fill
        )
    reading, classes = reading_of(data, source), Images(source, Reading()).classes
    if not reading.size and (reading.channels or reading.skips_corrupt):
        raise ArgumentError("tk.run has no model to take the images' shape from. Pass `size` to tk.images.")
    program = PackagedFunction.of(
        functools.partial(_on_node, fn, columns, seed, reading, classes), {"fn": fn}
    )
    sources = [] if source is None else [source]
    team = team_for("run", sources, spark, workers, ps)
    # The TF_CONFIG that `fn` finds is for its own use: a tk.fit within it trains on its own.
    job = Job(program, team.workers, team.servers, gpus, max_restarts, environment={JOIN: "0"})
    arguments = {"fill": columns.fill, "pad": columns.pad, "seed": int(seed), "gpus": gpus}
    with team.assembled(arguments | {"max_restarts": int(max_restarts), "data": "rows" if sources else None}):
        team.agree_on({} if source is None else {"the data": source})
        return team.launch(job, Service(), [(each, seed) for each in sources])


def _on_node(
    fn: Callable[[Context], Any],
    columns: Columns,
    seed: int,
    reading: Reading,
    classes: list[str],
    node: Node,
) -> Any:
    ring, workers = joined_ring(node), node.job.workers
    shards, rows = node.shards(), None
    if shards.descriptors and node.index < workers:
        profile = Profile.total(notes[0][0] for notes in shards.notes)
        shard = Shard(shards.descriptors[0], *shards.notes[node.index][0])
        if reading.image and reading.size:
            from tensorkiln.train.feeds.refining import Refinement, refine

            wanted = Refinement(
                {reading.image: (*reading.size, reading.channels or 3)}, LABEL, tuple(classes)
            )
            shard, skipped = refine(shard, profile, reading, wanted, node.scratch) or (shard, [])
            profile = Profile.total(ring.gather(shard.profile))
            if skipped:
                print(f"Skipped {len(skipped):,} corrupt images: {listed(skipped, 3)}.", file=sys.stderr)
        if not profile.rows:
            raise DataError("The data set is empty: it has no rows.")
        fillers = columns.fill, columns.pad
        specs = {n: with_fill_and_pad(profile.natural_spec(n, *fillers), *fillers) for n in profile.columns}
        for spec in specs.values():
            profile.check(spec)
        rows = shard, specs, seed
    addresses = node.meet_at_free_ports()
    cluster = {"worker": addresses[:workers]} | ({"ps": addresses[workers:]} if node.job.servers else {})
    context = Context(node, ring, cluster, rows)
    os.environ["TF_CONFIG"] = json.dumps(
        {"cluster": cluster, "task": {"type": context.role, "index": context.rank}}
    )
    return fn(context)
