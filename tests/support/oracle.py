"""Plain single-process Keras, against which `fit` is judged."""

from unittest import mock

import keras
import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.driver.display import Display

QUICK = {"export": False, "summaries": False, "verbose": False}


def rows(count=23):
    """Columns for regression ("y"), for two classes ("c") and for three ("k"), with weights ("w")."""
    rng = np.random.default_rng(count)
    x = rng.normal(size=(count, 3)).astype("float32")
    y = x @ np.float32([[1], [-2], [0.5]]) + rng.normal(size=(count, 1)).astype("float32")
    weights = rng.uniform(0.1, 2, count).astype("float32")
    return {"x": x, "y": y, "c": np.float32(y > 0), "k": rng.integers(0, 3, count), "w": weights}


def seeded(build):
    keras.utils.set_random_seed(0)
    return build()


def assert_same_weights(model, expected, tolerance=1e-5):
    for ours, theirs in zip(model.weights, expected.weights, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), tolerance, tolerance, err_msg=ours.path)


def assert_same_logs(logs, expected, tolerance=1e-5):
    assert logs.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(logs[name], values, tolerance, tolerance, err_msg=name)


def assert_parity(
    build, data, x, y=None, sample_weight=None, *, validates=False, splits=True, tolerance=1e-5, **given
):
    """Trains on `data` with `fit`, and on the same rows as `x` and `y` with Keras. Returns both.

    `splits` says whether the workers must share each step, or the chief must run it whole.
    """
    shared = {"epochs": 2, "batch_size": 7, "shuffle": False, "class_weight": None}
    shared |= {name: given.pop(name) for name in list(given) if name in shared}
    validation = data if validates else None
    given = QUICK | {"workers": 2} | given
    with mock.patch.object(Display, "say", autospec=True, side_effect=Display.say) as say:
        result = tk.fit(build, data, validation=validation, **shared, **given)
    on_the_chief = [call.args[1] for call in say.call_args_list if "Worker 0 runs each" in call.args[1]]
    assert bool(on_the_chief) == (given["workers"] > 1 and not splits), on_the_chief
    model = seeded(build)
    if isinstance(y, list | dict):
        model.run_eagerly = True  # traced, Keras weighs each output's reported loss by how it was traced
    held_out = (x, y, sample_weight) if validates else None
    history = model.fit(x, y, sample_weight=sample_weight, validation_data=held_out, verbose=0, **shared)
    assert_same_weights(result.model, model, tolerance)
    assert_same_logs(result.history, history.history, tolerance)
    return result, model


def refusal(match, build, data, **given):
    with pytest.raises(tk.TensorkilnError, match=match) as caught:
        tk.fit(build, data, **(QUICK | given))
    return caught.value
