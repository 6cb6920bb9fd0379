"""Which columns feed which of a model's inputs and outputs. It is stored in the export, as JSON."""

import base64
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tensorkiln.data.convert import ColumnSpec, Shape
from tensorkiln.data.nesting import STRING

Picture = tuple[int, int, int]
"""The height, width and channels to which an image is decoded."""
Form = Literal["single", "list", "dict", "declared"]
"""How tensors are handed to Keras. "declared" is the structure of a functional model's own inputs."""


@dataclass(frozen=True)
class Input:
    name: str
    sources: tuple[str, ...]
    """Columns or, if there is a transform, its results."""
    dtype: str
    shape: Shape


@dataclass(frozen=True)
class Recipe:
    features: Mapping[str, ColumnSpec]
    inputs: tuple[Input, ...]
    input_form: Form
    has_transform: bool
    unused: tuple[ColumnSpec, ...]
    """Columns that the transform is handed, but that reach no input. It gets zeros for them."""
    labels: Mapping[str, tuple[ColumnSpec, ...]]
    """By output. Several columns for one output are stacked."""
    label_form: Form
    weight: ColumnSpec | None
    pictures: Mapping[str, Picture] = field(default_factory=dict)
    """The features that arrive as encoded images. Their specs describe the pixels."""
    classes: tuple[str, ...] = ()
    """The name for each number of the label."""

    @property
    def given(self) -> dict[str, ColumnSpec]:
        """The features as a caller of the export passes them."""
        return {**self.features, **{name: ColumnSpec(name, STRING) for name in self.pictures}}

    @property
    def specs(self) -> dict[str, ColumnSpec]:
        """Every array that a step needs. A column can be both a feature and a label, with two types."""
        specs = {feature_key(name): spec for name, spec in self.features.items()}
        specs |= {label_key(spec): spec for group in self.labels.values() for spec in group}
        return specs | ({"weight": self.weight} if self.weight else {})

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(spec.column for spec in self.specs.values()))

    def to_json(self) -> dict[str, Any]:
        # Left out if unused, since the digest of this is how a run knows its checkpoints.
        images = {"pictures": self.pictures, "classes": self.classes} if self.pictures or self.classes else {}
        return images | {
            "features": [_spec_to_json(spec) for spec in self.features.values()],
            "inputs": [dataclasses.asdict(each) for each in self.inputs],
            "input_form": self.input_form,
            "has_transform": self.has_transform,
            "unused": [_spec_to_json(spec) for spec in self.unused],
            "labels": [
                [name, [_spec_to_json(spec) for spec in group]] for name, group in self.labels.items()
            ],
            "label_form": self.label_form,
            "weight": _spec_to_json(self.weight) if self.weight else None,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Recipe":
        return cls(
            {spec.column: spec for spec in map(_spec_from_json, stored["features"])},
            tuple(
                Input(i["name"], tuple(i["sources"]), i["dtype"], tuple(i["shape"])) for i in stored["inputs"]
            ),
            stored["input_form"],
            stored["has_transform"],
            tuple(map(_spec_from_json, stored["unused"])),
            {name: tuple(map(_spec_from_json, group)) for name, group in stored["labels"]},
            stored["label_form"],
            _spec_from_json(stored["weight"]) if stored["weight"] else None,
            {name: tuple(shape) for name, shape in stored.get("pictures", {}).items()},
            tuple(stored.get("classes", ())),
        )


def feature_key(column: str) -> str:
    return f"feature:{column}"


def label_key(spec: ColumnSpec) -> str:
    return f"label:{spec.column}"


def _spec_to_json(spec: ColumnSpec) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        return {"b64": base64.b64encode(value).decode()} if isinstance(value, bytes) else value

    stored = {"column": spec.column, "dtype": spec.dtype, "shape": list(spec.shape)}
    return stored | {"fill": plain(spec.fill), "pad": plain(spec.pad)}


def _spec_from_json(stored: Mapping[str, Any]) -> ColumnSpec:
    def value(plain: Any) -> Any:
        return base64.b64decode(plain["b64"]) if isinstance(plain, dict) else plain

    shape = tuple(stored["shape"])
    return ColumnSpec(stored["column"], stored["dtype"], shape, value(stored["fill"]), value(stored["pad"]))
