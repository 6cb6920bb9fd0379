"""Programs that were written for a platform, under `tensorkiln run`."""

import re
import sys

import drivers
import pytest

pytestmark = pytest.mark.slow
COMMAND = [sys.executable, "-m", "tensorkiln", "run"]
KERAS_2 = """
    import json, os, sys

    import numpy as np
    import tensorflow as tf

    rank = int(sys.argv[1])
    peers = [":".join(os.environ[name] for name in (f"GEMINI_IP_taskrole1_{n}", f"GEMINI_taskrole1_{n}_http_PORT"))
             for n in range(2)]
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": peers}, "task": {"type": "worker", "index": rank}})
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    x = np.random.default_rng(0).normal(size=(64, 2)).astype("float32")
    rows = tf.data.Dataset.from_tensor_slices((x, x @ np.float32([[2], [-3]]))).repeat().batch(16)
    with strategy.scope():
        model = tf.keras.Sequential([tf.keras.layers.Dense(1, use_bias=False, input_shape=(2,))])
        model.compile(tf.keras.optimizers.SGD(0.2), "mse")
    model.fit(rows, steps_per_epoch=40, verbose=0)
    print(strategy.num_replicas_in_sync, *(f"{weight:.2f}" for weight in model.get_weights()[0][:, 0]))
"""


def test_keras_2_trains_on_geminis_variables(tmp_path):
    script = drivers.write(tmp_path / "job.py", KERAS_2)
    words = [*COMMAND, "-n", "2", "--platform", "gemini", "--legacy-keras", script, "{rank}"]
    out, _ = drivers.finished(script, words)
    assert sorted(out.splitlines()) == ["[worker 0] 2 2.00 -3.00", "[worker 1] 2 2.00 -3.00"]


def test_on_spark_a_failure_restarts_the_gang_and_gives_its_code(tmp_path):
    body = """
        import os, sys, time
        import beside

        if os.environ["TENSORKILN_RANK"] == "0":
            raise SystemExit(print(os.getcwd()) or beside.CODE)
        time.sleep(600)
    """
    drivers.write(tmp_path / "beside.py", "CODE = 6")
    words = [*COMMAND, "--ps", "1", "--spark", "local[2]", "--max-restarts", "1"]
    with drivers.started(drivers.write(tmp_path / "job.py", body), words, PYSPARK_PYTHON=None) as command:
        out, _ = command.communicate(timeout=drivers.SECONDS)
    assert (command.returncode, out) == (6, f"[worker 0] {tmp_path}\n" * 2)


def test_the_doctor_finds_an_executor_without_tensorkiln(tmp_path):
    python = drivers.write(tmp_path / "python", f'#!/bin/sh\nexec {sys.executable} -S "$@"')
    python.chmod(0o755)
    launcher = ["sh", "-c", '"$0" -m tensorkiln doctor --spark "local[2]"', sys.executable]
    with drivers.started(python, launcher, PYSPARK_PYTHON=python, PYTHONPATH=None) as command:
        out, _ = command.communicate(timeout=drivers.SECONDS)
    assert command.returncode == 1
    assert re.search(r"problem +Executors .*No module named.*\n.*PYSPARK_PYTHON", out), out
    assert re.search(r"ok +TensorFlow +imports", out)


def test_a_script_that_calls_tk_run_joins_its_nodes(tmp_path):
    body = "import tensorkiln as tk; print(tk.run(lambda ctx: (ctx.rank, ctx.all_reduce(ctx.rank + 1))))"
    out, _ = drivers.finished(drivers.write(tmp_path / "job.py", body), [*COMMAND, "-n", "2"])
    assert sorted(out.splitlines()) == [f"[worker {rank}] [(0, 3), (1, 3)]" for rank in (0, 1)]
