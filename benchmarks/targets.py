"""What is compared with what, and by how much it must win. The sides run in this order."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Side:
    """One measuring process. `function` is `module.name` in this package."""

    function: str
    peer: Literal["tf_keras", "tensorflowonspark"] | None = None
    reads_parquet: bool = False
    once: bool = False  # for a figure that the machine's load does not move
    starts_servers: bool = False  # TensorFlow's, which listen on every interface

    @property
    def is_ours(self) -> bool:
        return self.function.partition(".")[2].startswith("ours")


@dataclass(frozen=True)
class Figure:
    side: Side
    key: str


@dataclass(frozen=True)
class Goal:
    """`speedup` is baseline / ours, for times; `ratio` is ours / baseline; `excess` is ours - baseline."""

    measure: Literal["speedup", "ratio", "excess"]
    bound: Literal["at least", "at most"]
    limit: float

    def compare(self, ours: float, baseline: float) -> float:
        if self.measure == "excess":
            return ours - baseline
        return baseline / ours if self.measure == "speedup" else ours / baseline

    def is_met(self, value: float) -> bool:
        return value >= self.limit if self.bound == "at least" else value <= self.limit


@dataclass(frozen=True)
class Row:
    name: str
    work: str
    against: str
    unit: str
    ours: Figure
    baseline: Figure
    goal: Goal | None


MLP = Figure(Side("mlp.ours"), "step_ms")
CNN = Figure(Side("cnn.ours"), "images_per_s")
FEED = Side("feed.ours", reads_parquet=True)
OLD_FEED = Figure(Side("old_feed.tensorflowonspark", "tensorflowonspark", reads_parquet=True), "rows_per_s")
LIVE_FEED = Side("old_feed.ours", reads_parquet=True)
RECOVERY = Side("recovery.ours")
READ, TF_DATA = Side("tfrecords.ours_read"), Side("tfrecords.tf_data")
WRITE, LOOP = Side("tfrecords.ours_write"), Side("tfrecords.example_loop")
SCALING, TENFOLD = Side("tfrecords.ours_scaling"), Side("tfrecords.ours_scaling_tenfold")
SERVE, FASTAPI = Side("serving.ours"), Side("serving.fastapi")
SESSION_STEPS = {
    "`dist_base`": Side("sessions.ours_dist_base"),
    "`Estimator`": Side("sessions.ours_estimator"),
}
SESSION_ENDS = {mode: Side(f"sessions.ours_{mode}_end", starts_servers=True) for mode in ("async", "sync")}

# fmt: off
ROWS = [
    Row("mlp", "MLP step", "`tf_keras`, multi-worker", "ms",
        MLP, Figure(Side("mlp.mirrored", "tf_keras"), "step_ms"), Goal("speedup", "at least", 8)),
    Row("mlp", "MLP step", "`tf_keras`, multi-worker, tuned", "ms",
        MLP, Figure(Side("mlp.mirrored_tuned", "tf_keras"), "step_ms"), Goal("speedup", "at least", 2.5)),
    Row("exchange", "MLP step", "itself, on TensorFlow's collectives", "ms",
        MLP, Figure(Side("mlp.ours_collectives"), "step_ms"), Goal("speedup", "at least", 1)),
    Row("checkpoint", "CNN, a checkpoint every 10 s", "itself, with none", "images/s",
        Figure(Side("cnn.ours_checkpointed"), "images_per_s"), CNN, Goal("ratio", "at least", 0.97)),
    Row("cnn", "CNN", "two processes that exchange nothing", "images/s",
        CNN, Figure(Side("cnn.independent"), "images_per_s"), Goal("ratio", "at least", 0.85)),
    Row("cnn", "CNN", "`tf_keras`, multi-worker", "images/s",
        CNN, Figure(Side("cnn.mirrored", "tf_keras"), "images_per_s"), Goal("ratio", "at least", 1.6)),
    Row("feed", "First pass from Parquet", "TensorFlowOnSpark's feed", "rows/s",
        Figure(FEED, "first_pass"), OLD_FEED, Goal("ratio", "at least", 60)),
    Row("feed", "Later epochs, `ctx.batches`", "TensorFlowOnSpark's feed", "rows/s",
        Figure(FEED, "batches"), OLD_FEED, Goal("ratio", "at least", 400)),
    Row("feed", "Later epochs, `ctx.dataset`", "TensorFlowOnSpark's feed", "rows/s",
        Figure(FEED, "dataset"), OLD_FEED, Goal("ratio", "at least", 400)),
    Row("predict", "`tk.predict`", "`predict_batch_udf`", "rows/s",
        Figure(Side("predict.ours", reads_parquet=True), "rows_per_s"),
        Figure(Side("predict.batch_udf", reads_parquet=True), "rows_per_s"), Goal("ratio", "at least", 1.8)),
    Row("startup", "A trivial `tk.fit` on Spark", "importing TensorFlow and Keras", "s",
        Figure(Side("startup.ours"), "seconds"),
        Figure(Side("startup.imports"), "seconds"), Goal("ratio", "at most", 3)),
    Row("memory", "A worker's peak memory, ten times the rows (one run)", "itself", "MB",
        Figure(Side("memory.ours_tenfold", once=True), "peak_mb"),
        Figure(Side("memory.ours", once=True), "peak_mb"), Goal("ratio", "at most", 1.25)),
    Row("recovery", "From a kill to the next step", "its own start-up", "s",
        Figure(RECOVERY, "recovery_s"), Figure(RECOVERY, "startup_s"), Goal("excess", "at most", 5)),
    *(Row("tfrecords", f"Reading TFRecords, {table}", "`tf.data`, tuned", "rows/s",
        Figure(READ, table), Figure(TF_DATA, table), Goal("ratio", "at least", 0.8))
      for table in ("numeric", "mixed")),
    *(Row("tfrecords", f"Writing TFRecords, {table}", "a `tf.train.Example` loop", "rows/s",
        Figure(WRITE, table), Figure(LOOP, table), Goal("ratio", "at least", 3))
      for table in ("numeric", "mixed")),
    Row("tfrecords", "Time to write and read ten times the rows", "itself", "s",
        Figure(TENFOLD, "seconds"), Figure(SCALING, "seconds"), Goal("ratio", "at most", 10)),
    Row("tfrecords", "Memory to write and read ten times the rows", "itself", "MB",
        Figure(TENFOLD, "peak_mb"), Figure(SCALING, "peak_mb"), Goal("ratio", "at most", 10)),
    *(Row("sessions", f"Softmax step, {front}", "a bare `MonitoredTrainingSession` loop", "ms",
        Figure(side, "step_ms"), Figure(side, "bare_ms"), Goal("ratio", "at most", 1.05))
      for front, side in SESSION_STEPS.items()),
    *(Row("sessions", f"Until a 3-node job has ended, {mode}", "until its last step", "s",
        Figure(side, "exit_s"), Figure(side, "last_step_s"), Goal("excess", "at most", 5))
      for mode, side in SESSION_ENDS.items()),
    Row("tfcluster", "`TFCluster`'s `next_batch(256)`", "TensorFlowOnSpark", "rows/s",
        Figure(LIVE_FEED, "rows_per_s"), OLD_FEED, Goal("ratio", "at least", 15)),
    Row("tfcluster", "`run` and `shutdown` of an empty job", "TensorFlowOnSpark", "s",
        Figure(LIVE_FEED, "empty_job_s"), Figure(OLD_FEED.side, "empty_job_s"), Goal("ratio", "at most", 0.5)),
    *(Row("serve", f"`tensorkiln serve`, {connections}{work}", "a plain FastAPI handler", unit,
        Figure(SERVE, f"{key}_{count}"), Figure(FASTAPI, f"{key}_{count}"), goal)
      for count, connections, least in ((32, "32 connections", 3), (1, "1 connection", 1))
      for key, work, unit, goal in (("per_s", "", "requests/s", Goal("ratio", "at least", least)),
                                    ("p50", ", p50", "ms", None), ("p99", ", p99", "ms", None))),
]
# fmt: on
