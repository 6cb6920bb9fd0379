"""All that a trained model has learned, as plain arrays and JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

WEIGHTS = "model/weights"


@dataclass(frozen=True)
class Snapshot:
    names: Sequence[str]
    weights: Sequence[Any]
    """Arrays, or the TableRows of sharded tables."""
    tables: Sequence[Mapping[str, Any]]
    """What is not in variables: vocabularies and bin boundaries, and then the scales of LoRA adapters."""

    def to_arrays(self) -> dict[str, Any]:
        index = json.dumps({"names": self.names, "tables": self.tables}).encode()
        return {"model/index": np.frombuffer(index, np.uint8), **numbered(WEIGHTS, self.weights)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "Snapshot":
        index = json.loads(arrays["model/index"].tobytes())
        return cls(index["names"], unnumbered(WEIGHTS, arrays), index["tables"])


def numbered(prefix: str, values: Sequence[Any]) -> dict[str, Any]:
    return {f"{prefix}/{number}": value for number, value in enumerate(values)}


def unnumbered(prefix: str, arrays: Mapping[str, Any]) -> list[Any]:
    values: list[Any] = []
    while f"{prefix}/{len(values)}" in arrays:
        values.append(arrays[f"{prefix}/{len(values)}"])
    return values
