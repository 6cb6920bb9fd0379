"""TaaS's `model_exporter`: what to export at the end of a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorkiln.compat._reprs import safe_repr
from tensorkiln.errors import ArgumentError

__all__ = ["ModelExportSpec"]


@safe_repr
@dataclass(frozen=True, eq=False)
class ModelExportSpec:
    export_dir: Any
    input_tensors: Mapping[str, Any] | None = None
    output_tensors: Mapping[str, Any] | None = None
    features: Sequence[Any] | None = None
    """Feature columns, for an Experiment's export that takes serialised tf.Examples."""
    assets_collection: Sequence[Any] | None = None
    legacy_init_op: Any = None
    main_op: Any = None
    """Wins over `legacy_init_op`."""

    def __post_init__(self) -> None:
        if not self.export_dir:
            raise ArgumentError(f"`export_dir` is {self.export_dir!r}. Give a path or a URI.")
        for name in ("input_tensors", "output_tensors"):
            if not isinstance(getattr(self, name), Mapping | None):
                raise ArgumentError(f"`{name}` must be a dict from name to tensor.")
        if (self.features is None) == (self.input_tensors is None):
            raise ArgumentError("ModelExportSpec needs either `input_tensors` or `features`.")
