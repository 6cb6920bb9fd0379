"""A warm start scores what the old run knew as the old run did."""

import functools

import keras
import linear
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from nightly import MONDAY, TUESDAY, compiled, day, embedding, fit

from tensorkiln.api.result import unwrapped
from tensorkiln.errors import ModelError


def scores(result, data, names=("word", "code", "text", "size")):
    columns = {name: tf.constant(data[name]) for name in names}
    return np.asarray(result.model(columns if len(names) > 1 else columns[names[0]]))


def rows_by_token(result):
    snapshot = unwrapped(result).snapshot()
    return dict(zip(snapshot.tables[0]["tokens"], snapshot.weights[0].tolist(), strict=False))


@pytest.mark.slow
def test_absent_ids_keep_their_rows_from_every_kind_of_source(tmp_path, capsys):
    options = {"max_tokens": 9, "rows": 9}
    old = fit(embedding, MONDAY, model_dir=tmp_path / "exported", options=options, export="last")
    fit(embedding, MONDAY, model_dir=tmp_path / "unexported", options=options)
    before = rows_by_token(old)

    for source in (old, tmp_path / "exported", old.export_dir, tmp_path / "unexported"):
        new = fit(embedding, TUESDAY, source, options=options, workers=2)
        after = rows_by_token(new)
        assert list(after) == ["[UNK]", *"abcdef"]
        assert before == {token: after[token] for token in before}
        assert np.array_equal(linear.weights(new)[-3:], linear.weights(old)[-3:])
        assert new.step == 1
        assert "Layer 'words': 4 ids kept, 2 added, 0 dropped." in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("max_tokens", [5, None])
def test_a_full_vocabulary_drops_what_has_been_absent_longest(max_tokens, tmp_path, capsys):
    night = functools.partial(fit, embedding, options={"max_tokens": max_tokens})
    first = night(MONDAY)
    night(day("cdb"), first, model_dir=tmp_path)
    night(day("cdb"), first, model_dir=tmp_path, epochs=2)  # a resumed run remembers the absences too
    third = night(day("de"), tmp_path)
    before, after = rows_by_token(first), rows_by_token(third)
    assert list(after) == ["[UNK]", *"ebcd"]
    assert "3 ids kept, 1 added, 1 dropped." in capsys.readouterr().err
    assert after.pop("e") not in before.values()
    assert after == {token: before[token] for token in after}

    assert list(rows_by_token(night(day("xxxyyzzwc"), third))) == ["[UNK]", *"xzcy"]
    assert "1 ids kept, 3 added, 3 dropped, and no room for 1 new ones." in capsys.readouterr().err


def everything(rate, size=16, buckets=2, words=None):
    given = {name: keras.Input((), dtype="string", name=name) for name in ("word", "text")}
    given |= {"code": keras.Input((), dtype="int64", name="code"), "size": keras.Input((), name="size")}
    word, code, number = (given[name][:, None] for name in ("word", "code", "size"))
    padded = {"max_tokens": size, "pad_to_max_tokens": True}

    def embedded(indices, name, **options):
        return layers.Embedding(size, 2, name=name, **options)(indices)

    shared = layers.StringLookup(
        size, buckets, mask_token="", vocabulary=words and [*day(words)["text"], *words], name="shared"
    )
    bag = layers.TextVectorization(output_mode="count", **padded, name="count")(given["text"])
    letters = layers.StringLookup(output_mode="one_hot", **padded, name="letters")(
        ops.stack([given["word"]] * 3, 1)
    )
    letters = ops.cast(letters, "float32")
    sequence = layers.TextVectorization(size, output_sequence_length=4, name="sequence")(given["text"])
    integers = layers.IntegerLookup(name="integers")(code)
    parts = [
        embedded(shared(word), "first"),
        number / 100,
        embedded(ops.concatenate([shared(word), shared(given["text"][:, None])], 1), "second"),
        layers.GRU(2, name="gru")(embedded(sequence, "tokens", mask_zero=True)),
        layers.CategoryEncoding(size, "one_hot", name="encoding")(integers),
        layers.IntegerLookup(output_mode="multi_hot", vocabulary=words and [*map(ord, words)], **padded)(
            code
        ),
        layers.TextVectorization(output_mode="tf_idf", **padded, name="idf")(given["text"]) / 4,
        layers.BatchNormalization(momentum=0.5 if rate else 1.0, name="norm")(ops.log1p(bag)),
        letters,
        layers.LSTM(2, name="lstm")(letters),
        layers.Conv1D(2, 2, name="conv")(letters),
        layers.Normalization(name="scale")(number),
        layers.Embedding(3, 2, name="binned")(layers.Discretization(num_bins=3, name="bins")(number)),
    ]
    joined = layers.Concatenate()([layers.Flatten()(ops.cast(part, "float32")) for part in parts])
    return compiled(keras.Model(given, layers.Dense(1, name="out")(joined)), rate)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"size": 20, "buckets": 4},
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param({"words": list("fedcba")}, marks=pytest.mark.slow),
    ],
    ids=["larger", "same", "given"],
)
def test_every_kind_of_lookup_scores_old_rows_as_before(options, capsys):
    old = fit(everything, MONDAY)
    new = fit(everything, TUESDAY, old, options=options)
    said = capsys.readouterr().err
    assert "afresh" not in said and "'idf': 8 ids kept, 4 added, 0 dropped" in said
    np.testing.assert_allclose(scores(new, MONDAY), scores(old, MONDAY), atol=1e-5)


class Wide(keras.Model):
    """Its lookups are made late, and are as wide as their vocabularies."""

    def build(self, shapes):
        self.hot = layers.StringLookup(output_mode="one_hot", name="hot")
        self.bag = layers.TextVectorization(output_mode="tf_idf", name="bag")
        self.scale, self.last = layers.Normalization(name="scale"), layers.Dense(1, name="last")

    def call(self, columns):
        hot, size = tf.cast(self.hot(columns["word"]), "float32"), columns["size"][:, None] / 100
        return self.last(tf.concat([self.scale(hot), size, self.bag(columns["text"])], 1))


def wide(rate):
    return compiled(Wide(name="wide"), rate)


def listed(rate):
    dense, ragged = (keras.Input((None,), dtype="string", name=name, ragged=name == "r") for name in "dr")
    counted = layers.CategoryEncoding(4, "count")(layers.StringLookup(name="counted")(dense))
    bag = layers.StringLookup(4, output_mode="tf_idf", pad_to_max_tokens=True, name="bag")(ragged)
    sparse = layers.StringLookup(4, output_mode="count", pad_to_max_tokens=True, sparse=True, name="few")(
        ragged
    )
    vectors = layers.Embedding(4, 1, name="table")(layers.StringLookup(4, name="embedded")(ragged))
    total = layers.Lambda(lambda each: tf.reduce_sum(each, 1), (1,))(vectors)
    parts = [layers.Dense(1, name="first")(counted), layers.Dense(1, name="second")(bag), total]
    parts.append(layers.Dense(1, name="third")(keras.ops.cast(sparse, "float32")))
    return compiled(keras.Model({"d": dense, "r": ragged}, layers.Add()(parts)), rate)


@pytest.mark.slow
def test_lists_keep_their_tokens_and_their_padding_becomes_none(capsys):
    def lists(*rows):
        return {"d": list(map(list, rows)), "r": list(map(list, rows)), "y": [1.0] * len(rows)}

    old = fit(listed, lists("aab", "", "ba", "c"))
    tables = unwrapped(old).snapshot().tables
    assert [table["tokens"] for table in tables] == [["[UNK]", *"abc"]] * 4
    np.testing.assert_allclose(
        next(t["idf"] for t in tables if "idf" in t)[1:], np.log1p(4 / np.r_[3, 3, 2]), 1e-6
    )
    new = fit(listed, lists("bd", "d"), old)
    assert capsys.readouterr().err.count("2 ids kept, 1 added, 1 dropped.") == 4
    known = {"d": tf.constant([list("aba")]), "r": tf.ragged.constant([list("aba")])}
    np.testing.assert_allclose(new.model(known), old.model(known), atol=1e-6)


@pytest.mark.slow
def test_open_widths_grow():
    old, names = fit(wide, MONDAY), ("word", "text", "size")
    new = fit(wide, TUESDAY, old, workers=2)
    assert new.model.hot.get_vocabulary() == ["[UNK]", *"abcdef"]
    np.testing.assert_allclose(scores(new, MONDAY, names), scores(old, MONDAY, names), atol=1e-5)
    assert np.abs(scores(new, TUESDAY, names)).max() < 100


class Own(layers.Layer):
    """Selects rows in a way that no trace can follow."""

    def build(self, shape):
        self.rows = self.add_weight((6, 1), name="rows")

    def call(self, indices):
        return tf.gather(self.rows, indices.numpy() if self.is_eager else indices)

    def compute_output_shape(self, shape):
        return (*shape, 1)


def untraceable(rate, is_eager=False, vocabulary=None):
    own, lookup = Own(name="own"), layers.StringLookup(6, vocabulary=vocabulary, name="words")
    own.is_eager = is_eager
    model = keras.Sequential([keras.Input((), dtype="string", name="word"), lookup, own])
    return compiled(model, rate, run_eagerly=is_eager)


@pytest.mark.slow
@pytest.mark.parametrize("is_eager", [False, True])
def test_where_rows_cannot_be_followed_no_id_loses_its_index(is_eager, capsys):
    old = fit(untraceable, MONDAY, options={"is_eager": is_eager})
    new = fit(untraceable, TUESDAY, old, options={"is_eager": is_eager})
    assert list(rows_by_token(new)) == ["[UNK]", *"abcde"]
    assert np.array_equal(linear.weights(new), linear.weights(old))
    assert "4 ids kept, 1 added, 0 dropped, and no room for 1 new ones." in capsys.readouterr().err
    with pytest.raises(ModelError, match=r"'words' differs .* not all that its output feeds can be traced"):
        fit(untraceable, TUESDAY, old, options={"is_eager": is_eager, "vocabulary": list("ba")})


@pytest.mark.slow
def test_rows_without_a_vocabulary_are_refused_and_a_vocabulary_without_rows_is_not_kept():
    def numbered(rate, name):
        stack = [
            keras.Input((), dtype="int64"),
            layers.Embedding(5, 2, name=name),
            layers.Dense(1, name="out"),
        ]
        return compiled(keras.Sequential(stack), rate)

    def renamed(rate):
        stack = [layers.StringLookup(5, name="words"), layers.Embedding(5, 2), layers.Dense(1, name="out")]
        return compiled(keras.Sequential([keras.Input((), dtype="string", name="word"), *stack]), rate)

    old = fit(numbered, {"id": [1, 2], "y": [0.0, 1.0]}, options={"name": "table"})
    with pytest.raises(ModelError, match="no vocabulary for it"):
        fit(embedding, TUESDAY, old)
    assert list(rows_by_token(fit(renamed, TUESDAY, fit(embedding, MONDAY)))) == ["[UNK]", *"efc"]


def tuned(rate, rank=None, alpha=None, vocabulary=None):
    word = keras.Input((), dtype="string", name="word")
    lookup = layers.StringLookup(8, vocabulary=vocabulary, name="words")
    table, conv = layers.Embedding(8, 4, name="table"), layers.Conv1D(4, 2, name="conv")
    einsum, dense = layers.EinsumDense("abc,bcd->ad", (4,), name="einsum"), layers.Dense(1, name="dense")
    inner = keras.Sequential([dense], name="inner")
    model = keras.Model(word, inner(einsum(conv(table(lookup(ops.stack([word] * 3, 1)))))))
    for layer in (table, conv, einsum, dense) if rank else ():
        layer.enable_lora(rank, alpha, b_initializer="random_normal")
    return compiled(model, rate)


@pytest.mark.slow
def test_lora_is_kept_whatever_the_new_models_adapters(tmp_path, capsys):
    old = fit(tuned, MONDAY, model_dir=tmp_path, options={"rank": 2, "alpha": 6}, export="last")
    expected, moved = scores(old, MONDAY, ["word"]), {"vocabulary": list("fedcba")}
    plain = fit(tuned, TUESDAY, old.export_dir, options=moved)
    assert "LoRA adapters of 'table/embeddings', 'conv/kernel'" in capsys.readouterr().err
    same = fit(tuned, TUESDAY, old, options={"rank": 2, "alpha": 6})
    others = [
        fit(tuned, TUESDAY, old, options={"rank": 2, "alpha": 1, **moved}),
        fit(tuned, TUESDAY, old, options={"rank": 3}),
        fit(tuned, TUESDAY, plain, options={"rank": 1}),
    ]
    for new in (plain, same, *others):
        np.testing.assert_allclose(scores(new, MONDAY, ["word"]), expected, atol=1e-6)
    for ours, theirs in zip(
        *(each.model.get_layer("conv").get_weights() for each in (same, old)), strict=True
    ):
        np.testing.assert_array_equal(ours, theirs)


def towers(rate, rank=None):
    def tower(name):
        stack = [layers.StringLookup(9, name="ids"), layers.Embedding(9, 4, name="table")]
        return keras.Sequential([keras.Input((1,), dtype="string"), *stack], name=name)

    given = {name: keras.Input((), dtype="string", name=name) for name in ("word", "text")}
    x = ops.concatenate([tower(f"of_{name}")(column[:, None]) for name, column in given.items()], 1)
    for name in ("first", "second"):
        attention = layers.MultiHeadAttention(2, 2, name=name)
        x = attention(x, x)
        if rank:
            attention.value_dense.enable_lora(rank, 5, b_initializer="random_normal")
    return compiled(keras.Model(given, layers.Dense(1, name="out")(layers.Flatten()(x))), rate)


@pytest.mark.slow
def test_inner_lookups_and_adapters_that_share_a_name_are_told_apart():
    old, names = fit(towers, MONDAY, options={"rank": 2}), ("word", "text")
    for options in ({}, {"rank": 2}):
        new = fit(towers, TUESDAY, old, options=options)
        np.testing.assert_allclose(scores(new, MONDAY, names), scores(old, MONDAY, names), atol=1e-6)


@pytest.mark.slow
def test_what_does_not_match_is_reported_and_a_checkpoint_comes_first(tmp_path, capsys):
    old = linear.fit()
    deeper = functools.partial(linear.build, 0.0, layers=lambda: [keras.layers.Dense(2, name="extra")])
    new = linear.fit(tmp_path, deeper, warm_start=old)
    assert np.array_equal(linear.weights(new)[-3:], linear.weights(old))
    assert (
        "2 of 4 weights were copied. These start afresh: 'extra/kernel', 'extra/bias'"
        in capsys.readouterr().err
    )

    again = linear.fit(tmp_path, deeper, warm_start=linear.fit(seed=5), epochs=2, resume=True)
    assert np.array_equal(linear.weights(again), linear.weights(new))
    assert "`warm_start` is not used" in capsys.readouterr().err
    with pytest.raises(ModelError, match="No weight of `warm_start` matches"):
        fit(embedding, MONDAY, linear.fit(build=lambda: compiled(keras.Sequential([layers.Dense(1)]), 0.1)))
