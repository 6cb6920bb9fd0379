"""Lists the names of `tf.compat.v1` that are replaced or added."""

import inspect
from typing import Any

import tensorflow.compat.v1 as tf

from tensorkiln.compat import estimator
from tensorkiln.compat._graph.events import FileWriter
from tensorkiln.compat._graph.server import Server
from tensorkiln.compat._graph.steering import SyncReplicasOptimizer, noting_reduction, steered
from tensorkiln.compat._refusals import NotOfferedError
from tensorkiln.compat.estimator import canned
from tensorkiln.compat.tf1 import checkpoints, datasets, files
from tensorkiln.compat.tf1.contrib_names import contrib
from tensorkiln.compat.tf1.overlay import overlay


def namespaces(has_legacy_keras: bool) -> dict[str, Any]:
    optimizers: dict[str, Any] = {
        name: steered(getattr(tf.train, name)) for name in dir(tf.train) if name.endswith("Optimizer")
    }
    losses = {
        name: getattr(tf.losses, name)
        for name in dir(tf.losses)
        if inspect.isfunction(getattr(tf.losses, name))
    }
    losses = {
        name: noting_reduction(loss)
        for name, loss in losses.items()
        if "reduction" in inspect.signature(loss).parameters
    }
    optimizers |= {"SyncReplicasOptimizer": SyncReplicasOptimizer, "Optimizer": tf.train.Optimizer}
    flags = overlay("flags", tf.flags)
    names = {
        "app": overlay("app", tf.app, flags=flags),
        "contrib": contrib(),
        "data": overlay("data", tf.data, **datasets.NAMES),
        "distribute": overlay("distribute", tf.distribute, Server=Server),
        "estimator": overlay("estimator", estimator, **canned.V1),
        "flags": flags,
        "gfile": overlay("gfile", tf.gfile, **files.OLD_NAMES),
        "io": overlay("io", tf.io, gfile=overlay("io.gfile", tf.io.gfile, **files.NEW_NAMES)),
        "losses": overlay("losses", tf.losses, **losses),
        "summary": overlay("summary", tf.summary, FileWriter=FileWriter),
        "train": overlay("train", tf.train, Server=Server, **optimizers, **checkpoints.NAMES),
    }
    if not has_legacy_keras:
        names["layers"] = overlay("layers", None, _needs_legacy_keras)
        names["nn"] = overlay("nn", tf.nn, rnn_cell=overlay("nn.rnn_cell", None, _needs_legacy_keras))
    return names


def _needs_legacy_keras(name: str) -> Exception:
    return NotOfferedError(f"{name} needs tf-keras. Install tensorkiln's extra `legacy`.")
