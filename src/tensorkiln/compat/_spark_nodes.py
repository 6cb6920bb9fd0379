"""Checks a Spark session for TensorFlowOnSpark's nodes, and calls a node's function with its arguments."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tensorkiln.compat._reprs import safe_repr
from tensorkiln.compat.TFNode import TFNodeContext
from tensorkiln.errors import ArgumentError, ClusterError
from tensorkiln.spark.session import driver_python, is_connect, most_slots, session_from, session_of, setting


def session_for(sc: Any) -> Any:
    spark = None if isinstance(sc, str) else session_from(sc)
    if spark is None or is_connect(spark):
        raise ArgumentError(
            "`sc` must be a SparkContext. Spark Connect has none: there, use tk.fit or tk.run."
        )
    return spark


def require_executors(spark: Any, count: int) -> None:
    if (slots := most_slots(spark)) is not None and slots < count:
        raise ClusterError(
            f"The cluster needs {count} executors or cores, but Spark ({setting(spark, 'spark.master')}) has "
            f"{slots}. Lower `num_executors`, or give Spark more: local[N] or spark.executor.instances."
        )


def uses_gpus(spark: Any, tf_args: Any) -> bool:
    """Returns whether nodes take a GPU, as `num_gpus` among the arguments says, or else Spark's own setting."""
    wanted = tf_args.get("num_gpus") if isinstance(tf_args, Mapping) else getattr(tf_args, "num_gpus", None)
    if wanted not in (None, 0, 1):
        raise ArgumentError(f"num_gpus is {wanted!r}, but a worker takes one GPU. Start a worker for each.")
    return bool(setting(spark, "spark.task.resource.gpu.amount")) if wanted is None else bool(wanted)


@dataclass(frozen=True)
class NodeFunction:
    function: Callable[[Any, Any], Any]
    arguments: Any
    default_fs: str
    working_dir: str

    @classmethod
    def of(cls, spark: Any, function: Callable[[Any, Any], Any], arguments: Any) -> "NodeFunction":
        # PySpark has no public way to what core-site.xml says.
        default_fs = spark.sparkContext._jsc.hadoopConfiguration().get("fs.defaultFS")
        return cls(function, arguments, re.sub(r"(?<!:/)/$", "", default_fs), os.getcwd())

    def context(self, number: int, role: str = "", rank: int = 0, cluster: Any = None) -> TFNodeContext:
        return TFNodeContext(number, role, rank, cluster or {}, self.default_fs, self.working_dir)

    def __call__(self, ctx: TFNodeContext) -> None:
        if isinstance(self.arguments, list):  # for programs that parse flags in the node
            sys.argv = self.arguments
        self.function(self.arguments, ctx)


def bound(rdd: Any) -> Any:
    """Makes an RDD choose its Python now, by `driver_python`, and not when it is first acted on."""
    with driver_python(session_of(rdd)):
        rdd.id()
    return rdd


@safe_repr
class Namespace:
    """Arguments as attributes, from a dict or an argparse.Namespace; or a list, which is kept as `argv`."""

    argv: list[str] | None = None

    def __init__(self, d: Any) -> None:
        if isinstance(d, list):
            self.argv = d
        elif isinstance(d, Mapping | argparse.Namespace | Namespace):
            vars(self).update(d if isinstance(d, Mapping) else vars(d))
        else:
            raise ArgumentError(
                f"`tf_args` is {d!r}. Pass an argparse.Namespace, a dict or a list of strings."
            )

    def __iter__(self) -> Iterator[str]:
        return iter(self.argv or vars(self))

    def __eq__(self, other: object) -> bool:
        return (
            self.argv == other if isinstance(other, list) else vars(self) == getattr(other, "__dict__", None)
        )

    def __repr__(self) -> str:
        pairs = ", ".join(f"{name}={value!r}" for name, value in sorted(vars(self).items()))
        return repr(self.argv) if self.argv else f"Namespace({pairs})"
