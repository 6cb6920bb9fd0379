"""Small SavedModels of the kinds that users bring, each with arithmetic that a test can repeat."""

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1


def save(path, root=None, **signatures):
    """Each signature is a function and the specs of its arguments."""
    concrete = {
        name: tf.function(function, autograph=False).get_concrete_function(*specs)
        for name, (function, *specs) in signatures.items()
    }
    tf.saved_model.save(root or tf.Module(), str(path), signatures=concrete)
    return path


def spec(dtype, *shape):
    return tf.TensorSpec([None, *shape], dtype)


def scaling(path, factor):
    """y = factor * x, with the factor in a variable."""
    root = tf.Module()
    root.factor = tf.Variable(float(factor))
    return save(path, root, serving_default=(lambda x: {"y": root.factor * x}, spec("float32")))


def save_v1(path, signatures, tags=("serve",)):
    """`signatures()` builds the graph, and returns {name: (inputs, outputs, method)}."""
    with tf.Graph().as_default(), v1.Session() as session:
        definitions = {
            name: v1.saved_model.build_signature_def(
                *({key: v1.saved_model.build_tensor_info(t) for key, t in side.items()} for side in sides),
                f"tensorflow/serving/{method}",
            )
            for name, (*sides, method) in signatures().items()
        }
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(path))
        builder.add_meta_graph_and_variables(session, list(tags), definitions)
        builder.save()
    return path


FEATURES = {
    "size": tf.io.FixedLenFeature([], tf.float32),
    "rooms": tf.io.FixedLenFeature([], tf.int64, 1),
    "tags": tf.io.VarLenFeature(tf.string),
    "label": tf.io.FixedLenFeature([], tf.int64, 0),
}


def worth(features, factor=2.0):
    """factor * size + rooms + the letters in the tags."""
    letters = tf.reduce_sum(tf.strings.length(tf.sparse.to_dense(features["tags"])), -1)
    return factor * features["size"] + tf.cast(features["rooms"], tf.float32) + tf.cast(letters, tf.float32)


def of_examples(path):
    """As an Estimator exports: TensorFlow 1, a reference variable, and a signature for each method."""

    def signatures():
        given = v1.placeholder(tf.string, [None])
        value = worth(tf.io.parse_example(given, FEATURES), v1.Variable(2.0, use_resource=False))
        classes = tf.tile([["low", "high"]], [tf.size(given), 1])
        ranked = {"classes": classes, "scores": tf.stack([-value, value], 1)}
        return {
            "serving_default": ({"inputs": given}, ranked, "classify"),
            "regression": ({"inputs": given}, {"outputs": value[:, None]}, "regress"),
            "predict": ({"examples": given}, {"value": value, "twice": 2 * value}, "predict"),
        }

    return save_v1(path, signatures)


def example(**features):
    message = tf.train.Example()
    for name, values in features.items():
        values = np.atleast_1d(values)
        kind = {"f": "float_list", "i": "int64_list", "S": "bytes_list"}[values.dtype.kind]
        getattr(message.features.feature[name], kind).value.extend(values.tolist())
    return message
