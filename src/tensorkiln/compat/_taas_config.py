"""`dist_base.cfg`: the platform's settings."""

import functools
import os

import tensorflow.compat.v1 as tf

from tensorkiln.cluster.platforms import detect
from tensorkiln.compat._graph.duties import ChiefSchedule
from tensorkiln.compat._graph.team import is_chief, is_sync
from tensorkiln.errors import ArgumentError
from tensorkiln.storage import scratch_folder


def _count(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip() or str(default)
    if not (text.isascii() and text.isdigit()):
        raise ArgumentError(f"{variable} is {text!r}. Set it to a whole number.")
    return int(text)


class TaasConfig:
    """The settings, read from the environment once. A program may change the last four before it runs."""

    def __init__(self) -> None:
        platform = detect(os.environ)
        self.is_chief, self.sync = is_chief(), is_sync()
        self.num_workers, self.num_ps = (platform.workers, platform.servers) if platform else (1, 0)
        self.task_type, self.task_index = (
            (platform.own.role, platform.own.index) if platform else ("worker", 0)
        )
        self.max_steps = _count("TF_MAX_STEPS", 1)
        self.save_checkpoints_secs = _count("TF_SAVE_CHECKPOINTS_SECS", 600)
        self.save_summaries_steps = _count("TF_SAVE_SUMMARIES_STEPS", 100)

    @functools.cached_property
    def logdir(self) -> str:
        return os.environ.get("TF_LOGDIR") or str(scratch_folder())

    @functools.cached_property
    def use_gpu(self) -> bool:
        return bool(tf.config.list_physical_devices("GPU"))


def schedule_of(config: TaasConfig) -> ChiefSchedule:
    summaries = config.save_summaries_steps
    return ChiefSchedule(
        checkpoint_seconds=config.save_checkpoints_secs, summary_steps=summaries, log_steps=summaries
    )


cfg = TaasConfig()
