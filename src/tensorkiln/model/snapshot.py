"""All that a trained model has learned, as plain arrays and JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Snapshot:
    names: Sequence[str]
    weights: Sequence[np.ndarray]
    tables: Sequence[Mapping[str, Any]]
    """What is not in variables: vocabularies and bin boundaries, and then the scales of LoRA adapters."""

    def to_arrays(self) -> dict[str, np.ndarray]:
        index = json.dumps({"names": self.names, "tables": self.tables}).encode()
        return {"model/index": np.frombuffer(index, np.uint8), **numbered("model/weights", self.weights)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Snapshot":
        index = json.loads(arrays["model/index"].tobytes())
        return cls(index["names"], unnumbered("model/weights", arrays), index["tables"])


def numbered(prefix: str, values: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    return {f"{prefix}/{number}": value for number, value in enumerate(values)}


def unnumbered(prefix: str, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    values: list[np.ndarray] = []
    while f"{prefix}/{len(values)}" in arrays:
        values.append(arrays[f"{prefix}/{len(values)}"])
    return values
