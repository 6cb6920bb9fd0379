"""A run that stops and goes on is the run that never stopped."""

import os
import shutil
import signal

import keras
import linear
import numpy as np
import pytest
import stateful
import tensorflow as tf
from events import assert_no_step_twice
from frozen_run import frozen_run
from paths import FIXTURES
from stateful import At, assert_same_run, crash
from stores import one_megabyte

import tensorkiln as tk
from tensorkiln.errors import StorageError
from tensorkiln.runs import RunFolder


@pytest.fixture
def survived_sigterm():
    """With a handler of the user's, fit hands the signal on and then raises."""
    received = []
    previous = signal.signal(signal.SIGTERM, lambda *_: received.append(True))
    yield received
    signal.signal(signal.SIGTERM, previous)


def preemption():
    """As a scheduler does it: to the driver and the workers at once."""
    driver = os.getpid()
    return lambda *_: [os.kill(pid, signal.SIGTERM) for pid in (driver, os.getpid())]


def saved_steps(model_dir):
    return [each["step"] for each in RunFolder(model_dir).describe()["checkpoints"]]


@pytest.mark.slow
def test_every_way_to_stop_leads_to_the_same_bits(tmp_path, survived_sigterm):
    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    expected = stateful.fit(whole, epochs=9, patience=4)
    assert expected.step == 50  # EarlyStopping acted, and so did ReduceLROnPlateau
    assert expected.history["learning_rate"][3] == pytest.approx(0.05 * 0.99**4 * 0.9)

    def fit(*callbacks, **changes):
        return stateful.fit(stopped, *callbacks, epochs=9, patience=4, **changes)

    assert fit(max_steps=13).history["learning_rate"] == expected.history["learning_rate"][:2]
    assert fit(max_steps=20).step == 20
    with pytest.raises(tk.TensorkilnError, match="a bug in a callback"):
        fit(At(36, crash), checkpoint_steps=11)
    assert saved_steps(stopped)[-1] == 33
    with pytest.raises(tk.TensorkilnError, match="stopped by SIGTERM"):
        fit(At(40, preemption()))
    assert (saved_steps(stopped)[-1], survived_sigterm) == (40, [True])
    result = fit()

    assert_same_run(stopped, whole)
    assert result.history == expected.history
    assert linear.weights(result).tobytes() == linear.weights(expected).tobytes()
    assert_no_step_twice(stopped)


class Duel(keras.Model):
    """Two optimizers of its own, and noise from Keras's global generator."""

    def __init__(self, rate=0.1):
        super().__init__()
        self.players = [keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]) for _ in range(2)]
        self.first, self.second = keras.optimizers.Adam(rate), keras.optimizers.Adam(rate)
        self.compile()

    def call(self, x):
        return self.players[0](x) + self.players[1](x)

    def train_step(self, data):
        x, y = data
        for player, optimizer in zip(self.players, (self.first, self.second), strict=True):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(x + keras.random.normal(tf.shape(x)))[:, 0] - y) ** 2)
            optimizer.apply(tape.gradient(loss, player.trainable_weights), player.trainable_weights)
        return {"loss": loss}


def compiled_with(optimizer, **options):
    model = linear.build(layers=lambda: [keras.layers.Dropout(0.2)])
    model.compile(optimizer, "mse", **options)
    return model


def scaled(rate=0.1):
    return compiled_with(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(rate)))


def dataset(context):
    return tf.data.Dataset.from_tensor_slices(linear.rows(20, context.rank)).batch(5)


KINDS = {
    "own train_step": {"build": Duel},
    "loss scaling": {"build": scaled},
    "accumulation": {
        "build": lambda: compiled_with(
            keras.optimizers.Adam(0.1, gradient_accumulation_steps=3, use_ema=True)
        )
    },
    "eager": {"build": lambda: compiled_with("adam", run_eagerly=True)},
    "dataset": {"data": dataset, "batch_size": None},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_other_kinds_of_run_resume_to_the_same_bits(tmp_path, kind):
    arguments = KINDS[kind] | {"workers": 2, "epochs": 2}
    linear.fit(tmp_path / "whole", **arguments)
    linear.fit(tmp_path / "stopped", max_steps=5, **arguments)
    linear.fit(tmp_path / "stopped", **arguments)
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("build", [Duel, scaled])
def test_the_rate_of_any_optimizer_is_compared_and_can_be_changed(tmp_path, build):
    first = linear.fit(tmp_path, build)
    with pytest.raises(tk.TensorkilnError, match="differs from this call in the optimizer"):
        linear.fit(tmp_path, lambda: build(0.0), epochs=2)
    result = linear.fit(tmp_path, lambda: build(0.0), epochs=2, resume=True)
    assert (result.step, linear.weights(result).tolist()) == (8, linear.weights(first).tolist())


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["last step", "last validation", "a checkpoint's validation"])
def test_sigterm_loses_no_validation(tmp_path, survived_sigterm, moment):
    preempt = preemption()
    stopper = {
        "last step": At(3, preempt),
        "last validation": keras.callbacks.LambdaCallback(
            on_test_begin=lambda logs: int(stopper.model.optimizer.iterations) == 3 and preempt()
        ),
        "a checkpoint's validation": keras.callbacks.LambdaCallback(on_test_begin=preempt),
    }[moment]
    arguments = {
        "validation": linear.rows(),
        "max_steps": 3,
        "checkpoint_steps": 2,
        "evaluate_checkpoints": True,
    }
    with pytest.raises(tk.TensorkilnError, match="stopped by SIGTERM"):
        linear.fit(tmp_path, callbacks=[stopper], **arguments)
    result = linear.fit(tmp_path, **arguments)

    assert [each["step"] for each in result.evaluations] == [2, 3]
    assert result.metrics["val_loss"] == pytest.approx(
        linear.loss_of(linear.weights(result), linear.rows()), 1e-5
    )
    assert_no_step_twice(tmp_path)


@pytest.mark.slow
def test_totals(tmp_path, capsys):
    first = linear.fit(tmp_path, epochs=2, export="last")
    assert "No step was trained" not in capsys.readouterr().err
    for total in ({"epochs": 2, "workers": 2}, {"max_steps": 8}, {"max_steps": 5, "resume": True}):
        again = linear.fit(tmp_path, export="last", **total)
        assert "No step was trained" in capsys.readouterr().err
        assert (again.step, again.history, again.export_dir) == (8, first.history, first.export_dir)
    assert os.listdir(tmp_path / "export") == ["1"]

    longer = linear.fit(tmp_path, epochs=3, max_steps=100, export="last")
    assert (longer.step, longer.history["loss"][:2]) == (12, first.history["loss"])
    afresh = linear.fit(tmp_path, resume=False, export="last")
    assert (afresh.step, afresh.history["loss"]) == (4, first.history["loss"][:1])
    assert sorted(os.listdir(tmp_path / "export")) == ["1", "2", "3"]


@pytest.mark.slow
@pytest.mark.parametrize("chooser", ["export", "EarlyStopping"])
def test_a_run_that_ended_within_an_epoch_gives_the_same_model_again(tmp_path, chooser):
    arguments = {"validation": linear.rows(), "max_steps": 6, "export": "best"}
    if chooser == "EarlyStopping":
        arguments |= {
            "export": "last",
            "callbacks": [keras.callbacks.EarlyStopping(restore_best_weights=True)],
        }
    first, again = linear.fit(tmp_path, **arguments), linear.fit(tmp_path, **arguments)

    assert linear.loss_of(linear.weights(first), linear.rows()) == pytest.approx(
        first.metrics["val_loss"], 1e-5
    )
    assert (again.export_dir, again.history) == (first.export_dir, first.history)


@pytest.mark.slow
def test_another_worker_count_repeats_the_epoch_with_the_weights_so_far(tmp_path, capsys):
    halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    first = linear.fit(tmp_path, max_steps=6, workers=2, callbacks=[halving])
    seen = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: batch or np.save(tmp_path / "w", seen.model.get_weights()[0])
    )
    result = linear.fit(tmp_path, epochs=2, callbacks=[halving, seen])

    assert (
        "Epoch 2 starts again with the weights so far, because the number of workers changed from 2 to 1"
        in capsys.readouterr().err
    )
    assert result.step == 10
    assert np.array_equal(np.load(tmp_path / "w.npy").ravel(), linear.weights(first)[:2])
    assert result.history["learning_rate"] == pytest.approx([0.05, 0.025])


@pytest.mark.slow
def test_resume_true_takes_the_new_learning_rate(tmp_path, capsys):
    first = linear.fit(tmp_path, max_steps=2)
    result = linear.fit(tmp_path, lambda: linear.build(rate=0.0), epochs=2, resume=True)

    assert "with changes in the optimizer's learning_rate" in capsys.readouterr().err
    assert result.step == 8
    assert np.array_equal(linear.weights(result), linear.weights(first))
    assert linear.fit(tmp_path, lambda: compiled_with("adam"), epochs=3, resume=True).step == 12
    assert "so it starts afresh" in capsys.readouterr().err
    with pytest.raises(tk.TensorkilnError, match=r"not the one that was saved.*resume=False"):
        linear.fit(tmp_path, lambda: linear.build(layers=lambda: [keras.layers.Dense(3)]), resume=True)


@pytest.mark.slow
def test_scores_on_other_rows_do_not_keep_the_old_weights_in_first_place(tmp_path):
    keeping = [keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True)]
    linear.fit(tmp_path, validation=linear.rows(), epochs=4, callbacks=keeping)
    other = linear.rows(slope=-30)
    result = linear.fit(tmp_path, data=other, validation=other, epochs=5, callbacks=keeping, resume=True)

    assert result.metrics["val_loss"] > result.history["val_loss"][3]
    assert linear.loss_of(linear.weights(result), other) == pytest.approx(result.metrics["val_loss"], 1e-5)


@pytest.mark.slow
def test_when_checkpoints_are_saved_and_how_many_stay(tmp_path):
    linear.fit(tmp_path / "steps", max_steps=11, checkpoint_steps=2, keep_checkpoints=4)
    assert saved_steps(tmp_path / "steps") == [6, 8, 10, 11]
    linear.fit(tmp_path / "steps", max_steps=12)
    assert saved_steps(tmp_path / "steps") == [8, 10, 11, 12]
    linear.fit(tmp_path / "steps", max_steps=13, keep_checkpoints=2)
    assert saved_steps(tmp_path / "steps") == [12, 13]
    each_step = At(0, crash)  # a batch hook makes every round one step long
    linear.fit(tmp_path / "seconds", max_steps=5, checkpoint_seconds=1e-9, callbacks=[each_step], workers=2)
    assert saved_steps(tmp_path / "seconds") == [3, 4, 5]


def test_a_damaged_checkpoint_is_skipped_and_none_whole_is_an_error(tmp_path, caplog):
    def damage(path):
        path.write_bytes(bytes(path.stat().st_size))

    expected = linear.fit(tmp_path, epochs=2, checkpoint_steps=3)
    damage(max(tmp_path.glob("checkpoints/*/arrays.bin")))
    result = linear.fit(tmp_path, epochs=2)
    assert "Skipping it" in caplog.text
    assert (result.history, linear.weights(result).tolist()) == (
        expected.history,
        linear.weights(expected).tolist(),
    )
    assert_no_step_twice(tmp_path)

    for path in tmp_path.glob("checkpoints/*/arrays.bin"):
        damage(path)
    with pytest.raises(StorageError, match="No checkpoint of the run is whole"):
        linear.fit(tmp_path, epochs=3)


def test_a_full_disk_is_a_clear_error_and_loses_nothing(tmp_path):
    def fit(**arguments):
        return linear.fit(
            tmp_path, lambda: linear.build(0.001, layers=lambda: [keras.layers.Dense(40_000)]), **arguments
        )

    with one_megabyte(tmp_path):
        if not os.path.ismount(tmp_path):
            pytest.skip("needs the right to mount a small file system")
        fit(max_steps=1)
        with pytest.raises(StorageError, match="disk is full"):
            fit(max_steps=8, checkpoint_steps=2)
        assert fit(max_steps=1).step == 1


def test_a_second_live_run_is_refused(tmp_path):
    def second_run(model):
        with pytest.raises(StorageError, match=str(driver)):
            linear.fit(tmp_path)
        (tmp_path / "refused").touch()

    driver = os.getpid()
    assert linear.fit(tmp_path, callbacks=[At(2, second_run)]).step == 4
    assert (tmp_path / "refused").exists()


def test_a_run_folder_of_format_1_still_resumes(tmp_path, capsys):
    """Never write this fixture anew: it stands for the runs that users have on their disks."""
    old = shutil.copytree(FIXTURES / "run-v1", tmp_path / "old")
    result = frozen_run(old, 7)

    said = capsys.readouterr().err
    assert "Resuming from step 5." in said
    assert "starts a" not in said
    expected = frozen_run(tmp_path / "new", 7)
    assert result.history["loss"] == pytest.approx(expected.history["loss"], 1e-5)
    assert linear.weights(result) == pytest.approx(linear.weights(expected), abs=1e-5)


@pytest.mark.slow
def test_sigterm_does_not_undo_a_callbacks_stop(tmp_path, survived_sigterm):
    preempt = preemption()

    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 1:
                self.model.stop_training = True
                preempt()

    with pytest.raises(tk.TensorkilnError, match="stopped by SIGTERM"):
        linear.fit(tmp_path, callbacks=[Stop()], epochs=2)
    assert linear.fit(tmp_path, epochs=2, resume=True).step == 2
