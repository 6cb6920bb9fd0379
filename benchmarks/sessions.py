"""The session runtime on MNIST's softmax: 784-10, Adagrad 0.01, batches of 100 synthetic rows.

The step: one process runs `dist_base` or `Estimator` and a bare `MonitoredTrainingSession` loop in turns, since
the machine drifts by more than the 5% that is at stake. Both have the same graph and input, a checkpoint every
600 s, and summaries and the step rate every 100 steps. A turn times STEPS steps after WARM_UP, and a figure is
the median of its turns. The bare loop cannot feed a summary, so the summaries are of the weights and, where a
`tf.data` pipeline gives the input, of the loss.

The end: `tensorkiln run -n 2 --ps 1` trains with `dist_base`. It is timed from the end of any worker's last step
to the command's exit, which includes the last checkpoint and the export.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks import network

WARM_UP, STEPS, TURNS, JOB_STEPS = 100, 600, 7, 1000
CHECKPOINT_SECONDS, SUMMARY_STEPS = 600, 100
IMAGES = np.random.default_rng(0).random((100, 784), "float32")
DIGITS = np.arange(100) % 10


def softmax(images: Any, digits: Any, sync_workers: int = 0) -> tuple[Any, Any, Any]:
    from tensorkiln.compat import tf1 as tf

    kernel, offset = tf.Variable(tf.zeros([784, 10])), tf.Variable(tf.zeros([10]))
    tf.summary.histogram("kernel", kernel)
    logits = tf.nn.xw_plus_b(images, kernel, offset)
    loss = tf.losses.sparse_softmax_cross_entropy(digits, logits)
    optimizer = tf.train.AdagradOptimizer(0.01)
    if sync_workers:
        optimizer = tf.train.SyncReplicasOptimizer(optimizer, sync_workers, sync_workers)
    return logits, loss, optimizer.minimize(loss, tf.train.get_or_create_global_step())


class Fed:
    """A `dist_base` program, which notes when each step ends."""

    def __init__(self, export_dir: str | None = None) -> None:
        self.export_dir, self.ends = export_dir, []

    def model_fn(self, sync: bool = False, num_replicas: int = 1) -> Any:
        from tensorkiln.compat import dist_base, model_exporter
        from tensorkiln.compat import tf1 as tf

        images, digits = tf.placeholder(tf.float32, [None, 784]), tf.placeholder(tf.int64, [None])
        logits, _, self.update = softmax(images, digits, num_replicas if sync else 0)
        self.feed = {images: IMAGES, digits: DIGITS}
        ends = {"image": images}, {"logits": logits}
        export = model_exporter.ModelExportSpec(self.export_dir, *ends) if self.export_dir else None
        return dist_base.ModelFnHandler(model_export_spec=export)

    def train_fn(self, session: Any, step: int = 0) -> None:
        session.run(self.update, self.feed)
        self.ends.append(time.monotonic())


def _bare_session(folder: str) -> Any:
    from tensorkiln.compat import tf1 as tf

    return tf.train.MonitoredTrainingSession(
        checkpoint_dir=folder,
        save_checkpoint_secs=CHECKPOINT_SECONDS,
        save_summaries_steps=SUMMARY_STEPS,
        log_step_count_steps=SUMMARY_STEPS,
    )


def _in_turns(folder: Path, **loops: Callable[[str], list[float]]) -> dict[str, float]:
    """A loop trains in a folder, and returns the times at the start and the end of the timed steps."""
    spans: dict[str, list[float]] = {name: [] for name in loops}
    for turn in range(TURNS):
        for name in sorted(loops, reverse=turn % 2 == 1):
            start, end = loops[name](str(folder / f"{name}-{turn}"))
            spans[name].append(1000 * (end - start) / STEPS)
    return {name: median(each) for name, each in spans.items()}


def ours_dist_base(folder: Path) -> dict[str, float]:
    from tensorkiln.compat import dist_base
    from tensorkiln.compat import tf1 as tf

    def ours(logdir: str) -> list[float]:
        program, cfg = Fed(), dist_base.cfg
        cfg.logdir, cfg.max_steps = logdir, WARM_UP + STEPS + 1
        cfg.save_checkpoints_secs, cfg.save_summaries_steps = CHECKPOINT_SECONDS, SUMMARY_STEPS
        dist_base.DistTensorflowRunner(program.model_fn).run(program.train_fn)
        return program.ends[WARM_UP::STEPS]

    def bare(logdir: str) -> list[float]:
        program = Fed()
        with tf.Graph().as_default():
            program.model_fn()
            with _bare_session(logdir) as session:
                for _ in range(WARM_UP + STEPS + 1):
                    program.train_fn(session)
        return program.ends[WARM_UP::STEPS]

    return _in_turns(folder, step_ms=ours, bare_ms=bare)


def _batches(times: list[float]) -> Any:
    """Two of the batches note when they are read, so neither loop needs a hook to be timed."""
    from tensorkiln.compat import tf1 as tf

    def noted(*batch: Any) -> Any:
        with tf.control_dependencies([tf.py_func(lambda: times.append(time.monotonic()), [], [])]):
            return tuple(map(tf.identity, batch))

    one = tf.data.Dataset.from_tensors((IMAGES, DIGITS))
    span = one.map(noted).concatenate(one.repeat(STEPS - 1))
    return one.repeat(WARM_UP).concatenate(span).concatenate(one.map(noted)).concatenate(one.repeat())


def ours_estimator(folder: Path) -> dict[str, float]:
    from tensorkiln.compat import tf1 as tf

    def model_fn(features: Any, labels: Any, mode: str) -> Any:
        _, loss, update = softmax(features, labels)
        tf.summary.scalar("loss", loss)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=update)

    def ours(model_dir: str) -> list[float]:
        times: list[float] = []
        config = tf.estimator.RunConfig(
            save_checkpoints_secs=CHECKPOINT_SECONDS,
            save_summary_steps=SUMMARY_STEPS,
            log_step_count_steps=SUMMARY_STEPS,
        )
        estimator = tf.estimator.Estimator(model_fn, model_dir, config)
        estimator.train(lambda: _batches(times), max_steps=WARM_UP + STEPS + 1)
        return times

    def bare(model_dir: str) -> list[float]:
        times: list[float] = []
        with tf.Graph().as_default():
            spec = model_fn(*tf.data.make_one_shot_iterator(_batches(times)).get_next(), "train")
            with _bare_session(model_dir) as session:
                for _ in range(WARM_UP + STEPS + 1):
                    session.run(spec.train_op)
        return times

    return _in_turns(folder, step_ms=ours, bare_ms=bare)


def _job(folder: Path, *options: str) -> dict[str, float]:
    network.require_loopback_only()
    command = [sys.executable, "-m", "tensorkiln", "run", "-n", "2", "--ps", "1", *options, __file__]
    variables = os.environ | {"TF_MAX_STEPS": str(JOB_STEPS), "TF_LOGDIR": str(folder / "log")}
    started = time.monotonic()
    subprocess.run(command, cwd=folder, env=variables, check=True)
    ended, last_step = time.monotonic(), max(float(file.read_text()) for file in folder.glob("last-step-*"))
    return {"exit_s": ended - started, "last_step_s": last_step - started}


def ours_async_end(folder: Path) -> dict[str, float]:
    return _job(folder)


def ours_sync_end(folder: Path) -> dict[str, float]:
    return _job(folder, "--sync")


def _node() -> None:
    from tensorkiln.compat import dist_base

    program = Fed("export")
    dist_base.DistTensorflowRunner(program.model_fn).run(program.train_fn)
    if program.ends:
        Path(f"last-step-{dist_base.cfg.task_index}").write_text(str(program.ends[-1]))


if __name__ == "__main__":
    _node()
