"""Every callback that Keras ships survives a resume, and the export holds the weights that were scored."""

import http.server
import json
import os
import signal
import threading

import keras
import linear
import numpy as np
import pytest
import tensorflow as tf
from stateful import At, assert_same_run, crash

import tensorkiln as tk
from tensorkiln.runs import RunFolder

kinds = keras.callbacks
HELD_OUT = linear.rows(slope=1)
"""Training passes this slope on its way, so the best epoch is not the last."""


def build():
    model = linear.build()
    model.set_weights([np.zeros((2, 1)), np.zeros(1)])
    model.compile(keras.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.7), "mse")
    return model


def history(folder, url):
    own = kinds.History()
    return [
        own,
        kinds.LambdaCallback(
            on_train_end=lambda logs: (folder / "history.json").write_text(
                json.dumps([own.epoch, own.history])
            )
        ),
    ]


def halving_weights(folder, url):
    def halve(epoch, logs):
        callback.model.set_weights(
            [array / 2 if epoch == 1 else array for array in callback.model.get_weights()]
        )

    callback = kinds.LambdaCallback(on_epoch_begin=halve)
    return [callback]


SHIPPED = {
    "Callback": lambda folder, url: [kinds.Callback()],
    "CallbackList": lambda folder, url: [
        kinds.CallbackList([kinds.ReduceLROnPlateau(patience=2, min_delta=9)])
    ],
    "CSVLogger": lambda folder, url: [kinds.CSVLogger(folder / "log.csv")],
    "EarlyStopping": lambda folder, url: [
        kinds.EarlyStopping(patience=3, min_delta=9, restore_best_weights=True)
    ],
    "History": history,
    "LambdaCallback": halving_weights,
    "LearningRateScheduler": lambda folder, url: [
        kinds.LearningRateScheduler(lambda epoch, rate: rate * 0.9)
    ],
    "ModelCheckpoint": lambda folder, url: [
        kinds.ModelCheckpoint(folder / "best.weights.h5", save_best_only=True, save_weights_only=True),
        kinds.ModelCheckpoint(folder / "{epoch}-{batch}.weights.h5", save_freq=5, save_weights_only=True),
    ],
    "ProgbarLogger": lambda folder, url: [kinds.ProgbarLogger()],
    "ReduceLROnPlateau": lambda folder, url: [kinds.ReduceLROnPlateau(patience=2, cooldown=1, min_delta=9)],
    "RemoteMonitor": lambda folder, url: [kinds.RemoteMonitor(url, f"/{folder.name}", send_as_json=True)],
    "SwapEMAWeights": lambda folder, url: [kinds.SwapEMAWeights(swap_on_epoch=True)],
    "TensorBoard": lambda folder, url: [kinds.TensorBoard(folder / "board", update_freq=1)],
    "TerminateOnNaN": lambda folder, url: [kinds.TerminateOnNaN()],
}
REFUSED = ["BackupAndRestore", *(["OrbaxCheckpoint"] if hasattr(kinds, "OrbaxCheckpoint") else [])]


@pytest.fixture
def monitor():
    """A server for RemoteMonitor: its URL, and the last logs that it got for each path and epoch."""
    posted = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            logs = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            posted.setdefault(self.path[1:], {})[logs["epoch"]] = logs
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever)
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}", posted
        server.shutdown()
        thread.join()


def vector(model):
    return np.concatenate([array.ravel() for array in model.get_weights()])


def written(folder):
    """What the callbacks left in a folder."""
    found = {path.name: path.read_text() for path in (*folder.glob("*.csv"), *folder.glob("*.json"))}
    for path in folder.glob("*.h5"):
        model = build()
        model.optimizer.build(model.trainable_weights)
        model.load_weights(path)
        found[path.name] = vector(model).tolist()
    for path in sorted(folder.glob("board/train/events*")):
        for event in tf.compat.v1.train.summary_iterator(str(path)):
            for value in event.summary.value:
                if value.tag.endswith("loss"):
                    found[value.tag, event.step] = float(tf.make_ndarray(value.tensor))
    return found


def test_every_callback_that_keras_ships_is_covered():
    assert {name for name, kind in vars(kinds).items() if isinstance(kind, type)} == {*SHIPPED, *REFUSED}


@pytest.mark.parametrize("name", REFUSED)
def test_callbacks_that_keep_checkpoints_of_their_own_are_refused(name):
    unmade = object.__new__(getattr(kinds, name))  # making an OrbaxCheckpoint needs Orbax
    for given in (unmade, kinds.CallbackList([unmade])):
        with pytest.raises(tk.TensorkilnError, match=f"{name} would compete.*model_dir"):
            linear.fit(callbacks=[given])


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [pytest.param(list(SHIPPED), id="all")]
    + [pytest.param([name], id=name, marks=pytest.mark.slow) for name in SHIPPED],
)
def test_an_interrupted_run_equals_an_undisturbed_one_and_exports_what_was_scored(tmp_path, monitor, names):
    url, posted = monitor

    def fit(name, *more, epochs=6, **changes):
        folder = tmp_path / name
        folder.mkdir(exist_ok=True)
        callbacks = [*(each for kind in names for each in SHIPPED[kind](folder, url)), *more]
        arguments = {"validation": HELD_OUT, "epochs": epochs, "workers": 2, "export": "best"} | changes
        return linear.fit(folder / "run", build, callbacks=callbacks, **arguments)

    expected = fit("whole")
    fit("stopped", epochs=1)
    with pytest.raises(tk.TensorkilnError, match="a bug in a callback"):
        fit("stopped", At(10, crash), checkpoint_steps=7)  # the second epoch's end is then repeated
    result = fit("stopped")

    assert_same_run(tmp_path / "stopped" / "run", tmp_path / "whole" / "run")
    assert linear.weights(result).tobytes() == linear.weights(expected).tobytes()
    assert written(tmp_path / "stopped") == written(tmp_path / "whole")
    assert bool(written(tmp_path / "whole")) == bool(
        {"CSVLogger", "History", "ModelCheckpoint", "TensorBoard"} & set(names)
    )
    assert posted.get("stopped") == posted.get("whole")
    assert bool(posted) == ("RemoteMonitor" in names)
    scores = tk.predict(result.export_dir, HELD_OUT)["prediction"]
    assert np.mean((scores - HELD_OUT["y"]) ** 2) == pytest.approx(min(result.history["val_loss"]), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("swap_on_epoch", [False, True])
@pytest.mark.parametrize("patience", [1, 9])
def test_swapping_ends_with_the_weights_of_plain_keras(swap_on_epoch, patience):
    def arguments():
        callbacks = [kinds.SwapEMAWeights(swap_on_epoch), kinds.EarlyStopping(patience=patience, min_delta=9)]
        return {"callbacks": callbacks, "epochs": 3, "batch_size": 10, "shuffle": False, "verbose": False}

    def pair(rows):
        return np.stack([rows["a"], rows["b"]], 1), rows["y"]

    plain = build()
    expected = plain.fit(*pair(linear.rows()), validation_data=pair(HELD_OUT), **arguments()).history
    result = linear.fit(None, build, validation=HELD_OUT, **arguments())

    assert result.history == {name: pytest.approx(values, 1e-4) for name, values in expected.items()}
    assert linear.weights(result) == pytest.approx(vector(plain), abs=1e-5)


@pytest.mark.slow
def test_the_best_weights_are_the_swapped_ones_also_for_a_part_of_an_epoch(tmp_path):
    arguments = {"validation": linear.rows(), "max_steps": 6, "export": "best"}
    first, again = (
        linear.fit(tmp_path, build, callbacks=[kinds.SwapEMAWeights()], **arguments) for _ in range(2)
    )
    assert linear.loss_of(linear.weights(first), linear.rows()) == pytest.approx(
        first.metrics["val_loss"], 1e-5
    )
    assert again.export_dir == first.export_dir


@pytest.mark.slow
def test_sigterm_within_a_validation_saves_the_raw_weights(tmp_path):
    driver = os.getpid()
    stopper = kinds.LambdaCallback(
        on_test_begin=lambda logs: [os.kill(pid, signal.SIGTERM) for pid in (driver, os.getpid())]
    )
    previous = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        with pytest.raises(tk.TensorkilnError, match="stopped by SIGTERM"):
            linear.fit(
                tmp_path / "stopped", build, validation=HELD_OUT, callbacks=[kinds.SwapEMAWeights(), stopper]
            )
    finally:
        signal.signal(signal.SIGTERM, previous)
    linear.fit(tmp_path / "unswapped", build)

    ours, theirs = (RunFolder(tmp_path / name).latest().arrays for name in ("stopped", "unswapped"))
    assert ours["model/weights/0"].tobytes() == theirs["model/weights/0"].tobytes()
