"""`tk.fit`: from data to a trained, exported model."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from tensorkiln.api.context import Context
from tensorkiln.api.result import Location, Result, Trained
from tensorkiln.arguments import require, require_flag
from tensorkiln.driver.fit_arguments import checked_callbacks, checked_settings, require_build
from tensorkiln.driver.launch import Compute
from tensorkiln.driver.training import TrainingRun, plan_training
from tensorkiln.train.settings import Columns, Selection, selection_of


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
    compute = Compute(workers, gpus, spark, max_restarts)
    settings = checked_settings(
        data,
        validation,
        epochs=epochs,
        max_steps=max_steps,
        batch_size=batch_size,
        shuffle=shuffle,
        seed=seed,
        class_weight=class_weight,
        checkpoint_steps=checkpoint_steps,
        checkpoint_seconds=checkpoint_seconds,
        keep_checkpoints=keep_checkpoints,
        evaluate_checkpoints=evaluate_checkpoints,
        ema_decay=ema_decay,
        resume=resume,
        export=export,
        monitor=monitor,
        summaries=summaries,
        summary_steps=summary_steps,
    )
    chosen = selection_of("features", features), selection_of("label", label)
    columns = Columns(*chosen, weight, {} if fill is None else fill, {} if pad is None else pad, transform)

    plan = plan_training(
        build,
        data,
        validation,
        columns,
        settings,
        checked_callbacks(callbacks),
        compute,
        model_dir,
        warm_start,
        Context,
    )
    outcome, snapshot, export_dir = TrainingRun(plan, verbose).run()

    trained = Trained(
        build,
        transform,
        outcome.recipe,
        snapshot,
        settings.batch_size,
        outcome.keras_settings,
        outcome.origin.get("attributes"),
    )
    return Result(
        outcome.progress, export_dir, trained, plan.training.validation_prefixes, plan.team.is_chief
    )
