"""TaaS's `dist_base`, on tensorkiln's session runtime."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow.compat.v1 as tf

from tensorkiln.compat._experiment import SIGNATURE, Experiment
from tensorkiln.compat._graph import free_loop
from tensorkiln.compat._graph.export import publish_in_place, require_apart, saved_model_files, signature_of
from tensorkiln.compat._graph.mirror import text_of
from tensorkiln.compat._graph.run import Run, taking_part
from tensorkiln.compat._graph.stored_graphs import RedactingSaver
from tensorkiln.compat._taas_config import cfg, schedule_of
from tensorkiln.compat.model_exporter import ModelExportSpec
from tensorkiln.errors import ArgumentError, ModelError
from tensorkiln.storage import Folder

__all__ = ["DistTensorflowRunner", "Experiment", "ModelFnHandler", "cfg"]
_EVERY_SUMMARY: Any = object()


@dataclass(frozen=True, eq=False)
class ModelFnHandler:
    global_step: Any = None
    optimizer: Any = None
    model_export_spec: ModelExportSpec | None = None
    model_metric_ops: Mapping[str, Callable[[Any], Any]] | None = None
    summary_op: Any = _EVERY_SUMMARY

    def __post_init__(self) -> None:
        if not isinstance(self.global_step, tf.compat.v2.Variable | None):
            raise ArgumentError(f"`global_step` must be a tf.Variable, but it is {self.global_step!r}.")
        if not isinstance(self.model_export_spec, ModelExportSpec | None):
            raise ArgumentError("`model_export_spec` must be a model_exporter.ModelExportSpec.")
        if self.model_export_spec and not (
            self.model_export_spec.input_tensors and self.model_export_spec.output_tensors
        ):
            raise ArgumentError(
                "Here an export needs `input_tensors` and `output_tensors`. `features` is for Experiment."
            )
        metrics = self.model_metric_ops or {}
        if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
            raise ArgumentError("`model_metric_ops` must be a dict from name to a function of the session.")


class DistTensorflowRunner:
    def __init__(
        self,
        model_fn: Callable[[bool, int], ModelFnHandler | None],
        after_train_hook: Callable[[Any], Any] | None = None,
        gen_init_fn: Callable[[], Any] | None = None,
    ) -> None:
        for name, given in {
            "model_fn": model_fn,
            "after_train_hook": after_train_hook,
            "gen_init_fn": gen_init_fn,
        }.items():
            if not callable(given) and (given is not None or name == "model_fn"):
                raise ArgumentError(f"`{name}` must be a function, but it is {given!r}.")
        self._model_fn, self._after_train_hook, self._gen_init_fn = model_fn, after_train_hook, gen_init_fn

    def run(self, train_fn: Callable[[Any, int], Any]) -> dict[str, Any]:
        """Calls `train_fn(session, step)` until cfg.max_steps, or it returns true. The chief returns the metrics."""
        if not callable(train_fn):
            raise ArgumentError(
                f"`train_fn` must be a function of the session and the step, but it is {train_fn!r}."
            )
        with taking_part(cfg.logdir, schedule_of(cfg), None, cfg.max_steps) as run:
            if run.is_done:  # before model_fn, which in old programs may delete the export
                return {}
            handler = self._model_fn(cfg.sync, cfg.num_workers) or ModelFnHandler()
            if not isinstance(handler, ModelFnHandler):
                raise ModelError(f"`model_fn` must return a ModelFnHandler, but it returned {handler!r}.")
            export = handler.model_export_spec if run.is_chief else None
            if export:
                _check_export(export)
            session = self._open(run, handler)
            coordinator = tf.train.Coordinator()
            with session.as_default():
                if tf.get_collection(tf.GraphKeys.QUEUE_RUNNERS):
                    tf.train.start_queue_runners(session, coordinator)
                    run.resources.callback(coordinator.request_stop)
                run.begin()
                free_loop.loop(run, session, train_fn)
                coordinator.raise_requested_exception()
                if self._after_train_hook:
                    self._after_train_hook(session)
                if export:
                    _export(run, session, export)
                return _metrics(session, handler.model_metric_ops or {}) if run.is_chief else {}

    def _open(self, run: Run, handler: ModelFnHandler) -> free_loop.SteppingSession:
        step = _global_step() if handler.global_step is None else handler.global_step
        run.equip(step, optimizer=handler.optimizer)
        init_fn = self._gen_init_fn() if self._gen_init_fn else None
        scaffold = tf.train.Scaffold(
            init_op=tf.global_variables_initializer(),
            init_fn=init_fn,
            local_init_op=tf.train.Scaffold.default_local_init_op(),
            saver=run.make_saver(),
        )
        given = [] if handler.summary_op is None else tf.nest.flatten(handler.summary_op)
        session = run.open(scaffold, None, cfg.max_steps, free_loop.SteppingSession)
        session.watch(
            step, tf.get_collection(tf.GraphKeys.SUMMARIES) if handler.summary_op is _EVERY_SUMMARY else given
        )
        return session


def _global_step() -> Any:
    """Finds or creates the global step. TensorFlow finds only a reference variable by name, and gives a tensor."""
    named = [each for each in tf.global_variables() if each.op.name == "global_step"]
    return named[0] if named else tf.train.get_or_create_global_step()


def _check_export(spec: ModelExportSpec) -> None:
    require_apart(spec.export_dir, cfg.logdir)
    inputs, outputs = (
        tf.nest.flatten(dict(group or {}), True) for group in (spec.input_tensors, spec.output_tensors)
    )
    if unfed := free_loop.needs_of(outputs, inputs).placeholders:
        raise ModelError(
            f"The export's outputs need the placeholder {min(unfed)!r}. Add it to `input_tensors`, or make it a "
            "tf.placeholder_with_default."
        )


def _export(run: Run, session: Any, spec: ModelExportSpec) -> None:
    signature = signature_of(spec.input_tensors or {}, spec.output_tensors or {})
    given = spec.legacy_init_op if spec.main_op is None else spec.main_op
    wanted = tf.get_collection(tf.GraphKeys.TABLE_INITIALIZERS) if given is None else tf.nest.flatten(given)
    main_op = free_loop.after([tf.no_op(), *wanted])
    with run.here():
        saver = RedactingSaver()
    signatures = dict.fromkeys(("serving_default", SIGNATURE), signature)
    files = saved_model_files(session, signatures, saver, main_op, spec.assets_collection)
    publish_in_place(files, Folder(text_of(spec.export_dir)))


def _metrics(session: Any, functions: Mapping[str, Callable[[Any], Any]]) -> dict[str, Any]:
    metrics, failures = {}, {}
    for name, function in functions.items():
        try:
            metrics[name] = function(session)
        except Exception as error:
            failures[name] = error
    tf.logging.info("Metrics: %s", metrics)
    for name, failure in failures.items():
        raise ModelError(
            f"The metric {name!r} raised {type(failure).__name__}: {str(failure)[:300]}\nThe checkpoint and the "
            f"export are written. The metrics that could be computed are {metrics}."
        ) from failure
    return metrics
