"""A resumed run's callbacks go on as an undisturbed run's do."""

import collections
import dataclasses
import os

import keras
import linear
import numpy as np
import pytest
import tensorflow as tf
from stateful import At, assert_same_run, crash, rank

import tensorkiln as tk

kinds = keras.callbacks


@dataclasses.dataclass
class Tally:
    count: int = 0


class Busy(kinds.ReduceLROnPlateau):
    """Keeps state in every way, and steers by all of it."""

    epochs = 0

    def __init__(self):
        super().__init__("loss", patience=1, min_delta=9)
        self.tally, self.random, self.is_odd = Tally(), np.random.default_rng(0), False
        self.recent = self.alias = collections.deque(maxlen=3)
        self.mixed = {1: [], "opaque": len}

    def on_train_begin(self, logs=None):
        super().on_train_begin(logs)
        self.anchor = self.best_weights = self.model.get_weights()
        self.total = tf.Variable(0.0)

    def on_epoch_begin(self, epoch, logs=None):
        self.is_odd = not self.is_odd

    def on_train_batch_end(self, batch, logs=None):
        self.tally.count += 1
        self.own = getattr(self, "own", 0) + rank()
        self.recent.append(np.float32(logs["loss"]))

    def on_epoch_end(self, epoch, logs=None):
        super().on_epoch_end(epoch, logs)
        self.epochs += 1
        self.mixed[1].append(self.random.normal())
        self.total.assign_add(1.0)
        self.model.layers[0].factor = getattr(self.model.layers[0], "factor", 1) * 2
        assert self.own == rank() * self.tally.count
        numbers = [self.epochs, self.tally.count, self.is_odd, *self.alias, *self.mixed[1], float(self.total)]
        logs["all"] = float(sum(numbers) + self.model.layers[0].factor + self.best_weights[0].sum())
        self.best_weights = self.model.get_weights()
        self.model.set_weights([(a + b) / 2 for a, b in zip(self.anchor, self.best_weights, strict=True)])


def counting_schedule():
    calls, seen = 0, []

    def schedule(epoch, rate):
        nonlocal calls
        calls += 1
        seen.append(epoch)
        return 0.1 / (calls + len(seen))

    return kinds.LearningRateScheduler(schedule)


@pytest.mark.slow
@pytest.mark.parametrize("step", [6, 8])
def test_callbacks_keep_their_plain_state(tmp_path, capsys, step):
    def fit(name, *more, **changes):
        callbacks = [counting_schedule(), Busy(), *more]
        return linear.fit(tmp_path / name, callbacks=callbacks, epochs=4, workers=2, **changes)

    expected = fit("whole")
    with pytest.raises(tk.TensorkilnError, match="a bug in a callback"):
        fit("stopped", At(step + 1, crash), checkpoint_steps=step)

    assert fit("stopped").history == expected.history
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")
    assert "afresh" not in capsys.readouterr().err


class Keeping(kinds.Callback):
    def __init__(self, token):
        super().__init__()
        self.token, self.kept = token, None

    def on_train_begin(self, logs=None):
        self.secret, self.total = os.environ.get("UNSET", "secret"), self.params["epochs"]

    def on_epoch_end(self, epoch, logs=None):
        logs["total"], self.kept, self.last = self.total, self.model.get_weights(), iter(())

    def on_train_end(self, logs=None):
        self.model.set_weights(self.kept)


@pytest.mark.slow
def test_only_what_training_changed_is_stored_and_what_cannot_be_is_named(tmp_path, capsys):
    def fit(**totals):
        return linear.fit(tmp_path, callbacks=[Keeping("secret")], resume=True, **totals)

    assert linear.weights(fit(max_steps=6)).tolist() == linear.weights(fit(max_steps=6)).tolist()
    assert fit(epochs=3).history["total"] == [2, 3, 3]
    assert "start afresh: 'Keeping.last'." in capsys.readouterr().err
    assert not [path for path in tmp_path.glob("checkpoints/*/*") if b"secret" in path.read_bytes()]
