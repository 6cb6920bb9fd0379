"""`tensorkiln doctor`: tries what a job would need, with a real gang."""

import functools
from collections.abc import Iterator
from typing import Any

from tensorkiln.cluster.job import Job, Service
from tensorkiln.cluster.launchers.stage import require_slots
from tensorkiln.driver.doctor.findings import (
    Finding,
    judge_devices,
    judge_error,
    judge_executors,
    judge_links,
    judge_spark_tools,
    judge_versions,
)
from tensorkiln.driver.doctor.probes import Devices, Installation, Visit, java_version, visit
from tensorkiln.driver.launch import launcher_for
from tensorkiln.errors import TensorkilnError
from tensorkiln.spark.code import PackagedFunction
from tensorkiln.spark.command import command_session, without_options
from tensorkiln.spark.session import is_dynamic, most_slots, slots_now

_MOST_NODES = 16


def examine(master: str | None, nodes: int | None) -> Iterator[Finding]:
    own = Installation.here()
    yield from judge_versions(own)
    yield from judge_devices(Devices.here(), own.host)
    tools = list(judge_spark_tools(own, java_version(), master))
    yield from tools
    if any(finding.level == "problem" for finding in tools):
        return
    topic = "Spark"
    try:
        with command_session(master) as spark:
            topic = "Nodes"
            if spark is None:
                yield judge_links(_visits(own, nodes or 2, None))
            else:
                yield Finding("ok", "Spark", f"{spark.version} at {without_options(master or '')}")
                yield from _examine_executors(own, nodes, spark)
    except TensorkilnError as error:
        yield judge_error(topic, str(error))


def _examine_executors(own: Installation, nodes: int | None, spark: Any) -> Iterator[Finding]:
    if nodes is None:
        _visits(own, 1, spark)  # a new session has no executors yet, and so cannot count its slots
        nodes = min(slots_now(spark) or 2, most_slots(spark) or _MOST_NODES, _MOST_NODES)
    require_slots(spark, nodes)
    visits = _visits(own, nodes, spark)
    slots = slots_now(spark)
    has = "adds executors on demand" if is_dynamic(spark) else f"has {slots or 'an unknown number'}"
    yield Finding("ok", "Slots", f"{nodes} ran at once; Spark {has}")
    yield from judge_executors(own, visits)
    yield judge_links(visits)


def _visits(own: Installation, nodes: int, spark: Any) -> list[Visit]:
    program = PackagedFunction.of(functools.partial(visit, own), {})
    job = Job(program, nodes, environment={"CUDA_VISIBLE_DEVICES": None}, exits_at_once=True)
    return launcher_for(job, [], spark).run(job, Service())
