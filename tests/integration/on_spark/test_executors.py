"""Executors that are processes of their own, and the ways in which a driver is started."""

import functools
import os
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import drivers
import pyspark
import pytest
import sessions

import tensorkiln as tk

LAYERS = """
    import keras

    class Double(keras.layers.Layer):
        def call(self, x):
            from parts.numbers import TWO

            return TWO * x
"""
TRAIN = """

    import keras
    import numpy as np
    import tensorkiln as tk
    from my_layers import Double

    class Shift(keras.layers.Layer):
        def call(self, x):
            return x + 1

    def transform(columns):
        import tensorflow as tf

        @tf.function
        def raised(x):
            if tf.size(x) > 0:  # AutoGraph needs the source for this
                x = x + 1
            return x

        return {"_1": raised(columns["_1"])}

    def build():
        dense = keras.layers.Dense(1, kernel_initializer="ones", use_bias=False)
        model = keras.Sequential([keras.Input((1,)), Double(), Shift(), dense])
        model.compile(keras.optimizers.SGD(0.0), "mae")
        return model

    pairs = spark.sparkContext.parallelize([(np.float32([n]), 0.0) for n in range(4)], 2)
    result = tk.fit(build, pairs, transform=transform, validation={"_1": [[5.0]], "_2": [0.0]}, workers=2)
    print(result.metrics["loss"], result.metrics["val_loss"], result.model(np.ones((1, 1))).numpy().item())
    print(sorted(row.prediction for row in tk.predict(result, pairs).collect()))
"""


@pytest.mark.slow
def test_a_script_with_its_own_layers_needs_no_activated_environment(tmp_path):
    """The JVM runs in the script's folder, so the modules are kept in another, which only the driver knows."""
    drivers.write(tmp_path / "code" / "my_layers.py", LAYERS)
    drivers.write(tmp_path / "code" / "parts" / "numbers.py", "TWO = 2")
    start = f"import sys; sys.path.append({str(tmp_path / 'code')!r}); spark = builder.master('local[2]').getOrCreate()"
    script = drivers.write(tmp_path / "job" / "job.py", drivers.SESSION, start, TRAIN)
    path = [folder for folder in os.get_exec_path() if Path(folder) != Path(sys.executable).parent]
    out, err = drivers.finished(script, PYSPARK_PYTHON=None, VIRTUAL_ENV=None, PATH=os.pathsep.join(path))
    assert out == "6.0 13.0 3.0\n[3.0, 5.0, 7.0, 9.0]\n"
    assert "[worker" not in err


@pytest.mark.slow
def test_spark_submit_gives_each_worker_its_own_gpu(tmp_path):
    discovery = drivers.write(
        tmp_path / "gpus.sh", """#!/bin/sh\necho '{"name": "gpu", "addresses": ["4", "6"]}'"""
    )
    discovery.chmod(0o755)
    script = """
        import os
        import extras
        import tensorkiln as tk

        spark = builder.getOrCreate()
        look = lambda ctx: (os.environ["CUDA_VISIBLE_DEVICES"], extras.NAME)
        print("found", sorted(tk.run(look, workers=2, data=spark.range(9), gpus=True)))
        print("found", tk.run(look, spark=spark))
    """
    drivers.write(tmp_path / "extras.py", "NAME = 'beside'")
    settings = {
        "spark.worker.resource.gpu.amount": 2,
        "spark.worker.resource.gpu.discoveryScript": discovery,
        "spark.executor.resource.gpu.amount": 2,
        "spark.task.resource.gpu.amount": 1,
    }
    home = Path(pyspark.__file__).parent
    submit = [home / "bin" / "spark-submit", "--master", "local-cluster[1,2,1024]"]
    submit += [word for key, value in settings.items() for word in ("--conf", f"{key}={value}")]
    job = drivers.write(tmp_path / "job.py", drivers.SESSION, script)
    out, _ = drivers.finished(job, submit, SPARK_HOME=_own_home(tmp_path), SPARK_SCALA_VERSION=sessions.SCALA)
    assert [line for line in out.splitlines() if line.startswith("found")] == [
        "found [('4', 'beside'), ('6', 'beside')]",
        "found [('-1', 'beside')]",
    ]


@pytest.mark.slow
def test_dynamic_allocation_grows_to_hold_the_gang(tmp_path):
    script = """
        import tensorkiln as tk

        settings = {"enabled": "true", "shuffleTracking.enabled": "true", "initialExecutors": "1"}
        builder.config(map={f"spark.dynamicAllocation.{key}": value for key, value in settings.items()})
        spark = builder.master("local-cluster[2,1,1024]").config("spark.executor.cores", "1").getOrCreate()
        count = lambda ctx: ctx.all_reduce(sum(len(batch["id"]) for batch in ctx.batches(9)))
        print(tk.run(count, workers=2, data=spark.range(1)))
    """
    job = drivers.write(tmp_path / "job.py", drivers.SESSION, script)
    out, _ = drivers.finished(
        job, SPARK_HOME=_own_home(tmp_path), SPARK_SCALA_VERSION=sessions.SCALA, TENSORKILN_START_TIMEOUT=120
    )
    assert out == "[1, 1]\n"


@pytest.mark.slow
def test_an_embedded_connect_server(tmp_path):
    script = """
        import tensorkiln as tk

        spark = builder.remote("local[2]").config("spark.connect.grpc.binding.address", "127.0.0.1").getOrCreate()
        count = lambda ctx: ctx.all_reduce(sum(len(batch["id"]) for batch in ctx.batches(9)))
        print(tk.run(count, workers=2, data=spark.range(20)))
    """
    job = drivers.write(tmp_path / "job.py", drivers.SESSION, script)
    # SPARK_TESTING has the server take a free port.
    assert drivers.finished(job, SPARK_TESTING=1)[0] == "[20, 20]\n"


@pytest.mark.slow
def test_two_fits_at_once_give_the_same_model():
    def build():
        import keras

        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(4), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        return model

    with sessions.classic("local[4]") as spark, ThreadPoolExecutor() as pool:
        data = spark.range(200).selectExpr("id / 200 as x", "id / 100 as y")
        fits = [pool.submit(tk.fit, build, data, label="y", workers=2, epochs=2) for _ in range(2)]
        first, second = (fit.result() for fit in fits)
    assert first.step == 14 and first.history == second.history
    assert first.export_dir != second.export_dir


@pytest.mark.slow
def test_a_notebook_shows_progress_prints_and_the_failing_line(tmp_path, monkeypatch):
    from jupyter_client import KernelManager

    cells = [
        """
        def build():
            import keras

            class Mine(keras.layers.Dense):
                pass

            print("building")
            model = keras.Sequential([keras.Input((1,)), Mine(1)])
            model.compile("sgd", "mse")
            return model
        """,
        """
        import tensorkiln as tk

        result = tk.fit(build, {"x": [1.0, 2.0], "y": [1.0, 2.0]}, label="y", epochs=2, export=False)
        """,
        """
        def fail(ctx):
            return ctx.rank / 0

        tk.run(fail)
        """,
    ]
    for variable in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    kernel = KernelManager(ip="127.0.0.1")
    kernel.start_kernel(cwd=str(tmp_path))
    client, outputs = kernel.client(), []
    try:
        client.start_channels()
        client.wait_for_ready(drivers.SECONDS)
        run = functools.partial(
            client.execute_interactive, timeout=drivers.SECONDS, output_hook=outputs.append
        )
        replies = [run(textwrap.dedent(cell))["content"] for cell in cells]
    finally:
        client.stop_channels()
        kernel.shutdown_kernel()
    assert [reply["status"] for reply in replies] == ["ok", "ok", "error"], replies
    shown = [output["content"] for output in outputs if output["msg_type"] == "stream"]
    assert {each["name"] for each in shown} == {"stdout"}
    text = "".join(each["text"] for each in shown)
    assert "[worker 0] building" in text and "\repoch" in text and "epoch 2/2" in text
    assert "return ctx.rank / 0" in replies[2]["evalue"]


def test_a_script_that_has_imported_ipykernel_is_no_notebook(tmp_path):
    script = "import ipykernel; from tensorkiln.driver.display import Display; Display(True).say('a note')"
    assert drivers.finished(drivers.write(tmp_path / "job.py", script)) == ("", "a note\n")


def _own_home(folder):
    """A Spark home whose `work` folder is not inside the installed package."""
    home = folder / "spark"
    home.mkdir()
    for name in ("bin", "jars", "python"):
        (home / name).symlink_to(Path(pyspark.__file__).with_name(name))
    return home
