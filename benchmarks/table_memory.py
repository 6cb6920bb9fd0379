"""The peak memory of the driver and the workers while sharded tables are trained, saved, exported and used.

The peak is the kernel's own high-water mark of resident memory, files and shared pages included. A worker's is set
against its share: its rows of the tables and of Adagrad's accumulators.
"""

import os
import re
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks import clock, tables

TOKENS = 10_000_000


def peak_mb(pid: int | str = "self") -> float:
    try:
        found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    except OSError:  # it has just ended
        return 0
    return int(found[1]) * 1024 / 1e6 if found else 0


def with_workers_peak(call: Callable[[], Any]) -> tuple[Any, float]:
    peaks, done = [0.0], threading.Event()

    def sample() -> None:
        while not done.wait(0.05):
            peaks.extend(
                peak_mb(each.pid) for each in psutil.Process().children(recursive=True) if _is_node(each)
            )

    threading.Thread(target=sample, daemon=True).start()
    try:
        return call(), max(peaks)
    finally:
        done.set()


def allowed_mb(rows: int, workers: int) -> float:
    return 1.3 * rows * tables.WIDTH * 4 * 2 / workers / 1e6 + 1000


def ours(folder: Path, millions: str) -> dict[str, float]:
    """A fit with checkpoints, the best weights and an export; a warm start; a saved stage; `predict` on Spark."""
    from pyspark.sql import SparkSession

    import tensorkiln as tk

    rows = int(float(millions) * 1e6)
    build, columns = partial(tables.build, "sharded", rows), tables.data(rows, "uniform", 20 * tables.BATCH)
    given: dict[str, Any] = {
        "label": "label",
        "workers": clock.WORKERS,
        "batch_size": tables.BATCH,
        "verbose": False,
    }

    def train() -> Any:
        first = tk.fit(
            build,
            columns,
            validation=columns,
            export="best",
            model_dir=folder / "first",
            keep_checkpoints=1,
            **given,
        )
        return tk.fit(build, columns, warm_start=first.export_dir, export=False, **given)

    result, workers = with_workers_peak(train)
    figures = {"worker_mb": workers, "allowed_mb": allowed_mb(rows, clock.WORKERS), "fit_mb": peak_mb()}
    import pandas as pd

    spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false").getOrCreate()
    frame = spark.createDataFrame(pd.DataFrame(columns).head(1000))
    tk.ml.KerasModel(model=result.export(folder / "export")).save(str(folder / "stage"))
    assert len(tk.ml.KerasModel.load(str(folder / "stage")).transform(frame).collect()) == 1000
    assert len(tk.predict(folder / "export", frame).collect()) == 1000
    return figures | {"driver_mb": peak_mb(), "limit_mb": 1500}


def ours_lookup(folder: Path) -> dict[str, float]:
    """One table behind a StringLookup that adapts to ten million tokens, and a warm start from that."""
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    import tensorkiln as tk

    for part, ids in enumerate(np.array_split(np.arange(TOKENS), 20)):
        users = pc.binary_join_element_wise("user-", pa.array(ids).cast(pa.string()), "")
        pq.write_table(pa.table({"user": users, "label": np.float32(ids % 2)}), folder / f"{part}.parquet")
    given: dict[str, Any] = {"label": "label", "workers": clock.WORKERS, "batch_size": 1024, "max_steps": 20}
    fit = partial(tk.fit, _looked_up, str(folder / "*.parquet"), verbose=False, **given)
    first, fresh = with_workers_peak(partial(fit, model_dir=folder / "first"))
    _, warm = with_workers_peak(partial(fit, warm_start=first.export_dir))
    figures = {"worker_mb": fresh, "warm_mb": warm, "driver_mb": peak_mb()}
    return figures | {"allowed_mb": allowed_mb(TOKENS, clock.WORKERS) + _table_mb(first.export_dir)}


def ours_full_size(folder: Path) -> dict[str, float]:
    """50 M rows on four workers. All are killed with their driver, and three resume; then the export scores."""
    import multiprocessing

    import tensorkiln as tk
    from tensorkiln.runs import RunFolder

    rows, started, run = 50_000_000, time.monotonic(), RunFolder(folder / "run")
    columns = tables.data(rows, "zipf", 100 * tables.BATCH)
    given: dict[str, Any] = {
        "label": "label",
        "batch_size": tables.BATCH,
        "epochs": 3,
        "checkpoint_steps": 100,
    }
    given |= {"model_dir": folder / "run", "keep_checkpoints": 1}
    fit = partial(tk.fit, partial(tables.build, "sharded", rows), columns, **given)
    driver = multiprocessing.get_context("spawn").Process(target=partial(fit, workers=4))

    def until_killed() -> None:
        driver.start()
        while driver.is_alive() and not run.describe()["checkpoints"]:
            time.sleep(0.2)
        nodes = list(filter(_is_node, psutil.Process().children(recursive=True)))
        os.kill(driver.pid or 0, signal.SIGKILL)
        driver.join()
        psutil.wait_procs(nodes, 60)

    _, four = with_workers_peak(until_killed)
    figures = {
        "four_mb": four,
        "killed_at_step": run.describe()["step"],
        "killed_s": time.monotonic() - started,
    }
    result, three = with_workers_peak(partial(fit, workers=3))
    figures |= {"three_mb": three, "driver_mb": peak_mb(), "exported_s": time.monotonic() - started}
    scores = tk.predict(result.export_dir or "", columns)["prediction"].astype(np.float64)
    loss = -np.log(np.where(columns["label"], scores, 1 - scores)).mean()
    return figures | {"step": result.step, "last_loss": result.metrics["loss"], "scored_loss": loss}


def _looked_up() -> Any:
    import keras

    import tensorkiln as tk

    user = keras.Input((), dtype="string", name="user")
    vector = tk.layers.ShardedEmbedding(TOKENS + 1, tables.WIDTH)(keras.layers.StringLookup()(user))
    model = keras.Model(user, keras.layers.Dense(1)(vector))
    model.compile("adagrad", "mse")
    return model


def _table_mb(export: str | None) -> float:
    """What TensorFlow's own table of the tokens takes, measured in this process."""
    import keras
    import tensorflow as tf

    tf.constant(0) + 1
    before = psutil.Process().memory_info().rss
    lookup = keras.layers.StringLookup(vocabulary=str(next(Path(export or "", "assets").iterdir())))
    assert lookup.vocabulary_size() == TOKENS + 1
    return (psutil.Process().memory_info().rss - before) / 1e6


def _is_node(process: psutil.Process) -> bool:
    try:
        return process.name() == "tensorkiln-node"
    except psutil.Error:
        return False
