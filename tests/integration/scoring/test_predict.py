"""tk.predict on other people's SavedModels: signatures, outputs, the mapping of columns, and Examples."""

import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import saved_models
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from paths import FIXTURES
from saved_models import FEATURES, save, save_v1, spec, v1, worth

import tensorkiln as tk
from tensorkiln.model.saved_model.manifest import Manifest
from tensorkiln.storage import Folder, copy_saved_model

HOUSES = {"size": [10, 20, 30], "rooms": [2.0, None, 4.0], "tags": [["a", "bc"], [], None], "id": [7, 8, 9]}
WORTH = [25.0, 41.0, 64.0]
PAIRS = {"a": [1, 2], "b": [0.5, 0.25], "name": ["x", "é"]}


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    def both(pair, name):
        return {"difference": pair[:, 0] - pair[:, 1], "greeting": "hi " + name, "count": tf.size(name)}

    return save(
        tmp_path_factory.mktemp("several"),
        serving_default=(lambda pair: {"difference": pair[:, :1] - pair[:, 1:]}, spec("float32", 2)),
        both=(both, spec("float32", 2), spec("string")),
    )


@pytest.fixture(scope="module")
def of_examples(tmp_path_factory):
    return saved_models.of_examples(tmp_path_factory.mktemp("examples") / "model")


def scored(model, data, **arguments):
    """Only the added columns, once it is clear that the others are as they were."""
    table = pa.table(data)
    result = tk.predict(model, table, **arguments)
    assert result.select(table.column_names).equals(table)
    return result.drop_columns(table.column_names).to_pydict()


@pytest.mark.parametrize(
    ("arguments", "added"),
    [
        ({"features": ["a", "b"]}, {"prediction": [0.5, 1.75]}),
        ({"features": {"pair": ["b", "a"]}}, {"prediction": [-0.5, -1.75]}),
        ({"features": ["a", "a"], "outputs": {"difference": "none"}}, {"none": [0, 0]}),
        (
            {"signature": "both", "features": {"pair": ["a", "b"]}, "outputs": "greeting"},
            {"prediction": ["hi x", "hi é"]},
        ),
        (
            {"signature": "both", "features": {"pair": ["a", "b"]}, "outputs": ["greeting", "difference"]},
            {"greeting": ["hi x", "hi é"], "difference": [0.5, 1.75]},
        ),
    ],
)
@pytest.mark.parametrize("count", [0, 1, 2])
def test_signature_features_and_outputs(several, arguments, added, count):
    result = scored(several, pa.table(PAIRS)[:count], **arguments)
    assert list(result.items()) == [(name, values[:count]) for name, values in added.items()]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "no column 'pair'.*`features`"),
        ({"signature": "bot"}, "no signature 'bot'; it has 'both', 'serving_default'"),
        ({"signature": ""}, "`signature` is ''"),
        ({"features": {"pairs": "a"}}, "names 'pairs'.*Did you mean 'pair'"),
        ({"features": ["a", "c"]}, "no column 'c'"),
        ({"features": ["a", "name"]}, "'name' holds text"),
        (
            {"features": ["a", "b", "a"]},
            "'a \\+ b \\+ a' has lists of length 3, but the model takes length 2",
        ),
        ({"features": []}, "`features` has \\[\\]"),
        ({"features": {"a", "b"}}, "`features` has"),
        ({"features": ["a", "b"], "outputs": "sum"}, "`outputs` names 'sum'"),
        ({"features": ["a", "b"], "outputs": []}, "`outputs` has \\[\\]"),
        ({"features": ["a", "b"], "outputs": {"difference": "NAME"}}, "'NAME' is already a column"),
        ({"signature": "both", "outputs": "greeting", "features": ["a", "b"]}, "takes 'name', 'pair'"),
        ({"signature": "both", "outputs": {"greeting": "c", "difference": "c"}}, "a name twice"),
        ({"signature": "both"}, r"'count' .* has shape \(\).*leave it out with `outputs`"),
    ],
)
def test_refusals(several, arguments, message):
    with pytest.raises(tk.TensorkilnError, match=message):
        tk.predict(several, PAIRS, **arguments)


def test_a_large_integer_is_not_stacked_into_a_float(several):
    with pytest.raises(tk.TensorkilnError, match="'a' has integers such as 16777217"):
        tk.predict(several, {"a": [2**24 + 1], "b": [0.0]}, features=["a", "b"])


def test_an_export_of_fit_takes_columns_under_other_names():
    export = FIXTURES / "export-v1"
    inputs = tf.saved_model.load(str(export)).signatures["serving_default"].structured_input_signature[1]
    data = {
        name: np.full((2, *(size or 2 for size in each.shape[1:])), "Oslo" if each.dtype == tf.string else 1)
        for name, each in inputs.items()
    }
    columns = {column: data[argument] for column, argument in Manifest.of(Folder(export)).arguments.items()}
    renamed = {f"new {name}": values for name, values in columns.items()}
    result = tk.predict(export, renamed, features={name: f"new {name}" for name in columns})
    np.testing.assert_array_equal(result["prediction"], tk.predict(export, columns)["prediction"])


@pytest.mark.parametrize("count", [0, 1, 3])
def test_examples_are_built_from_the_columns_in_the_features_own_types(of_examples, count):
    rows, values = pa.table(HOUSES)[:count], WORTH[:count]
    assert scored(of_examples, rows, signature="regression") == {"prediction": values}
    assert scored(of_examples, rows) == {
        "classes": [["low", "high"]] * count,
        "scores": [[-value, value] for value in values],
    }


def test_examples_from_pandas_with_a_mapping(of_examples):
    frame = pd.DataFrame(HOUSES).rename(columns={"size": "area"})
    result = tk.predict(of_examples, frame, signature="predict", features={"size": "area"}, outputs="value")
    assert result["prediction"].tolist() == WORTH


@given(
    st.lists(
        st.fixed_dictionaries(
            {
                "size": st.integers(-1000, 1000),
                "rooms": st.none() | st.integers(-1000, 1000),
                "tags": st.none() | st.lists(st.text(max_size=3), max_size=3),
            }
        ),
        min_size=1,
    )
)
def test_any_rows_become_their_examples(of_examples, rows):
    expected = [
        2 * row["size"]
        + (1 if row["rooms"] is None else row["rooms"])
        + len("".join(row["tags"] or []).encode())
        for row in rows
    ]
    assert scored(of_examples, pa.Table.from_pylist(rows), signature="regression") == {"prediction": expected}


@pytest.mark.parametrize(
    ("column", "features"), [("inputs", None), ("any", None), ("any", {"inputs": "any"})]
)
def test_examples_that_are_serialised_already(of_examples, column, features):
    data = {column: [saved_models.example(size=3.0).SerializeToString()]}
    assert scored(of_examples, data, signature="regression", features=features) == {"prediction": [7.0]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tags": None}, "no column 'tags'.*A column of nulls"),
        ({"size": [1.0, None, 2.0]}, "'size' has 1 nulls"),
        ({"rooms": [1.5, 1.0, 1.0]}, "'rooms' has fractions"),
        ({"tags": [1, 2, 3]}, "'tags' holds numbers"),
        ({"size": [[1.0, 2.0]] * 3}, "Key: size"),
    ],
)
def test_columns_that_make_no_example(of_examples, changes, message):
    data = {name: values for name, values in (HOUSES | changes).items() if values}
    with pytest.raises(tk.TensorkilnError, match=message):
        tk.predict(of_examples, pa.table(data))


def parse_at_once(examples):
    return worth(tf.io.parse_example(examples, FEATURES))


def parse_in_a_function(examples):
    return tf.function(parse_at_once)(tf.reshape(examples, [-1]))


def parse_one_by_one(examples):
    def one(example):
        return tf.reshape(worth(tf.io.parse_single_example(example, FEATURES)), [])

    return tf.map_fn(one, examples, fn_output_signature=tf.float32)


def parse_ragged(examples):
    features = tf.io.parse_example(examples, FEATURES | {"tags": tf.io.RaggedFeature(tf.string)})
    return worth(features | {"tags": features["tags"].to_sparse()})


@pytest.mark.parametrize("parse", [parse_at_once, parse_in_a_function, parse_one_by_one, parse_ragged])
def test_examples_of_tensorflow_2_beside_a_key(tmp_path, parse):
    def serve(examples, key):
        return {"value": parse(examples), "same": key}

    save(tmp_path, serving_default=(serve, spec("string"), spec("string")))
    assert scored(tmp_path, HOUSES | {"key": list("abc")}) == {"same": list("abc"), "value": WORTH}


def test_a_feature_may_be_stacked(tmp_path):
    def serve(examples):
        pair = tf.io.parse_example(examples, {"pair": tf.io.FixedLenFeature([2], tf.float32)})["pair"]
        return pair[:, 0] - pair[:, 1]

    save(tmp_path, serving_default=(serve, spec("string")))
    assert scored(tmp_path, PAIRS, features=["a", "b"]) == {"prediction": [0.5, 1.75]}


@pytest.mark.parametrize(
    ("compute", "column", "expected"),
    [
        (lambda x: 2 * x, [1.0, 2.0], [2, 4]),
        (lambda x: 2 * x, [[1.0], [2.0, 3.0]], [[2], [4, 6]]),
        (lambda x: tf.reduce_sum(x, 1, keepdims=True), [[1.0, 2.0], [3.0, 4.0]], [3, 7]),
        (lambda x: tf.stack([x, -x], 1), [1.0, 2.0], [[1, -1], [2, -2]]),
    ],
)
def test_an_old_model_with_no_shapes_and_its_own_tags(tmp_path, compute, column, expected):
    def signatures():
        x = v1.placeholder(tf.float32)
        return {"mine": ({"x": x}, {"y": compute(x)}, "predict")}

    model = save_v1(tmp_path / "model", signatures, tags=["mine"])
    assert scored(model, {"x": column}) == {"prediction": expected}


def test_a_model_that_takes_one_row_at_a_time(tmp_path):
    save(tmp_path, serving_default=(lambda x: x - tf.reduce_mean(x), tf.TensorSpec([1, 2])))
    assert scored(tmp_path, {"x": [[1.0, 3.0], [10.0, 20.0]]}) == {"prediction": [[-1, 1], [-5, 5]]}


def test_a_sparse_input_is_refused(tmp_path):
    def signatures():
        x = v1.sparse_placeholder(tf.float32, [None, 2])
        return {"mine": ({"x": x}, {"y": tf.sparse.to_dense(x)}, "predict")}

    with pytest.raises(tk.TensorkilnError, match=r"'x' .* is a sparse tensor"):
        tk.predict(save_v1(tmp_path / "model", signatures), {"x": [[1.0, 2.0]]})


def test_the_model_dir_of_an_estimator(tmp_path):
    saved_models.scaling(tmp_path / "export/latest/1700000000", 2)
    assert scored(tmp_path, {"x": [1.0]}) == {"prediction": [2]}
    shutil.copytree(tmp_path / "export/latest", tmp_path / "export/best")
    with pytest.raises(tk.TensorkilnError, match=r"several exporters\. Pass .*best or .*latest"):
        tk.predict(tmp_path, {"x": [1.0]})


def test_a_model_that_is_replaced_while_it_is_read_is_not_mixed(tmp_path, monkeypatch):
    old, new = saved_models.scaling(tmp_path / "old", 2), saved_models.scaling(tmp_path / "new", 3)
    chunks = Folder.chunks

    def read_then_replace(folder, name):
        yield from chunks(folder, name)
        if "data" in name:
            shutil.copytree(new, old, dirs_exist_ok=True)

    monkeypatch.setattr(Folder, "chunks", read_then_replace)
    copy = copy_saved_model(Folder(old))
    assert Folder(copy.files.path).read_all() == Folder(new).read_all()


def test_an_input_with_a_default_takes_its_column_if_there_is_one(tmp_path):
    one = tf.constant([1.0])
    serve = tf.function(lambda x, scale=one: x * scale, [spec("float32")] * 2, autograph=False)
    tf.saved_model.save(tf.Module(), str(tmp_path), signatures=serve)
    assert scored(tmp_path, {"x": [1, 2], "scale": [10, 10]}) == {"prediction": [10, 20]}
    assert scored(tmp_path, {"x": [1, 2], "s": [3, 3]}, features={"scale": "s"}) == {"prediction": [3, 6]}
    assert scored(tmp_path, {"x": [1, 2]}) == {"prediction": [1, 2]}


@pytest.mark.parametrize("column", ["Sepal.Len", "Sepal_Len"])
def test_an_input_answers_to_its_name_as_an_argument_too(tmp_path, column):
    save(tmp_path, serving_default=(lambda x: 2 * x, tf.TensorSpec([None], name="Sepal.Len")))
    assert scored(tmp_path, {column: [1], "id": [7]}) == {"prediction": [2]}


def test_examples_that_are_parsed_in_a_data_set_are_passed_as_they_are(tmp_path):
    def serve(inputs, weight):
        def one(example, factor):
            return factor * tf.io.parse_single_example(example, {"size": FEATURES["size"]})["size"]

        return tf.data.Dataset.from_tensor_slices((inputs, weight)).map(one).batch(100).get_single_element()

    save(tmp_path, serving_default=(serve, spec("string"), spec("float32")))
    data = {"inputs": [saved_models.example(size=3.0).SerializeToString()], "weight": [2]}
    assert scored(tmp_path, data) == {"prediction": [6]}
