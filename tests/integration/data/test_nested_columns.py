"""Fields of structs, text labels, weights by output and sparse vectors, against plain Keras."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf
from keras import layers
from sklearn.metrics import f1_score

import tensorkiln as tk
from tensorkiln.errors import ArgumentError, DataError, ModelError

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(30, 2)).astype("float32")
SAME = {"batch_size": 8, "shuffle": False, "verbose": False}


def plain(build, x, y, **more):
    keras.utils.set_random_seed(0)
    model = build()
    return model, model.fit(x, y, **SAME, **more).history


def assert_same_weights(result, model):
    for ours, theirs in zip(result.model.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def users():
    events = [[{"item": 1 + k, "price": k / 2} for k in range(n % 4)] for n in range(30)]
    return pd.DataFrame(
        {"user": [{"age": float(age), "name": "x"} for age in X[:, 0]], "events": events, "y": X[:, 1]}
    )


def build_on_fields():
    age, items = keras.Input((1,), name="user.age"), keras.Input((None,), dtype="int64", name="items")
    pooled = layers.GlobalAveragePooling1D()(layers.Embedding(5, 2, mask_zero=True)(items))
    model = keras.Model([age, items], layers.Dense(1)(layers.Concatenate()([age, pooled])))
    model.compile("sgd", "mse")
    return model


def test_fields_of_structs_train_and_score_as_columns_would():
    rows = users().query("events.str.len() > 0")
    result = tk.fit(build_on_fields, rows, label="y", features={"items": "events.item"}, workers=2, **SAME)
    items = keras.utils.pad_sequences([[each["item"] for each in row] for row in rows.events], padding="post")
    x = [np.array([[user["age"]] for user in rows.user]), items]
    model, _ = plain(build_on_fields, x, rows.y.to_numpy())
    assert_same_weights(result, model)
    scored = tk.predict(result, rows)
    assert list(scored) == ["user", "events", "y", "prediction"]
    np.testing.assert_allclose(scored.prediction, model(x)[:, 0], atol=1e-5)
    assert tk.evaluate(result, rows)["loss"] == pytest.approx(
        np.mean((scored.prediction - rows.y) ** 2), rel=1e-4
    )
    assert tk.vocabulary(rows, "events.item") == [1, 2, 3]


def build_single(width=1, units=1, activation=None, loss="mse", metrics=None):
    model = keras.Sequential([keras.Input((width,)), layers.Dense(units, activation, name="out")])
    model.compile("sgd", loss, metrics=metrics and metrics())
    return model


def test_a_field_feeds_only_what_names_it():
    rows = users().assign(x=X[:, 0])
    assert list(tk.fit(build_single, rows, label="y", export=False)._trained.recipe.features) == ["x"]

    def transform(columns):
        assert "user.name" not in columns
        return {"sum": columns["x"] + tf.cast(columns["user.age"], "float32")}

    result = tk.fit(build_single, rows, label="y", transform=transform)
    np.testing.assert_allclose(
        tk.predict(result, rows).prediction, result.model(2 * X[:, :1])[:, 0], atol=1e-5
    )
    with pytest.raises(DataError, match=r"dotted name, such as 'user\.field'"):
        tk.fit(build_single, rows, label="y", features="user")


def test_anothers_only_input_takes_the_only_column_beside_a_struct(tmp_path):
    model = build_single()
    model.export(tmp_path, verbose=False)
    scored = tk.predict(tmp_path, users()[["user"]].assign(x=X[:, 0]))
    np.testing.assert_allclose(scored.prediction, model(X[:, :1])[:, 0], atol=1e-6)


def build_classifier():
    metrics = lambda: [keras.metrics.F1Score("macro", name="f1")]  # noqa: E731
    return build_single(2, 3, "softmax", "sparse_categorical_crossentropy", metrics)


def test_text_labels_are_numbered_kept_and_named_again(tmp_path):
    names = np.array(["buy", "skip", "view"])
    numbers = np.arange(30) % 3
    rows = {"x": X, "y": [None if name == "skip" else name for name in names[numbers].tolist()]}
    result = tk.fit(
        build_classifier,
        rows,
        label="y",
        fill={"y": "skip"},
        validation=rows,
        workers=2,
        model_dir=tmp_path,
        **SAME,
    )
    model, _ = plain(lambda: build_single(2, 3, "softmax", "sparse_categorical_crossentropy"), X, numbers)
    assert_same_weights(result, model)
    assert result.classes == tk.load(result.export_dir).classes == names.tolist()
    likeliest = np.argmax(model(X), axis=1)
    assert (
        tk.predict(tmp_path, {"x": X}, class_column="action")["action"].tolist() == names[likeliest].tolist()
    )
    assert result.scores["val_f1"] == pytest.approx(f1_score(numbers, likeliest, average="macro"), abs=1e-5)
    renamed = tk.evaluate(tmp_path, {"x": X, "truth": rows["y"]}, label="truth")
    assert renamed["loss"] == pytest.approx(result.scores["val_loss"])

    # A day without the first class must not shift the others onto its unit.
    later = tk.fit(
        build_classifier, {"x": X[:2], "y": ["view", "share"]}, label="y", warm_start=tmp_path, export=False
    )
    assert later.classes == ["share", "skip", "view"]


def test_numbers_that_were_read_as_text_are_no_classes():
    with pytest.raises(DataError, match=r"30 classes .* width 1\. .* cast the column"):
        tk.fit(build_single, {"x": X[:, 0], "y": X[:, 1].astype(str)}, label="y")


def build_two_heads():
    x = keras.Input((2,), name="x")
    model = keras.Model(x, [layers.Dense(1, name="click")(x), layers.Dense(3, "softmax", name="kind")(x)])
    losses = [keras.losses.BinaryCrossentropy(from_logits=True), "sparse_categorical_crossentropy"]
    model.compile("sgd", losses, weighted_metrics=[["mae"], ["accuracy"]])
    return model


def test_each_output_has_its_own_classes_and_weights():
    click, kind, weight = np.arange(30) % 2, np.arange(30) % 3, RANDOM.uniform(size=30).astype("float32")
    rows = {"x": X, "c": np.array(["no", "yes"])[click], "k": np.array(list("abc"))[kind], "w": weight}
    result = tk.fit(
        build_two_heads, rows, label={"click": "c", "kind": "k"}, weight={"kind": "w"}, workers=2, **SAME
    )
    model, history = plain(build_two_heads, X, [click, kind], sample_weight=[np.ones(30), weight])
    assert_same_weights(result, model)
    for name in ("loss", "click_mae", "kind_accuracy"):
        assert result.metrics[name] == pytest.approx(history[name][0], rel=1e-4)
    assert result.classes == {"c": ["no", "yes"], "k": ["a", "b", "c"]}
    scored = tk.predict(result, {"x": X}, class_column={"click": "clicks", "kind": "kinds"})
    assert scored["clicks"].tolist() == np.where(scored["click"] > 0, "yes", "no").tolist()
    assert scored["kinds"].tolist() == ["abc"[number] for number in scored["kind"].argmax(axis=1)]
    with pytest.raises(ArgumentError, match="Pass a dict"):
        tk.predict(result, {"x": X}, class_column="name")
    expected = model.evaluate(X, [click, kind], sample_weight=[weight, weight], return_dict=True, verbose=0)
    assert tk.evaluate(result, rows, weight=["w", "w"])["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    with pytest.raises(ArgumentError, match="Pass `weight` too"):
        tk.evaluate(result, rows, label=["c", "k"])
    with pytest.raises(ArgumentError, match="Did you mean 'kind'"):
        tk.fit(build_two_heads, rows, label={"click": "c", "kind": "k"}, weight={"kinds": "w"})


def binary_metrics():
    metrics = keras.metrics
    plain = (
        metrics.AUC,
        metrics.Precision,
        metrics.Recall,
        metrics.BinaryAccuracy,
        metrics.BinaryIoU,
        metrics.R2Score,
    )
    return [
        *(kind(name=kind.__name__) for kind in plain),
        metrics.F1Score(None, 0.5),
        metrics.FBetaScore("micro", 2.0, 0.5),
    ]


@pytest.mark.slow
def test_binary_metrics_take_one_label_column():
    def build():
        return build_single(2, 1, "sigmoid", "binary_crossentropy", binary_metrics)

    result = tk.fit(build, {"x": X, "y": X[:, 0] > 0}, label="y", workers=2, export=False, **SAME)
    for name, (value,) in plain(build, X, (X[:, :1] > 0).astype("float32"))[1].items():
        np.testing.assert_allclose(result.metrics[name], value, atol=1e-5, err_msg=name)
    without_threshold = lambda: build_single(2, 1, "sigmoid", metrics=lambda: ["f1_score"])  # noqa: E731
    with pytest.raises(ModelError, match=r"threshold=0\.5"):
        tk.fit(without_threshold, {"x": X, "y": X[:, 0] > 0}, label="y")


WIDTH = 1 << 20


def build_sparse(width=WIDTH, first=tuple):
    words = keras.Input((width,), sparse=True, name="words")
    model = keras.Sequential([words, *first(), layers.Dense(2, "tanh"), layers.Dense(1)])
    model.compile(
        keras.optimizers.Adagrad(0.1), "mse"
    )  # it would show an id that occurs once for each worker
    return model


def sparse_rows(count, width=WIDTH):
    rows = np.repeat(np.arange(count), np.arange(count) % 5)
    return scipy.sparse.csr_matrix(
        (RANDOM.normal(size=len(rows)), (rows, RANDOM.integers(width, size=len(rows)))),
        (count, width),
        "float32",
    )


def test_sparse_vectors_stay_sparse_and_rows_share_steps_and_calls(tmp_path, capfd, recwarn):
    words = sparse_rows(30, 7)
    words.resize(30, WIDTH)
    result = tk.fit(
        build_sparse, {"words": words, "y": X[:, 0]}, label="y", workers=2, model_dir=tmp_path, **SAME
    )
    assert "Worker 0 runs" not in capfd.readouterr().err
    model, _ = plain(build_sparse, words, X[:, 0])
    assert_same_weights(result, model)
    many = sparse_rows(20_000)  # dense, these would take 80 GB
    scored = tk.predict(tmp_path, {"other": many}, features="other")["prediction"]
    np.testing.assert_allclose(scored, model.predict(many, 20_000, verbose=0)[:, 0], atol=1e-5)
    assert not [each for each in recwarn if "row by row" in str(each.message)]
    np.testing.assert_allclose(
        tk.predict(result, {"words": many[:3].toarray()})["prediction"], scored[:3], atol=1e-6
    )
    assert tk.evaluate(tmp_path, {"words": many, "y": scored}, batch_size=5_000)["loss"] < 1e-9
    assert json.loads((tmp_path / "export/1/assets.extra/tensorkiln.json").read_text())["version"] == 5


def test_a_model_that_fails_on_sparse_tensors_gets_dense_ones(capfd):
    def build():
        return build_sparse(6, lambda: [layers.Lambda(lambda x: tf.cumsum(x, axis=1), output_shape=(6,))])

    result = tk.fit(build, {"words": sparse_rows(30, 6), "y": X[:, 0]}, label="y", export=False)
    assert "It gets dense ones" in capfd.readouterr().err
    assert result.step == 1
