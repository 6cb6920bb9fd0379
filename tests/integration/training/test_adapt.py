"""Layers are adapted over all workers' rows as Keras's own `adapt` would."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from oracle import QUICK, assert_same_weights, refusal, seeded

import tensorkiln as tk

RNG = np.random.default_rng(0)
WORDS = ["Red", "green,", "blue", "teal", "grün", "the", "a"]
DATA = {
    "x": RNG.normal(50, 3, (41, 2)).astype("float32"),
    "word": RNG.choice(WORDS, (41, 1)).astype(object),
    "code": RNG.choice([0, 7, -3, 2**40], (41, 1)),
    "text": np.array([" ".join(RNG.choice(WORDS, n % 5)) for n in range(41)], object),
    "y": RNG.normal(size=41),
}
KINDS = {
    "normal": ("x", lambda **o: layers.Normalization(**o)),
    "overall": ("x", lambda **o: layers.Normalization(axis=None, **o)),
    "index": ("word", lambda **o: layers.StringLookup(**o)),
    "top": ("word", lambda **o: layers.StringLookup(max_tokens=5, num_oov_indices=2, mask_token="a", **o)),
    "hot": (
        "word",
        lambda **o: layers.StringLookup(output_mode="one_hot", max_tokens=9, pad_to_max_tokens=True, **o),
    ),
    "integer": ("code", lambda **o: layers.IntegerLookup(**o)),
    "tokens": ("text", lambda **o: layers.TextVectorization(output_sequence_length=3, ngrams=2, **o)),
    "bag": (
        "text",
        lambda **o: layers.TextVectorization(6, output_mode="multi_hot", pad_to_max_tokens=True, **o),
    ),
    "idf": (
        "text",
        lambda **o: layers.TextVectorization(12, output_mode="tf_idf", pad_to_max_tokens=True, **o),
    ),
}


def column(name):
    dtype = {"O": "string", "i": "int64", "f": "float32"}[DATA[name].dtype.kind]
    return keras.Input(DATA[name].shape[1:], dtype=dtype, name=name)


def regression(inputs, *parts):
    flat = [layers.Flatten()(keras.ops.cast(part, "float32")) for part in parts]
    model = keras.Model(inputs, layers.Dense(1)(layers.Concatenate()(flat)))
    model.compile(keras.optimizers.SGD(0.001), "mse")
    return model


def assert_alive_everywhere(result, x, data=DATA):
    """The result's model, its export and `evaluate` all compute what the workers last validated."""
    predicted = np.asarray(result.model(keras.tree.map_structure(tf.constant, x)))[:, 0]
    loss = pytest.approx(result.metrics["val_loss"], rel=1e-4)
    assert np.mean((predicted - data["y"]) ** 2) == loss
    np.testing.assert_allclose(tk.predict(result, data)["prediction"], predicted, atol=1e-5)
    assert tk.evaluate(result.export_dir, data, verbose=False)["loss"] == loss


@pytest.mark.slow
def test_every_kind_of_layer():
    def build():
        inputs = {name: column(name) for name in ("x", "word", "code", "text")}
        parts = [make(name=name)(inputs[source]) for name, (source, make) in KINDS.items()]
        return regression(inputs, *parts, layers.Discretization(num_bins=4, name="bins")(inputs["x"]))

    result = tk.fit(build, DATA, label="y", validation=DATA, workers=3, verbose=False)
    for name, (source, make) in KINDS.items():
        expected, values = make(), tf.constant(DATA[source])
        expected.adapt(values)
        ours = result.model.get_layer(name)
        if hasattr(expected, "get_vocabulary"):
            assert ours.get_vocabulary() == expected.get_vocabulary(), name
        np.testing.assert_allclose(ours(values), expected(values), atol=1e-4, err_msg=name)
    quartiles = np.quantile(DATA["x"], [0.25, 0.5, 0.75], method="inverted_cdf")
    np.testing.assert_allclose(result.model.get_layer("bins").bin_boundaries, quartiles)
    assert_alive_everywhere(result, {name: DATA[name] for name in ("x", "word", "code", "text")})


def test_shared_chained_and_given_layers():
    def build():
        x = column("x")
        shared, given = layers.Normalization(name="shared"), layers.Normalization(name="given")
        given.adapt(np.float32([[0, 0], [4, 4]]))
        chained = layers.Normalization(name="chained")(shared(x) * 3)
        return regression(x, chained, shared(x + 10), given(x) / 50)

    model = tk.fit(build, DATA, label="y", workers=2, **QUICK).model
    shared, chained, given = (model.get_layer(name).get_weights() for name in ("shared", "chained", "given"))
    both = np.concatenate([DATA["x"], DATA["x"] + 10])
    np.testing.assert_allclose(shared[:2], [both.mean(0), both.var(0)], rtol=1e-4)
    inner = (DATA["x"] - both.mean(0)) / both.std(0) * 3
    np.testing.assert_allclose(chained[:2], [inner.mean(0), inner.var(0)], rtol=1e-4)
    np.testing.assert_equal(given[:2], [[2, 2], [4, 4]])


class Lazy(keras.Model):
    def build(self, shapes):
        self.bag = layers.TextVectorization(output_mode="multi_hot")
        self.hot = layers.StringLookup(output_mode="one_hot")
        self.last = layers.Dense(1)

    def call(self, columns):
        parts = [self.hot(columns["word"]), self.bag(columns["text"])]
        return self.last(tf.concat([tf.cast(part, "float32") for part in parts], 1))


@pytest.mark.slow
def test_layers_that_are_made_late_and_whose_width_is_their_vocabulary():
    def build():
        model = Lazy()
        model.compile("sgd", "mse")
        return model

    result = tk.fit(build, DATA, label="y", validation=DATA, workers=2, verbose=False)
    assert set(result.model.hot.get_vocabulary()) == {"[UNK]", *WORDS}
    assert_alive_everywhere(result, {name: DATA[name] for name in ("word", "text")})


@pytest.mark.slow
@pytest.mark.parametrize("declares", [True, False])
def test_a_sequential_text_model(declares):
    def build():
        first = [keras.Input((), dtype="string")] if declares else []
        words = [layers.TextVectorization(20, name="words"), layers.Embedding(20, 3, mask_zero=True)]
        model = keras.Sequential([*first, *words, layers.GlobalAveragePooling1D(), layers.Dense(1)])
        model.compile("adam", "mse")
        return model

    data = {"text": DATA["text"] + " end", "y": DATA["y"]}
    result = tk.fit(build, data, label="y", validation=data, workers=2, verbose=False)
    assert result.model.get_layer("words").get_vocabulary()[:3] == ["", "[UNK]", "end"]
    assert_alive_everywhere(result, data["text"] if declares else data["text"][:, None], data)


def test_padding_is_not_counted():
    def build():
        codes = keras.Input((None,), dtype="int64", name="codes")
        fixed = keras.Input((4,), name="fixed")
        embedded = layers.Embedding(9, 2)(layers.IntegerLookup(name="lookup")(codes))
        normal = layers.Normalization(axis=None, name="normal")(fixed)
        return regression([codes, fixed], layers.GlobalAveragePooling1D()(embedded), normal)

    lists = [[5], [5, 6, 6, 6], [], [7, 5, 6]]
    data = {"codes": lists, "fixed": lists, "y": [0.0, 1, 2, 3]}
    model = tk.fit(build, data, label="y", pad={"fixed": 0}, workers=2, **QUICK).model
    assert model.get_layer("lookup").get_vocabulary() == [-1, 6, 5, 7]
    assert model.get_layer("normal").get_weights()[0] == pytest.approx(46 / 8)


@pytest.mark.slow
def test_padding_is_followed_to_each_layer():
    def build():
        words = keras.Input((4,), dtype="string", name="words")
        numbers, nested = keras.Input((4,), name="numbers"), keras.Input((None, None), name="nested")
        logs = keras.ops.log1p(numbers)
        parts = [
            layers.StringLookup(name="words_lookup")(
                layers.Lambda(tf.strings.upper, (4,), dtype="string")(words)
            ),
            layers.TextVectorization(9, split=None, ngrams=2, output_sequence_length=7, name="pairs")(words),
            layers.Normalization(name="by_place")(numbers),
            layers.Normalization(axis=None, name="moved")(keras.ops.concatenate([logs[:, 1:], logs], 1)),
            layers.Discretization(num_bins=2, name="bins")(layers.Reshape((2, 2))(numbers)),
            layers.Normalization(axis=None, name="total")(keras.ops.sum(numbers, 1)),
            keras.ops.max(layers.Normalization(axis=None, name="inner")(nested), (1, 2)),
        ]
        return regression([words, numbers, nested], *parts)

    numbers = [[4.0], [1.0, 2.0, 8.0], [], [7.0, 5.0]]
    nested = [[[1.0], [2.0, 3.0]], [[4.0]], [], [[], [5.0, 6.0, 7.0]]]
    data = {"words": [["a"], ["b", "a"], [], ["pad"]], "numbers": numbers, "nested": nested, "y": [0.0] * 4}
    pad = {"words": "pad", "numbers": 0.5}
    layer = tk.fit(build, data, label="y", pad=pad, workers=2, **QUICK).model.get_layer
    assert layer("words_lookup").get_vocabulary() == ["[UNK]", "A", "PAD", "B"]
    assert layer("pairs").get_vocabulary()[2:] == ["a", "pad", "b a", "b"]
    # Where the data never varies, the padding must not be divided by 0.
    np.testing.assert_allclose(layer("by_place").get_weights()[:2], [[4, 3.5, 8, 0], [6, 2.25, 1, 1]])
    logs = np.log1p([2, 8, 5, 4, 1, 2, 8, 7, 5])
    np.testing.assert_allclose(layer("moved").get_weights()[:2], [logs.mean(), logs.var()], 1e-5)
    assert layer("bins").bin_boundaries == [4]
    assert layer("total").get_weights()[0] == pytest.approx(32 / 4)  # the sums that the model computes
    np.testing.assert_allclose(layer("inner").get_weights()[:2], [4, 4])


def test_padding_that_cannot_be_followed_is_refused():
    def build():
        numbers = keras.Input((3,), name="numbers")
        return regression(numbers, layers.Normalization(name="late")(keras.ops.sort(numbers)))

    data = {"numbers": [[1.0], [3.0, 2.0]], "y": [0.0, 1.0]}
    refusal("'late' cannot be adapted: its input's padding", build, data, label="y", pad={"numbers": 0})


def after_weights():
    x = column("x")
    return regression(x, layers.Normalization(name="late")(layers.Dense(2)(x)))


def inverted():
    code = column("code")
    return regression(code, layers.IntegerLookup(invert=True, name="back")(code))


def cramped():
    word = column("word")
    return regression(word, layers.Embedding(3, 2, name="table")(layers.StringLookup(name="words")(word)))


def unreached():
    model = regression(x := column("x"), x)
    model.spare = layers.StringLookup(name="spare")
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (after_weights, "Normalization layer 'late' cannot be adapted: it reads the output of trainable"),
        (inverted, "IntegerLookup layer 'back' cannot be adapted"),
        (cramped, "'words' has 8 tokens, but Embedding 'table' has room for 3"),
        (unreached, "StringLookup layer 'spare' cannot be adapted"),
    ],
)
def test_refusals(build, message):
    refusal(message, build, DATA, label="y", batch_size=41)


class Remembering(keras.Model):
    """Cannot be built without its batch size."""

    def __init__(self, adapts):
        super().__init__()
        self.normal, self.memory = layers.Normalization(), layers.LSTM(1, stateful=True)
        self.calls = self.add_weight((), "zeros", trainable=False)
        if adapts:
            self.normal.adapt(DATA["x"][:40])

    def call(self, x):
        self.calls.assign_add(1)
        return self.memory(tf.reshape(self.normal(x), (x.shape[0], 2, 1)))


def remembering(adapts=False):
    model = Remembering(adapts)
    model.compile("sgd", "mse")
    return model


@pytest.mark.slow
def test_a_stateful_model_is_adapted_resumed_and_revived_as_keras_trains_it(tmp_path):
    data, shared = {name: DATA[name][:40] for name in "xy"}, {"batch_size": 8, "shuffle": False}
    for epochs in (1, 2):
        result = tk.fit(remembering, data, label="y", epochs=epochs, model_dir=tmp_path, **shared, **QUICK)
    expected = seeded(lambda: remembering(adapts=True))
    expected.fit(data["x"], data["y"], epochs=2, verbose=0, **shared)
    assert_same_weights(result.model, expected, 1e-4)


class Eager(keras.Model):
    def __init__(self):
        super().__init__()
        self.normal, self.last = layers.Normalization(), layers.Dense(1)

    def call(self, x):
        return self.last(tf.constant(self.normal(x).numpy()))


@pytest.mark.filterwarnings("error:.*unbuilt state")
def test_a_model_that_cannot_be_traced_is_adapted_and_revived():
    def build():
        model = Eager()
        model.compile("sgd", "mse", run_eagerly=True)
        return model

    data = {name: DATA[name] for name in "xy"}
    result = tk.fit(build, data, label="y", validation=data, **QUICK)
    np.testing.assert_allclose(result.model.normal.get_weights()[0], DATA["x"].mean(0), 1e-5)
    loss = np.mean((np.asarray(result.model(tf.constant(DATA["x"])))[:, 0] - DATA["y"]) ** 2)
    assert loss == pytest.approx(result.metrics["val_loss"], rel=1e-4)
