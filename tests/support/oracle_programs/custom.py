"""A custom model_fn through the whole of Estimator."""

import os
from pathlib import Path

from common import FEATURES, ROOT, config, folder, handed_over, losses, mirrored, rows, served, variables
from imports import estimator, tf

FEED = {"x": FEATURES["x"][:3]}


class Hook(tf.train.SessionRunHook):
    def __init__(self, name, calls):
        self._note = lambda *what: calls.append([name, *what])

    def begin(self):
        self._note("begin")

    def after_create_session(self, session, coord):
        self._note("after_create_session", session.run(tf.train.get_global_step()))

    def before_run(self, run_context):
        self._note("before_run")

    def after_run(self, run_context, run_values):
        self._note("after_run", run_context.session.run(tf.train.get_global_step()))

    def end(self, session):
        self._note("end")


class Listener(tf.train.CheckpointSaverListener):
    def __init__(self, stop_at=None):
        self.calls, self._stop_at = [], stop_at

    def begin(self):
        self.calls.append(["begin"])

    def before_save(self, session, global_step_value):
        self.calls.append(["before_save", global_step_value])

    def after_save(self, session, global_step_value):
        self.calls.append(["after_save", global_step_value])
        return global_step_value == self._stop_at

    def end(self, session, global_step_value):
        self.calls.append(["end", global_step_value])


def make(model_dir, settings=None, reduction=tf.losses.Reduction.MEAN, calls=None, rate=None, **options):
    def model_fn(features, labels, mode):
        kernel = tf.get_variable("kernel", [2], initializer=tf.constant_initializer([0.1, 0.2]))
        bias = tf.get_variable("bias", [], initializer=tf.zeros_initializer())
        y = tf.reduce_sum(features["x"] * kernel, 1) + bias
        hooks = {
            name: [] if calls is None else [Hook(name, calls)]
            for name in ("training_hooks", "training_chief_hooks", "evaluation_hooks", "prediction_hooks")
        }
        if mode == estimator.ModeKeys.PREDICT:
            outputs = {
                "serving_default": estimator.export.PredictOutput({"y": y}),
                "twice": estimator.export.PredictOutput(2 * y),
                "needs_examples": estimator.export.RegressionOutput(y),
            }
            return estimator.EstimatorSpec(
                mode, {"y": y, "x": features["x"]}, export_outputs=outputs, **hooks
            )
        loss = tf.losses.mean_squared_error(labels, y, reduction=reduction)
        if mode == estimator.ModeKeys.EVAL:
            metrics = {"mae": tf.metrics.mean_absolute_error(labels, y)}
            return estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics, **hooks)
        optimizer = tf.train.GradientDescentOptimizer(rate) if rate else tf.train.AdamOptimizer(0.1)
        train_op = optimizer.minimize(loss, tf.train.get_global_step())
        return estimator.EstimatorSpec(mode, loss=loss, train_op=train_op, **hooks)

    return estimator.Estimator(model_fn, model_dir, settings or config(), **options)


def receiver():
    x = tf.placeholder(tf.float32, [None, 2])
    return estimator.export.ServingInputReceiver({"x": x}, {"x": x})


def state(model):
    kept = sorted(file.name for file in Path(model.model_dir).glob("*.index"))
    return {"losses": losses(model), "variables": variables(model), "checkpoints": kept}


def limits():
    model, seen = make(folder("limits"), config(save_checkpoints_steps=3, keep_checkpoint_max=3)), []
    for input_fn, limit, stop_at in [
        (rows(), {"steps": 4}, None),
        (rows(), {"steps": 3}, None),
        (rows(), {"max_steps": 9}, None),
        (rows(), {"max_steps": 9}, None),
        (rows(epochs=1, batch=5), {}, None),
        (rows(epochs=1), {"steps": 50}, None),
        (rows(), {"steps": 50}, 21),
    ]:
        listener = Listener(stop_at)
        model.train(input_fn, saving_listeners=[listener], **limit)
        seen.append({"listener": listener.calls, **state(model)})
    return seen


def hooks():
    calls = []
    model = make(folder("hooks"), calls=calls)
    model.train(rows(), [Hook("first", calls), Hook("second", calls)], steps=2)
    model.train(rows(epochs=1, batch=24), [Hook("runs_out", calls)])
    model.evaluate(rows(), 2, [Hook("evaluate", calls)])
    model.evaluate(rows(epochs=1, batch=24), None, [Hook("runs_out", calls)])
    list(model.predict(rows(epochs=1, batch=24), hooks=[Hook("predict", calls)]))
    return calls


def resumed():
    model = make(handed_over("custom", lambda path: make(path).train(rows(), steps=3)))
    model.train(rows(), max_steps=7)
    older = os.path.join(model.model_dir, "model.ckpt-3")
    return {
        **state(model),
        "all": model.evaluate(rows(epochs=1, batch=10)),
        "named": model.evaluate(rows(), steps=2, name="two"),
        "older": model.evaluate(rows(), steps=1, checkpoint_path=older),
        "folders": sorted(each.name for each in Path(model.model_dir).glob("eval*")),
        "rows": list(model.predict(rows(epochs=1))),
        "batches": list(model.predict(rows(epochs=1, batch=10), ["y"], yield_single_examples=False)),
        "signatures": served(model.export_saved_model(folder("custom_export"), receiver), FEED),
    }


def warm_start():
    source = str(ROOT / "handed/custom")
    starts = {"all": source, "kernel": estimator.WarmStartSettings(source, "kernel")}
    return {
        name: state(make(folder(f"warm_{name}"), warm_start_from=start).train(rows(), steps=2))
        for name, start in starts.items()
    }


def train_and_evaluate():
    """At this rate the loss falls and rises, so the best export is not the last."""
    model, listener = make(folder("both"), config(save_checkpoints_steps=2), rate=0.9), Listener()
    exporters = [
        estimator.LatestExporter("latest", receiver, exports_to_keep=2),
        estimator.BestExporter("best", receiver),
        estimator.FinalExporter("final", receiver),
    ]
    metrics, _ = estimator.train_and_evaluate(
        model,
        estimator.TrainSpec(rows(), 7, saving_listeners=[listener]),
        estimator.EvalSpec(rows(epochs=1), None, exporters=exporters, throttle_secs=0),
    )
    exports = {
        each.name: [
            served(str(path), FEED) for path in sorted(Path(model.model_dir, "export", each.name).iterdir())
        ]
        for each in exporters
    }
    return {"metrics": metrics, "listener": listener.calls, "exports": exports, **state(model)}


def replicated(name, reduction):
    model = make(folder(name), mirrored(), reduction, rate=0.05).train(rows(), steps=4)
    return {**state(model), "metrics": model.evaluate(rows(epochs=1))}


CASES = {
    "limits": limits,
    "hooks": hooks,
    "resumed": resumed,
    "warm_start": warm_start,
    "train_and_evaluate": train_and_evaluate,
    "mirrored_mean": lambda: replicated("mean", tf.losses.Reduction.MEAN),
    "mirrored_sum": lambda: replicated("sum", tf.losses.Reduction.SUM),
}
