"""Finds the weights or the SavedModel that a `Result` or a path stands for, and brings them to this disk."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tensorkiln.errors import ArgumentError, ModelError
from tensorkiln.model.recipe import Recipe
from tensorkiln.model.saved_model.manifest import KERAS_STATE
from tensorkiln.model.snapshot import Snapshot
from tensorkiln.noise import import_tensorflow_quietly
from tensorkiln.runs import CheckpointCopy, RunFolder
from tensorkiln.storage import SavedModelCopy, TemporaryFolder, copy_saved_model
from tensorkiln.train import keras_settings
from tensorkiln.train.keras_settings import KerasSettings
from tensorkiln.train.messages import rebuilding_notes
from tensorkiln.train.settings import DEFAULT_BATCH_SIZE

Location = str | os.PathLike[str]
_REBUILD = "`build` must make the same model each time that it is called."


@dataclass(frozen=True)
class TrainedModel:
    """Makes the model that a `fit` trained again, in any process. Its weights wait on disk."""

    build: Callable[[], Any]
    transform: Callable[..., Any] | None
    recipe: Recipe
    weights: TemporaryFolder
    """In the format of a checkpoint."""
    step: int
    batch_size: int | None
    keras_settings: KerasSettings
    attributes: Mapping[str, Any] | None
    """What callbacks changed in the model besides its weights."""
    export_dir: str | None
    """None unless this process is sure to reach it."""

    def snapshot(self) -> Snapshot:
        return Snapshot.from_arrays(CheckpointCopy.open(self.weights).arrays)

    @contextlib.contextmanager
    def revived(self) -> Iterator[tuple[Any, Snapshot]]:
        """Yields the model and its state. Until the block ends, Keras has the global settings of training."""
        import_tensorflow_quietly()
        from tensorkiln.model.layers import whole_tokens
        from tensorkiln.model.weights import revive
        from tensorkiln.train.callbacks.attributes import set_attributes

        with keras_settings.using(self.keras_settings), whole_tokens():
            snapshot, rows = self.snapshot(), self.batch_size or DEFAULT_BATCH_SIZE
            model = revive(self.build(), self.recipe, snapshot, _REBUILD, rows)
            set_attributes(model, self.attributes)
            yield model, snapshot

    def exported(self) -> SavedModelCopy:
        """Exports the model in this process. Its sharded tables go from file to file."""
        import_tensorflow_quietly()
        from tensorkiln.layers.sharding import HOLLOW, SHARDING, using
        from tensorkiln.model.inputs import assembler
        from tensorkiln.model.saved_model.export import export_model

        origin = {"step": self.step} | rebuilding_notes(self.keras_settings, self.attributes)
        with using(SHARDING, HOLLOW), self.revived() as (model, stored):
            files = export_model(
                model,
                self.recipe,
                assembler(self.recipe, self.transform),
                stored.tables,
                self.batch_size,
                origin,
                read_rows=lambda number, first, stop: stored.weights[number].between(first, stop),
            )
        return SavedModelCopy(files, "of this result")


def saved_model_of(model: TrainedModel | Location) -> SavedModelCopy:
    """Copies a SavedModel as it is now. A run's folder never means one that its last `fit` outdated."""
    if isinstance(model, TrainedModel):
        return model.exported() if model.export_dir is None else saved_model_of(model.export_dir)
    if not isinstance(model, str | os.PathLike):
        raise ArgumentError(
            f"`model` is a {type(model).__name__}. Pass what tk.fit returned, or the path of a SavedModel "
            "(Keras writes one with model.export(path))."
        )
    return copy_saved_model(RunFolder(model).saved_model())


def keras_export_of(location: Location, argument: str) -> SavedModelCopy:
    """Copies a SavedModel, and raises unless `fit` made it."""
    saved = saved_model_of(location)
    if KERAS_STATE not in saved.files:
        raise ModelError(
            f"`{argument}` needs a model that tk.fit made, and the SavedModel {saved.where} was made otherwise. "
            "tk.predict takes any SavedModel."
        )
    return saved


def weights_of(source: TrainedModel | Location, argument: str) -> TemporaryFolder:
    """Returns a checkpoint or an export. For a run, that has its last `fit`'s weights, or an unfinished one's."""
    if isinstance(source, TrainedModel):
        return source.weights
    run = RunFolder(source)
    checkpoint, export = run.final(), run.latest_export()
    is_final = checkpoint is not None and run.is_at(checkpoint.run, checkpoint.step)
    if not is_final and (export is None or run.is_replaced(export)) and run.holds_run():
        checkpoint = run.copy_latest() or checkpoint
    return checkpoint.arrays.files if checkpoint else keras_export_of(source, argument).files
