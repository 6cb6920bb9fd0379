"""Stored graphs of both TensorFlows: text, feature columns, branches and loops."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from saved_models import example

from tensorkiln.compat.estimator.canned import V1
from tensorkiln.model.analysis.verdict import judge_graph
from tensorkiln.model.images.decoding import decode_all

L, v1, columns = keras.layers, tf.compat.v1, tf.feature_column
TEXTS, NUMBERS = ["a b a", "", "b,c", "a"], np.arange(12, dtype="float32").reshape(4, 3) % 5 - 1
EXAMPLES = [
    example(**features).SerializeToString()
    for features in (
        {"n": 1.0, "tag": [b"a", b"z", b"a"], "id": [1, 2]},
        {"n": -1.0},
        {"n": 0.5, "tag": [b"b"], "id": [4]},
    )
]


def judged(function, rows):
    """Builds a graph of TensorFlow 1. Gives whether rows are proven to be apart, and whether they are."""
    rows = np.array(rows, object if isinstance(rows, list) else None)
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x = v1.placeholder(tf.string if rows.dtype == object else rows.dtype, (None, *rows.shape[1:]))
        y = function(x)
        session.run([v1.global_variables_initializer(), v1.tables_initializer()])
        together, alone = session.run(y, {x: rows}), [session.run(y, {x: [row]})[0] for row in rows]
    verdict = judge_graph(graph.as_graph_def(add_shapes=True), {"x": x.name}, {"y": y.name}, {})
    return verdict.mixing is None, all(
        np.allclose(a, b, atol=1e-6) for a, b in zip(alone, together, strict=True)
    )


def mixing(function, shape, dtype):
    concrete = tf.function(lambda x: function(x), autograph=False).get_concrete_function(
        tf.TensorSpec((None, *shape), dtype)
    )
    graph_def = concrete.graph.as_graph_def(add_shapes=True)
    return judge_graph(graph_def, {"x": "x:0"}, {"y": concrete.outputs[0].name}, {}).mixing


@pytest.fixture(params=["cycles", "functions"])
def control_flow(request):
    if request.param == "cycles":
        v1.disable_control_flow_v2()
    yield
    v1.enable_control_flow_v2()


def categorical(name):
    number = columns.bucketized_column(columns.numeric_column("n"), [0.0])
    tag = columns.categorical_column_with_vocabulary_list("tag", ["a", "b"], num_oov_buckets=1)
    return {
        "bucketized": number,
        "vocabulary": tag,
        "hashed": columns.categorical_column_with_hash_bucket("tag", 9),
        "identity": columns.categorical_column_with_identity("id", 5),
        "crossed": columns.crossed_column([number, tag], 9),
    }[name]


def canned(kind, column, **options):
    def function(x):
        v1.train.create_global_step()
        model = V1[kind](feature_columns=[column], **options)
        features = tf.io.parse_example(x, columns.make_parse_example_spec([column]))
        found = model.model_fn(features, None, "infer", model.config).predictions
        classes = [tf.strings.to_number(found[key]) for key in ("classes", "all_classes")]
        return tf.concat([found["probabilities"], tf.cast(found["all_class_ids"], tf.float32), *classes], 1)

    return function


@pytest.mark.parametrize("name", ["bucketized", "vocabulary", "hashed", "identity", "crossed"])
def test_canned_estimators_keep_examples_apart(name):
    column = categorical(name)
    for function in (
        canned("LinearClassifier", column),
        canned("DNNClassifier", columns.indicator_column(column), hidden_units=[4], n_classes=3),
        canned(
            "DNNClassifier",
            columns.embedding_column(column, 2, max_norm=1.0),
            hidden_units=[4],
            batch_norm=True,
        ),
    ):
        assert judged(function, EXAMPLES) == (True, True)


def test_a_weighted_column_is_not_proven_since_weights_can_slip_to_another_row():
    column = columns.embedding_column(
        columns.weighted_categorical_column(categorical("vocabulary"), "w"), 2, "sum"
    )
    lacking, whole, surplus = (
        example(tag=tags, w=weights).SerializeToString()
        for tags, weights in [([b"a", b"a"], [1.0]), ([b"b"], [2.0]), ([b"a"], [5.0, 1.0])]
    )
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x = v1.placeholder(tf.string, [None])
        y = v1.feature_column.input_layer(
            tf.io.parse_example(x, columns.make_parse_example_spec([column])), [column]
        )
        session.run([v1.global_variables_initializer(), v1.tables_initializer()])
        assert not np.allclose(
            session.run(y, {x: [whole]})[0], session.run(y, {x: [lacking, whole, surplus]})[1]
        )
    assert judge_graph(graph.as_graph_def(add_shapes=True), {"x": x.name}, {"y": y.name}, {}).mixing


def parsed(x, feature):
    return tf.io.parse_example(x, {"id": feature})["id"]


def words(x):
    return tf.strings.length(tf.strings.split(x))


@pytest.mark.parametrize(
    ("function", "rows", "is_apart"),
    [
        (lambda x: tf.reduce_sum(words(x), 1), TEXTS, True),
        (lambda x: tf.reduce_sum(words(x).to_tensor(), 1), TEXTS, True),
        (lambda x: tf.reduce_sum(words(x).to_tensor(1), 1), TEXTS, False),
        (lambda x: words(x).to_tensor(7, shape=[None, 2]), TEXTS, True),
        (lambda x: tf.reduce_sum(words(x)[:, 1:] + 1, 1), TEXTS, True),
        (lambda x: tf.strings.length(tf.strings.ngrams(tf.stack([x, x, x], 1), 2)), TEXTS, True),
        (lambda x: words(x).row_starts(), TEXTS, False),
        (lambda x: tf.reduce_sum(tf.strings.unicode_decode(x, "UTF-8"), 1), TEXTS, True),
        (lambda x: tf.reduce_sum(parsed(x, tf.io.RaggedFeature(tf.int64)), 1), EXAMPLES, True),
        (
            lambda x: tf.reduce_sum(parsed(x, tf.io.FixedLenSequenceFeature([], tf.int64, True)), 1),
            EXAMPLES,
            True,
        ),
        (
            lambda x: tf.reduce_sum(parsed(x, tf.io.FixedLenSequenceFeature([], tf.int64, True, 1)), 1),
            EXAMPLES,
            False,
        ),
        (lambda x: tf.io.decode_csv(x, [0.0, 0.0])[1], ["1,2", "3,4"], True),
        (
            lambda x: tf.gather_nd(x, tf.stack([tf.range(tf.shape(x)[0]), tf.argmax(x, 1, tf.int32)], 1)),
            NUMBERS,
            True,
        ),
        (lambda x: x[:, 0] * tf.cast(tf.range(tf.shape(x)[0]), tf.float32), NUMBERS, False),
        (lambda x: x * tf.einsum("ab,cb->", x, x), NUMBERS, False),
    ],
)
def test_entries_and_places_belong_to_their_rows(function, rows, is_apart):
    assert judged(function, rows) == (is_apart, is_apart)


def recurrent(x, step):
    kernel = v1.get_variable("kernel", [], use_resource=False)
    states = tf.scan(
        lambda state, item: tf.tanh(kernel * state + step(item)), tf.transpose(x), tf.zeros_like(x[:, 0])
    )
    return tf.transpose(states)


def checked(x):
    with tf.control_dependencies([tf.debugging.assert_less(x, 99.0)]):
        return x + 1


def centred(x):
    return x - tf.reduce_mean(x)


@pytest.mark.usefixtures("control_flow")
@pytest.mark.parametrize(
    ("function", "is_apart"),
    [
        (lambda x: tf.cond(v1.placeholder_with_default(False, ()), lambda: centred(x), lambda: 2 * x), True),
        (lambda x: tf.cond(v1.placeholder_with_default(True, ()), lambda: centred(x), lambda: 2 * x), False),
        (lambda x: tf.cond(v1.get_variable("v", []) > 0, lambda: x + 1, lambda: 2 * x), True),
        (lambda x: x * tf.cond(tf.reduce_min(x) < 0, lambda: 1.0, lambda: 2.0), False),
        (lambda x: x * tf.cond(tf.shape(x)[0] > 1, lambda: 1.0, lambda: 2.0), False),
        (checked, True),
        (lambda x: tf.map_fn(centred, x), True),
        (
            lambda x: tf.map_fn(
                lambda row: tf.map_fn(lambda v: tf.cond(v > 0, lambda: v, lambda: 1.0), row), x
            ),
            True,
        ),
        (lambda x: tf.map_fn(lambda row: row - tf.reduce_mean(x), x), False),
        (lambda x: tf.scan(tf.add, x), False),
        (lambda x: recurrent(x, tf.cos), True),
        (lambda x: recurrent(x, centred), False),
        (
            lambda x: tf.while_loop(lambda n, _: n < tf.shape(x)[0], lambda n, v: (n + 1, v + 1), (0, x))[1],
            False,
        ),
    ],
)
def test_branches_and_loops(function, is_apart):
    assert judged(function, NUMBERS) == (is_apart, is_apart)


@pytest.mark.parametrize(
    "options",
    [
        {"output_sequence_length": 3, "split": "character"},
        {"output_mode": "count", "ngrams": 2},
        {"output_mode": "tf_idf", "idf_weights": [1.0]},
        {"output_mode": "multi_hot", "sparse": True},
    ],
    ids=str,
)
def test_text_is_vectorised_row_by_row(options):
    model = keras.Sequential([L.TextVectorization(vocabulary=["a"], **options), L.Dense(2)])
    model(tf.constant(TEXTS))
    assert mixing(model, (), "string") is None


@pytest.mark.filterwarnings("ignore:.*destroy the mask")
@pytest.mark.parametrize("masks", [True, False])
@pytest.mark.parametrize("make", [lambda: L.LSTM(2), lambda: L.Bidirectional(L.GRU(2))])
def test_a_masked_loop_is_known_by_its_operations(make, masks):
    model = keras.Sequential(
        [L.TextVectorization(vocabulary=["a"]), L.Embedding(3, 2, mask_zero=masks), make()]
    )
    model(tf.constant(TEXTS))
    assert (mixing(model, (), "string") is None) == masks


@pytest.mark.parametrize("as_shown", [False, True])
def test_images_are_decoded_row_by_row(as_shown):
    assert mixing(lambda x: decode_all(x, (4, 4, 3), as_shown), (), "string") is None


def test_a_loop_over_rows_that_writes_is_not_proven():
    count = tf.Variable(0.0)
    assert mixing(lambda x: tf.map_fn(lambda row: row + count.assign_add(1.0), x), (), "float32")


def test_python_code_is_not_proven():
    assert "PyFunc" in mixing(
        lambda x: tf.ensure_shape(tf.numpy_function(np.cos, [x], x.dtype), [None]), (), "float32"
    )


@pytest.mark.parametrize("op", ["InventedNextYear", "Dawsn"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        tf.function,
        lambda f: lambda x: tf.while_loop(lambda n, _: n < 2, lambda n, v: (n + 1, f(v)), (0, x))[1],
    ],
)
def test_an_operation_without_a_rule_is_not_proven(op, wrap):
    concrete = tf.function(wrap(lambda x: tf.cos(x))).get_concrete_function(tf.TensorSpec((None, 3)))
    graph_def = concrete.graph.as_graph_def(add_shapes=True)

    def reason():
        return judge_graph(graph_def, {"x": "x:0"}, {"y": concrete.outputs[0].name}, {}).mixing

    assert reason() is None
    for node in [
        *graph_def.node,
        *(node for function in graph_def.library.function for node in function.node_def),
    ]:
        node.op = op if node.op == "Cos" else node.op
    assert op in reason()
