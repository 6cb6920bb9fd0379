"""Assembles the parts of `tf.contrib` that are offered."""

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import tensorflow.compat.v1 as tf

from tensorkiln.compat import estimator
from tensorkiln.compat._graph.mirror import local_checkpoint
from tensorkiln.compat.tf1 import contrib_learn
from tensorkiln.compat.tf1.contrib_layers import optimize_loss, real_valued_column, regression_head
from tensorkiln.compat.tf1.overlay import overlay
from tensorkiln.errors import ArgumentError


class MirroredStrategy(tf.distribute.MirroredStrategy):
    def __init__(
        self, devices: Sequence[str] | None = None, num_gpus: int | None = None, cross_device_ops: Any = None
    ) -> None:
        if devices is not None and num_gpus is not None:
            raise ArgumentError("Pass `devices` or `num_gpus`, not both.")
        if num_gpus is not None:
            devices = [f"/device:GPU:{number}" for number in range(num_gpus)] or ["/device:CPU:0"]
        super().__init__(devices and list(devices), cross_device_ops)
        self._devices = list(self.extended.worker_devices)  # Old programs read it.


def assign_from_checkpoint_fn(
    model_path: Any, var_list: Any, ignore_missing_vars: bool = False, reshape_variables: bool = False
) -> Callable[[Any], None] | None:
    if not var_list:
        raise ArgumentError("`var_list` is empty, so there is nothing to assign.")
    prefix = local_checkpoint(model_path)
    if ignore_missing_vars:
        stored = dict(tf.train.list_variables(prefix))
        named = var_list if isinstance(var_list, Mapping) else {each.op.name: each for each in var_list}
        for name in named.keys() - stored.keys():
            tf.logging.warning("The variable %s is not in the checkpoint.", name)
        var_list = {name: each for name, each in named.items() if name in stored}
    if not var_list:
        return None
    saver = tf.train.Saver(var_list, reshape=reshape_variables)
    return lambda session: saver.restore(session, prefix)


def get_variables_to_restore(
    include: Sequence[str] | None = None, exclude: Sequence[str] | None = None
) -> list[Any]:
    def within(scopes: Sequence[str | None]) -> dict[str, Any]:
        return {each.name: each for scope in scopes for each in tf.global_variables(scope)}

    left_out = within(exclude or ())
    return [
        each for name, each in within([None] if include is None else include).items() if name not in left_out
    ]


def contrib() -> ModuleType:
    from_train = ("get_or_create_global_step", "get_global_step", "create_global_step")
    framework = {name: getattr(tf.train, name) for name in from_train}
    framework |= {each.__name__: each for each in (assign_from_checkpoint_fn, get_variables_to_restore)}
    learn = {name: getattr(contrib_learn, name) for name in ("DNNRegressor", "ModeKeys", "RunConfig")}
    return overlay(
        "contrib",
        None,
        distribute=overlay("contrib.distribute", None, MirroredStrategy=MirroredStrategy),
        estimator=overlay(
            "contrib.estimator", None, add_metrics=estimator.add_metrics, regression_head=regression_head
        ),
        framework=overlay("contrib.framework", None, **framework),
        layers=overlay(
            "contrib.layers", None, optimize_loss=optimize_loss, real_valued_column=real_valued_column
        ),
        learn=overlay("contrib.learn", None, **learn),
    )
