"""TensorBoard events, `tensorkiln inspect`, the plot and the progress output of a real run."""

import json
import os
import pty
import re
import sys
import termios
from concurrent.futures import ThreadPoolExecutor

import keras
import linear
import matplotlib
import pytest
import tensorflow as tf
from events import assert_no_step_twice, read_events
from stateful import At, crash

import tensorkiln as tk
from tensorkiln.cli import main


class Probe(keras.layers.Layer):
    def call(self, x):
        tf.summary.scalar("probe", tf.reduce_mean(x))
        return x


def probed():
    model = linear.build(layers=lambda: [Probe()])
    model.compile(keras.optimizers.SGD(0.1), "mse", metrics=["mae"])
    return model


@pytest.mark.slow
def test_events_hold_every_curve_once_after_a_failure(tmp_path):
    arguments = {"validation": linear.rows(), "epochs": 4, "workers": 2, "checkpoint_steps": 7}
    arguments |= {"summaries": "histograms", "summary_steps": 5, "export": "last"}
    with pytest.raises(tk.TensorkilnError, match="a bug"):
        linear.fit(tmp_path, probed, callbacks=[At(13, crash)], **arguments)
    assert read_events(tmp_path)["val_loss"][-1][0] == 12
    result = linear.fit(tmp_path, probed, **arguments)

    assert_no_step_twice(tmp_path)
    events = {tag: dict(points) for tag, points in read_events(tmp_path).items()}
    ends = [4, 8, 12, 16]
    for name in ("loss", "mae", "val_loss", "val_mae"):
        assert [events[name][step] for step in ends] == pytest.approx(result.history[name])
    assert list(events["sequential/probe/probe"]) == [1, 5, 10, 15]
    for step in ends:
        assert events["learning_rate"][step] == pytest.approx(0.1)
        assert events["speed/rows_per_second"][step] > 0
        shares = [events[f"time_share/{part}"][step] for part in ("input", "compute", "exchange")]
        assert min(shares) > 0
        assert sum(shares) == pytest.approx(1)
        assert events["weights/out/kernel"][step][:, 2].sum() == 2


def test_a_model_that_writes_summaries_exports_although_a_default_writer_is_set(tmp_path):
    def build():
        tf.summary.create_file_writer(str(tmp_path / "own")).set_as_default(step=0)
        return probed()

    result, rows = linear.fit(tmp_path / "run", build, export="last"), linear.rows()
    scored = tk.predict(result.export_dir, rows)["prediction"]
    a, b, bias = linear.weights(result)
    assert scored.ravel() == pytest.approx(a * rows["a"] + b * rows["b"] + bias, abs=1e-5)


def test_summaries_can_be_turned_off(tmp_path):
    assert linear.fit(tmp_path, probed, summaries=False).step == 4
    assert not (tmp_path / "logs").exists()


def test_inspect_and_plot_show_the_run(tmp_path, capsys):
    sets = {"day": linear.rows(), "night": linear.rows(seed=1)}
    result = linear.fit(tmp_path, probed, validation=sets, epochs=3, checkpoint_steps=5, export="last")
    main(["inspect", str(tmp_path), "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (report["step"], report["epoch"], report["workers"], report["leased"]) == (12, 3, 1, False)
    assert (report["history"], report["evaluations"]) == (result.history, result.evaluations)
    assert [each["step"] for each in report["checkpoints"]] == [5, 10, 12]
    assert report["exports"] == [result.export_dir]
    main(["inspect", str(tmp_path)])
    assert re.search(r"step +12\n.*night_mae.*step 10 .*export/1", capsys.readouterr().out, re.DOTALL)

    matplotlib.use("agg")
    figure = result.plot()
    drawn = {
        axes.get_title(): {line.get_label(): list(line.get_ydata()) for line in axes.lines}
        for axes in figure.axes
    }
    assert drawn == {
        name: {prefix + name: result.history[prefix + name] for prefix in ("", "day_", "night_")}
        for name in ("loss", "mae")
    }


@pytest.mark.slow
def test_without_a_terminal_progress_is_a_line_an_epoch(capsys):
    linear.fit(epochs=2, validation=linear.rows(), workers=2)
    out, err = capsys.readouterr()
    lines = [line for line in err.split("\n") if "val_loss" in line]
    assert out == ""
    assert "\r" not in err
    assert len(lines) == 2
    assert re.fullmatch(r"epoch 2/2  step 8/8  [\d,]+ rows/s  loss \S+  val_loss \S+", lines[1])

    linear.fit(verbose=False, features=["a", "b"])
    assert capsys.readouterr() == ("", "")


@pytest.mark.slow
@pytest.mark.parametrize("size", [(24, 60), (0, 0)], ids=["narrow", "of unknown size"])
def test_on_a_terminal_there_is_one_bar_and_it_is_cleared(monkeypatch, size):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, size)

    def screen():
        data = b""
        while not data.endswith(b"END"):
            data += os.read(ours, 4096)
        return data.decode()

    with ThreadPoolExecutor() as reader, open(theirs, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        reading = reader.submit(screen)
        try:
            linear.fit(epochs=2, features=["a", "b"])
        finally:
            print("END", end="", file=terminal, flush=True)
        written = reading.result()
    os.close(ours)

    bars = [each for each in written.split("\r") if "|" in each]
    assert re.match(r"epoch 2/2  step 8/8 \|[█#]{12}\|", bars[-1])
    assert max(map(len, bars)) < (size[1] or 80)
    assert written.count("\n") == 2
    assert written.split("\r")[-2].isspace()
