"""The losses, layers and metrics of keras-rs give on several workers what they give in plain Keras."""

import functools

import keras
import keras_rs
import numpy as np
import pytest
import tensorflow as tf
from click_models import ITEMS, PLAIN, SHARDED, USERS, clicks, features, table
from keras import layers, ops
from oracle import QUICK, assert_parity, refusal, seeded

import tensorkiln as tk

rs = keras_rs.layers

LOSSES = [
    "ListMLELoss",
    "PairwiseHingeLoss",
    "PairwiseLogisticLoss",
    "PairwiseMeanSquaredError",
    "PairwiseSoftZeroOneLoss",
]
METRICS = ["DCG", "MeanAveragePrecision", "MeanReciprocalRank", "NDCG", "PrecisionAtK", "RecallAtK"]
LAYERS = [
    *(
        "DotInteraction",
        "FeatureCross",
        "EmbedReduce",
        "DistributedEmbedding",
        "FeatureConfig",
        "TableConfig",
    ),
    *("HardNegativeMining", "RemoveAccidentalHits", "SamplingProbabilityCorrection"),
    *("BruteForceRetrieval", "Retrieval"),
]


@pytest.mark.parametrize(("module", "tested"), [("losses", LOSSES), ("metrics", METRICS), ("layers", LAYERS)])
def test_this_file_knows_all_of_keras_rs(module, tested):
    assert {name for name in dir(getattr(keras_rs, module)) if name[0].isupper()} == set(tested)


def lists(count=23):
    """Lists of four items. The label -1 is keras-rs's padding, and some lists have nothing relevant."""
    rng = np.random.default_rng(0)
    relevance = rng.integers(-1, 3, (count, 4)).astype("float32")
    relevance[::5] = 0
    x, weights = rng.normal(size=(count, 4, 3)), rng.uniform(0.1, 2, count)
    return {"x": np.float32(x), "y": relevance, "w": np.float32(weights)}


def ranker(losses, metrics=()):
    """Has an output for each loss."""
    x = keras.Input((4, 3), name="x")
    hidden = layers.Dense(5, "tanh")(x)
    scores = [layers.Flatten(name=name)(layers.Dense(1, use_bias=False)(hidden)) for name in losses]
    model = keras.Model(x, scores if len(scores) > 1 else scores[0])
    model.compile(
        keras.optimizers.SGD(0.01),
        [getattr(keras_rs.losses, name)() for name in losses],
        weighted_metrics=[getattr(keras_rs.metrics, name)(k=3, name=name) for name in metrics] or None,
    )
    return model


@pytest.mark.slow
def test_every_loss():
    data = lists()
    labels = {f"y{number}": data["y"] for number in range(len(LOSSES))}
    build = functools.partial(ranker, LOSSES)
    assert_parity(build, {"x": data["x"]} | labels, data["x"], [*labels.values()], label=[*labels], workers=3)


@pytest.mark.slow
def test_every_metric_with_weights():
    """A list without a relevant item gets the mean weight of its batch, so these metrics mix the rows."""
    data, build = lists(), functools.partial(ranker, ["ListMLELoss"], METRICS)
    given = {"label": "y", "weight": "w", "workers": 3, "validates": True}
    result, _ = assert_parity(build, data, data["x"], data["y"], data["w"], **given)
    assert all(result.metrics[f"val_{name}"] > 0 for name in METRICS)


def any_length(loss):
    x = keras.Input((None, 3), name="x")
    model = keras.Model(x, layers.Dense(1, use_bias=False)(x)[:, :, 0])
    model.compile(keras.optimizers.SGD(0.05), getattr(keras_rs.losses, loss)())
    return model


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["ListMLELoss", "PairwiseLogisticLoss"])
def test_lists_of_different_lengths_padded_with_the_label_minus_one(loss):
    data, lengths = lists(), np.where(np.arange(23) % 7 == 1, 4, 1 + np.arange(23) % 3)
    is_real = np.arange(4) < lengths[:, None]
    x, y = data["x"] * is_real[..., None], np.where(is_real, data["y"], np.float32(-1))
    ragged = {key: [row[:n].tolist() for row, n in zip(data[key], lengths, strict=True)] for key in "xy"}
    build = functools.partial(any_length, loss)
    assert_parity(build, ragged, x, y, label="y", pad={"x": 0.0, "y": -1.0}, workers=3)


def feature_configs(placement="auto"):
    users, items = (
        rs.TableConfig(name, rows, 4, keras.initializers.RandomNormal(stddev=0.5), placement=placement)
        for name, rows in {"users": USERS, "items": ITEMS}.items()
    )
    return {
        "user": rs.FeatureConfig("user", users, (7,), (7, 4)),
        "item": rs.FeatureConfig("item", items, (7,), (7, 4)),
        "seen": rs.FeatureConfig("seen", items, (7, 3), (7, 4)),
    }


class Interactions(keras.Model):
    def __init__(self, placement="auto"):
        super().__init__()
        self.tables = rs.DistributedEmbedding(feature_configs(placement))
        self.pools = [rs.EmbedReduce(ITEMS, 4, combiner=name) for name in ("mean", "sum", "sqrtn")]
        self.dots = [rs.DotInteraction(), rs.DotInteraction(self_interaction=True, skip_gather=True)]
        self.crosses = [rs.FeatureCross(), rs.FeatureCross(projection_dim=2, diag_scale=0.1)]
        self.top = layers.Dense(1)

    def call(self, x):
        weights = ops.cast(x["seen"], "float32") / ITEMS
        found = self.tables({name: x[name] for name in ("user", "item", "seen")})
        vectors = [*found.values(), *(pool(x["seen"], weights) for pool in self.pools)]
        crossed = first = ops.concatenate(vectors, axis=1)
        for cross in self.crosses:
            crossed = cross(first, crossed)
        return self.top(ops.concatenate([crossed, *(dot(vectors) for dot in self.dots)], axis=1))


def interactions(placement="auto"):
    model = Interactions(placement)
    model(features(clicks(7)))
    model.compile(keras.optimizers.Adagrad(0.05), "mse")
    return model


@pytest.mark.slow
def test_embeddings_and_feature_interactions_train_and_are_exported():
    data = clicks(23)
    x = features(data)
    result, model = assert_parity(interactions, data, x, data["y"], label="y", workers=3, export="last")
    np.testing.assert_allclose(tk.predict(result, x)["prediction"], np.ravel(model(x)), atol=1e-5)


@pytest.mark.slow
def test_tables_on_a_tpus_sparse_cores_are_refused():
    build = functools.partial(interactions, "sparsecore")
    error = refusal("Placement to sparsecore was requested", build, clicks(), label="y", workers=2)
    assert "DistributedEmbedding" in str(error)


class InBatch(keras.Model):
    def __init__(self, kind):
        super().__init__()
        spread = functools.partial(keras.initializers.RandomNormal, stddev=0.5)
        self.users = table(kind, USERS, 3, embeddings_initializer=spread())
        self.items = table(kind, ITEMS, 3, embeddings_initializer=spread())
        self.correct = rs.SamplingProbabilityCorrection()
        self.remove_hits, self.mine = rs.RemoveAccidentalHits(), rs.HardNegativeMining(3)
        self.remove_hits.build(None)

    def call(self, x):
        return {"user": self.users(x["user"]), "item": self.items(x["item"])}

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        users, items, ids = tk.all_gather((y_pred["user"], y_pred["item"], x["item"]))
        scores, labels = ops.matmul(users, ops.transpose(items)), tf.eye(tf.shape(ids)[0])
        scores = self.correct(scores, ops.cast(ids + 1, "float32") / 28)
        scores, labels = self.mine(self.remove_hits(scores, labels, ids), labels)
        return -ops.mean(ops.sum(labels * ops.log_softmax(scores), axis=1))


def in_batch(kind):
    model = InBatch(kind)
    model(pairs(7))
    model.compile(keras.optimizers.Adagrad(0.3))
    return model


def pairs(count):
    return {name: clicks(count)[name] for name in ("user", "item")}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [SHARDED, PLAIN])
def test_an_in_batch_loss_with_corrections_and_hard_negatives(kind):
    assert_parity(functools.partial(in_batch, kind), pairs(23), pairs(23), workers=3)


def test_removing_accidental_hits_changes_no_score():
    """The guide warns of this. When a release of keras-rs mends it, the warning can go."""
    scores = np.float32([[1, 2], [3, 4]])
    np.testing.assert_array_equal(rs.RemoveAccidentalHits()(scores, ops.eye(2), np.int32([5, 5])), scores)


def dot_product(kind=PLAIN):
    user, item = (keras.Input((), dtype="int64", name=name) for name in ("user", "item"))
    vectors = [table(SHARDED, USERS, 3, name="users")(user), table(kind, ITEMS, 3, name="items")(item)]
    model = keras.Model({"user": user, "item": item}, layers.Dot(axes=1)(vectors))
    model.compile(keras.optimizers.Adagrad(0.3), "mse")
    return model


def best_items(model):
    search = rs.BruteForceRetrieval(model.get_layer("items")(np.arange(ITEMS)), 100 + np.arange(ITEMS), k=3)
    user = keras.Input((), dtype="int64", name="user")
    scores, ids = search(model.get_layer("users")(user))
    return keras.Model(user, {"scores": scores, "ids": ids})


@pytest.mark.slow
def test_brute_force_retrieval_as_a_signature_searches_the_trained_vectors():
    given = QUICK | {"export": "last", "signatures": {"best": best_items}, "workers": 2, "epochs": 5}
    result = tk.fit(dot_product, pairs(23) | {"y": clicks(23)["y"]}, label="y", **given)
    users, items = (result.model.get_layer(name).get_weights()[0] for name in ("users", "items"))
    assert not np.allclose(items, seeded(dot_product).get_layer("items").get_weights()[0], atol=1e-3)
    found, scores = tk.predict(result, {"user": np.arange(USERS)}, signature="best"), users @ items.T
    np.testing.assert_array_equal(found["ids"], 100 + np.argsort(-scores)[:, :3])
    np.testing.assert_allclose(found["scores"], -np.sort(-scores)[:, :3], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_signature_cannot_copy_its_candidates_from_a_sharded_table(workers):
    """Two workers would fall out of step. After one, `result.export` would search zeros."""
    data, build = pairs(23) | {"y": clicks(23)["y"]}, functools.partial(dot_product, SHARDED)
    message = r"signatures\['best'\] reads rows of ShardedEmbedding 'items'.* tk\.predict"
    refusal(message, build, data, label="y", signatures={"best": best_items}, workers=workers)
