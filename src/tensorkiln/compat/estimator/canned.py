"""The four canned estimators, with TensorFlow 2's defaults and checkpoint layout, and in `V1` with TensorFlow 1's."""

import inspect
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import tensorflow.compat.v1 as tf

from tensorkiln.compat.estimator import descent, heads, layouts
from tensorkiln.compat.estimator.config import RunConfig
from tensorkiln.compat.estimator.core import Estimator
from tensorkiln.compat.estimator.networks import dnn_logits
from tensorkiln.compat.estimator.spec import EstimatorSpec, ModeKeys
from tensorkiln.errors import ArgumentError, DataError

_REQUIRED = inspect.Parameter.empty
_CLASSIFIER = {"n_classes": 2, "weight_column": None, "label_vocabulary": None}
_REGRESSOR = {"label_dimension": 1, "weight_column": None}
_SMALLEST_INPUT_PART = 64 << 20


def _signature(is_linear: bool, is_classifier: bool, is_v1: bool) -> inspect.Signature:
    """Builds the original estimator's signature, with its arguments in their order."""
    first = {
        "feature_columns": _REQUIRED,
        "model_dir": None,
        **(_CLASSIFIER if is_classifier else _REGRESSOR),
    }
    last = {"warm_start_from": None, "loss_reduction": heads.SUM if is_v1 else "sum_over_batch_size"}
    defaults: dict[str, Any]
    if is_linear:
        defaults = {**first, "optimizer": "Ftrl", "config": None, "partitioner": None, **last}
        defaults["sparse_combiner"] = "sum"
    else:
        defaults = {"hidden_units": _REQUIRED, **first, "optimizer": "Adagrad", "activation_fn": tf.nn.relu}
        defaults |= {
            "dropout": None,
            "input_layer_partitioner": None,
            "config": None,
            **last,
            "batch_norm": False,
        }
    return inspect.Signature(
        [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)
            for name, default in defaults.items()
            if is_v1 or not name.endswith("partitioner")
        ]
    )


class Canned(Estimator):
    _is_linear = _is_classifier = _is_v1 = False
    _clip_norm: float | None = None

    def __init_subclass__(cls) -> None:
        if "__init__" not in vars(cls):
            cls.__signature__ = _signature(cls._is_linear, cls._is_classifier, cls._is_v1)  # type: ignore[attr-defined]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        signature = _signature(self._is_linear, self._is_classifier, self._is_v1)
        try:
            bound = signature.bind(*arguments, **options)
        except TypeError as error:
            raise ArgumentError(
                f"{type(self).__name__}: {error}. It takes {', '.join(signature.parameters)}."
            ) from None
        bound.apply_defaults()
        given = self._given = SimpleNamespace(**bound.arguments)
        given.feature_columns = list(given.feature_columns or ())
        self._check(given)
        self._head = self._make_head(given)
        super().__init__(self._model, given.model_dir, given.config, warm_start_from=given.warm_start_from)

    def _check(self, given: SimpleNamespace) -> None:
        if not given.feature_columns or not all(hasattr(each, "name") for each in given.feature_columns):
            raise ArgumentError(
                f"`feature_columns` must hold columns of tf.feature_column, but it is {given.feature_columns!r:.200}."
            )
        if any(hasattr(each, "shared_embedding_column_creator") for each in given.feature_columns):
            raise ArgumentError(
                "tf.feature_column.shared_embeddings is not offered. Use "
                "tf.compat.v1.feature_column.shared_embedding_columns."
            )
        if not (self._is_linear and given.optimizer is None):
            descent.require_optimizer(given.optimizer)
        if self._is_linear:
            if given.sparse_combiner not in ("sum", "mean", "sqrtn"):
                raise ArgumentError(
                    f"`sparse_combiner` is {given.sparse_combiner!r}. Use sum, mean or sqrtn."
                )
            return
        given.hidden_units = list(given.hidden_units)
        for width in given.hidden_units:
            heads.require_count("hidden_units", width, 1)
        if not 0 <= (given.dropout or 0) < 1:
            raise ArgumentError(
                f"`dropout` is the share to drop, from 0 to below 1, but it is {given.dropout!r}."
            )
        if isinstance(given.activation_fn, str):
            given.activation_fn = descent.legacy_keras().activations.get(given.activation_fn)

    def _make_head(self, given: SimpleNamespace) -> heads.Head:
        if self._is_classifier:
            return heads.ClassificationHead(
                given.n_classes,
                given.weight_column,
                given.loss_reduction,
                given.label_vocabulary,
                self._is_v1,
            )
        return heads.RegressionHead(given.label_dimension, given.weight_column, given.loss_reduction)

    def _optimizer(self) -> Any:
        given = self._given
        if given.optimizer is None:
            return descent.optimizer_of("Ftrl", self._is_v1, min(0.2, len(given.feature_columns) ** -0.5))
        rate = 0.2 if self._is_linear else 0.05 if self._is_v1 else None
        return descent.optimizer_of(given.optimizer, self._is_v1, rate)

    def _model(self, features: Any, labels: Any, mode: str, config: RunConfig) -> EstimatorSpec:
        if not isinstance(features, Mapping):
            raise DataError(f"The features must be a dict of tensors by name, but they are {features!r}.")
        optimizer, stored = None, []
        if mode == ModeKeys.TRAIN:
            optimizer, stored = self._optimizer(), layouts.stored_names(config or self.config)
            name = ("Linear" if self._is_linear else "DNN") + (
                "Classifier" if self._is_classifier else "Regressor"
            )
            layouts.require_same_generation(stored, optimizer, name, (config or self.config).model_dir)
        # Even a single part shows in the names of TensorFlow 1's optimizer state. A new model has just one, so
        # that it resumes on any number of servers.
        parts = 0 if optimizer is None or descent.is_keras(optimizer) else layouts.parts_in(stored)
        with tf.variable_scope("linear" if self._is_linear else "dnn", use_resource=True):
            return self._head.create_estimator_spec(
                features,
                mode,
                self._logits(dict(features), mode == ModeKeys.TRAIN, parts),
                labels,
                train_op_fn=lambda loss: descent.minimise(optimizer, loss, self._clip_norm),
            )

    def _logits(self, features: dict[str, Any], is_training: bool, parts: int) -> Any:
        given, width = self._given, self._head.logits_dimension
        for_inputs = getattr(given, "partitioner" if self._is_linear else "input_layer_partitioner", None)
        if parts and not for_inputs:
            for_inputs = tf.min_max_variable_partitioner(parts, min_slice_size=_SMALLEST_INPUT_PART)
        if self._is_linear:
            tf.get_variable_scope().set_partitioner(for_inputs)
            return tf.feature_column.linear_model(
                features, given.feature_columns, width, given.sparse_combiner
            )
        tf.get_variable_scope().set_partitioner(tf.min_max_variable_partitioner(parts) if parts else None)
        return dnn_logits(
            features,
            given.feature_columns,
            [*given.hidden_units, width],
            activation=given.activation_fn,
            dropout=given.dropout,
            batch_norm=given.batch_norm,
            is_training=is_training,
            input_partitioner=for_inputs,
        )


class DNNRegressor(Canned):
    """Trains dense layers on the squared error."""


class DNNClassifier(Canned):
    """Trains dense layers on the cross-entropy."""

    _is_classifier = True


class LinearRegressor(Canned):
    """Trains a linear regression."""

    _is_linear = True


class LinearClassifier(Canned):
    """Trains a logistic regression."""

    _is_linear = _is_classifier = True


V1: dict[str, Any] = {
    each.__name__: type(each.__name__, (each,), {"_is_v1": True, "__doc__": each.__doc__})
    for each in (DNNClassifier, DNNRegressor, LinearClassifier, LinearRegressor)
}
