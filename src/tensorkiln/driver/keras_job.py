"""The job that runs one of the Keras programs."""

import functools
from collections.abc import Mapping
from typing import Any

from tensorkiln.api.context import Context, joined_ring
from tensorkiln.cluster.job import Job
from tensorkiln.cluster.node import Node
from tensorkiln.cluster.platforms import JOIN
from tensorkiln.driver.custom_objects import CustomObjects
from tensorkiln.spark.code import PackagedFunction
from tensorkiln.train.messages import Evaluation, Training

_KERAS_3 = {"KERAS_BACKEND": "tensorflow", "TF_USE_LEGACY_KERAS": None, "TF_CONFIG": None, JOIN: "0"}
_KERAS_3["TENSORKILN_KERAS_3"] = "1"  # for compat.tf1, should the user's module import it


def keras_job(
    task: Training | Evaluation, parts: Mapping[str, Any], workers: int, gpus: bool, restarts: int
) -> Job:
    program = PackagedFunction.of(
        functools.partial(_on_node, PackagedFunction.of(task, parts), CustomObjects.of_this_process()), {}
    )
    return Job(program, workers, gpus=gpus, max_restarts=restarts, environment=_KERAS_3, exits_at_once=True)


def _on_node(packaged: PackagedFunction, custom_objects: CustomObjects, node: Node) -> Any:
    custom_objects.install()  # first, because the task may hold a model that names them
    task = packaged.open()
    from tensorkiln.train import programs
    from tensorkiln.train.worker import Worker

    ring = joined_ring(node)
    worker = Worker(node, ring, Context(node, ring, {}))
    if isinstance(task, Training):
        return programs.train(worker, task, custom_objects.registered)
    return programs.evaluate(worker, task)
