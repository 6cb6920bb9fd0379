"""Rows per second through TensorFlowOnSpark's feed: the rows of `feed`, but fewer, as it is far slower.

It runs on the last versions that it supports, and on `local-cluster`, as it needs an executor process for
each worker. The cluster is up, and warmed by a small feed, before the clock starts. A batch of 256 has
arrived when it has become NumPy arrays in a worker. The figure runs from the first arrival to the last, so
that starting the job does not weigh on so few rows. The feed reads from Spark again in every epoch and does
not shuffle, so this one figure stands for the later epochs too.
"""

import os
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import clock, network, rows


def tensorflowonspark(folder: Path) -> dict[str, float]:
    network.require_loopback_only()

    import pyspark
    from tensorflowonspark import TFCluster

    os.environ.update(SPARK_HOME=str(Path(pyspark.__file__).parent), SPARK_SCALA_VERSION="2.12")
    spark = rows.start_spark(f"local-cluster[{clock.WORKERS},1,2048]")
    args = {"folder": folder}
    cluster = TFCluster.run(
        spark.sparkContext, _consume, args, clock.WORKERS, num_ps=0, input_mode=TFCluster.InputMode.SPARK
    )
    # Tuples, because they cross its queues faster than Rows.
    cluster.train(rows.read_parquet(spark, folder, "old-warm-up").rdd.map(tuple), num_epochs=1)
    measured = rows.read_parquet(spark, folder, "old").rdd.map(tuple)
    start = time.monotonic()
    cluster.train(measured, num_epochs=1)
    cluster.shutdown(timeout=60)
    spark.stop()

    batches = np.concatenate([np.load(path) for path in folder.glob("arrivals-*.npy")])
    times, counts = batches[batches[:, 0] > start].T
    if counts.sum() != rows.SIZES["old"]:
        raise RuntimeError(f"The feed delivered {counts.sum():.0f} rows of {rows.SIZES['old']}.")
    return {"rows_per_s": (counts.sum() - rows.BATCH) / (times.max() - times.min())}


def _consume(args: dict[str, Path], ctx: Any) -> None:
    feed = ctx.get_data_feed()
    arrivals = []
    while not feed.should_stop():
        if batch := feed.next_batch(rows.BATCH):
            features, _labels = (np.array(column, np.float32) for column in zip(*batch, strict=True))
            arrivals.append((time.monotonic(), len(features)))
    np.save(args["folder"] / f"arrivals-{ctx.task_index}.npy", np.reshape(arrivals, (-1, 2)))
