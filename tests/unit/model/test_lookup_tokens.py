"""A lookup layer's tokens are read and restored whole, in memory that follows their bytes."""

import tracemalloc

import pytest
import tensorflow as tf
from keras import layers

import tensorkiln as tk
from tensorkiln.data.vocabulary.tables import tokens_of
from tensorkiln.model.layers import set_table, table_of, whole_tokens
from tensorkiln.train.setup.adapting.counting import _tokenised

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
