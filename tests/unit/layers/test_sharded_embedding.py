"""`ShardedEmbedding` outside `fit`, and its first rows."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tensorkiln as tk
from tensorkiln.layers import ShardedEmbedding, first_rows
from tensorkiln.layers.sharding import SHARDING, RowShare, Sharding, using

IDS = np.array([[1, 4, 0], [0, 0, 0]])


def built(kind, *arguments, **options):
    keras.utils.set_random_seed(3)
    layer = kind(*arguments, **options)
    layer.build(None)
    return layer


def test_it_is_an_ordinary_embedding_with_one_weight():
    ours, theirs = (built(kind, 5, 2, mask_zero=True) for kind in (ShardedEmbedding, keras.layers.Embedding))
    np.testing.assert_array_equal(ours.get_weights(), theirs.get_weights())
    np.testing.assert_array_equal(ours(IDS), theirs(IDS))
    np.testing.assert_array_equal(ours.compute_mask(IDS), IDS != 0)


@pytest.mark.parametrize(("combiner", "divisor"), [("sum", 1), ("mean", 2), ("sqrtn", 2**0.5)])
def test_a_combiner_pools_masked_and_ragged_lists(combiner, divisor):
    table = np.arange(10.0).reshape(5, 2) + 1
    expected = [(table[1] + table[4]) / divisor, [0, 0]]
    masking, plain = (
        ShardedEmbedding(5, 2, combiner=combiner, mask_zero=m, weights=[table]) for m in (True, False)
    )
    for pooled in (masking(IDS), plain(tf.ragged.constant([[1, 4], []])), plain(IDS, mask=IDS > 0)):
        np.testing.assert_allclose(pooled, expected, rtol=1e-6)


def test_it_trains_saves_and_loads_under_plain_keras(tmp_path):
    layer = ShardedEmbedding(5, 2, combiner="mean", optimizer=keras.optimizers.Ftrl(0.25))
    model = keras.Sequential([keras.Input((3,), dtype="int32"), layer, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    before = layer.get_weights()[0]
    model.fit(IDS, np.ones(2), verbose=0)
    assert (layer.get_weights()[0] != before).any(axis=1).tolist() == [True, True, False, False, True]
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(IDS), model(IDS))
    assert loaded.layers[0].get_config()["optimizer"] == layer.get_config()["optimizer"]


@pytest.mark.parametrize("wrong", [5, -1])
def test_an_id_out_of_range_is_named_with_its_layer(wrong):
    with pytest.raises(tf.errors.InvalidArgumentError, match=rf"(?s)'users' takes ids from 0 to 4.*{wrong}"):
        ShardedEmbedding(5, 2, name="users")(np.array([0, wrong]))


@pytest.mark.parametrize(
    "options",
    [
        {"combiner": "max"},
        {"embeddings_regularizer": "l2"},
        {"lora_rank": 2},
        {"embeddings_constraint": "non_neg"},
    ],
)
def test_arguments_that_it_cannot_honour_are_refused(options):
    with pytest.raises(tk.TensorkilnError, match=next(iter(options))):
        ShardedEmbedding(5, 2, **options)


@pytest.mark.parametrize(
    "initializer", ["uniform", "glorot_uniform", "he_normal", "truncated_normal", "ones", "orthogonal"]
)
def test_any_number_of_workers_draws_the_same_table(initializer, monkeypatch):
    monkeypatch.setattr(first_rows, "_BLOCK_VALUES", 1000)

    def table(kind, share):
        with using(SHARDING, Sharding(share)):
            return built(kind, 1001, 8, embeddings_initializer=initializer).weights[0].numpy()

    whole, stock = table(ShardedEmbedding, RowShare()), table(keras.layers.Embedding, RowShare())
    for rank in range(3):
        np.testing.assert_array_equal(table(ShardedEmbedding, RowShare(rank, 3)), whole[rank::3])
    assert len(np.unique(whole, axis=0)) == len(np.unique(stock, axis=0))
    assert whole.std() == pytest.approx(stock.std(), rel=0.05)


def test_a_share_is_never_taken_for_the_table(tmp_path):
    table = np.arange(10.0).reshape(5, 2)
    with using(SHARDING, Sharding(RowShare(1, 2))):
        layer = ShardedEmbedding(5, 2, weights=[table])
    np.testing.assert_array_equal(layer.weights[0], table[1::2])
    for use in (
        layer.get_weights,
        lambda: layer.embeddings,
        lambda: layer.save_own_variables({}),
        lambda: layer(IDS),
    ):
        with pytest.raises(tk.TensorkilnError, match="each worker has a part"):
            use()


def test_building_a_layer_that_holds_one_draws_the_table_once(recwarn):
    drawn = []

    class Tower(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.table = ShardedEmbedding(
                5, 2, embeddings_initializer=lambda s, dtype: drawn.append(s) or tf.ones(s)
            )

        def call(self, ids):
            return self.table(ids) + self.table(ids)

    ids = keras.Input((3,), dtype="int64")
    np.testing.assert_array_equal(keras.Model(ids, Tower()(ids))(IDS), np.full((2, 3, 2), 2))
    assert drawn == [(5, 2)]
    assert not [each for each in recwarn if "unbuilt" in str(each.message)]
