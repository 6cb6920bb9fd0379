"""Spark ML stages: `KerasEstimator` on `tk.fit`, and `KerasModel` on `tk.predict`."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from tensorkiln.spark.extra import no_pyspark

if TYPE_CHECKING:
    from tensorkiln.ml.estimator import KerasEstimator
    from tensorkiln.ml.model import KerasModel

__all__ = ["KerasEstimator", "KerasModel"]

if importlib.util.find_spec("pyspark") is None:
    raise no_pyspark(__name__)


def __getattr__(name: str) -> Any:
    # On first use, because every worker imports this package and needs none of PySpark.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{name.removeprefix('Keras').lower()}"), name)


def __dir__() -> list[str]:
    return __all__
