import csv
import json

import keras
import linear
import numpy as np
import pytest
from stateful import At, assert_same_run, rank

import tensorkiln as tk


class Diary(keras.callbacks.Callback):
    """Writes each worker's hooks to a file of its own."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.lines = folder, []

    def on_epoch_end(self, epoch, logs=None):
        self.lines.append([epoch, dict(logs), float(self.model.optimizer.learning_rate)])

    def on_train_end(self, logs=None):
        weights = [array.tolist() for array in self.model.get_weights()]
        (self.folder / f"{rank()}.json").write_text(json.dumps([self.lines, weights, self.params]))


def diary(folder, worker):
    return json.loads((folder / f"{worker}.json").read_text())


def test_keras_callbacks_act_as_in_plain_keras_and_write_once(tmp_path):
    data, against = linear.rows(), linear.rows(slope=0.7)

    def callbacks(name):
        return [
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.5),
            keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True),
            keras.callbacks.CSVLogger(tmp_path / f"{name}.csv", append=True),
            keras.callbacks.ModelCheckpoint(tmp_path / f"{name}.keras", save_best_only=True),
        ]

    def build():
        model = linear.build()
        model.set_weights([np.zeros((2, 1)), np.zeros(1)])
        return model

    def pair(rows):
        return np.stack([rows["a"], rows["b"]], 1), rows["y"]

    arguments = {"epochs": 30, "batch_size": 40}
    plain = build()
    expected = plain.fit(
        *pair(data), validation_data=pair(against), callbacks=callbacks("plain"), verbose=0, **arguments
    ).history
    result = linear.fit(
        None,
        build,
        validation=against,
        workers=2,
        callbacks=[*callbacks("ours"), Diary(tmp_path)],
        **arguments,
    )

    assert 4 < len(expected["loss"]) < 30
    assert result.history == {name: pytest.approx(values, 1e-4) for name, values in expected.items()}
    best = np.concatenate([array.ravel() for array in plain.get_weights()])
    assert linear.weights(result) == pytest.approx(best, abs=1e-5)
    saved = keras.saving.load_model(tmp_path / "ours.keras").get_weights()
    assert np.concatenate([array.ravel() for array in saved]) == pytest.approx(best, abs=1e-5)
    with (tmp_path / "ours.csv").open() as file:
        assert [float(row["val_loss"]) for row in csv.DictReader(file)] == result.history["val_loss"]
    assert diary(tmp_path, 0) == diary(tmp_path, 1)


@pytest.mark.slow
def test_what_one_worker_decides_holds_for_all(tmp_path):
    def decide(model):
        if rank() == 0:
            model.optimizer.learning_rate = 0.25
        else:
            model.stop_training = True

    arguments = {"max_steps": 11, "workers": 2, "callbacks": [At(6, decide), Diary(tmp_path)]}
    result = linear.fit(tmp_path / "run", **arguments)

    lines, _, params = diary(tmp_path, 1)
    assert (result.step, lines[-1][2], params["epochs"], params["steps"]) == (6, 0.25, 3, 4)
    assert diary(tmp_path, 0) == diary(tmp_path, 1)
    assert linear.fit(tmp_path / "run", resume=True, **arguments).step == 6


@pytest.mark.slow
def test_hooks_come_in_the_order_of_plain_keras(tmp_path):
    def recorder(path):
        def hook(name):
            def note(self, *arguments, logs=None):
                with path.open("a") as file:
                    print(name, *(each for each in arguments if isinstance(each, int)), file=file)

            return note

        stages = ("train", "epoch", "train_batch", "test", "test_batch")
        names = [f"on_{stage}_{end}" for stage in stages for end in ("begin", "end")]
        return type("Recorder", (keras.callbacks.Callback,), {name: hook(name) for name in names})()

    data = linear.rows(25)
    pair = np.stack([data["a"], data["b"]], 1), data["y"]
    linear.build().fit(
        *pair,
        validation_data=pair,
        batch_size=10,
        epochs=2,
        verbose=0,
        callbacks=[recorder(tmp_path / "plain")],
    )
    linear.fit(data=data, validation=data, epochs=2, callbacks=[recorder(tmp_path / "ours")])
    assert (tmp_path / "ours").read_text() == (tmp_path / "plain").read_text()


def test_only_batch_hooks_make_the_loop_go_step_by_step(tmp_path):
    def saves(name, *callbacks):
        # Such a short interval saves after every round of steps.
        arguments = {"checkpoint_seconds": 1e-9, "keep_checkpoints": 40, "batch_size": 2}
        linear.fit(tmp_path / name, callbacks=callbacks, **arguments)
        return len(list((tmp_path / name / "checkpoints").iterdir()))

    per_epoch = keras.callbacks.ModelCheckpoint(tmp_path / "m.keras"), keras.callbacks.TerminateOnNaN()
    assert saves("epoch", *per_epoch, Diary(tmp_path)) < 20
    assert saves("batch", keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)) == 20


def test_callbacks_know_the_direction_of_a_named_sets_metric():
    stopping = keras.callbacks.EarlyStopping("contrary_loss", patience=2)
    result = linear.fit(validation={"contrary": linear.rows(slope=-9)}, epochs=9, callbacks=[stopping])
    assert result.step == 12


@pytest.mark.slow
def test_keras_own_tensorboard_callback_writes_once(tmp_path):
    linear.fit(validation=linear.rows(), workers=2, callbacks=[keras.callbacks.TensorBoard(tmp_path)])
    assert sorted(path.parent.name for path in tmp_path.glob("*/events*")) == ["train", "validation"]


def layered():
    base, head = (
        keras.layers.Dense(units, name=name, kernel_initializer=keras.initializers.GlorotUniform(units))
        for name, units in (("base", 3), ("head", 1))
    )
    model = keras.Sequential([keras.Input((2,)), base, head])
    model.compile(keras.optimizers.SGD(0.05, momentum=0.5), "mse", metrics=["mae"])
    return model


def acting(**hooks):
    """A callback whose hooks are called with the model, and then with their own arguments."""

    def method(hook):
        return lambda self, *arguments, **keywords: hook(self.model, *arguments, **keywords)

    return type("Acting", (keras.callbacks.Callback,), {name: method(hook) for name, hook in hooks.items()})()


def freeze(model, *_):
    model.get_layer("base").trainable = False


def recompile(model, *_):
    freeze(model)
    model.compile(keras.optimizers.Adam(0.02), "mae")
    model.make_train_function(force=True)


def look(model, epoch, logs):
    logs["earlier"] = sum(model.history.history.get("loss", [])) + sum(model.history.epoch)
    logs["held"] = float(model.get_metrics_result()["mae"])


def steer_by_metrics(model, batch, logs):
    model.optimizer.learning_rate = 0.02 * float(model.get_metrics_result()["mae"])
    if batch == 1:
        model.reset_metrics()


def squash(model, logs):
    model.get_layer("head").activation = keras.activations.tanh


ACTS = {
    "reads the history and the metrics": {"on_epoch_end": look},
    "reads and resets the running metrics": {"on_train_batch_end": steer_by_metrics},
    "freezes as training begins": {"on_train_begin": freeze},
    "compiles as training begins": {"on_train_begin": recompile},
    "freezes when that has no effect": {"on_epoch_end": lambda model, epoch, logs: epoch and freeze(model)},
    "changes what validation computes": {"on_test_begin": squash},
    "stops evaluating": {
        "on_test_batch_end": lambda model, batch, logs: setattr(model, "stop_evaluating", batch)
    },
    "stops as an epoch begins": {
        "on_epoch_begin": lambda model, epoch, logs: setattr(model, "stop_training", epoch)
    },
    "evaluates by itself": {
        "on_epoch_end": lambda model, epoch, logs: logs.update(
            own=model.evaluate(np.eye(2), np.ones(2), verbose=0)[0]
        )
    },
}


class WholeBatch(keras.layers.Layer):
    """Needs a fixed number of rows, so worker 0 runs each step for all."""

    def call(self, x):
        return x + 0.1 * keras.ops.reshape(keras.ops.arange(x.shape[0], dtype=x.dtype), (x.shape[0], 1))


def unsplit():
    model = keras.Sequential([keras.Input((2,), batch_size=10), WholeBatch(), *layered().layers])
    model.compile(keras.optimizers.SGD(0.05, momentum=0.5), "mse", metrics=["mae"])
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("act", "build"), [*((act, layered) for act in ACTS), *((act, unsplit) for act in list(ACTS)[:3])]
)
def test_a_callback_sees_and_changes_the_model_as_in_plain_keras(act, build):
    data = linear.rows()
    pair = np.stack([data["a"], data["b"]], 1), data["y"]
    arguments = {"epochs": 3, "batch_size": 10, "shuffle": False, "verbose": False}
    plain = build()
    expected = plain.fit(*pair, validation_data=pair, callbacks=[acting(**ACTS[act])], **arguments).history
    result = linear.fit(None, build, validation=data, workers=2, callbacks=[acting(**ACTS[act])], **arguments)

    assert result.history == {name: pytest.approx(values, 1e-4) for name, values in expected.items()}
    weights = np.concatenate([array.ravel() for array in plain.get_weights()])
    assert linear.weights(result) == pytest.approx(weights, abs=1e-5)


@pytest.mark.slow
def test_the_history_and_a_compile_as_training_begins_survive_a_resume(tmp_path):
    def with_mae(model, logs):
        freeze(model)
        model.compile(keras.optimizers.Adam(0.02), "mse", metrics=["mae"])

    def fit(name, **total):
        callback = acting(on_train_begin=with_mae, on_epoch_end=look)
        return linear.fit(tmp_path / name, layered, callbacks=[callback], **total)

    expected = fit("whole", epochs=3)
    fit("stopped", max_steps=6)
    assert fit("stopped", epochs=3).history == expected.history
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hooks", "words"),
    [
        ({"on_epoch_end": recompile}, "Acting compiles the model again in on_epoch_end.*warm_start"),
        ({"on_test_end": lambda model, logs: model.make_test_function(force=True)}, "force=True"),
        ({"on_epoch_begin": freeze}, "changes what the model computes.*on_train_begin"),
        (
            {"on_train_batch_begin": lambda model, *_: setattr(model.optimizer, "momentum", 0.9)},
            "keras.Variable",
        ),
        (
            {"on_train_begin": lambda model, logs: model.get_layer("base").enable_lora(1)},
            "adds or replaces weights",
        ),
    ],
)
def test_a_change_that_the_steps_would_miss_is_refused(hooks, words):
    with pytest.raises(tk.TensorkilnError, match=words):
        linear.fit(None, layered, validation=linear.rows(), epochs=2, callbacks=[acting(**hooks)])


class Scale(keras.layers.Layer):
    factor = 1.0

    def call(self, x):
        return x * self.factor


def test_a_number_that_a_callback_sets_is_in_every_form_of_the_model(tmp_path):
    def build():
        return linear.build(layers=lambda: [Scale(name="scale")])

    def calibrate(model, logs):
        model.get_layer("scale").factor = np.float32(3)

    data = linear.rows()
    result = linear.fit(tmp_path, build, callbacks=[acting(on_train_end=calibrate)])
    expected = linear.loss_of(linear.weights(result) * [3, 3, 1], data)

    assert result.model.get_layer("scale").factor == 3
    for model in (result, tmp_path):
        assert tk.evaluate(model, data, build=build)["loss"] == pytest.approx(expected, 1e-5)


@pytest.mark.slow
def test_a_change_that_build_cannot_repeat_is_only_in_the_export():
    data = linear.rows()
    result = linear.fit(None, layered, callbacks=[acting(on_train_end=squash)], export="last")

    assert 0 < np.abs(tk.predict(result, data)["prediction"]).max() <= 1
    with pytest.raises(tk.TensorkilnError, match="A callback changed what the model predicts"):
        _ = result.model


def test_a_tensor_as_stop_training_stops_all_workers():
    class Stop(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.stop_training = keras.ops.equal(epoch, 1)

    assert linear.fit(epochs=5, workers=2, callbacks=[Stop()]).step == 8
