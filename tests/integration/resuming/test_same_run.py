"""A finished model comes back only for the call that made it, and an interrupted run goes on."""

import functools
import math
import shutil
from pathlib import Path

import keras
import linear
import numpy as np
import pytest
import released_run
import tensorflow as tf
from paths import FIXTURES
from stateful import At, crash

import tensorkiln as tk
from tensorkiln.errors import ArgumentError

kinds = keras.callbacks


def interrupt(model_dir, callbacks=(), **arguments):
    with pytest.raises(tk.TensorkilnError, match="a bug in a callback"):
        linear.fit(model_dir, callbacks=[*callbacks, At(3, crash)], checkpoint_steps=2, **arguments)


def starting_at(draw):
    def build():
        model = linear.build()
        model.set_weights([np.full((2, 1), draw()), np.zeros(1)])
        return model

    return build


def schedule(factor):
    return kinds.LearningRateScheduler(lambda epoch, rate: rate * math.sqrt(factor))


class Scale(kinds.Callback):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def on_epoch_end(self, epoch, logs=None):
        self.model.set_weights([np.multiply(array, self.factor) for array in self.model.get_weights()])


@pytest.mark.slow
@pytest.mark.parametrize("run", [linear.fit, interrupt])
def test_other_first_weights_warm_starts_and_schedules_are_refused(tmp_path, run):
    monday = linear.fit(tmp_path / "monday", export="last")
    same = {"build": starting_at(lambda: 1), "warm_start": monday, "callbacks": [schedule(0.5)]}
    run(tmp_path / "run", **same)
    for change, named in [
        ({"build": starting_at(lambda: 2)}, "the first weights"),
        ({"warm_start": linear.fit(max_steps=1)}, "`warm_start`"),
        ({"warm_start": None}, "`warm_start`"),
        ({"callbacks": [schedule(0.6)]}, "the callbacks of Keras that steer training"),
        ({"export": "best", "monitor": "loss"}, r'the score that export="best" follows \(none then[^;]*'),
        ({"max_steps": 1}, "beyond this call's `epochs` or `max_steps`"),
    ]:
        with pytest.raises(ArgumentError, match=rf"{named}\..*resume=True"):
            linear.fit(tmp_path / "run", **same | change)

    logged = [kinds.CSVLogger(tmp_path / "log.csv"), schedule(0.5)]
    again = linear.fit(tmp_path / "run", **same | {"warm_start": tmp_path / "monday", "callbacks": logged})
    assert linear.weights(again).tolist() == linear.weights(linear.fit(**same)).tolist()


@pytest.mark.slow
def test_a_finished_run_is_refused_for_any_change_that_could_alter_it(tmp_path):
    def decaying(*exempt):
        model = linear.build()
        model.compile(keras.optimizers.SGD(0.1, weight_decay=0.1), "mse")
        model.optimizer.exclude_from_weight_decay(var_names=exempt)
        return model

    same = {"build": decaying, "shuffle": False, "callbacks": [Scale(0.5)]}
    first = linear.fit(tmp_path, **same)
    for change, named in [
        ({"callbacks": [Scale(0.6)]}, "the callback Scale"),
        ({"callbacks": [Scale(0.6)], "epochs": 2}, "the callback Scale"),
        ({"callbacks": []}, "the callback Scale"),
        (
            {"data": {name: values[::-1] for name, values in linear.rows().items()}},
            "the order of the training",
        ),
        ({"build": functools.partial(decaying, "bias")}, "what the model computes"),
    ]:
        with pytest.raises(ArgumentError, match=f"{named}.*resume=True"):
            linear.fit(tmp_path, **same | change)
    assert linear.fit(tmp_path, **same).history == first.history


def dataset(slope):
    return lambda context: tf.data.Dataset.from_tensor_slices(linear.rows(slope=slope)).batch(10)


def through_python(columns):
    same = tf.numpy_function(np.abs, [columns["a"]], tf.float32, stateful=False)
    return {"a": tf.ensure_shape(same, columns["a"].shape), "b": columns["b"]}


UNKNOWABLE = {
    "the rows of the training data": {"data": dataset(2), "batch_size": None},
    "the rows of the validation data": {"validation": dataset(2)},
    "the first weights": {"build": starting_at(lambda: np.random.default_rng().normal())},
    "what the model computes": {"transform": through_python},
    "the callback LearningRateScheduler": {
        "callbacks": [kinds.LearningRateScheduler(lambda epoch: float(Path("/").exists()) / 10)]
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("named", UNKNOWABLE)
def test_what_cannot_be_compared_lets_only_an_unfinished_run_go_on(tmp_path, capsys, named):
    same = UNKNOWABLE[named]
    interrupt(tmp_path, **same)
    first = linear.fit(tmp_path, **same)
    assert "Resuming from step 2." in capsys.readouterr().err
    with pytest.raises(ArgumentError, match=f"cannot be shown to equal it in {named}.*resume=True"):
        linear.fit(tmp_path, **same)
    assert linear.fit(tmp_path, resume=True, **same).history == first.history


@pytest.mark.slow
def test_a_finished_run_on_a_dataset_trains_further_unless_the_old_model_could_come_back(tmp_path):
    linear.fit(tmp_path / "last", data=dataset(2))
    with pytest.raises(ArgumentError, match="the first batch of the training data"):
        linear.fit(tmp_path / "last", data=dataset(-2), epochs=2)
    assert linear.fit(tmp_path / "last", data=dataset(2), epochs=2).step == 8

    best = {"validation": dataset(2), "callbacks": [kinds.EarlyStopping(restore_best_weights=True)]}
    linear.fit(tmp_path / "best", **best)
    with pytest.raises(ArgumentError, match="the rows of the validation data"):
        linear.fit(tmp_path / "best", epochs=2, **best)


@pytest.mark.slow
def test_a_warm_start_that_is_gone_does_not_stop_an_interrupted_run(tmp_path):
    monday = linear.fit(tmp_path / "monday")
    interrupt(tmp_path / "run", warm_start=tmp_path / "monday")
    shutil.rmtree(tmp_path / "monday")
    assert linear.fit(tmp_path / "run", warm_start=tmp_path / "monday").step == 4
    with pytest.raises(ArgumentError, match="cannot be shown to equal it in `warm_start`"):
        linear.fit(tmp_path / "run", warm_start=tmp_path / "monday")
    assert linear.fit(tmp_path / "run", warm_start=monday).step == 4


class Late(keras.Model):
    """Makes its weights at the first call, and reads a table and a variable that are not among them."""

    def __init__(self, kernel=1.0, bias=1.0, entry=1.0, factor=1.0):
        super().__init__()
        self.dense, self.first_bias = (
            keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(kernel)),
            bias,
        )
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [entry, 2.0]), 0.0)
        variable = tf.Variable(factor)
        self.scale = lambda: table.lookup(tf.constant("a")) * variable
        self.compile("sgd", "mse")

    def build(self, shape):
        self.bias = self.add_weight((), keras.initializers.RandomNormal(self.first_bias))

    def call(self, x):
        return self.dense(x + keras.random.normal(tf.shape(x))) * self.scale() + self.bias


@pytest.mark.slow
def test_late_weights_and_what_own_code_reads_are_compared(tmp_path):
    first = linear.fit(tmp_path, Late)
    for change, named in [
        ("kernel", "the first weights"),
        ("bias", "layers that are built late"),
        ("entry", "what the model computes"),
        ("factor", "what the model computes"),
    ]:
        with pytest.raises(ArgumentError, match=f"differs from this call in .*{named}"):
            linear.fit(tmp_path, functools.partial(Late, **{change: 0.5}))
    assert linear.fit(tmp_path, Late, workers=2).history == first.history


def test_a_run_that_the_last_release_left_goes_on(tmp_path, capsys):
    """Never write this fixture anew: it stands for the runs that users have on their disks."""
    old = shutil.copytree(FIXTURES / "run-interrupted", tmp_path / "old")
    with pytest.raises(ArgumentError, match=r"an earlier tensorkiln did not record.*resume=True"):
        released_run.fit(old, max_steps=4, epochs=1)
    result = released_run.fit(old)

    assert "Resuming from step 4." in capsys.readouterr().err
    assert linear.weights(result) == pytest.approx(linear.weights(released_run.fit(None)), abs=1e-5)
    assert len(list(old.glob("checkpoints/*"))) == 5  # it had asked for more than the default
