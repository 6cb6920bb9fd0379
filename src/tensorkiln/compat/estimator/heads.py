"""Turns logits into predictions, a loss, metrics and export signatures."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow.compat.v1 as tf

from tensorkiln.compat._graph.steering import Steering
from tensorkiln.compat.estimator import descent
from tensorkiln.compat.estimator.calling import call_with
from tensorkiln.compat.estimator.export import ClassificationOutput, PredictOutput, RegressionOutput
from tensorkiln.compat.estimator.spec import DEFAULT_SIGNATURE, EstimatorSpec, ModeKeys
from tensorkiln.data.columns.nesting import nearest
from tensorkiln.errors import ArgumentError, DataError, ModelError

SUM, BATCH_MEAN = tf.losses.Reduction.SUM, tf.losses.Reduction.SUM_OVER_BATCH_SIZE
_REDUCTIONS = {name: name for name in tf.losses.Reduction.all() if name != tf.losses.Reduction.NONE}
_REDUCTIONS |= {"sum": SUM, "sum_over_batch_size": BATCH_MEAN, "auto": BATCH_MEAN}
Tensors = dict[str, Any]


def require_count(name: str, value: Any, least: int) -> None:
    if not hasattr(value, "__index__") or value < least:
        raise ArgumentError(f"`{name}` must be a whole number of at least {least}, but it is {value!r}.")


@dataclass
class Head(abc.ABC):
    logits_dimension: int
    weight_column: Any
    loss_reduction: str
    name: str | None = None

    def __post_init__(self) -> None:
        if self.loss_reduction not in _REDUCTIONS:
            raise ArgumentError(
                f"`loss_reduction` is {self.loss_reduction!r}. Use one that gives a scalar, such as "
                "Reduction.SUM or Reduction.SUM_OVER_BATCH_SIZE."
            )
        if not (isinstance(self.weight_column, str | None) or hasattr(self.weight_column, "normalizer_fn")):
            raise ArgumentError(
                f"`weight_column` must be a feature's name or a numeric_column, but it is {self.weight_column!r}."
            )

    def create_estimator_spec(
        self,
        features: Any,
        mode: str,
        logits: Any,
        labels: Any = None,
        optimizer: Any = None,
        train_op_fn: Callable[[Any], Any] | None = None,
        regularization_losses: Sequence[Any] | None = None,
    ) -> EstimatorSpec:
        logits = tf.convert_to_tensor(logits)
        if logits.shape.rank in (0, 1) or not logits.shape[-1:].is_compatible_with([self.logits_dimension]):
            raise ModelError(
                f"The head takes logits of shape [batch, ..., {self.logits_dimension}], but got {logits.shape}."
            )
        with tf.name_scope(self.name, "head"):
            predictions = self._predictions(logits)
            if mode == ModeKeys.PREDICT:
                outputs = {**self._outputs(predictions), "predict": PredictOutput(predictions)}
                return EstimatorSpec(mode, predictions, export_outputs=outputs)
            if labels is None:
                raise DataError("`input_fn` gave no labels. Return (features, labels).")
            labels, losses = self._losses(labels, logits, features)
            weights = self._weights(features, losses)
            reduction = _REDUCTIONS[self.loss_reduction]
            loss = tf.losses.compute_weighted_loss(losses, weights, reduction=reduction)
            Steering.current().loss_is_sum = reduction == SUM
            penalty = tf.add_n(list(regularization_losses)) if regularization_losses else None
            loss = loss if penalty is None else loss + penalty
            if mode == ModeKeys.EVAL:
                metrics = self._metrics(labels, predictions, weights)
                metrics["average_loss"] = tf.metrics.mean(losses, weights)
                if penalty is not None:
                    metrics["regularization_loss"] = tf.metrics.mean(penalty)
                metrics = {self._key(key): metric for key, metric in metrics.items()}
                return EstimatorSpec(mode, predictions, loss, eval_metric_ops=metrics)
            if (optimizer is None) == (train_op_fn is None):
                raise ArgumentError("To train, a head needs `optimizer` or `train_op_fn`, but not both.")
            step = (
                train_op_fn(loss) if train_op_fn else descent.minimise(descent.optimizer_of(optimizer), loss)
            )
            train_op = tf.group(step, *tf.get_collection(tf.GraphKeys.UPDATE_OPS))
        with tf.get_default_graph().name_scope(None):
            average = tf.div_no_nan(tf.reduce_sum(losses * weights), tf.reduce_sum(weights))
            tf.summary.scalar(self._key("average_loss"), average)
        return EstimatorSpec(mode, predictions, loss, train_op)

    def _key(self, metric: str) -> str:
        return f"{metric}/{self.name}" if self.name else metric

    def _weights(self, features: Mapping[str, Any], losses: Any) -> Any:
        if (column := self.weight_column) is None:
            return tf.ones_like(losses)
        key = column if isinstance(column, str) else column.key
        if key not in features:
            raise DataError(f"`weight_column` is {key!r}, which is no feature. {nearest(key, features)}")
        weights = tf.convert_to_tensor(features[key])
        weights = column.normalizer_fn(weights) if getattr(column, "normalizer_fn", None) else weights
        # One weight for each row, or for each of its labels.
        weights = tf.reshape(weights, tf.concat([tf.shape(losses)[:-1], [-1]], 0))
        return tf.broadcast_to(tf.cast(weights, losses.dtype), tf.shape(losses))

    @abc.abstractmethod
    def _predictions(self, logits: Any) -> Tensors: ...

    @abc.abstractmethod
    def _outputs(self, predictions: Tensors) -> dict[str, Any]: ...

    @abc.abstractmethod
    def _losses(self, labels: Any, logits: Any, features: Any) -> tuple[Any, Any]:
        """Returns the labels as numbers, and a loss for each."""

    @abc.abstractmethod
    def _metrics(self, labels: Any, predictions: Tensors, weights: Any) -> dict[str, Any]: ...


def _shaped(labels: Any, logits: Any, width: int) -> Any:
    """Reshapes the labels to the logits' rows. Broadcasting would compare every row with every other."""
    if isinstance(labels, tf.SparseTensor | Mapping):
        raise DataError(f"The labels must be one dense tensor, but they are {labels!r}.")
    labels, rows = tf.convert_to_tensor(labels), logits.shape[:-1]
    allowed = [rows.concatenate([width]), *([rows] if width == 1 else [])]
    if not any(map(labels.shape.is_compatible_with, allowed)):
        raise DataError(
            f"The labels have shape {labels.shape}, but must have {allowed[0]}. A classifier takes one class a "
            "row, not one-hot rows. A regressor takes `label_dimension` values."
        )
    return tf.reshape(labels, tf.concat([tf.shape(logits)[:-1], [width]], 0))


@dataclass
class RegressionHead(Head):
    loss_fn: Callable[..., Any] | None = None
    inverse_link_fn: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("label_dimension", self.logits_dimension, 1)

    def _predictions(self, logits: Any) -> Tensors:
        if self.inverse_link_fn is None:
            return {"predictions": logits}
        return {"predictions": self.inverse_link_fn(logits), "logits": logits}

    def _outputs(self, predictions: Tensors) -> dict[str, Any]:
        value = next(iter(predictions.values()))
        return dict.fromkeys((DEFAULT_SIGNATURE, "regression"), RegressionOutput(value))

    def _losses(self, labels: Any, logits: Any, features: Any) -> tuple[Any, Any]:
        labels = _shaped(labels, logits, self.logits_dimension)
        if labels.dtype == tf.string:
            raise DataError("A regressor's labels must be numbers, but they are strings.")
        labels, logits = tf.cast(labels, tf.float32), tf.cast(logits, tf.float32)
        if self.loss_fn is None:
            return labels, tf.squared_difference(logits, labels)
        losses = call_with(self.loss_fn, labels=labels, logits=logits, features=features)
        if not losses.shape.is_compatible_with(logits.shape):
            raise ModelError(f"`loss_fn` must return the logits' shape, {logits.shape}, not {losses.shape}.")
        return labels, losses

    def _metrics(self, labels: Any, predictions: Tensors, weights: Any) -> dict[str, Any]:
        return {
            "label/mean": tf.metrics.mean(labels, weights),
            "prediction/mean": tf.metrics.mean(predictions["predictions"], weights),
        }


class ClassificationHead(Head):
    """The head of a classifier. Two classes share one logit."""

    def __init__(
        self, n_classes: int, weight_column: Any, loss_reduction: str, vocabulary: Any, is_v1: bool
    ) -> None:
        require_count("n_classes", n_classes, 2)
        super().__init__(1 if n_classes == 2 else n_classes, weight_column, loss_reduction)
        if vocabulary is not None and not (
            isinstance(vocabulary, list | tuple)
            and all(isinstance(each, str | bytes) for each in vocabulary)
            and len(set(vocabulary)) == len(vocabulary) == n_classes
        ):
            raise ArgumentError(
                f"`label_vocabulary` must be a list of n_classes ({n_classes}) different strings, but it is "
                f"{vocabulary!r:.200}."
            )
        self._count, self._is_binary, self._is_v1 = n_classes, n_classes == 2, is_v1
        self._has_vocabulary = vocabulary is not None
        self._names = list(vocabulary or map(str, range(n_classes)))

    def _predictions(self, logits: Any) -> Tensors:
        scores = tf.concat([tf.zeros_like(logits), logits], -1) if self._is_binary else logits
        ids, names = tf.argmax(scores, -1)[..., None], tf.constant(self._names)
        each_row = [tf.shape(logits)[0], 1]
        return {
            "logits": logits,
            **({"logistic": tf.sigmoid(logits)} if self._is_binary else {}),
            "probabilities": tf.nn.softmax(scores),
            "class_ids": ids,
            "classes": tf.gather(names, ids),
            "all_class_ids": tf.tile(tf.range(self._count)[None], each_row),
            "all_classes": tf.tile(names[None], each_row),
        }

    def _outputs(self, predictions: Tensors) -> dict[str, Any]:
        output = ClassificationOutput(predictions["probabilities"], predictions["all_classes"])
        outputs: dict[str, Any] = dict.fromkeys((DEFAULT_SIGNATURE, "classification"), output)
        return outputs | (
            {"regression": RegressionOutput(predictions["logistic"])} if self._is_binary else {}
        )

    def _losses(self, labels: Any, logits: Any, features: Any) -> tuple[Any, Any]:
        ids = self._ids(_shaped(labels, logits, 1))
        if self._is_binary:
            return ids, tf.nn.sigmoid_cross_entropy_with_logits(labels=ids, logits=logits)
        return ids, tf.nn.sparse_softmax_cross_entropy_with_logits(labels=ids[..., 0], logits=logits)[
            ..., None
        ]

    def _ids(self, labels: Any) -> Any:
        kind = tf.float32 if self._is_binary else tf.int64
        if self._has_vocabulary != (labels.dtype == tf.string) or (
            labels.dtype.is_floating and kind.is_integer
        ):
            raise DataError(
                f"The labels are {labels.dtype.name}. They must be strings if `label_vocabulary` is given, and "
                "otherwise whole numbers."
            )
        if self._has_vocabulary:
            matches = tf.equal(labels, self._names)
            ids = tf.cast(tf.argmax(tf.cast(matches, tf.int32), -1)[..., None], kind)
            is_known, problem = tf.reduce_any(matches, -1, True), "are not in `label_vocabulary`"
        else:
            ids = tf.cast(labels, kind)
            is_known = (ids >= 0) & (ids <= self._count - 1)
            problem = f"are not between 0 and n_classes - 1, which is {self._count - 1}"
        strangers = tf.boolean_mask(tf.reshape(labels, [-1]), ~tf.reshape(is_known, [-1]))
        check = tf.Assert(tf.reduce_all(is_known), [f"These labels {problem}:", strangers])
        with tf.control_dependencies([check]):
            return tf.identity(ids)

    def _metrics(self, labels: Any, predictions: Tensors, weights: Any) -> dict[str, Any]:
        ids = predictions["class_ids"]
        metrics = {"accuracy": tf.metrics.accuracy(labels, ids, weights)}
        if not self._is_binary:
            return metrics
        share, update = tf.metrics.mean(labels, weights)
        return metrics | {
            "accuracy_baseline": (tf.maximum(share, 1 - share), update),
            "auc": self._area("ROC", labels, predictions["logistic"], weights),
            "auc_precision_recall": self._area("PR", labels, predictions["logistic"], weights),
            "label/mean": (share, update),
            "precision": tf.metrics.precision(labels, ids, weights),
            "prediction/mean": tf.metrics.mean(predictions["logistic"], weights),
            "recall": tf.metrics.recall(labels, ids, weights),
        }

    def _area(self, curve: str, labels: Any, scores: Any, weights: Any) -> Any:
        """Measures the area under a curve, which TensorFlow 1 and 2 interpolate differently."""
        if self._is_v1:
            return tf.metrics.auc(labels, scores, weights, curve=curve)
        metric = descent.legacy_keras().metrics.AUC(curve=curve)
        metric.update_state(labels, scores, weights)
        return metric
