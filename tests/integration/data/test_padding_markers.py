"""Counting layers and ragged inputs get each row's own items, and never what `fit` pads."""

import json

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from keras import layers, ops
from oracle import QUICK, assert_parity, assert_same_weights, seeded

import tensorkiln as tk
from tensorkiln.data.columns.convert import to_numpy
from tensorkiln.data.columns.markers import marker
from tensorkiln.data.columns.profile import Profile
from tensorkiln.model.graphs import tensor_spec
from tensorkiln.model.inputs import assembler
from tensorkiln.model.recipe import Recipe, feature_key
from tensorkiln.train.settings import Columns
from tensorkiln.train.setup.inputs.wiring import make_recipe
from tensorkiln.train.wired_model import WiredModel

# "" and 0, with which the lists are padded, are items too.
WORDS = [["a"], [], ["b", "", "b", "z"], ["", "a"]]
IDS = [[1], [], [2, 0, 2, 3], [1, 0]]


def wired(build, data, validation=None, **given):
    """The model as `fit` wires it, and all of the rows as one batch."""
    model, rows, columns = build(), pa.record_batch(data), Columns(**given)
    profiles = [Profile.of(pa.record_batch(each)) for each in (data, validation) if each]
    recipe = make_recipe(model, profiles[0], columns, build, print, padded=profiles)
    assert Recipe.from_json(json.loads(json.dumps(recipe.to_json()))) == recipe
    arrays = {feature_key(name): tf.constant(to_numpy(rows[name], s)) for name, s in recipe.features.items()}
    return WiredModel(model, recipe, assembler(recipe, columns.transform)), arrays


def outputs(model, arrays):
    """Called eagerly and traced, which must agree."""
    specs = {key: tensor_spec(spec) for key, spec in model.recipe.specs.items()}
    traced = tf.function(model.forward, input_signature=[specs], autograph=False)
    eager, graph = (ops.convert_to_numpy(call(arrays)) for call in (model.forward, traced))
    np.testing.assert_array_equal(eager, graph)
    return eager


def functional(encode, dtype, shape=(None,), **keywords):
    def build():
        given = keras.Input(shape, dtype=dtype, name="items", **keywords)
        return keras.Model(given, encode(given))

    return build


def alone(encode, rows, dtype):
    return np.concatenate([ops.convert_to_numpy(encode(tf.constant([row], dtype))) for row in rows])


def strings(**keywords):
    return layers.StringLookup(vocabulary=["a", "b"], **keywords)


def integers(**keywords):
    return layers.IntegerLookup(vocabulary=[0, 1, 2, 3], **keywords)


def encoded(indices, mode="count"):
    return layers.CategoryEncoding(6, mode)(indices)


COUNTERS = {
    "multi_hot": ("string", lambda x: strings(output_mode="multi_hot")(x)),
    "wide": ("string", lambda x: strings(output_mode="count", max_tokens=7, pad_to_max_tokens=True)(x)),
    "tf_idf": ("string", lambda x: strings(output_mode="tf_idf", idf_weights=[0.3, 0.7])(x)),
    "mask and buckets": (
        "string",
        lambda x: strings(output_mode="count", mask_token="z", num_oov_indices=3)(x),
    ),
    "sparse": ("string", lambda x: strings(output_mode="count", sparse=True)(x)),
    "no buckets": ("int64", lambda x: integers(output_mode="count", num_oov_indices=0)(x)),
    "hashed": ("string", lambda x: layers.Hashing(5, output_mode="count", salt=7)(x)),
    "hashed with a mask": ("int32", lambda x: layers.Hashing(5, mask_value=0, output_mode="multi_hot")(x)),
    "floats": ("float32", encoded),
    "after a lookup": ("string", lambda x: encoded(strings(mask_token="")(x))),
    "after Hashing": ("int64", lambda x: encoded(layers.Hashing(6)(x), "multi_hot")),
    "cast and cut": ("float32", lambda x: encoded(ops.cast(x, "int32")[:, :3])),
    "twice": ("int32", lambda x: encoded(ops.concatenate([x, x], axis=1)) + encoded(x, "multi_hot")),
}


@pytest.mark.parametrize("length", [None, 6])
@pytest.mark.parametrize("name", COUNTERS)
def test_a_counting_layer_gives_what_it_gives_for_the_unpadded_list(name, length):
    dtype, encode = COUNTERS[name]
    rows, pad = (WORDS, "") if dtype == "string" else (IDS, 0)
    model, arrays = wired(functional(encode, dtype, (length,)), {"items": rows}, pad={"items": pad})
    np.testing.assert_array_equal(outputs(model, arrays), alone(encode, rows, dtype))
    assert model.recipe.exact == ("items",)


class Late(keras.Model):
    """It makes its layer when first called, and shares it between two columns."""

    def build(self, _):
        self.encode = integers(output_mode="count")

    def call(self, inputs):
        return self.encode(inputs["seen"]) - 10 * self.encode(inputs["items"])


def test_so_does_one_that_a_subclassed_model_makes_late():
    model, arrays = wired(Late, {"items": IDS, "seen": IDS[::-1]})
    counts = alone(integers(output_mode="count"), IDS, "int64")
    np.testing.assert_array_equal(outputs(model, arrays), counts[::-1] - 10 * counts)


def test_a_transform_sees_the_pad_value_and_its_result_is_counted_without_it():
    def transform(columns):
        return {"items": (columns["raw"] + 1) % 4, "total": tf.reduce_sum(columns["raw"], axis=1)}

    def build():
        items, total = keras.Input((None,), dtype="int32", name="items"), keras.Input((1,), name="total")
        return keras.Model([items, total], ops.concatenate([encoded(items), total], axis=1))

    model, arrays = wired(build, {"raw": IDS}, transform=transform, pad={"raw": 100})
    got = outputs(model, arrays)
    np.testing.assert_array_equal(got[:, :6], alone(lambda x: encoded((x + 1) % 4), IDS, "int32"))
    assert got[:, 6].tolist() == [301, 400, 7, 201]
    assert model.recipe.exact == ()


def embedded(indices):
    return ops.sum(layers.Embedding(9, 6)(indices), axis=1)


@pytest.mark.parametrize(
    ("encode", "dtype", "given", "message"),
    [
        (
            lambda x: encoded(x) + embedded(x),
            "int32",
            {},
            "would count the padding of column 'items'.*ragged=True",
        ),
        (lambda x: integers(output_mode="count")(x % 3), "int64", {}, "mask_token="),
        (lambda x: encoded(x[:, -2:]), "int64", {}, "would count"),
        (encoded, "uint8", {}, "int32"),
        (encoded, "int64", {"transform": lambda c: {"items": tf.sort(c["items"])}}, "would count"),
        (lambda x: x, "float32", {"transform": lambda c: {"items": encoded(c["items"])}}, "would count"),
        (lambda x: embedded(layers.Hashing(9)(x)), "int64", {}, "would hash.*mask_value=0"),
        (
            lambda x: embedded(layers.Hashing(9, mask_value=0)(x)),
            "int64",
            {"pad": {"items": -1}},
            "mask_value=-1",
        ),
    ],
)
def test_padding_that_would_be_counted_or_hashed_is_refused(encode, dtype, given, message):
    with pytest.raises(tk.TensorkilnError, match=message):
        wired(functional(encode, dtype), {"items": IDS}, **given)


def test_it_is_refused_only_if_there_is_padding_that_the_layer_does_not_mask():
    hashing = functional(lambda x: embedded(layers.Hashing(9)(x)), "int64")
    wired(hashing, {"items": [[1, 2], [3, 4]]})
    with pytest.raises(tk.TensorkilnError, match="would hash"):
        wired(hashing, {"items": [[1, 2], [3, 4]]}, validation={"items": IDS})
    wired(functional(lambda x: embedded(layers.Hashing(9)(x[:, :1])), "int64"), {"items": [[1], [3, 4]]})
    wired(functional(lambda x: embedded(layers.Hashing(9, mask_value=0)(x)), "int64"), {"items": IDS})

    def count(x):
        return layers.IntegerLookup(vocabulary=[1, 2], mask_token=0, output_mode="count")(x)

    model, arrays = wired(functional(lambda x: count(x) + ops.sum(x, 1, True), "int64"), {"items": IDS})
    np.testing.assert_array_equal(outputs(model, arrays), alone(count, IDS, "int64") + np.c_[[1, 0, 7, 1]])


def test_a_custom_step_that_reads_the_lists_itself_is_never_handed_markers():
    class Summing(keras.Model):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return ops.mean(y_pred) - ops.sum(x)

    def build():
        items = keras.Input((None,), name="items")
        model = Summing(items, layers.Dense(1)(encoded(items)))
        model.compile("sgd")
        return model

    with pytest.raises(tk.TensorkilnError, match="would count"):
        wired(build, {"items": IDS})


@pytest.mark.parametrize(
    ("dtype", "rows"), [("string", [["a", marker("string")], []]), ("int64", [[marker("int64")], []])]
)
def test_an_item_that_equals_the_marker_is_an_error(dtype, rows):
    with pytest.raises(tk.TensorkilnError, match="reserved for padding"):
        wired(functional(layers.Hashing(3, output_mode="count"), dtype), {"items": rows})


@pytest.mark.parametrize(
    ("dtype", "shape", "rows", "ragged_rank"),
    [
        ("string", (None,), WORDS, 1),
        ("uint8", (None,), IDS, 1),
        ("bool", (None,), [[False], [], [True, False]], 1),
        ("float32", (None, 2), [[[0, 0], [1, 2]], [], [[0, 3]]], 1),
        ("int64", (None, None), [[[1, 0], []], [], [[]], [[], [0], []]], 2),
        ("int32", (3,), [[1, 2, 0], [0, 0, 0]], 1),
    ],
)
def test_a_ragged_input_gets_the_lists_as_they_are(dtype, shape, rows, ragged_rank):
    model, arrays = wired(functional(layers.Identity(), dtype, shape, ragged=True), {"items": rows})
    got, expected = model.inputs(arrays), tf.ragged.constant(rows, dtype, ragged_rank)
    assert (got.to_list(), got.dtype, got.ragged_rank) == (expected.to_list(), dtype, ragged_rank)


def test_a_ragged_input_takes_columns_side_by_side_and_the_results_of_a_transform():
    data = {"a": IDS, "b": [[10 * n for n in row] for row in IDS]}
    model, arrays = wired(functional(layers.Identity(), "int64", (None, 2), ragged=True), data)
    assert model.inputs(arrays).to_list() == [[[n, 10 * n] for n in row] for row in IDS]

    build = functional(layers.Identity(), "int64", ragged=True)
    model, arrays = wired(build, data, transform=lambda c: {"items": c["a"] + c["b"] + 1})
    assert model.inputs(arrays).to_list() == [[11 * n + 1 for n in row] for row in IDS]
    with pytest.raises(tk.TensorkilnError, match=r"ragged=True.*item by item"):
        wired(build, data, transform=lambda c: {"items": c["a"][:, ::-1]})


def masked_by_hand(x):
    vectors = layers.Embedding(9, 2)(layers.Hashing(9)(x))
    return ops.sum(vectors * ops.cast(x != 0, "float32")[..., None], axis=1)


@pytest.mark.parametrize("length", [None, 6])
@pytest.mark.parametrize("encode", [masked_by_hand, lambda x: layers.Embedding(9, 2)(layers.Hashing(9)(x))])
def test_hashed_padding_that_is_shown_to_be_harmless_is_not_refused(encode, length):
    model, _ = wired(functional(encode, "int64", (length,)), {"items": IDS}, pad={"items": 0})
    assert not model.recipe.features["items"].marked


def test_a_model_that_only_runs_eagerly_must_mask_what_it_counts():
    class Eager(keras.Model):
        def __init__(self, mask):
            super().__init__()
            self.encode = strings(output_mode="count", mask_token=mask)

        def call(self, items):
            return self.encode(tf.constant(items.numpy()))

    wired(lambda: Eager(""), {"items": WORDS})
    with pytest.raises(tk.TensorkilnError, match=r"would count.*mask_token=b?''"):
        wired(lambda: Eager(None), {"items": WORDS})


@pytest.mark.parametrize(
    ("masks", "layer", "is_said"),
    [(True, layers.GlobalAveragePooling1D, False), (False, lambda: layers.Dense(1), True)],
)
def test_a_ragged_input_is_padded_if_keras_cannot_compute_the_model_on_ragged_lists(
    masks, layer, is_said, capsys
):
    def build():
        model = functional(
            lambda x: layer()(layers.Embedding(4, 1, mask_zero=masks)(x)), "int64", ragged=True
        )()
        model.compile("sgd", "mse")
        return model

    model, arrays = wired(build, {"items": IDS, "y": [1.0] * 4}, label="y")
    assert model.inputs(arrays).numpy().tolist() == [[*row, *[0] * (4 - len(row))] for row in IDS]
    assert ("fails on ragged tensors" in capsys.readouterr().out) == is_said


def bags():
    genres = keras.Input((5,), dtype="string", name="genres")
    items = keras.Input((None,), dtype="int64", name="items", ragged=True)
    counts = strings(output_mode="count")(genres)
    total = layers.Lambda(lambda v: tf.reduce_sum(v, axis=1), output_shape=(2,))(
        layers.Embedding(4, 2)(items)
    )
    model = keras.Model([genres, items], layers.Dense(1)(layers.Concatenate()([counts, total])))
    model.compile(keras.optimizers.SGD(0.05), "mse")
    return model


@pytest.mark.slow
def test_training_validation_and_the_export_agree_with_keras_on_ragged_lists():
    data = {"genres": WORDS * 3, "items": IDS[::-1] * 3, "y": np.linspace(0, 1, 12, dtype="float32")}
    x = [tf.ragged.constant(data["genres"]), tf.ragged.constant(data["items"], "int64")]
    given = {"label": "y", "pad": {"genres": ""}, "export": "last", "validates": True}
    result, model = assert_parity(bags, data, x, data["y"], **given)
    expected = model(x).numpy()[:, 0]
    np.testing.assert_allclose(tk.predict(result, data)["prediction"], expected, atol=1e-5)
    assert not any("call" in vars(layer) for layer in result.model.layers)

    loaded = tf.saved_model.load(result.export_dir)
    for genres, items, score in zip(data["genres"][:4], data["items"], expected, strict=False):
        unpadded = {"genres": tf.constant([genres], tf.string), "items": tf.constant([items], tf.int64)}
        assert float(loaded.signatures["serving_default"](**unpadded)["prediction"][0, 0]) == pytest.approx(
            score, abs=1e-5
        )


@pytest.mark.slow
def test_an_adapted_vocabulary_holds_no_padding_and_scores_are_those_of_validation():
    def build():
        lookup = layers.IntegerLookup(max_tokens=8, output_mode="tf_idf", pad_to_max_tokens=True)
        model = keras.Sequential([keras.Input((6,), dtype="int64"), lookup, layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    data = {"items": [[1], [], [2, 2, 3], [1, 2]], "y": np.float32([1, 2, 3, 4])}
    result = tk.fit(build, data, label="y", pad={"items": 0}, validation=data, **QUICK)
    assert result.model.layers[0].get_vocabulary(include_special_tokens=False)[:4] == [2, 1, 3]
    expected = result.model(tf.ragged.constant(data["items"], "int64")).numpy()[:, 0]
    np.testing.assert_allclose(tk.predict(result, data)["prediction"], expected, atol=1e-5)
    loss = pytest.approx(np.mean((expected - data["y"]) ** 2), rel=1e-5)
    assert result.metrics["val_loss"] == loss
    assert tk.evaluate(result, data, verbose=False)["loss"] == loss


@pytest.mark.slow
def test_a_dataset_may_yield_ragged_lists():
    def dataset(context=None):
        x = tf.ragged.constant(WORDS), tf.ragged.constant(IDS, "int64")
        return tf.data.Dataset.from_tensor_slices((x, np.float32([1, 2, 3, 4]))).batch(2)

    result, model = tk.fit(bags, dataset, pad={"_1": ""}, **QUICK), seeded(bags)
    model.fit(dataset(), shuffle=False, verbose=0)
    assert_same_weights(result.model, model)
