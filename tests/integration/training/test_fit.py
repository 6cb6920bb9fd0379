import os
import sys

import keras
import numpy as np
import pytest

import tensorkiln as tk


def linear():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_fit_evaluate_and_predict_agree(workers):
    a, b = np.random.default_rng(0).normal(size=(2, 200))
    data = {"a": a, "b": b, "y": 2 * a - b}
    result = tk.fit(linear, data, label="y", validation=data, epochs=3, workers=workers)

    predicted = tk.predict(result, data)["prediction"]
    assert result.step == 21
    assert result.metrics["val_loss"] == pytest.approx(np.mean((predicted - data["y"]) ** 2), rel=1e-4)
    assert result.metrics["val_loss"] < result.history["loss"][0] / 100
    assert tk.evaluate(result.export_dir, data, workers=2)["loss"] == pytest.approx(
        result.metrics["val_loss"], rel=1e-4
    )
    np.testing.assert_allclose(result.model(np.stack([a, b], 1))[:, 0], predicted, atol=1e-6)


@pytest.mark.skipif(sys.platform != "linux", reason="nodes are forked only on Linux")
def test_workers_are_forks_of_a_process_that_has_imported_tensorflow(tmp_path):
    def build():
        (tmp_path / str(os.getpid())).write_text(" ".join(sys.orig_argv))
        return linear()

    tk.fit(build, {"a": [0.0, 1.0], "b": [1.0, 0.0], "y": [1.0, 2.0]}, label="y", workers=2, export=False)
    assert ["fork_server" in file.read_text() for file in tmp_path.iterdir()] == [True, True]
