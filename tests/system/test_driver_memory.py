"""The driver passes a model on in chunks, so its memory does not grow with the model."""

import subprocess
import sys

import pytest

SCRIPT = """
import re, sys
from pathlib import Path

import tensorkiln as tk

folder, megabytes = Path(sys.argv[1]), int(sys.argv[2])
data = {"id": list(range(8)), "y": [1.0] * 8}


def build():
    import keras

    table = keras.layers.Embedding(megabytes << 12, 64)
    model = keras.Sequential([keras.Input((), dtype="int64"), table, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def fit(name, **arguments):
    return tk.fit(build, data, label="y", model_dir=folder / name, summaries=False, verbose=False, **arguments)


first = fit("a")
resumed = fit("a", epochs=2, export=False)
warmed = fit("b", warm_start=first.export_dir)
assert (first.step, resumed.step, warmed.step) == (1, 2, 1)
losses = [tk.evaluate(model, data, verbose=False)["loss"] for model in (folder / "a", warmed)]
assert losses[0] == losses[1] < resumed.metrics["loss"] < first.metrics["loss"]
warmed.export(folder / "copy")
assert sum(file.stat().st_size for file in folder.glob("copy/variables/*")) > megabytes << 20
print(re.search(r"VmHWM:\\s*(\\d+) kB", Path("/proc/self/status").read_text())[1])
"""


def peak_megabytes(folder, megabytes):
    command = [sys.executable, "-c", SCRIPT, str(folder / str(megabytes)), str(megabytes)]
    return int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()[-1]) / 1024


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_the_peak_of_fit_resume_warm_start_evaluate_and_export_does_not_grow(tmp_path):
    assert peak_megabytes(tmp_path, 160) < peak_megabytes(tmp_path, 32) + 32
