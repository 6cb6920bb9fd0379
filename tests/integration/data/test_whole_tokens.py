"""A vocabulary keeps each token as it is, in memory that follows the tokens' bytes."""

import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tensorkiln as tk
from tensorkiln.data.vocabulary.tables import tokens_of
from tensorkiln.model.layers import set_table, table_of, whole_tokens
from tensorkiln.train.setup.adapting.counting import _tokenised

CODES = ["DE\0\0", "DE", "DE\0", "USA\0"]
UNEVEN = ["x" * 20_000, *map(str, range(2_000))]  # 160 MB at a fixed width


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.StringLookup(),
        lambda: layers.StringLookup(vocabulary=["b", "é"], mask_token="", num_oov_indices=2),
        lambda: layers.StringLookup(vocabulary=["b", "a"], invert=True),
        lambda: layers.StringLookup(vocabulary=["b", "a"], mask_token="", output_mode="count"),
        lambda: layers.IntegerLookup(vocabulary=[7, -3], mask_token=0, num_oov_indices=0),
        lambda: layers.TextVectorization(vocabulary=["", "[UNK]", "b", "a"]),
    ],
)
def test_ordinary_tokens_are_those_that_keras_lists(make):
    layer = make()
    for specials in (True, False):
        assert tokens_of(layer, specials) == layer.get_vocabulary(specials)


def test_trailing_nuls_tell_tokens_apart_everywhere(tmp_path):
    def build():
        code = keras.Input((1,), dtype="string", name="code")
        lookups = [
            layers.StringLookup(name="adapted"),
            layers.StringLookup(vocabulary=CODES, name="given"),
            layers.TextVectorization(standardize=None, output_sequence_length=1, name="words"),
        ]
        parts = [layers.Embedding(8, 1, name=f"{each.name}_rows")(each(code)) for each in lookups]
        model = keras.Model(code, layers.Flatten()(layers.Add()(parts)))
        model.compile(keras.optimizers.SGD(0.3), "mse")
        return model

    data = {"code": CODES, "y": [1.0, 2, 3, 4]}
    given = {"label": "y", "verbose": False, "summaries": False, "model_dir": tmp_path}
    tk.fit(build, data, epochs=1, export=False, **given)
    resumed = tk.fit(build, data, epochs=15, **given)
    np.testing.assert_allclose(tk.predict(resumed, data)["prediction"], data["y"], atol=0.01)
    assert tk.evaluate(resumed.export_dir, data, verbose=False)["loss"] < 1e-4

    given["model_dir"] = None
    warm = tk.fit(build, {"code": ["DE"], "y": [2.0]}, warm_start=tmp_path, export=False, **given)
    np.testing.assert_allclose(warm.model(tf.constant(CODES)[:, None])[:, 0], data["y"], atol=0.01)
    for name in ("adapted", "given", "words"):
        assert sorted(tokens_of(warm.model.get_layer(name), False)) == sorted(CODES)


def test_one_long_token_is_paid_for_once(tmp_path):
    (tmp_path / "vectors.txt").write_text("".join(f"{token} 0.5 1.5\n" for token in UNEVEN))
    words = tk.vocabulary({"word": UNEVEN}, "word")
    tracemalloc.start()
    try:
        lookup = layers.StringLookup(vocabulary=words)
        matrix = words.embeddings(tmp_path / "vectors.txt", lookup)
        restored = layers.TextVectorization()
        set_table(restored, table_of(lookup))
        tokens = _tokenised(layers.TextVectorization(), tf.constant(UNEVEN), None)
        with whole_tokens():
            rebuilt = layers.TextVectorization.from_config(
                layers.TextVectorization(vocabulary=UNEVEN).get_config()
            )
            listed = rebuilt.get_vocabulary()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 40e6
    assert matrix.shape == (len(UNEVEN) + 1, 2)
    assert tokens_of(restored, False) == words
    assert [token.decode() for token in tokens.flat_values.numpy()] == listed[2:] == UNEVEN
    assert "get_vocabulary" not in vars(layers.StringLookup)


def test_a_table_in_another_encoding_is_restored_to_the_same_bytes():
    values = tf.constant(["é".encode("latin-1"), b"a"])
    trained, restored = (layers.StringLookup(encoding="latin-1") for _ in range(2))
    trained.adapt(values)
    set_table(restored, table_of(trained))
    assert restored(values).numpy().tolist() == trained(values).numpy().tolist() == [1, 2]
