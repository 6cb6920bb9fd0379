"""Inputs and labels in tuples and nested dicts, and outputs that share a name, as plain Keras takes them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from nested_models import DATA, agreeing, towers, twins
from oracle import QUICK, assert_parity, assert_same_weights, seeded

import tensorkiln as tk

X, Y, C, K = (DATA[name] for name in "xyck")


TOWERS_X = (X, {"kind": K, "pair": (DATA["w"][:, None], X[:, :1])})
TOWERS_Y = (Y, {"class": C})


@pytest.mark.slow
def test_a_subclassed_model_takes_and_gives_nested_structures():
    data = DATA | {"first": X[:, 0]}
    given = {"features": ["x", {"kind": "k", "pair": [["w"], ["first"]]}], "label": ["y", {"class": "c"}]}
    result, model = assert_parity(towers, data, TOWERS_X, TOWERS_Y, batch_size=7, export="last", **given)
    value, rest = model(TOWERS_X)
    scored = tk.predict(result, data)
    np.testing.assert_allclose(scored["output_0"], value[:, 0], atol=1e-5)
    np.testing.assert_allclose(scored["output_1_class"], rest["class"][:, 0], atol=1e-5)
    loss = pytest.approx(model.evaluate(TOWERS_X, TOWERS_Y, verbose=0)[0], rel=1e-5)
    renamed = {"label": ["z", {"class": "c"}], "build": towers, "verbose": False}
    assert tk.evaluate(result.export_dir, data | {"z": Y, "y": -Y}, **renamed)["loss"] == loss


def test_a_dataset_may_yield_them():
    def dataset(context=None):
        return tf.data.Dataset.from_tensor_slices((TOWERS_X, TOWERS_Y, DATA["w"])).batch(7)

    result, model = tk.fit(towers, dataset, validation=dataset, **QUICK), seeded(towers)
    history = model.fit(dataset(), validation_data=dataset(), shuffle=False, verbose=0).history
    assert_same_weights(result.model, model)
    assert result.history["val_loss"] == pytest.approx(history["val_loss"], rel=1e-5)


def test_a_list_of_inputs_with_no_label_is_not_taken_for_x_and_y():
    assert_parity(agreeing, DATA, (X, Y), workers=1)


def test_outputs_that_share_a_name_have_the_names_under_which_they_are_scored():
    label = {"heads_1": "c", "heads_0": "y"}
    result, model = assert_parity(twins, DATA, X, (Y, C), label=label, export="last", workers=1)
    scored = tk.predict(result, DATA)
    np.testing.assert_allclose([scored["heads_0"], scored["heads_1"]], np.squeeze(model(X)), atol=1e-5)


def test_the_rows_of_a_sharded_dataset_are_in_order_in_the_global_batch():
    def build():
        model = keras.Sequential([keras.Input((3,)), layers.Dense(1)])
        model.compile("sgd", lambda y, predicted: ops.square(ops.cumsum(predicted, axis=0) - y))
        return model

    def dataset(context):
        return tf.data.Dataset.from_tensor_slices((X[:13], Y[:13])).shard(context.size, context.rank).batch(3)

    result, model = tk.fit(build, dataset, workers=2, **QUICK), seeded(build)
    model.fit(X[:13], Y[:13], batch_size=6, shuffle=False, verbose=0)
    assert_same_weights(result.model, model)
