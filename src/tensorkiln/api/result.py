"""What `fit` returns."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tensorkiln.errors import ArgumentError, ModelError, TensorkilnError
from tensorkiln.model.recipe import Recipe
from tensorkiln.model.saved_model.manifest import GRAPH, KERAS_STATE
from tensorkiln.model.snapshot import Snapshot
from tensorkiln.noise import import_tensorflow_quietly
from tensorkiln.runs import Checkpoint, RunFolder
from tensorkiln.storage import Folder, is_saved_model, read_saved_model
from tensorkiln.train import keras_settings
from tensorkiln.train.keras_settings import KerasSettings
from tensorkiln.train.messages import Stored, rebuilding_notes
from tensorkiln.train.settings import DEFAULT_BATCH_SIZE
from tensorkiln.train.setup.resuming.resume import Progress

Location = str | os.PathLike[str]
_REBUILD = "`build` must make the same model each time that it is called."


@dataclass(frozen=True)
class Trained:
    """All that it takes to bring the trained model to life in any process."""

    build: Callable[[], Any]
    transform: Callable[..., Any] | None
    recipe: Recipe
    snapshot: Snapshot
    batch_size: int | None
    keras_settings: KerasSettings
    attributes: Mapping[str, Any] | None
    """What callbacks changed in the model besides its weights."""

    @contextlib.contextmanager
    def revived(self) -> Iterator[Any]:
        """Makes the model. Until the block ends, Keras has the global settings that it was trained with."""
        import_tensorflow_quietly()
        from tensorkiln.model.layers import whole_tokens
        from tensorkiln.model.weights import revive
        from tensorkiln.train.callbacks.attributes import set_attributes

        with keras_settings.using(self.keras_settings), whole_tokens():
            model = revive(
                self.build(), self.recipe, self.snapshot, _REBUILD, self.batch_size or DEFAULT_BATCH_SIZE
            )
            set_attributes(model, self.attributes)
            yield model


class Result:
    """A finished run. tensorkiln makes it."""

    history: dict[str, list[Any]]
    """For each metric, a value per epoch. An epoch that was cut short counts."""
    evaluations: list[dict[str, Any]]
    """Every validation, each with its "step"."""
    metrics: dict[str, Any]
    """Of the last epoch."""
    step: int
    export_dir: str | None
    """The SavedModel, as the chief reaches it. None after export=False."""
    is_chief: bool = True
    """False on all nodes but one of a cluster that a platform started."""

    def __init__(
        self,
        progress: Progress,
        export_dir: str | None,
        trained: Trained,
        prefixes: list[str],
        is_chief: bool = True,
    ) -> None:
        self.history, self.evaluations, self.metrics = (
            progress.history,
            progress.evaluations,
            progress.metrics,
        )
        self.step, self.export_dir, self.is_chief = progress.step, export_dir, is_chief
        self._trained, self._prefixes = trained, prefixes

    def __repr__(self) -> str:
        shown = self.export_dir and Folder(self.export_dir).shown
        return f"Result(step={self.step}, metrics={self.metrics}, export_dir={shown!r})"

    @property
    def classes(self) -> list[str]:
        """After training on images with named classes: the name for each number of the label."""
        return list(self._trained.recipe.classes)

    @functools.cached_property
    def model(self) -> Any:
        """The trained Keras model, made in this process on first use."""
        with self._trained.revived() as model:
            return model

    def export(self, path: Location) -> str:
        """Writes the SavedModel into `path`, which must be new or empty. Returns where it is."""
        target = Folder(path)
        target.publish(saved_model_of(self)[0], last=GRAPH)
        return str(target)

    def plot(self) -> Any:
        """A Matplotlib figure with a panel of curves for each metric."""
        try:
            from tensorkiln.driver.plot import curves
        except ImportError:
            raise TensorkilnError("plot() needs Matplotlib. Install tensorkiln's extra `plot`.") from None
        return curves(self.history, self._prefixes)


def trained_of(result: Result) -> Trained:
    return result._trained


def saved_model_of(model: Result | Location) -> tuple[dict[str, bytes], str]:
    """A SavedModel's files as they are now, and its name for messages."""
    if not isinstance(model, Result | str | os.PathLike):
        raise ArgumentError(
            f"`model` is a {type(model).__name__}. Pass what tk.fit returned, or the path of a SavedModel "
            "(Keras writes one with model.export(path))."
        )
    # Only the chief is sure to reach the export.
    location = (model.export_dir if model.is_chief else None) if isinstance(model, Result) else model
    if location is not None:
        folder = export_in(location)
        return read_saved_model(folder), folder.shown
    assert isinstance(model, Result)
    trained = trained_of(model)
    origin = {"step": model.step} | rebuilding_notes(trained.keras_settings, trained.attributes)
    with trained.revived() as revived:
        from tensorkiln.model.inputs import assembler
        from tensorkiln.model.saved_model.export import export_files

        assemble = assembler(trained.recipe, trained.transform)
        files = export_files(
            revived, trained.recipe, assemble, trained.snapshot.tables, trained.batch_size, origin
        )
    return files, "of this result"


def export_in(location: Location) -> Folder:
    """Finds the SavedModel that a path means. A run's folder never means one that its last `fit` outdated."""
    return RunFolder(location).saved_model()


def final_in(location: Any) -> Checkpoint | None:
    """Returns the weights of the last `fit` that finished in a run's folder, if no export holds them."""
    if not isinstance(location, str | os.PathLike):
        return None
    run = RunFolder(location)
    return None if is_saved_model(run.folder) else run.final()


def weights_of(source: Result | Location, argument: str) -> Stored:
    """Returns the weights of a result, an export, or a run: its last `fit`'s, or an unfinished one's so far."""
    if isinstance(source, Result):
        return trained_of(source).snapshot
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(
            f"`{argument}` is a {type(source).__name__}. Pass what tk.fit returned, or a path."
        )
    run, checkpoint = RunFolder(source), final_in(source)
    is_final = checkpoint is not None and run.is_at(checkpoint.run, checkpoint.step)
    export = run.latest_export()
    if not is_final and (export is None or run.is_replaced(export)) and run.holds_run():
        checkpoint = run.latest() or checkpoint
    if checkpoint:
        return Snapshot.from_arrays(checkpoint.arrays)
    files, where = saved_model_of(source)
    require_ours(files, where, argument)
    return files


def require_ours(files: Mapping[str, bytes], where: str, argument: str) -> None:
    if KERAS_STATE not in files:
        raise ModelError(
            f"`{argument}` needs a model that tk.fit made, and the SavedModel {where} was made otherwise. "
            "tk.predict takes any SavedModel."
        )
