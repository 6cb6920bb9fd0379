"""Exports an estimator after an evaluation."""

import abc
import contextlib
import math
import posixpath
from collections.abc import Callable, Mapping
from typing import Any

from tensorkiln.compat._graph.events import scalars_in
from tensorkiln.errors import ArgumentError
from tensorkiln.storage import Folder, MissingError, find_files, is_saved_model, newest_version, versions

Metrics = Mapping[str, Any]


class Exporter(abc.ABC):
    @property
    @abc.abstractmethod
    def name(self) -> str:
        """The name of its folder under model_dir/export."""

    @abc.abstractmethod
    def export(
        self,
        estimator: Any,
        export_path: str,
        checkpoint_path: str,
        eval_result: Metrics,
        is_the_final_export: bool,
    ) -> bytes | None: ...


class LatestExporter(Exporter):
    def __init__(
        self,
        name: str,
        serving_input_receiver_fn: Callable[[], Any],
        assets_extra: Mapping[str, Any] | None = None,
        as_text: bool = False,
        exports_to_keep: int | None = 5,
    ) -> None:
        if not callable(serving_input_receiver_fn):
            raise ArgumentError("An exporter needs a `serving_input_receiver_fn`.")
        if exports_to_keep is not None and exports_to_keep < 1:
            raise ArgumentError(f"`exports_to_keep` is {exports_to_keep}. Keep at least 1, or all with None.")
        self._name, self._keep = name, exports_to_keep
        self._arguments = serving_input_receiver_fn, assets_extra, as_text

    @property
    def name(self) -> str:
        return self._name

    def export(
        self,
        estimator: Any,
        export_path: str,
        checkpoint_path: str,
        eval_result: Metrics,
        is_the_final_export: bool,
    ) -> bytes | None:
        if not self._is_wanted(estimator, Folder(export_path), eval_result, is_the_final_export):
            return None
        path = estimator.export_saved_model(export_path, *self._arguments, checkpoint_path)
        finished = [
            each
            for name in versions(Folder(export_path))
            if is_saved_model(each := Folder(export_path) / name)
        ]
        for old in finished[: -self._keep] if self._keep else ():
            old.delete()
        return path

    def _is_wanted(self, estimator: Any, folder: Folder, metrics: Metrics, is_final: bool) -> bool:
        return True


class FinalExporter(LatestExporter):
    def __init__(
        self,
        name: str,
        serving_input_receiver_fn: Callable[[], Any],
        assets_extra: Mapping[str, Any] | None = None,
        as_text: bool = False,
    ) -> None:
        super().__init__(name, serving_input_receiver_fn, assets_extra, as_text, None)

    def _is_wanted(self, estimator: Any, folder: Folder, metrics: Metrics, is_final: bool) -> bool:
        return is_final


def _has_lower_loss(best_eval_result: Metrics, current_eval_result: Metrics) -> bool:
    return math.isnan(best_eval_result["loss"]) or current_eval_result["loss"] < best_eval_result["loss"]


class BestExporter(LatestExporter):
    """Exports when the evaluation is the best so far, counting those of earlier runs too."""

    def __init__(
        self,
        name: str = "best_exporter",
        serving_input_receiver_fn: Any = None,
        event_file_pattern: str | None = "eval/*.tfevents.*",
        compare_fn: Callable[..., bool] = _has_lower_loss,
        assets_extra: Mapping[str, Any] | None = None,
        as_text: bool = False,
        exports_to_keep: int | None = 5,
    ) -> None:
        super().__init__(name, serving_input_receiver_fn, assets_extra, as_text, exports_to_keep)
        self._pattern, self._is_better = event_file_pattern, compare_fn
        self._best: dict[Folder, Metrics | None] = {}

    def _is_wanted(self, estimator: Any, folder: Folder, metrics: Metrics, is_final: bool) -> bool:
        if folder not in self._best:
            has_history = self._pattern and newest_version(folder)
            self._best[folder] = self._best_before(estimator, metrics["global_step"]) if has_history else None
        best = self._best[folder]
        if is_wanted := best is None or bool(self._is_better(best, metrics)):
            self._best[folder] = metrics
        return is_wanted

    def _best_before(self, estimator: Any, current_step: int) -> Metrics | None:
        best, files = None, []
        with contextlib.suppress(MissingError):
            files = find_files(str(Folder(estimator.model_dir) / posixpath.normpath(self._pattern or "")))
        for step, values in (event for file in files for event in scalars_in(file)):
            values["global_step"] = step
            if step != current_step and (best is None or self._is_better(best, values)):
                best = values
        return best
