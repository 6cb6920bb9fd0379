"""`fit` and `evaluate` in scripts that a platform started."""

import re
import signal

import joined_model
import linear
import numpy as np
import pytest
from joined_nodes import require_success, run_everywhere, slurm, tf_configs

import tensorkiln as tk

pytestmark = pytest.mark.slow

WHOLE_SCRIPT = """
import functools
import joined_model as problem, linear, tensorflow as tf

tf.constant(1.0) + 1
fit = functools.partial(tk.fit, **problem.arguments())
result = fit(problem.build, problem.rows(), model_dir="run")
tell("result", [result.is_chief, result.step, result.export_dir])
tell("history", result.history)
tell("weights", linear.weights(result))
tell("evaluated", tk.evaluate("run", problem.rows(21, seed=1), build=problem.build))
tell_error("loss", lambda: linear.fit(build=lambda: linear.build(loss=lambda y, p: (y - p) ** (2 + 2 * NODE))))
tell_error("seed", lambda: fit(problem.build, problem.rows(), seed=NODE))
tell_error("data", lambda: fit(problem.build, problem.rows(seed=NODE)))
tell_error("folder", lambda: fit(problem.build, problem.rows(), model_dir=__file__))
if NODE == 1:
    os.rename(result.export_dir, result.export_dir + ".unreachable")
    tell("predicted", np.asarray(tk.predict(result, problem.rows(21, seed=1))["prediction"]))
"""


def test_joined_workers_equal_one_and_only_the_chief_writes(tmp_path):
    nodes = chief, worker = run_everywhere(tmp_path, WHOLE_SCRIPT, tf_configs(chief=1, worker=1))
    require_success(nodes)
    arguments = joined_model.arguments() | {"callbacks": None, "export": False}
    alone = tk.fit(joined_model.build, joined_model.rows(), **arguments)
    for node in nodes:
        assert node.told["result"] == [node is chief, 8, chief.told["result"][2]]
        np.testing.assert_allclose(node.told["weights"], linear.weights(alone), atol=1e-5)
        assert node.told["history"] == {k: pytest.approx(v, rel=1e-4) for k, v in alone.history.items()}
        assert node.told["evaluated"]["mae"] == pytest.approx(alone.metrics["val_mae"], rel=1e-4)
        assert node.told["loss"].startswith("ModelError: The nodes differ in what the model, its loss")
        assert "differ in `seed`: chief 0 has 0, and worker 0 has 1" in node.told["seed"]
        assert node.told["data"].startswith("DataError: The nodes differ in column 'size' of the training")
        assert node.told["folder"].startswith("StorageError")
    errors = np.abs(worker.told["predicted"] - joined_model.rows(21, seed=1)["y"])
    assert errors.mean() == pytest.approx(alone.metrics["val_mae"], rel=1e-4)
    assert sorted(path.name for path in chief.folder.iterdir()) == ["log.csv", "run"]
    assert list(worker.folder.iterdir()) == []
    assert "epoch 2/2" in chief.log
    assert "epoch 2/2" not in worker.log


FAULTY_SCRIPT = """
from tensorkiln.api.result import unwrapped

fault, steps = int(sys.argv[2]), int(sys.argv[3])

script = os.getpid()

def build():
    import keras

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name="out")])
    model.compile(keras.optimizers.SGD(0.001), "mse")
    reset = model.reset_metrics

    def begin_epoch():
        if fault and NODE == 1 and int(model.optimizer.iterations) == (16 if fault == signal.SIGKILL else 24):
            os.kill(script, fault)
            while fault == signal.SIGKILL:
                time.sleep(1)
        reset()

    model.reset_metrics = begin_epoch
    return model

a, b = np.random.default_rng(0).normal(size=(2, 40)).astype("float32")
result = tk.fit(build, {"a": a, "b": b, "y": 2 * a - b}, label="y", batch_size=10, shuffle=False,
                max_steps=steps, checkpoint_steps=4, model_dir="run", export=False)
tell("weights", np.concatenate([array.ravel() for array in unwrapped(result).snapshot().weights]))
"""


def test_a_run_that_the_platform_restarts_ends_as_an_undisturbed_one(tmp_path):
    cluster = slurm(2)
    chief, worker = run_everywhere(tmp_path, FAULTY_SCRIPT, cluster, int(signal.SIGKILL), 10**9)
    assert (chief.code, worker.code) == (1, -signal.SIGKILL), chief.log
    assert re.search(r"ClusterError: Worker 1 at 127.0.0.2:\d+ was lost", chief.log)

    chief, worker = run_everywhere(tmp_path, FAULTY_SCRIPT, cluster, int(signal.SIGTERM), 10**9)
    assert (chief.code, worker.code) == (1, -signal.SIGTERM), chief.log
    assert re.search(r"Resuming from step (12|16)\.", chief.log)
    saved = int(re.search(r"Another node got SIGTERM, so training stopped, and step (\d+)", chief.log)[1])

    nodes = run_everywhere(
        tmp_path, FAULTY_SCRIPT, tf_configs(master=1, worker=1, ps=1, evaluator=1), 0, saved + 7
    )
    require_success(nodes)
    assert f"Resuming from step {saved}." in nodes[0].log
    alone = linear.fit(build=lambda: linear.build(0.001), shuffle=False, max_steps=saved + 7)
    for node in nodes:
        np.testing.assert_allclose(node.told["weights"], linear.weights(alone), atol=1e-5)
    assert [list(node.folder.iterdir()) for node in nodes[1:]] == [[], [], []]
