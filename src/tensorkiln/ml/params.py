"""Spark ML parameters with their accessors, and those that both stages have."""

from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

from pyspark.ml.param import Param, Params
from pyspark.ml.param.shared import HasFeaturesCol, HasPredictionCol, HasProbabilityCol, HasRawPredictionCol

from tensorkiln.arguments import require, require_count
from tensorkiln.credentials import without_credentials
from tensorkiln.data.columns.nesting import listed, nearest
from tensorkiln.errors import ArgumentError
from tensorkiln.ml.output_types import OUTPUT_TYPES
from tensorkiln.spark.session import is_frame

Stage = TypeVar("Stage", bound=type)


def param(name: str, meaning: str, convert: Callable[[str, Any], Any]) -> Any:
    """`convert` takes the name and a value, and refuses what the parameter cannot be."""
    return Param(Params._dummy(), name, meaning, lambda value: convert(name, value))


def accessors(title: str, name: str) -> dict[str, Callable[..., Any]]:
    return {
        f"set{title}": lambda self, value: self._set(**{name: value}),
        f"get{title}": lambda self: self.getOrDefault(name),
    }


def with_accessors(stage: Stage) -> Stage:
    """Gives the class a getter and a setter for each parameter that lacks them."""
    for name in [name for name in dir(stage) if isinstance(getattr(stage, name), Param)]:
        for method, function in accessors(name[0].upper() + name[1:], name).items():
            if not hasattr(stage, method):
                setattr(stage, method, function)
    return stage


def count(name: str, value: Any, least: int = 1) -> int:
    # A grid made with NumPy or read from JSON may hold whole floats, which Spark's own parameters take.
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    require_count(name, value, least)
    return int(value)


def keywords(name: str, value: Any) -> dict[str, Any]:
    is_valid = isinstance(value, Mapping) and all(isinstance(key, str) for key in value)
    require(is_valid, name, value, "a dict of keyword arguments")
    return dict(value)


def require_frame(dataset: Any) -> None:
    if not is_frame(dataset):
        raise ArgumentError(
            f"A Spark ML stage takes a Spark DataFrame, but got a {type(dataset).__name__}. "
            "tk.fit and tk.predict take other data."
        )


def _output_type(name: str, value: Any) -> str:
    require(isinstance(value, str) and value in OUTPUT_TYPES, name, value, f"one of {listed(OUTPUT_TYPES)}")
    return value


class SharedParams(HasFeaturesCol, HasPredictionCol, HasProbabilityCol, HasRawPredictionCol):
    outputType = param(
        "outputType",
        "what the model's output is: regression, probabilities, logits, auto (as its loss says), or tensors "
        "(kept as it is).",
        _output_type,
    )

    def setParams(self, **params: Any) -> Self:
        known = [each.name for each in self.params]
        for name in params:
            if name not in known:
                raise ArgumentError(
                    f"{type(self).__name__} has no parameter {name!r}. {nearest(name, known)}"
                )
        return self._set(**params)

    def explainParam(self, param: str | Param) -> str:
        return without_credentials(super().explainParam(param))

    def _set_params(self) -> dict[str, Any]:
        return {each.name: self.getOrDefault(each) for each in self.params if self.isSet(each)}

    def _set(self, **params: Any) -> Self:
        """None stands for the default."""
        for name in [name for name, value in params.items() if value is None]:
            self.clear(self.getParam(name))
        return super()._set(**{name: value for name, value in params.items() if value is not None})
