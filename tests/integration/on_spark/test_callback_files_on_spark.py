"""What Keras's callbacks write on an executor ends up at the caller's paths."""

import csv
import os
from pathlib import Path

import keras
import linear
import pytest
from both_sparks import only_classic, spark  # noqa: F401
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

import tensorkiln as tk


def on_another_disk(folder):
    """The executors here share the driver's disk, so this hides the signs of that from them."""

    def build():
        for probe in folder.rglob(".shared-*"):
            probe.unlink(missing_ok=True)
        return linear.build()

    return build


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spark", "route"),
    [
        ("classic", "sent"),
        pytest.param("classic", "shared", marks=pytest.mark.slow),
        pytest.param("connect", "kept until the end", marks=pytest.mark.slow),
    ],
    indirect=["spark"],
)
def test_the_files_arrive_and_a_resumed_log_goes_on(spark, tmp_path, monkeypatch, capfd, route):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    if route == "kept until the end":
        monkeypatch.setenv("TENSORKILN_DRIVER_HOST", "none")
    build = linear.build if route == "shared" else on_another_disk(tmp_path)

    def fit(epochs):
        logger = keras.callbacks.CSVLogger("log.csv")
        callbacks = [
            keras.callbacks.ModelCheckpoint("saved/epoch-{epoch}/model.keras"),
            keras.callbacks.TensorBoard("board", write_graph=False),
            logger,
            keras.callbacks.LambdaCallback(on_train_end=lambda _: print("logged to", logger.filename)),
        ]
        return linear.fit("run", build, spark=spark, epochs=epochs, callbacks=callbacks, resume=True)

    fit(1)
    result = fit(2)

    assert (f"logged to {tmp_path}/log.csv" in capfd.readouterr().out) == (route == "shared")
    with open("log.csv") as log:
        assert [float(row["loss"]) for row in csv.DictReader(log)] == pytest.approx(result.history["loss"])
    assert Path("saved/epoch-1/model.keras").exists()
    saved = keras.saving.load_model("saved/epoch-2/model.keras")
    assert [*saved.weights[0].numpy().ravel(), *saved.weights[1].numpy()] == list(linear.weights(result))
    events = [event for file in Path("board/train").iterdir() for event in EventFileLoader(str(file)).Load()]
    steps = [event.step for event in events for value in event.summary.value if value.tag == "epoch_loss"]
    assert sorted(steps) == [0, 1]
    assert sorted(os.listdir()) == ["board", "log.csv", "run", "saved"]


@only_classic
def test_a_path_that_the_caller_cannot_write_is_refused(spark):  # noqa: F811
    with pytest.raises(
        tk.TensorkilnError, match="`filename` is in /proc/logs, where this process cannot write"
    ):
        linear.fit(spark=spark, callbacks=[keras.callbacks.CSVLogger("/proc/logs/log.csv")])
