"""What the scores of a model with class names mean, for `tensorkiln predict`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tensorkiln.data.columns.nesting import listed
from tensorkiln.errors import ArgumentError
from tensorkiln.model.saved_model.manifest import architecture_in, manifest_in
from tensorkiln.storage import SavedModelCopy


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]
    threshold: float | None
    """For a single score: above this it means the second class."""

    @classmethod
    def of(cls, model: SavedModelCopy) -> "Classes | None":
        """None unless the model has class names, and its one output is known to tell them apart."""
        manifest = manifest_in(model)
        if not manifest or not (names := manifest.recipe.classes):
            return None
        shapes = [output.shape for output in manifest.outputs.values()]
        if shapes == [(len(names),)] and len(names) > 1:
            return cls(names, None)
        threshold = _threshold(model) if shapes in ([(1,)], [()]) and len(names) == 2 else None
        return None if threshold is None else cls(names, threshold)

    @staticmethod
    def require(classes: "Classes | None", column: str, taken: Sequence[str]) -> None:
        if classes is None:
            raise ArgumentError(
                "--class-column needs a model that was trained on images with class names, and gives a score for "
                "each class, or one sigmoid or logit for two. Leave it out."
            )
        if not column or column.lower() in map(str.lower, taken):
            raise ArgumentError(f"--class-column {column!r} is not a free name. There are: {listed(taken)}.")

    @property
    def legend(self) -> str:
        if self.threshold is None:
            return f"The scores are those of {listed(self.names, 10)}, in that order."
        return f"A score above {self.threshold} means {self.names[1]!r}, and any other {self.names[0]!r}."

    def likeliest(self, scores: pa.Array) -> pa.Array:
        """Null where a score is NaN."""
        if self.threshold is None:
            values = scores.flatten().to_numpy(zero_copy_only=False).reshape(-1, len(self.names))
            numbers = values.argmax(axis=1)
        else:
            values = scores.to_numpy(zero_copy_only=False).reshape(-1, 1)
            numbers = (values[:, 0] > self.threshold).astype(np.int64)
        return pa.array(self.names).take(pa.array(numbers, mask=np.isnan(values).any(axis=1)))


def _threshold(model: SavedModelCopy) -> float | None:
    """The values alone cannot tell a probability from a logit, so the last layer and the loss are asked."""
    try:
        architecture = architecture_in(model)
        activation = architecture["config"]["layers"][-1]["config"]["activation"]
        if activation == "linear" and architecture["compile_config"]["loss"]["config"]["from_logits"]:
            return 0
    except (ValueError, LookupError, TypeError):  # a subclassed model, or a loss that is only named
        return None
    return 0.5 if activation == "sigmoid" else None
