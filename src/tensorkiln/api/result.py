"""`tk.Result`: what `fit` returns."""

import functools
from typing import Any

from tensorkiln.driver.trained import Location, TrainedModel, saved_model_of
from tensorkiln.errors import TensorkilnError
from tensorkiln.storage import Folder
from tensorkiln.train.setup.resuming.resume import Progress


class Result:
    """Holds the metrics and the model of a finished run. `fit` makes it.

    It goes wherever a model does: into `predict`, `evaluate` and `warm_start`. The weights wait in a temporary
    file that lives as long as the result.

    Attributes:
        metrics: The last epoch's loss and metrics.
        history: For each metric, a value per epoch. An epoch that was cut short counts.
        evaluations: Every validation, as a dict with its "step".
        step: The steps of the whole run.
        export_dir: The SavedModel, as the chief reaches it. None after export=False.
        is_chief: False on all nodes but one of a cluster that a platform started.

    Example:
        >>> import keras
        >>> import tensorkiln as tk
        >>> def build():
        ...     model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        ...     model.compile("sgd", "mse")
        ...     return model
        >>> result = tk.fit(build, {"x": [0.0, 1.0], "y": [1.0, 3.0]}, label="y", epochs=3)
        >>> result.step, len(result.history["loss"])
        (3, 3)
    """

    def __init__(
        self,
        progress: Progress,
        export_dir: str | None,
        trained: TrainedModel,
        prefixes: list[str],
        is_chief: bool = True,
    ) -> None:
        self.metrics: dict[str, Any] = progress.metrics
        self.history: dict[str, list[Any]] = progress.history
        self.evaluations: list[dict[str, Any]] = progress.evaluations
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
        """The trained Keras model. The first use calls `build` in this process, and loads the weights.

        Raises:
            TensorkilnError: If `build` now makes another model than the one that was trained.

        Example:
            >>> result.model.summary()
        """
        with self._trained.revived() as (model, _):
            return model

    def export(self, path: Location) -> str:
        """Writes the SavedModel into a folder, whole or not at all. It works after export=False too.

        Args:
            path: The path or URI of a new or empty folder.

        Returns:
            Where the SavedModel is.

        Raises:
            TensorkilnError: If the folder is not empty or cannot be written, or the model cannot be exported.

        Example:
            >>> result.export("s3://models/churn/7")
        """
        return saved_model_of(self._trained).publish(path)

    def plot(self) -> Any:
        """Draws the history.

        Returns:
            A Matplotlib figure with a panel of curves for each metric.

        Raises:
            TensorkilnError: If Matplotlib, the extra `plot`, is not installed.

        Example:
            >>> result.plot().savefig("history.png")
        """
        try:
            from tensorkiln.driver.plot import curves
        except ImportError:
            raise TensorkilnError("plot() needs Matplotlib. Install tensorkiln's extra `plot`.") from None
        return curves(self.history, self._prefixes)


def unwrapped(model: Result | Location) -> TrainedModel | Location:
    """Returns a result in the form that the packages below take, and a path as it is."""
    return model._trained if isinstance(model, Result) else model
