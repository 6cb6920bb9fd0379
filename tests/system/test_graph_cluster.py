"""Session programs on real parameter servers."""

import json
import re
import signal
import sys

import drivers
import pytest
from paths import SUPPORT
from sessions_v1 import by_hand

pytestmark = pytest.mark.slow

COUNTING = """
import os, signal, time
from pathlib import Path

from tensorkiln.compat import dist_base, model_exporter
from tensorkiln.compat import tf1 as tf

cfg = dist_base.cfg
Path(f"{cfg.task_type}{cfg.task_index}.pid").write_text(str(os.getpid()))
steps = []

def model_fn(sync, num_replicas):
    global train_op
    count = tf.Variable(0, name="count")
    with tf.control_dependencies([tf.assign_add(count, 1, use_locking=True)]):
        train_op = tf.assign_add(tf.train.get_or_create_global_step(), 1, use_locking=True)
    x = tf.placeholder(tf.int32, [None])
    spec = model_exporter.ModelExportSpec("export", {"x": x}, {"y": x + count})
    metrics = {"count": lambda session: int(session.run(count)), "on": lambda _: count.device}
    return dist_base.ModelFnHandler(model_export_spec=spec, model_metric_ops=metrics)

def train_fn(session, step):
    steps.append(step)
    session.run(train_op)
    time.sleep(0.02)
    for victim in os.environ.get("VICTIMS", "").split() if cfg.is_chief else ():
        saved = tf.train.latest_checkpoint("log")
        is_new = int(saved.rpartition("-")[2]) > steps[0]
        if is_new and not Path(f"{victim}.killed").exists():
            Path(f"{victim}.killed").touch()
            os.kill(int(Path(f"{victim}.pid").read_text()), signal.SIGKILL)
            while "FINDS_OUT" not in os.environ:
                signal.pause()

runner = dist_base.DistTensorflowRunner(model_fn, gen_init_fn=lambda: lambda *_: print("fresh start"))
print("result", cfg.task_index, runner.run(train_fn), "from", steps[:1], flush=True)
Path(f"done{cfg.task_index}").touch()
"""
SETTINGS = {"TF_LOGDIR": "log", "TF_SAVE_CHECKPOINTS_SECS": 1, "PYTHONPATH": str(SUPPORT)}


def on_nodes(script, *flags, **variables):
    launcher = [*drivers.loopback_only(), sys.executable, "-m", "tensorkiln", "run", *flags]
    return "".join(drivers.finished(script, launcher, **SETTINGS | variables))


def test_a_killed_worker_and_a_killed_server_resume_from_the_last_checkpoint(tmp_path):
    script = drivers.write(tmp_path / "job.py", COUNTING)
    flags = "-n", "2", "--ps", "1"
    output = on_nodes(script, *flags, TF_MAX_STEPS=600, VICTIMS="worker1 ps0")
    count, first = re.search(
        r"result 0 {'count': (\d+), 'on': '/job:ps/task:0'} from \[(\d+)", output
    ).groups()
    assert output.count("fresh start") == 1
    assert len(list(tmp_path.glob("*.killed"))) == 2
    assert int(first) > 0
    assert (
        598 <= int(count) <= 603
    )  # a checkpoint may fall between the two additions of another worker's step
    assert (tmp_path / "export/saved_model.pb").exists()


PLATFORM = """
import json, os, subprocess, sys, time

def start(role, index, **more):
    config = {"cluster": CLUSTER, "task": {"type": role, "index": index}}
    variables = os.environ | {"TF_CONFIG": json.dumps(config)} | more
    return subprocess.Popen([sys.executable, "job.py"], env=variables, stderr=subprocess.STDOUT)
"""


def on_a_platform(folder, scenario, **variables):
    drivers.write(folder / "job.py", COUNTING)
    script = drivers.write(folder / "platform_.py", PLATFORM, scenario)
    return drivers.finished(script, [*drivers.loopback_only(), sys.executable], **SETTINGS | variables)[0]


def test_a_worker_that_comes_after_the_end_exits_and_the_chief_can_hold_the_variables(tmp_path):
    scenario = """
    CLUSTER = {"chief": ["127.0.0.1:2222"], "worker": ["127.0.0.1:2223"]}
    chief = start("chief", 0)
    while chief.poll() is None and not os.path.exists("done0"):
        time.sleep(0.1)
    print("codes", start("worker", 0).wait(), chief.wait())
    """
    output = on_a_platform(tmp_path, scenario, TF_MAX_STEPS=5)
    assert "result 0 {'count': 5, 'on': '/job:chief/task:0'} from [0]" in output
    assert "result 0 {} from []" in output
    assert "codes 0 0" in output


def test_on_a_platform_a_lost_server_ends_the_worker_with_an_error(tmp_path):
    scenario = """
    CLUSTER = {"worker": ["127.0.0.1:2222"], "ps": ["127.0.0.1:2223"]}
    print("codes", [node.wait() for node in [start("worker", 0, FINDS_OUT="1"), start("ps", 0)]])
    """
    output = on_a_platform(tmp_path, scenario, TF_MAX_STEPS=10**6, VICTIMS="ps0")
    assert "codes [1, -9]" in output
    assert "Start the nodes again" in output


def test_sync_averages_the_workers_gradients_and_an_evaluator_follows(tmp_path):
    program = """
    import json
    from tensorkiln.compat import tf1 as tf
    from sessions_v1 import X, Y, line, receiver, rows

    def own_half(input_context):
        half = slice(input_context.input_pipeline_id, None, 2)
        return tf.data.Dataset.from_tensors(({"x": X[half]}, Y[half])).repeat()

    model = line("model", save_checkpoints_steps=2)
    for max_steps in (3, 6):
        metrics, exports = tf.estimator.train_and_evaluate(
            model,
            tf.estimator.TrainSpec(own_half, max_steps),
            tf.estimator.EvalSpec(rows(32, 1), exporters=tf.estimator.FinalExporter("final", receiver)),
        )
    found = [float(model.get_variable_value(name)) for name in ("weight", "bias")] if metrics else None
    print("result", json.dumps([model.config.task_type, metrics and int(metrics["global_step"]), found]))
    """
    output = on_nodes(
        drivers.write(tmp_path / "job.py", program), "-n", "2", "--ps", "1", "--sync", "--evaluator"
    )
    results = sorted((json.loads(line) for line in re.findall(r"result (.*)", output)), key=lambda r: r[0])
    assert results == [["evaluator", 6, pytest.approx(by_hand(6), abs=1e-6)], *[["worker", None, None]] * 2]
    assert "never used" not in output
    assert list((tmp_path / "model/export/final").glob("*/saved_model.pb"))


def test_the_chief_waits_for_a_worker_with_more_input(tmp_path):
    program = """
    from sessions_v1 import line, rows

    model = line("model")
    model.train(rows(epochs=2 if model.config.is_chief else 300))
    if model.config.is_chief:
        print("steps", model.get_variable_value("global_step"))
    """
    steps = re.search(r"steps (\d+)", on_nodes(drivers.write(tmp_path / "job.py", program), "-n", "2"))
    assert int(steps[1]) == 302


ENDLESS = """
import tensorflow.compat.v1 as tf
from sessions_v1 import line, rows

class Announce(tf.train.SessionRunHook):
    runs = 0

    def after_run(self, context, values):
        self.runs += 1
        if self.runs == 20:
            print("trains", flush=True)
            open(f"trains{model.config.task_id}", "w").close()

model = line("model")
model.train(rows(), [Announce()])
print("returned")
"""


def saved_step(folder):
    return int(
        re.search(r'^model_checkpoint_path: "model.ckpt-(\d+)', (folder / "model/checkpoint").read_text())[1]
    )


@pytest.mark.parametrize("flags", [None, "-n 2 --ps 2", "-n 2 --sync"])
def test_sigterm_writes_a_checkpoint(tmp_path, flags):
    command = ["-m", "tensorkiln", "run", *flags.split()] if flags else []
    launcher = [*drivers.loopback_only(), sys.executable, *command]
    with drivers.started(drivers.write(tmp_path / "job.py", ENDLESS), launcher, **SETTINGS) as job:
        assert job.stdout.readline().endswith("trains\n")
        job.terminate()
        assert "returned" not in job.communicate(timeout=drivers.SECONDS)[0]
    assert job.returncode == -signal.SIGTERM
    assert saved_step(tmp_path) >= 19


@pytest.mark.parametrize(("victim", "sync"), [(2, "0"), (1, "1")], ids=["ps", "worker in step"])
def test_on_a_platform_sigterm_to_a_needed_node_has_the_chief_save(tmp_path, victim, sync):
    scenario = f"""
    CLUSTER = {{"worker": ["127.0.0.1:2222", "127.0.0.1:2223"], "ps": ["127.0.0.1:2224"]}}
    nodes = [start("worker", 0), start("worker", 1), start("ps", 0)]
    while not os.path.exists("trains1"):
        time.sleep(0.1)
    nodes[{victim}].terminate()
    print("codes", [node.wait() for node in nodes])
    """
    drivers.write(tmp_path / "job.py", ENDLESS)
    script, launcher = drivers.write(tmp_path / "platform_.py", PLATFORM, scenario), drivers.loopback_only()
    output, _ = drivers.finished(script, [*launcher, sys.executable], **SETTINGS, TENSORKILN_SYNC=sync)
    assert f"codes {[-15 if number == victim else 1 for number in range(3)]}" in output
    assert f"so training stopped, and step {saved_step(tmp_path)} is saved" in output
    assert saved_step(tmp_path) >= 19
