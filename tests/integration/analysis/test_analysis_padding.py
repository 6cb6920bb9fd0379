"""Each masked pattern that is recognised ignores padding, and its unmasked twin is seen not to."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tensorkiln.model.analysis.verdict import judge_function

pytestmark = pytest.mark.filterwarnings("ignore:.*destroy the mask")
L = keras.layers
IDS = np.array([[3, 1, 0, 0], [2, 5, 4, 1], [6, 0, 0, 0]])


def attention(kind, *arguments):
    layer, pool = kind(*arguments), L.GlobalAveragePooling1D()
    return lambda x: pool(layer(x, x) if arguments else layer([x, x]))


def after(*layers):
    def call(x):
        for layer in layers:
            x = layer(x)
        return x

    return call


AFTER_AN_EMBEDDING = {
    "LSTM": lambda: L.LSTM(2),
    "GRU backwards": lambda: L.GRU(2, go_backwards=True),
    "stacked cells": lambda: L.RNN([L.SimpleRNNCell(2), L.GRUCell(2)]),
    "Bidirectional": lambda: L.Bidirectional(L.GRU(2)),
    "Bidirectional sequences": lambda: L.Bidirectional(L.SimpleRNN(2, return_sequences=True)),
    "average pooling": lambda: L.GlobalAveragePooling1D(),
    "MultiHeadAttention": lambda: attention(L.MultiHeadAttention, 2, 2),
    "GroupQueryAttention": lambda: attention(L.GroupQueryAttention, 2, 2, 1),
    "Attention": lambda: attention(L.Attention),
    "AdditiveAttention": lambda: attention(L.AdditiveAttention),
}
BY_HAND = {
    "multiply": lambda x, mask: tf.reduce_sum(x * tf.cast(mask, tf.float32), 1),
    "where": lambda x, mask: tf.reduce_sum(tf.where(mask, x, 0.0), 1),
    "mean": lambda x, mask: (
        tf.reduce_sum(tf.where(mask, x, 0.0), 1) / tf.math.count_nonzero(mask, 1, dtype="float32")
    ),
    "max": lambda x, mask: tf.reduce_max(tf.where(mask, x, -1e9), 1),
    "softmax by where": lambda x, mask: tf.nn.softmax(tf.where(mask, x, -1e9)),
    "softmax by adding": lambda x, mask: tf.nn.softmax(x + (1 - tf.cast(mask, tf.float32)) * -1e9),
    "sequence_mask": lambda x, mask: tf.einsum(
        "ab,ab->a", x, tf.sequence_mask(tf.math.count_nonzero(mask, 1), tf.shape(x)[1], tf.float32)
    ),
    "ragged": lambda x, mask: tf.reduce_mean(tf.ragged.boolean_mask(x, mask), 1),
    "convolution": lambda x, mask: tf.nn.conv1d(
        tf.where(mask, x, 0.0)[..., None], tf.ones([3, 1, 1]), 1, "SAME"
    ),
    "bincount": lambda x, mask: tf.math.bincount(
        tf.where(mask, tf.cast(x > 0, tf.int32), 2), None, 2, 2, axis=-1
    ),
}


def judged(function):
    """Whether padding is proven to be ignored, and whether it is."""
    function(tf.constant(IDS))
    verdict = judge_function(
        lambda d: {"y": function(d["x"])}, {"x": tf.TensorSpec((None, None), "int64")}, {"x": 0}
    )
    together, is_ignored = function(tf.constant(IDS)).numpy(), True
    for ids, result in zip(IDS, together, strict=True):
        alone = function(tf.constant([ids[ids > 0]]))[0].numpy()
        is_ignored &= np.allclose(alone, result[: len(alone)] if alone.ndim else result, atol=1e-6)
    return not verdict.padded, is_ignored


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def embedding(masks):
    return L.Embedding(7, 3, keras.initializers.RandomNormal(0, 1), mask_zero=masks)


@pytest.mark.parametrize("masks", [True, False])
@pytest.mark.parametrize("name", AFTER_AN_EMBEDDING)
def test_a_layer_ignores_padding_just_if_it_is_given_a_mask(name, masks):
    assert judged(after(embedding(masks), AFTER_AN_EMBEDDING[name]())) == (masks, masks)


@pytest.mark.parametrize("pad", [0, -1])
@pytest.mark.parametrize("name", BY_HAND)
def test_a_mask_counts_just_if_it_hides_the_padding(name, pad):
    def function(ids):
        return BY_HAND[name](tf.cos(tf.cast(ids, tf.float32)), ids != pad)

    assert judged(function) == (pad == 0, pad == 0)


@pytest.mark.parametrize(
    ("make", "looks_back"),
    [
        (lambda: L.LSTM(2, return_sequences=True), True),
        (lambda: L.LSTM(2, return_sequences=True, go_backwards=True), False),
        (lambda: L.Conv1D(2, 2, padding="causal", dilation_rate=2), True),
        (lambda: L.Conv1D(2, 3, padding="same"), False),
        (lambda: after(lambda x: x[..., None], L.ConvLSTM1D(2, 2, return_sequences=True)), True),
        (lambda: lambda x: tf.cumsum(x, 1), True),
        (lambda: lambda x: tf.cumsum(x, 1, reverse=True), False),
    ],
)
def test_what_looks_only_back_needs_no_mask(make, looks_back):
    assert judged(after(embedding(False), make())) == (looks_back, looks_back)


def test_a_mask_that_a_layer_drops_is_missed():
    assert judged(after(embedding(True), L.Conv1D(2, 1), L.GlobalAveragePooling1D())) == (False, False)


@pytest.mark.parametrize("masks", [True, False])
def test_a_loss_leaves_out_masked_items(masks):
    table, loss = embedding(masks), keras.losses.MeanSquaredError()

    def function(ids):
        scores = table(ids)
        return loss(tf.ones_like(scores), scores)

    is_ignored = np.isclose(function(tf.constant(IDS)), function(tf.pad(IDS, [[0, 0], [0, 2]])))
    verdict = judge_function(
        lambda d: {"y": function(d["x"])}, {"x": tf.TensorSpec((None, None), "int64")}, {"x": 0}
    )
    assert (not verdict.padded, is_ignored) == (masks, masks)


@pytest.mark.parametrize("masks", [True, False])
def test_a_width_that_the_graph_pads_to_mixes_rows_unless_it_is_masked(masks):
    model = after(L.TextVectorization(vocabulary=["a", "b"]), embedding(masks), L.GlobalAveragePooling1D())
    is_apart = np.allclose(model(tf.constant(["a"]))[0], model(tf.constant(["a", "b b a"]))[0])
    verdict = judge_function(lambda d: {"y": model(d["x"])}, {"x": tf.TensorSpec((None,), "string")}, {})
    assert (verdict.mixing is None, is_apart) == (masks, masks)


@pytest.mark.parametrize("masks", [True, False])
def test_a_loss_for_each_item_pairs_the_labels_with_the_items(masks):
    table, loss = (
        embedding(masks),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction=None),
    )
    table.build()
    specs = dict.fromkeys("xy", tf.TensorSpec((None, None), "int64"))
    verdict = judge_function(lambda d: {"loss": loss(d["y"], table(d["x"]))}, specs, dict.fromkeys("xy", 0))
    assert (verdict.mixing, verdict.padded, verdict.paired) == (None, {}, ((("x", 0), ("y", 0)),))
    mean = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    verdict = judge_function(lambda d: {"loss": mean(d["y"], table(d["x"]))}, specs, dict.fromkeys("xy", 0))
    assert (not verdict.padded) == masks


def test_attention_within_an_empty_list_reads_its_padding():
    def weights(d):
        return tf.nn.softmax(tf.where(d["x"] != 0, d["x"], -1e9))

    def padded(function):
        return judge_function(
            lambda d: {"y": function(d)}, {"x": tf.TensorSpec((None, None))}, {"x": 0}
        ).padded

    assert weights({"x": tf.zeros([1, 1])})[0, 0] != weights({"x": tf.zeros([1, 2])})[0, 0]
    assert padded(lambda d: weights(d)[:, 0]) and not padded(weights) and not padded(lambda d: d["x"][:, 0])


def test_an_output_follows_its_lists_and_lists_that_meet_are_paired():
    specs = dict.fromkeys("abc", tf.TensorSpec((None, None)))
    verdict = judge_function(
        lambda d: {"sum": d["a"] + d["b"], "table": d["c"][:, :, None] * d["a"][:, None]},
        specs,
        dict.fromkeys("abc", 0),
    )
    both = (("a", 0), ("b", 0))
    assert verdict.follows == {"sum": (both,), "table": ((("c", 0),), both)}
    assert (verdict.paired, verdict.padded, verdict.mixing) == ((both,), {}, None)


def test_padding_that_passes_through_a_variable_is_seen():
    width = tf.Variable(0)

    def function(d):
        width.assign(tf.shape(d["x"])[1])
        return {"y": d["x"] * width}

    assert "x" in judge_function(function, {"x": tf.TensorSpec((None, None), "int32")}, {"x": 0}).padded
