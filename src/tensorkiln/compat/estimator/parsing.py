"""Specifications for tf.io.parse_example that cover a canned estimator's features, label and weight."""

from collections.abc import Iterable
from typing import Any

import tensorflow.compat.v1 as tf

from tensorkiln.errors import ArgumentError


def regressor_parse_example_spec(
    feature_columns: Iterable[Any],
    label_key: str,
    label_dtype: Any = tf.float32,
    label_default: Any = None,
    label_dimension: int = 1,
    weight_column: Any = None,
) -> dict[str, Any]:
    spec = tf.feature_column.make_parse_example_spec(feature_columns)
    more = [(label_key, tf.io.FixedLenFeature((label_dimension,), label_dtype, label_default))]
    if weight_column is not None:
        is_name = isinstance(weight_column, str)
        column = tf.feature_column.numeric_column(weight_column) if is_name else weight_column
        more.extend(tf.feature_column.make_parse_example_spec([column]).items())
    for key, feature in more:
        if key in spec:
            raise ArgumentError(f"{key!r} is used twice among the features, the label and the weight.")
        spec[key] = feature
    return spec


def classifier_parse_example_spec(
    feature_columns: Iterable[Any],
    label_key: str,
    label_dtype: Any = tf.int64,
    label_default: Any = None,
    weight_column: Any = None,
) -> dict[str, Any]:
    return regressor_parse_example_spec(
        feature_columns, label_key, label_dtype, label_default, 1, weight_column
    )
