import numpy as np
import pytest
import tensorflow as tf2
import tensorflow.compat.v1 as tf
from sessions_v1 import RATE, X, Y, by_hand, line, rows

from tensorkiln.compat import dist_base, model_exporter
from tensorkiln.compat._graph.events import FileWriter, scalars_in
from tensorkiln.errors import ArgumentError, ModelError, StorageError
from tensorkiln.storage import find_files


class Program:
    def __init__(self, export_dir, **options):
        self.export_dir, self.options, self.steps, self.calls = export_dir, options, [], []

    def model_fn(self, sync, num_replicas):
        self.x, self.y = (tf.placeholder(tf.float32, [None], name) for name in "xy")
        self.weight, bias = tf.Variable(0.0, name="weight"), tf.Variable(0.0, name="bias")
        guess = self.weight * self.x + bias
        self.loss = tf.reduce_mean(tf.square(guess - self.y))
        tf.summary.scalar("loss", self.loss)
        tf.summary.scalar("unfed", tf.placeholder(tf.float32, []))
        only = tf.summary.scalar("bias_now", bias)
        step = tf.Variable(0, name="global_step", trainable=False)
        self.train_op = tf.train.GradientDescentOptimizer(RATE).minimize(self.loss, step)
        self.writer = FileWriter(dist_base.cfg.logdir)
        options = {
            "model_export_spec": model_exporter.ModelExportSpec(self.export_dir, {"x": self.x}, {"y": guess}),
            "model_metric_ops": {"weight": lambda session: self.weight.eval()},
        }
        given = {name: only if value == "only" else value for name, value in self.options.items()}
        return dist_base.ModelFnHandler(**options | given)

    def train_fn(self, session, step):
        self.steps.append(step)
        session.run(
            self.loss, {self.x: X, self.y: Y + 100}
        )  # a look at other data, which no summary may show
        fetched = session.run({"nothing": self.train_op, "loss": self.loss}, {self.x: X, "y:0": Y})
        self.writer.add_summary(tf.Summary(value=[{"tag": "own", "simple_value": fetched["loss"]}]), step + 1)

    def run(self, max_steps):
        dist_base.cfg.max_steps = max_steps

        def gen_init_fn():
            return lambda scaffold, session: self.calls.append("init")

        def after(session):
            self.calls.append("after")
            self.writer.close()

        return dist_base.DistTensorflowRunner(self.model_fn, after, gen_init_fn).run(self.train_fn)


@pytest.fixture(autouse=True)
def settings(tmp_path, monkeypatch):
    for name, value in {"logdir": str(tmp_path / "log"), "save_summaries_steps": 2, "max_steps": 1}.items():
        monkeypatch.setattr(dist_base.cfg, name, value)


def curves(folder):
    found = {}
    for step, values in (event for file in find_files(folder / "log/events.*") for event in scalars_in(file)):
        for tag, value in values.items():
            found.setdefault(tag, {})[step] = value
    return {tag: curve for tag, curve in found.items() if tag != "global_step/sec"}


def served(folder, signature="serving_default"):
    loaded = tf2.saved_model.load(str(folder))
    return loaded.signatures[signature](x=tf2.constant([0.0, 1.0]))["y"].numpy()


def test_a_second_run_resumes_and_keeps_the_first_export(tmp_path):
    first, second = Program(tmp_path / "out"), Program(tmp_path / "out")
    assert first.run(3) == pytest.approx({"weight": by_hand(3)[0]})
    assert second.run(5) == pytest.approx({"weight": by_hand(5)[0]})
    assert (first.steps, first.calls) == ([0, 1, 2], ["init", "after"])
    assert (second.steps, second.calls) == ([3, 4], ["after"])
    for folder, steps in {"out.previous-1": 3, "out": 5}.items():
        weight, bias = by_hand(steps)
        np.testing.assert_allclose(served(tmp_path / folder), [bias, weight + bias], rtol=1e-6)
    np.testing.assert_array_equal(
        served(tmp_path / "out", "caicloud/tensorflow/model"), served(tmp_path / "out")
    )


@pytest.mark.parametrize(
    ("options", "tags"),
    [({}, {"loss", "bias_now"}), ({"summary_op": None}, set()), ({"summary_op": "only"}, {"bias_now"})],
)
def test_summaries_use_what_the_training_step_fed(tmp_path, options, tags):
    Program(tmp_path / "out", model_export_spec=None, **options).run(5)
    found = curves(tmp_path)
    assert found.keys() == {"own", *tags}
    assert list(found["own"]) == [1, 2, 3, 4, 5]
    if "loss" in tags:
        assert found["loss"] == {step: found["own"][step] for step in (1, 3, 5)}


def test_a_metric_that_raises_is_reported_after_the_export(tmp_path):
    metrics = {"bad": lambda session: 1 / 0, "good": lambda session: 7}
    with pytest.raises(ModelError, match=r"'bad' raised ZeroDivisionError(.|\n)*'good': 7"):
        Program(tmp_path / "out", model_metric_ops=metrics).run(1)
    assert served(tmp_path / "out")[0] == pytest.approx(by_hand(1)[1])


def test_an_export_that_cannot_work_is_refused_before_the_first_step(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").write_text("mine")
    program = Program(tmp_path / "out")
    with pytest.raises(StorageError, match="no SavedModel"):
        program.run(1)
    assert program.steps == []

    def model_fn(sync, num_replicas):
        x, keep = tf.placeholder(tf.float32), tf.placeholder(tf.float32, name="keep")
        spec = model_exporter.ModelExportSpec(tmp_path / "other", {"x": x}, {"y": x * keep})
        return dist_base.ModelFnHandler(model_export_spec=spec)

    with pytest.raises(ModelError, match="placeholder 'keep'"):
        dist_base.DistTensorflowRunner(model_fn).run(lambda session, step: True)


@pytest.mark.parametrize("below", [".", "log"])
def test_an_experiment_does_not_train_into_its_export(tmp_path, below):
    model = line(tmp_path / "out" / below)
    spec = model_exporter.ModelExportSpec(tmp_path / "out", features=[tf.feature_column.numeric_column("x")])
    with pytest.raises(ArgumentError, match="Give the export its own"):
        dist_base.Experiment(model, rows(), rows(32, 1), model_export_spec=spec).run()
    assert model.latest_checkpoint() is None
