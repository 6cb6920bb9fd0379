"""On a Keras that passes a hook by, `fit` and `evaluate` refuse."""

import functools

import keras
import linear
import pytest

import tensorkiln as tk


def build_on_changed_keras():
    keras.layers.BatchNormalization.call = lambda self, inputs, training=None: inputs + self.beta
    return linear.build()


@pytest.mark.parametrize("action", ["fit", "evaluate"])
def test_the_refusal_names_the_hook_and_the_version(action):
    run = linear.fit if action == "fit" else functools.partial(tk.evaluate, linear.fit(), linear.rows())
    with pytest.raises(tk.TensorkilnError, match=f"Keras {keras.__version__} .*'batch_moments'.*pip install"):
        run(build=build_on_changed_keras)
