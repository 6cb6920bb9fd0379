"""Building and adapting a model neither demand a batch size of it nor change its state."""

import functools
import tempfile

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from keras import layers
from meshes import on_mesh

from tensorkiln.collective.mesh import Mesh
from tensorkiln.data.columns.convert import ColumnSpec
from tensorkiln.data.shards.shard import Shard, Spill
from tensorkiln.model.recipe import Recipe, feature_key
from tensorkiln.train.feeds.feed import ShardFeed
from tensorkiln.train.setup.adapting.adapt import Adapter, finish_afresh
from tensorkiln.train.setup.adapting.counting import tally

X = np.random.default_rng(0).normal(5, 2, (24, 3)).astype("float32")
RECIPE = Recipe({"x": ColumnSpec("x", "float32", (3,))}, (), "single", False, (), {}, "single", None)
KEY = feature_key("x")


def feed_of(x, mesh):
    with tempfile.TemporaryFile() as file:
        spill = Spill(file, {})
        spill.add(pa.record_batch({"x": x.tolist()}))
        profile, starts = spill.finish()
        feed = ShardFeed("the data", mesh, Shard(file.fileno(), profile, starts), mesh.all_gather(profile), 8)
    feed.convert_by(RECIPE.specs)
    return feed


def adapted(model):
    Adapter(model, lambda arrays: model(arrays[KEY]), feed_of(X, Mesh()), RECIPE).adapt(finish_afresh)
    return model


class Stack(keras.Model):
    """Declares no input, so nothing in it is built."""

    def __init__(self, *steps):
        super().__init__()
        self.steps = list(steps)

    def call(self, x):
        for step in self.steps:
            x = step(x)
        return x


@pytest.mark.parametrize(
    ("batch_size", "before", "width"),
    [
        (8, lambda x: tf.reshape(x, (8, -1)), 3),
        (None, lambda x: tf.reshape(x, (8, 3)), 3),
        (None, lambda x: tf.reshape(x, (-1, 6)), 6),
        (None, lambda x: tf.reshape(x, (x.shape[0] // 2, 6)), 6),
    ],
    ids=["declared", "undeclared", "pairs", "static pairs"],
)
def test_layers_before_it_may_need_whole_batches(batch_size, before, width):
    normal = layers.Normalization()
    model = Stack(before, normal, layers.Dense(1))
    if batch_size:
        model = keras.Model(given := keras.Input((3,), batch_size), model(given))
    adapted(model)
    rows = X.reshape(-1, width)
    np.testing.assert_allclose(normal.get_weights()[:2], [rows.mean(0), rows.var(0)], 1e-5)


def test_rows_that_make_no_whole_pair_in_their_worker_are_counted_together():
    normal = layers.Normalization(axis=None)

    def pairs(arrays):
        return [(normal, tf.reshape(arrays[KEY], (-1, 6)))]

    def work(mesh):
        return tally([normal], pairs, feed_of(np.split(X, [11])[mesh.rank], mesh), RECIPE, is_fixed=False)[0]

    for total in (each.result() for each in on_mesh(2, work)):
        np.testing.assert_allclose(
            [total.count, total.mean, total.variance], [X.size, X.mean(), X.var()], 1e-5
        )


class Restless(layers.Layer):
    def build(self, shape):
        self.calls = self.add_weight((), "zeros", trainable=False)
        self.tied = self.add_weight((), "zeros", trainable=False)
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, x):
        self.calls.assign_add(1)
        with tf.control_dependencies([self.tied.value.assign_add(1)]):
            return x + 0 * keras.random.normal((3,), seed=self.seeds)


def test_no_state_changes():
    normal, restless, memory = layers.Normalization(), Restless(), layers.LSTM(2, stateful=True)
    adapted(Stack(restless, normal, lambda x: x[:, None], memory))
    np.testing.assert_allclose(normal.get_weights()[0], X.mean(0), 1e-5)
    assert [variable.numpy().tolist() for variable in restless.variables] == [0, 0, [1, 0]]
    assert [state.numpy().tolist() for state in memory.states] == [[[0, 0]] * 8] * 2


def test_a_model_that_runs_eagerly_and_has_nothing_to_adapt_is_not_called():
    seen = []
    model = keras.Sequential([keras.Input((3,)), layers.Lambda(lambda x: seen.append(x) or x, (3,))])
    model.compile(run_eagerly=True)
    adapted(model)
    assert seen == []


class Keeps(layers.Layer):
    def build(self, shape):
        self.noise = tf.random.normal(shape[1:])
        self.inner = layers.Dense(3)

    def call(self, x):
        return self.inner(x + self.noise)


def test_a_model_is_built_as_an_eager_call_would_build_it():
    def steps():
        keras.utils.set_random_seed(3)
        return [layers.Normalization(mean=1.0, variance=4.0), Keeps(), Keeps(), layers.Dense(1)]

    expected = functools.reduce(lambda x, step: step(x), steps(), X)
    np.testing.assert_array_equal(adapted(Stack(*steps()))(X), expected)
