"""What `TFCluster` and `TFParallel` share: the checks on the driver, and the call in a node."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tensorkiln.compat.TFNode import TFNodeContext
from tensorkiln.errors import ArgumentError, ClusterError
from tensorkiln.spark.session import is_connect, most_slots, session_from, setting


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
    """As `num_gpus` among the arguments says, or else Spark's own setting."""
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
