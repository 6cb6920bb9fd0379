"""`dist_base.Experiment`: trains an Estimator to cfg.max_steps, and then the chief evaluates and exports."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow.compat.v1 as tf

from tensorkiln.compat._graph.export import publish_in_place, require_apart
from tensorkiln.compat._graph.mirror import text_of
from tensorkiln.compat._taas_config import cfg
from tensorkiln.compat.estimator import export
from tensorkiln.compat.estimator.calling import call_with
from tensorkiln.compat.estimator.core import Estimator, add_metrics
from tensorkiln.compat.estimator.spec import require_steps
from tensorkiln.compat.model_exporter import ModelExportSpec
from tensorkiln.errors import ArgumentError
from tensorkiln.storage import Folder

SIGNATURE = "caicloud/tensorflow/model"


@dataclass(eq=False)
class Experiment:
    estimator: Estimator
    train_input_fn: Callable[..., Any]
    eval_input_fn: Callable[..., Any]
    eval_metrics: Mapping[str, Callable[..., Any]] | None = None
    """Functions of `predictions` and `labels` that return what tf.metrics does."""
    eval_steps: int | None = 100
    train_monitors: Sequence[Any] | None = None
    eval_hooks: Sequence[Any] | None = None
    min_eval_frequency: int | None = None
    """If set, a checkpoint is also evaluated during training, this many steps after the last at the least."""
    eval_delay_secs: float = 60
    """Before the first of those."""
    model_export_spec: ModelExportSpec | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.estimator, Estimator):
            raise ArgumentError(f"`estimator` must be one of tensorkiln's, but it is {self.estimator!r}.")
        require_steps(eval_steps=self.eval_steps, min_eval_frequency=self.min_eval_frequency or None)
        for name in ("output_tensors", "assets_collection", "legacy_init_op", "main_op"):
            if getattr(self.model_export_spec, name, None) is not None:
                raise ArgumentError(f"An Experiment exports a new graph, so its export takes no `{name}`.")

    def run(self) -> dict[str, Any]:
        """Trains, evaluates and exports. The chief returns the metrics."""
        spec = self.model_export_spec if cfg.is_chief else None
        if spec:
            require_apart(spec.export_dir, self.estimator.model_dir)
        listeners = [_Validation(self)] if self.min_eval_frequency else []
        self.estimator.train(self.train_input_fn, self.train_monitors, None, cfg.max_steps, listeners)
        if not cfg.is_chief:
            return {}
        metrics = self.evaluate()
        if spec:
            files = self.estimator._export_files(_receiver_fn(spec), None, [SIGNATURE])
            publish_in_place(files, Folder(text_of(spec.export_dir)))
        return metrics

    def evaluate(self) -> dict[str, Any]:
        estimator = self.estimator
        if self.eval_metrics:
            estimator = add_metrics(estimator, functools.partial(_metrics, self.eval_metrics))
        # As tf.contrib.learn's estimators have another order of arguments.
        return estimator.evaluate(input_fn=self.eval_input_fn, steps=self.eval_steps, hooks=self.eval_hooks)


class _Validation(tf.train.CheckpointSaverListener):
    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._not_before = experiment, time.monotonic() + experiment.eval_delay_secs
        self._last: int | None = None

    def after_save(self, session: Any, global_step_value: int) -> None:
        self._last = global_step_value if self._last is None else self._last
        is_due = self._last + (self._experiment.min_eval_frequency or 0) <= global_step_value < cfg.max_steps
        if is_due and time.monotonic() >= self._not_before:
            self._last = global_step_value
            self._experiment.evaluate()


def _metrics(functions: Mapping[str, Callable[..., Any]], labels: Any, predictions: Any) -> dict[str, Any]:
    only = (
        next(iter(predictions.values()))
        if isinstance(predictions, Mapping) and len(predictions) == 1
        else predictions
    )
    if tf.is_tensor(only) and tf.is_tensor(labels) and only.shape[1:] == [1] and labels.shape.rank == 1:
        only = only[:, 0]
    return {
        name: call_with(function, labels=labels, predictions=only) for name, function in functions.items()
    }


def _receiver_fn(spec: ModelExportSpec) -> Callable[[], Any]:
    if spec.features is None:
        return export.build_raw_serving_input_receiver_fn(spec.input_tensors or {})
    return export.build_parsing_serving_input_receiver_fn(
        tf.feature_column.make_parse_example_spec(spec.features)
    )
