"""`tk.fit`: from data to a trained, exported model."""

import contextlib
import dataclasses
import inspect
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from tensorkiln.api.result import Location, Result, Trained
from tensorkiln.arguments import require, require_flag
from tensorkiln.cluster.job import Service
from tensorkiln.cluster.signals import deferring_sigterm
from tensorkiln.data.sources.remarks import with_remarks
from tensorkiln.data.sources.source import FunctionSource
from tensorkiln.driver.callback_files import local_paths, probing
from tensorkiln.driver.display import Display
from tensorkiln.driver.keras_job import keras_job
from tensorkiln.driver.launch import check_gang, in_any_order
from tensorkiln.driver.run_writer import RunWriter
from tensorkiln.driver.sets import gather_sets
from tensorkiln.driver.team import team_for
from tensorkiln.errors import ArgumentError, ClusterError
from tensorkiln.model.snapshot import Snapshot
from tensorkiln.runs import RunFolder
from tensorkiln.storage import scratch_folder
from tensorkiln.train import keras_settings
from tensorkiln.train.messages import Outcome, Training
from tensorkiln.train.settings import DEFAULT_BATCH_SIZE, Columns, Monitor, Selection, Settings, selection_of


def fit(
    build: Callable[[], Any],
    data: Any,
    *,
    label: Selection | None = None,
    features: Selection | None = None,
    weight: str | None = None,
    class_weight: Mapping[int, float] | None = None,
    fill: Mapping[str, Any] | None = None,
    pad: Mapping[str, Any] | None = None,
    transform: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    validation: Any = None,
    epochs: int | None = None,
    max_steps: int | None = None,
    batch_size: int | None = None,
    shuffle: bool | None = None,
    seed: int = 0,
    workers: int | None = None,
    gpus: bool = False,
    spark: Any = None,
    max_restarts: int = 3,
    callbacks: Sequence[Any] | None = None,
    model_dir: Location | None = None,
    checkpoint_steps: int | None = None,
    checkpoint_seconds: float | None = None,
    keep_checkpoints: int | None = None,
    evaluate_checkpoints: bool = False,
    ema_decay: float | None = None,
    resume: bool | Literal["auto"] = "auto",
    warm_start: Result | Location | None = None,
    export: Literal["last", "best", False] = "last",
    monitor: str | tuple[str, Literal["min", "max"]] | None = None,
    summaries: bool | Literal["histograms"] = True,
    summary_steps: int = 100,
    verbose: bool = True,
) -> Result:
    """Trains the compiled Keras 3 model that `build()` returns, in step on `workers` processes.

    With Spark data or `spark`, the workers run on Spark's executors. In a cluster that a platform started,
    every node's script makes this call and is one worker. Otherwise they run on this machine. `batch_size`
    is global and defaults to 32, and `shuffle` to True, unless `data` is a function whose dataset settles
    them. `epochs` and `max_steps` are totals, so calling again with the same `model_dir` resumes.
    docs/reference/api.md describes every argument.
    """
    require_build(build)
    require_flag("verbose", verbose)
    require(isinstance(model_dir, str | os.PathLike | None), "model_dir", model_dir, "a path or a URI")
    is_source = isinstance(warm_start, Result | str | os.PathLike | None)
    require(is_source, "warm_start", warm_start, "what tk.fit returned, or a path")
    check_gang(workers, gpus, max_restarts)
    is_function = callable(data)
    if is_function and shuffle:
        raise ArgumentError(
            "A tf.data.Dataset keeps its own order. Drop `shuffle`, and use dataset.shuffle()."
        )
    if monitor is None and export == "best":
        monitor = "val_loss"
    settings = Settings(
        epochs=epochs,
        max_steps=max_steps,
        batch_size=DEFAULT_BATCH_SIZE if batch_size is None and not is_function else batch_size,
        shuffle=not is_function if shuffle is None else shuffle,
        seed=seed,
        class_weight=class_weight,
        checkpoint_steps=checkpoint_steps,
        checkpoint_seconds=checkpoint_seconds,
        keep_checkpoints=keep_checkpoints,
        evaluate_checkpoints=evaluate_checkpoints,
        ema_decay=ema_decay,
        resume=resume,
        export=export,
        monitor=None if monitor is None else Monitor.of(monitor),
        summaries=summaries,
        summary_steps=summary_steps,
    )
    settings = _within_keras_limits(settings)
    if validation is None and (evaluate_checkpoints or monitor == "val_loss"):
        raise ArgumentError('`evaluate_checkpoints`, and export="best" by val_loss, need `validation`.')
    chosen = selection_of("features", features), selection_of("label", label)
    columns = Columns(*chosen, weight, {} if fill is None else fill, {} if pad is None else pad, transform)
    columns, sets, sources = gather_sets(data, validation, columns)
    prefixes = [each.prefix for each in sets[1:]]
    if monitor == "val_loss" and "val_" not in prefixes:
        raise ArgumentError(
            f'export="best" must know which validation set decides. Pass monitor="{prefixes[0]}loss", for one.'
        )
    checked = _checked_callbacks(callbacks)
    team = team_for("fit", sources, spark, workers, model_dir=model_dir)
    paths = local_paths(checked) if team.is_on_spark else []
    training = Training(
        build,
        columns,
        settings,
        sets,
        checked,
        keras_settings.current(),
        has_model_dir=model_dir is not None,
        has_warm_start=warm_start is not None,
        callback_paths=paths,
    )
    parts = {"build": build, "transform": transform, "callbacks": callbacks}
    job = keras_job(
        training, parts | {"data": [each.function for each in sets]}, team.workers, gpus, max_restarts
    )
    mixed = [
        in_any_order(source) if number else (source, seed if settings.shuffle else None)
        for number, source in enumerate(sources)
        if not isinstance(source, FunctionSource)
    ]

    display = Display(verbose, None if settings.totals[0] == float("inf") else int(settings.totals[0]))
    writer: RunWriter | None = None

    def request_stop() -> bool:
        if writer is None:
            return team.ask_chief_to_stop()
        writer.must_stop = True
        return writer.is_training

    def keep_the_run() -> tuple[Outcome, Snapshot | None, str | None]:
        nonlocal writer
        folder = RunFolder(scratch_folder() if model_dir is None else model_dir)
        with folder.lease():
            writer = RunWriter(folder, settings, display, warm_start, paths)
            if writer.resumes and warm_start is not None and resume is True:
                display.say("`warm_start` is not used, because model_dir holds a checkpoint.")
            with contextlib.closing(writer), with_remarks(sources), probing(paths):
                outcome: Outcome = team.launch(job, writer, mixed)[0]
            if model_dir is not None and not outcome.was_terminated:
                writer.keep_final_weights(outcome)
        if outcome.was_terminated:
            display.say(
                f"Stopped by SIGTERM. Step {outcome.progress.step} is saved in {folder.folder.shown}."
            )
        elif writer.resumes and outcome.progress.step == writer.first_step:
            display.say(
                f"No step was trained: the run in {folder.folder.shown} had finished, at step {writer.first_step}. "
                "Raise `epochs` or `max_steps` to continue it, or pass resume=False to start afresh."
            )
        return outcome, writer.snapshot, writer.export_dir

    arguments = vars(settings) | vars(columns) | {"gpus": gpus, "max_restarts": int(max_restarts)}
    arguments |= {"validation": prefixes, "callbacks": [type(each).__name__ for each in training.callbacks]}
    with (
        deferring_sigterm(request_stop),
        team.assembled(arguments, request_stop),
        contextlib.closing(display),
    ):
        team.agree_on({each.name: source for each, source in zip(sets, sources, strict=True)})
        if not team.is_chief:
            team.launch(job, Service(), mixed)
        outcome, snapshot, export_dir = team.from_chief(keep_the_run)
    if outcome.was_terminated or snapshot is None:
        raise ClusterError(
            f"Another node got SIGTERM, so training stopped, and step {outcome.progress.step} is saved. "
            "Start every node again to resume."
        )
    trained = Trained(
        build,
        transform,
        outcome.recipe,
        snapshot,
        settings.batch_size,
        outcome.keras_settings,
        outcome.origin.get("attributes"),
    )
    return Result(outcome.progress, export_dir, trained, prefixes, team.is_chief)


def require_build(build: Any) -> None:
    if hasattr(build, "compile") and not isinstance(build, type):
        raise ArgumentError(
            "`build` is a model. Pass a function that makes and compiles it: each worker calls it."
        )
    require(callable(build), "build", build, "a function that returns a compiled Keras model")
    try:
        inspect.signature(build).bind()
    except TypeError as error:
        raise ArgumentError(
            f"`build` is called with no arguments ({error}). Use functools.partial."
        ) from None
    except ValueError:  # a callable with no signature to look at
        return


def _checked_callbacks(callbacks: Any) -> list[Any]:
    """Returns them as one flat list."""
    if callbacks is None:
        return []
    keras = keras_settings.keras_3()
    if keras and type(callbacks) is keras.callbacks.CallbackList:
        callbacks = callbacks.callbacks
    require(isinstance(callbacks, list | tuple), "callbacks", callbacks, "a list of Keras callbacks")
    flat = []
    for callback in callbacks:
        is_callback = keras and isinstance(callback, keras.callbacks.Callback)
        require(is_callback, "callbacks", callback, "a list of Keras 3 callbacks")
        for kind in (keras.callbacks.BackupAndRestore, keras.callbacks.OrbaxCheckpoint):
            if isinstance(callback, kind):
                raise ArgumentError(
                    f"{kind.__name__} would compete with tensorkiln's checkpoints. Use `model_dir` instead."
                )
        flat += _checked_callbacks(callback) if type(callback) is keras.callbacks.CallbackList else [callback]
    return flat


def _within_keras_limits(settings: Settings) -> Settings:
    """Applies the limits that keras.config puts on every `fit`."""
    keras = keras_settings.keras_3()
    if keras and keras.config.max_steps_per_epoch():
        raise ArgumentError(
            "keras.config.max_steps_per_epoch is set, but an epoch of tk.fit takes every row. Unset it, and "
            "pass `max_steps` or fewer rows."
        )
    most = keras and keras.config.max_epochs()
    if most and most < settings.totals[0]:
        warnings.warn(f"keras.config.max_epochs limits this run to {most} epochs.", stacklevel=3)
        return dataclasses.replace(settings, epochs=most)
    return settings
