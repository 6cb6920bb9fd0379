"""One TensorFlowOnSpark program, on the original and on `tensorkiln.compat`: only the import differs.

The original runs on the last versions that it supports. Both run on `local-cluster`, as the original needs an
executor process for each worker. First comes `run` plus `shutdown` of a job that does nothing, on executors that
are up. Then the rows of `feed` go through `next_batch`, after a small feed to warm it. A batch of 256 has arrived
when it has become NumPy arrays in a worker. The figure runs from the first arrival to the last, so that starting
the job does not weigh on it, and each side gets enough rows for several seconds. The feed reads from Spark again in
every epoch and does not shuffle, so this one figure stands for the later epochs too.
"""

import os
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import clock, network, rows


def tensorflowonspark(folder: Path) -> dict[str, float]:
    network.require_loopback_only()
    from tensorflowonspark import TFCluster

    os.environ["SPARK_SCALA_VERSION"] = "2.12"
    return _program(TFCluster, folder, "old")


def ours(folder: Path) -> dict[str, float]:
    from tensorkiln.compat import TFCluster

    return _program(TFCluster, folder, "live")


def _program(TFCluster: Any, folder: Path, size: str) -> dict[str, float]:
    import pyspark

    os.environ["SPARK_HOME"] = str(Path(pyspark.__file__).parent)
    spark = rows.start_spark(f"local-cluster[{clock.WORKERS},1,2048]")
    sc, fed = spark.sparkContext, TFCluster.InputMode.SPARK
    sc.parallelize(range(clock.WORKERS), clock.WORKERS).barrier().mapPartitions(list).collect()

    start = time.monotonic()
    TFCluster.run(sc, _do_nothing, {}, clock.WORKERS, num_ps=0, input_mode=fed).shutdown(timeout=60)
    empty_job = time.monotonic() - start

    cluster = TFCluster.run(sc, _consume, {"folder": folder}, clock.WORKERS, num_ps=0, input_mode=fed)
    # Tuples, because they cross the queues faster than Rows.
    cluster.train(rows.read_parquet(spark, folder, "old-warm-up").rdd.map(tuple), num_epochs=1)
    measured = rows.read_parquet(spark, folder, size).rdd.map(tuple)
    start = time.monotonic()
    cluster.train(measured, num_epochs=1)
    cluster.shutdown(timeout=60)
    spark.stop()

    batches = np.concatenate([np.load(path) for path in folder.glob("arrivals-*.npy")])
    times, counts = batches[batches[:, 0] > start].T
    if counts.sum() != rows.SIZES[size]:
        raise RuntimeError(f"The feed delivered {counts.sum():.0f} rows of {rows.SIZES[size]}.")
    return {"rows_per_s": (counts.sum() - rows.BATCH) / (times.max() - times.min()), "empty_job_s": empty_job}


def _do_nothing(args: Any, ctx: Any) -> None:
    pass


def _consume(args: dict[str, Path], ctx: Any) -> None:
    feed = ctx.get_data_feed()
    arrivals = []
    while not feed.should_stop():
        if batch := feed.next_batch(rows.BATCH):
            features, _labels = (np.array(column, np.float32) for column in zip(*batch, strict=True))
            arrivals.append((time.monotonic(), len(features)))
    np.save(args["folder"] / f"arrivals-{ctx.task_index}.npy", np.reshape(arrivals, (-1, 2)))
