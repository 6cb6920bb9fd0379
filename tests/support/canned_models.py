"""Small canned models. As a script, it trains each of them in the folder that it is given."""

import sys

import numpy as np
import tensorflow.compat.v1 as tf

from tensorkiln.compat import estimator
from tensorkiln.compat.estimator.canned import V1

X = np.linspace(-1, 1, 8, dtype="float32")
Y = 3 * X + 1
TAGS = np.array(["a", "b"] * 4)
COLUMNS = [tf.feature_column.numeric_column("x")]
TAG = tf.feature_column.categorical_column_with_vocabulary_list("tag", ["a", "b"])
FAMILIES = {"v1": V1["LinearRegressor"], "v2": estimator.LinearRegressor}


def rows(labels=Y, epochs=None):
    return lambda: tf.data.Dataset.from_tensors(({"x": X, "tag": TAGS}, labels)).repeat(epochs)


def train_all(folder, steps):
    """Adam's state has names that depend on scopes, and the tags have sparse gradients."""
    models = {
        name: kind([*COLUMNS, TAG], f"{folder}/{name}", optimizer="Adam") for name, kind in FAMILIES.items()
    }
    models["dnn"] = estimator.DNNClassifier([3], COLUMNS, f"{folder}/dnn", batch_norm=True)
    for name, model in models.items():
        model.train(rows(X > 0 if name == "dnn" else Y), max_steps=steps)
    return models


if __name__ == "__main__":
    train_all(sys.argv[1], int(sys.argv[2]))
