"""Offers parts of `tf.contrib.learn`."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tensorkiln.compat import estimator
from tensorkiln.compat.estimator import canned, heads
from tensorkiln.compat.estimator.spec import checked_hooks
from tensorkiln.errors import ArgumentError

InputFn = Callable[..., Any]


class ModeKeys:
    TRAIN = "train"
    EVAL = "eval"
    INFER = "infer"


def RunConfig(
    master: str | None = None,
    num_cores: int = 0,
    log_device_placement: bool = False,
    gpu_memory_fraction: float = 1,
    tf_random_seed: int | None = None,
    save_summary_steps: int | None = 100,
    *,
    evaluation_master: str = "",
    session_config: Any = None,
    **settings: Any,
) -> estimator.RunConfig:
    """Makes a tf.estimator.RunConfig from tf.contrib.learn's arguments. `settings` are passed on to it."""
    if master or evaluation_master:
        raise ArgumentError("`master` and `evaluation_master` are not offered. Use `tensorkiln run --ps`.")
    if num_cores or log_device_placement or gpu_memory_fraction != 1:
        if session_config is not None:
            raise ArgumentError(
                "With `session_config`, put num_cores, log_device_placement and gpu_memory_fraction into it."
            )
        session_config = tf.ConfigProto(
            allow_soft_placement=True,
            log_device_placement=log_device_placement,
            inter_op_parallelism_threads=num_cores,
            intra_op_parallelism_threads=num_cores,
        )
        if gpu_memory_fraction != 1:
            session_config.gpu_options.per_process_gpu_memory_fraction = gpu_memory_fraction
    config = estimator.RunConfig(None, tf_random_seed, save_summary_steps, session_config=session_config)
    return config.replace(**settings)


class _ScoresHead(heads.RegressionHead):
    def _predictions(self, logits: Any) -> dict[str, Any]:
        return {"scores": logits[:, 0] if self.logits_dimension == 1 else logits}

    def _metrics(self, labels: Any, predictions: dict[str, Any], weights: Any) -> dict[str, Any]:
        return {}


class _OnceIfConstant(tf.train.SessionRunHook):
    """Stops after one batch if the input is constants, which never run out."""

    def begin(self) -> None:
        kinds = {operation.type for operation in tf.get_default_graph().get_operations()}
        self._is_constant = not any(
            re.search("Iterator|Queue|CountUpTo|PyFunc|^Placeholder$", k) for k in kinds
        )

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if self._is_constant:
            run_context.request_stop()


def _refuse(others: Mapping[str, Any], input_fn: Any = True) -> None:
    for name, value in others.items():
        if value is not None and value is not False:
            raise ArgumentError(
                f"tf.contrib.learn.DNNRegressor's `{name}` is not offered. Give data by `input_fn` (see "
                "tf.estimator.inputs), metrics by tf.estimator.add_metrics, and anything else in a model_fn."
            )
    if input_fn is None:
        raise ArgumentError("Pass `input_fn`.")


class DNNRegressor(canned.DNNRegressor):
    """Trains dense layers. Unlike tf.estimator's, it descends the mean loss, and predicts "scores"."""

    _is_v1 = True

    def __init__(
        self,
        feature_columns: Any,
        hidden_units: Any,
        model_dir: Any = None,
        config: estimator.RunConfig | None = None,
        *,
        weight_column_name: str | None = None,
        optimizer: Any = None,
        activation_fn: Any = tf.nn.relu,
        dropout: float | None = None,
        gradient_clip_norm: float | None = None,
        label_dimension: int = 1,
        **others: Any,
    ) -> None:
        _refuse(others)
        feature_columns = list(feature_columns)
        if feature_columns and all(
            isinstance(each, int) for each in feature_columns
        ):  # both orders are in use
            feature_columns, hidden_units = hidden_units, feature_columns
        self._clip_norm = gradient_clip_norm
        super().__init__(
            hidden_units,
            feature_columns,
            model_dir,
            label_dimension,
            weight_column_name,
            "Adagrad" if optimizer is None else optimizer,
            activation_fn,
            dropout,
            config=config,
        )

    def _make_head(self, given: SimpleNamespace) -> heads.Head:
        return _ScoresHead(given.label_dimension, given.weight_column, heads.BATCH_MEAN)

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        input_fn: Any = None,
        steps: int | None = None,
        batch_size: None = None,
        monitors: Sequence[Any] | None = None,
        max_steps: int | None = None,
    ) -> "DNNRegressor":
        _refuse({"x": x, "y": y, "batch_size": batch_size}, input_fn)
        self.train(input_fn, monitors, steps, max_steps)
        return self

    def evaluate(
        self,
        input_fn: Any = None,
        steps: int | None = None,
        hooks: Sequence[Any] | None = None,
        checkpoint_path: Any = None,
        name: str | None = None,
        feed_fn: Callable[[], Any] | None = None,
        **others: Any,
    ) -> dict[str, Any]:
        _refuse(others, input_fn)
        own = [*([tf.train.FeedFnHook(feed_fn)] if feed_fn else []), *([] if steps else [_OnceIfConstant()])]
        return super().evaluate(
            input_fn, steps, [*checked_hooks("hooks", hooks), *own], checkpoint_path, name
        )

    def predict(  # type: ignore[override]
        self,
        input_fn: Any = None,
        *,
        outputs: Sequence[str] | None = None,
        as_iterable: bool = True,
        **others: Any,
    ) -> Any:
        """Predicts each row's score, or with `outputs` a dict of those."""
        _refuse(others, input_fn)
        rows: Iterator[Any] = super().predict(input_fn, outputs, [_OnceIfConstant()])
        if as_iterable:
            return rows if outputs else (row["scores"] for row in rows)
        scores = np.array([row["scores"] for row in rows])
        return {"scores": scores} if outputs else scores

    predict_scores = predict
