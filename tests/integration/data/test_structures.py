"""Inputs and labels in tuples and nested dicts, and outputs that share a name, as plain Keras takes them."""

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from keras import layers, ops
from oracle import QUICK, assert_parity, assert_same_weights, rows, seeded

import tensorkiln as tk
from tensorkiln.data.columns.profile import Profile
from tensorkiln.model.inputs import join
from tensorkiln.model.recipe import Input
from tensorkiln.train.settings import Columns, selection_of
from tensorkiln.train.setup.inputs.wiring import make_recipe

DATA = rows(14)
X, Y, C, K = (DATA[name] for name in "xyck")


def recipe_of(build, features=None, label="y", batch_size=None):
    profile = Profile.of(pa.record_batch({name: values.tolist() for name, values in DATA.items()}))
    columns = Columns(selection_of("features", features), selection_of("label", label))
    return make_recipe(build(), profile, columns, build, print, batch_size=batch_size)


@keras.saving.register_keras_serializable("structures")
class Towers(keras.Model):
    def __init__(self, **keywords):
        super().__init__(**keywords)
        self.wide, self.kinds, self.head = layers.Dense(1), layers.Embedding(3, 1), layers.Dense(1, "sigmoid")

    def call(self, inputs):
        wide, deep = inputs
        value = self.wide(wide) + self.kinds(deep["kind"])
        return value, {"class": self.head(value * deep["pair"][1] + deep["pair"][0])}


def towers():
    model = Towers()
    model.compile(keras.optimizers.SGD(0.05), ["mse", "binary_crossentropy"])
    return model


TOWERS_X = (X, {"kind": K, "pair": (DATA["w"][:, None], X[:, :1])})
TOWERS_Y = (Y, {"class": C})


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


class Agreeing(keras.Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        assert y is None
        return ops.mean(ops.square(y_pred - x[1]))


def agreeing():
    inputs = [keras.Input((3,), name="x"), keras.Input((1,), name="y")]
    model = Agreeing(inputs, layers.Dense(1)(layers.Concatenate()(inputs)))
    model.compile("sgd")
    return model


def test_a_list_of_inputs_with_no_label_is_not_taken_for_x_and_y():
    assert_parity(agreeing, DATA, (X, Y), workers=1)


def twins():
    inside, x = keras.Input((3,)), keras.Input((3,), name="x")
    heads = keras.Model(inside, [layers.Dense(1)(inside), layers.Dense(1)(inside)], name="heads")
    model = keras.Model(x, heads(layers.Rescaling(0.5)(x)))
    model.compile("sgd", ["mse", "mae"])
    return model


def test_outputs_that_share_a_name_have_the_names_under_which_they_are_scored():
    label = {"heads_1": "c", "heads_0": "y"}
    result, model = assert_parity(twins, DATA, X, (Y, C), label=label, export="last", workers=1)
    scored = tk.predict(result, DATA)
    np.testing.assert_allclose([scored["heads_0"], scored["heads_1"]], np.squeeze(model(X)), atol=1e-5)


@pytest.mark.parametrize("label", [["y", "c"], [["y"], ["c"]], {1: "c", 0: "y"}])
def test_or_their_labels_come_in_order(label):
    recipe = recipe_of(twins, label=label)
    assert {name: group[0].column for name, group in recipe.labels.items()} == {"[0]": "y", "[1]": "c"}


def test_a_functional_model_takes_columns_by_position():
    recipe = recipe_of(agreeing, [["w", "k", "c"], "y"], None)
    assert {each.name: each.sources for each in recipe.inputs} == {"x": ("w", "k", "c"), "y": ("y",)}


@pytest.mark.parametrize(
    ("build", "given", "message"),
    [
        (twins, {"label": {"heads": "y"}}, "'heads', which is no output.*'heads_0', 'heads_1'"),
        (
            agreeing,
            {"features": [["x"], ["y"], ["w"]]},
            r"at \[2\], but the model has its inputs at \[0\], \[1\]",
        ),
        (towers, {"features": {0: "x", 2: "k"}}, "`features` must be"),
        (towers, {"features": {0: "x", "kind": "k"}}, "`features` must be"),
        (towers, {"features": [["x"], []]}, "`features` must be"),
        (towers, {"features": ["x", 3]}, "`features` must be"),
    ],
)
def test_a_structure_that_does_not_fit_is_refused(build, given, message):
    with pytest.raises(tk.TensorkilnError, match=message):
        recipe_of(build, **given)


def positive(x):
    tf.debugging.assert_positive(tf.abs(x))
    return x


@pytest.mark.parametrize(
    "demanding",
    [
        positive,
        lambda x: ops.reshape(x, (-1, 2, 3)),
        lambda x: tf.ensure_shape(x, (6, 3)),
        lambda x: x / x.shape[0],
        lambda x: ops.reshape(x.numpy(), (-1, 2, 3)),
    ],
    ids=["values", "pairs", "fixed batch", "static batch", "eager"],
)
def test_what_a_model_demands_of_its_batch_does_not_hide_the_columns_that_it_reads(demanding):
    class Model(keras.Model):
        def call(self, inputs, training=False):
            total = ops.sum(demanding(inputs["x"])) + inputs["w"]
            return total + inputs["c"] if training else total

    assert list(recipe_of(Model, batch_size=6).features) == ["x", "w", "c"]


def test_looking_for_columns_leaves_the_real_models_layers_and_seeds_alone():
    shared = layers.IntegerLookup()

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.lookup, self.dense = shared, layers.Dense(1)

        def call(self, inputs):
            return self.lookup(inputs["k"]), self.dense(inputs["x"])

    seeded(Model)
    expected = layers.Dense(1).kernel_initializer((2, 2))
    assert list(seeded(lambda: recipe_of(Model)).features) == ["k", "x"]
    got = layers.Dense(1).kernel_initializer((2, 2))
    np.testing.assert_array_equal(got, expected)
    assert shared.get_vocabulary(include_special_tokens=False) == []


@pytest.mark.parametrize(("shapes", "target"), [([(), ()], (2,)), ([(2,), ()], (3,)), ([(4,)], (2, 2))])
def test_joined_columns_keep_a_fixed_batch_size(shapes, target):
    joined = tf.function(
        lambda *columns: join(columns, Input("x", ("a", "b")[: len(shapes)], "float32", target))
    )
    traced = joined.get_concrete_function(*(tf.TensorSpec((5, *shape)) for shape in shapes))
    assert traced.structured_outputs.shape == (5, *target)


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
