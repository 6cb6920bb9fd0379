"""Which columns reach which inputs and labels, in which structure."""

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from keras import layers, ops
from nested_models import DATA, agreeing, towers, twins
from oracle import seeded

import tensorkiln as tk
from tensorkiln.data.columns.profile import Profile
from tensorkiln.model.inputs import join
from tensorkiln.model.recipe import Input
from tensorkiln.train.settings import Columns, selection_of
from tensorkiln.train.setup.inputs.wiring import make_recipe


def recipe_of(build, features=None, label="y", batch_size=None):
    profile = Profile.of(pa.record_batch({name: values.tolist() for name, values in DATA.items()}))
    columns = Columns(selection_of("features", features), selection_of("label", label))
    return make_recipe(build(), profile, columns, build, print, batch_size=batch_size)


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
