"""A file gives what its table gives."""

import keras
import numpy as np
import pandas as pd
import pytest

import tensorkiln as tk
from tensorkiln.errors import DataError


def zip_model():
    x, code = keras.Input((1,), name="x"), keras.Input((1,), dtype="string", name="zip")
    hot = keras.layers.StringLookup(vocabulary=["02134", "90210"], output_mode="one_hot")(code)
    model = keras.Model([x, code], keras.layers.Dense(1)(keras.layers.Concatenate()([x, hot])))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


@pytest.mark.slow
def test_a_csv_trains_evaluates_and_scores_as_its_table_does(tmp_path):
    frame = pd.DataFrame({"x": np.arange(30) / 32, "zip": ["02134", "90210", "90210"] * 10})
    frame["y"] = frame.x + (frame.zip == "02134")
    path = tmp_path / "rows.csv"
    frame.to_csv(path, index=False, sep=";", decimal=",", encoding="utf-16")
    options = {"label": "y", "batch_size": 8, "shuffle": False, "verbose": False}
    expected = tk.fit(zip_model, frame, validation=frame, **options)
    frame.to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    result = tk.fit(zip_model, path, validation=[str(tmp_path / "rows.jsonl")], workers=2, **options)
    assert result.metrics == pytest.approx(expected.metrics, rel=1e-5)
    assert tk.evaluate(result, path)["loss"] == pytest.approx(expected.metrics["val_loss"], rel=1e-5)
    frame.to_csv(tmp_path / "bare", index=False, header=False, sep=":")
    bare = tk.csv(tmp_path / "bare", sep=":", header=False, names=frame.columns)
    told = tk.fit(zip_model, bare, validation={"val": bare}, **options)
    assert told.metrics == pytest.approx(expected.metrics, rel=1e-5)
    assert tk.evaluate(result, bare)["loss"] == pytest.approx(expected.metrics["val_loss"], rel=1e-5)
    assert tk.vocabulary(bare, "zip") == tk.vocabulary(path, "zip")
    scored = tk.predict(result, path)
    assert tk.predict(result, bare).equals(scored)
    assert scored["zip"].to_pylist() == list(frame.zip)
    np.testing.assert_allclose(scored["prediction"], tk.predict(expected, frame).prediction, rtol=1e-4)

    path.write_text("x,zip,y\n0.5,02134,1\n12%,90210,0\n")
    for call in (lambda: tk.fit(zip_model, path, **options), lambda: tk.predict(result, path)):
        with pytest.raises(DataError, match=r"line 3 of .* has '12%'"):
            call()
