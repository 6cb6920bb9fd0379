"""`RunConfig`: how often to save, and this node's place in the cluster."""

import dataclasses
import os
from typing import Any

import tensorflow.compat.v1 as tf

from tensorkiln.cluster.platforms import detect
from tensorkiln.compat._graph.duties import ChiefSchedule
from tensorkiln.compat._graph.mirror import text_of
from tensorkiln.compat._graph.team import is_chief
from tensorkiln.compat._reprs import safe_repr
from tensorkiln.errors import ArgumentError

_UNSET: Any = object()
_DEFAULT_CHECKPOINT_SECONDS = 600
_NUMBERS = (
    *("save_summary_steps", "save_checkpoints_steps", "save_checkpoints_secs", "keep_checkpoint_max"),
    *("keep_checkpoint_every_n_hours", "log_step_count_steps"),
)
_REFUSED = {
    "eval_distribute": "Evaluation runs on one device, with the same results",
    "experimental_distribute": "Start the nodes with `tensorkiln run`",
    "experimental_max_worker_delay_secs": "Workers start as soon as the variables are ready",
    "session_creation_timeout_secs": "Set TENSORKILN_START_TIMEOUT",
}


class TaskType:
    MASTER = "master"
    PS = "ps"
    WORKER = "worker"
    CHIEF = "chief"
    EVALUATOR = "evaluator"


@safe_repr
@dataclasses.dataclass
class RunConfig:
    model_dir: Any = None
    tf_random_seed: int | None = None
    save_summary_steps: int | None = 100
    save_checkpoints_steps: int | None = _UNSET
    save_checkpoints_secs: float | None = _UNSET
    session_config: Any = None
    keep_checkpoint_max: int | None = 5
    keep_checkpoint_every_n_hours: float = 10_000
    log_step_count_steps: int | None = 100
    train_distribute: Any = None
    device_fn: Any = None
    protocol: str | None = None
    eval_distribute: None = None
    experimental_distribute: None = None
    experimental_max_worker_delay_secs: None = None
    session_creation_timeout_secs: None = None
    checkpoint_save_graph_def: bool = True

    def __post_init__(self) -> None:
        steps, seconds = self.save_checkpoints_steps, self.save_checkpoints_secs
        self.save_checkpoints_steps = None if steps is _UNSET else steps
        if seconds is _UNSET:
            self.save_checkpoints_secs = _DEFAULT_CHECKPOINT_SECONDS if steps is _UNSET else None
        if self.save_checkpoints_steps is not None and self.save_checkpoints_secs is not None:
            raise ArgumentError("Pass `save_checkpoints_steps` or `save_checkpoints_secs`, not both.")
        for name in _NUMBERS:
            value = getattr(self, name)
            if value is not None and (isinstance(value, str) or not value >= 0):
                raise ArgumentError(f"`{name}` must be a number of at least 0, but it is {value!r}.")
        for name, remedy in _REFUSED.items():
            if getattr(self, name) is not None:
                raise ArgumentError(f"RunConfig's `{name}` is not offered. {remedy}.")
        if self.protocol not in (None, "grpc"):
            raise ArgumentError(f"TensorFlow no longer has the protocol {self.protocol!r}. Leave it out.")
        if not isinstance(self.session_config, tf.ConfigProto | None):
            raise ArgumentError(
                f"`session_config` must be a tf.ConfigProto, but it is {self.session_config!r}."
            )
        if (
            self.train_distribute is not None
            and type(self.train_distribute).__name__.removesuffix("V1") != "MirroredStrategy"
        ):
            raise ArgumentError(
                f"train_distribute={type(self.train_distribute).__name__} is not offered, only MirroredStrategy. "
                "For several machines, leave it out and use `tensorkiln run --ps`."
            )
        self.model_dir = None if self.model_dir is None else text_of(self.model_dir)

    def replace(self, **changes: Any) -> "RunConfig":
        if unknown := changes.keys() - {field.name for field in dataclasses.fields(self)}:
            raise ArgumentError(f"RunConfig has no setting {min(unknown)!r} to replace.")
        for given, other in (("steps", "secs"), ("secs", "steps")):
            if changes.get(f"save_checkpoints_{given}") is not None:
                changes.setdefault(f"save_checkpoints_{other}", None)
        return dataclasses.replace(self, **changes)

    @property
    def is_chief(self) -> bool:
        return is_chief()

    @property
    def cluster_spec(self) -> Any:
        platform = detect(os.environ)
        return tf.train.ClusterSpec(platform.cluster_spec if platform else {})

    @property
    def task_type(self) -> str:
        return platform.own.role if (platform := detect(os.environ)) else TaskType.WORKER

    @property
    def task_id(self) -> int:
        return platform.own.index if (platform := detect(os.environ)) else 0

    @property
    def global_id_in_cluster(self) -> int | None:
        platform = detect(os.environ)
        return None if self.task_type == TaskType.EVALUATOR else platform.position if platform else 0

    @property
    def num_worker_replicas(self) -> int:
        return platform.workers if (platform := detect(os.environ)) else 1

    @property
    def num_ps_replicas(self) -> int:
        return platform.servers if (platform := detect(os.environ)) else 0

    @property
    def master(self) -> str:
        platform = detect(os.environ)
        return f"grpc://{platform.own.endpoint}" if platform and platform.own.address else ""

    @property
    def evaluation_master(self) -> str:
        return ""


def schedule_of(config: RunConfig) -> ChiefSchedule:
    return ChiefSchedule(
        config.save_checkpoints_steps,
        config.save_checkpoints_secs,
        config.save_summary_steps,
        config.log_step_count_steps,
        config.keep_checkpoint_max,
        config.keep_checkpoint_every_n_hours,
        config.checkpoint_save_graph_def,
    )
