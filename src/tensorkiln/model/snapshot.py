"""All that a trained model has learned, and how it is stored as arrays and JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkiln.data.vocabulary.arrays import MANY_TOKENS, Tokens

WEIGHTS = "model/weights"


@dataclass(frozen=True)
class Snapshot:
    names: Sequence[str]
    weights: Sequence[Any]
    """Arrays, or the TableRows of sharded tables."""
    tables: Sequence[Mapping[str, Any]]
    """What is not in variables: vocabularies and bin boundaries, and then the scales of LoRA adapters."""

    def to_arrays(self) -> dict[str, Any]:
        tables, arrays = stored_tables(self.tables)
        index = json.dumps({"names": self.names, "tables": tables}).encode()
        return {"model/index": np.frombuffer(index, np.uint8), **numbered(WEIGHTS, self.weights), **arrays}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "Snapshot":
        index = json.loads(arrays["model/index"].tobytes())
        return cls(index["names"], unnumbered(WEIGHTS, arrays), read_tables(index["tables"], arrays))


def stored_tables(tables: Sequence[Mapping[str, Any]]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Returns JSON, and the arrays of large vocabularies, of which the JSON has only the special tokens."""
    stored: list[dict[str, Any]] = []
    arrays: dict[str, Any] = {}
    for number, table in enumerate(tables):
        tokens, absences = table.get("tokens"), table.get("absences")
        own = {} if absences is None else {"absences": np.asarray(absences)}
        if tokens is None or len(tokens) < MANY_TOKENS:
            plain = {} if tokens is None else {"tokens": list(tokens)}
            stored.append({**table, **plain, **{name: values.tolist() for name, values in own.items()}})
            continue
        own |= tokens.to_arrays()
        names = {name: f"model/tokens/{number}/{name}" for name in own}
        arrays |= {names[name]: values for name, values in own.items()}
        rest = {name: value for name, value in table.items() if name not in own}
        stored.append(rest | {"tokens": tokens.special, "arrays": names})
    return stored, arrays


def read_tables(stored: Sequence[Mapping[str, Any]], arrays: Mapping[str, Any]) -> list[dict[str, Any]]:
    tables = list(map(dict, stored))
    for table in tables:
        if own := {name: arrays[key] for name, key in table.pop("arrays", {}).items()}:
            table["tokens"] = Tokens.from_arrays(table["tokens"], own)
            table |= {name: own[name] for name in own.keys() & {"absences"}}
        elif "tokens" in table:
            table["tokens"] = Tokens.of(table["tokens"], table["special"])
    return tables


def numbered(prefix: str, values: Sequence[Any]) -> dict[str, Any]:
    return {f"{prefix}/{number}": value for number, value in enumerate(values)}


def unnumbered(prefix: str, arrays: Mapping[str, Any]) -> list[Any]:
    values: list[Any] = []
    while f"{prefix}/{len(values)}" in arrays:
        values.append(arrays[f"{prefix}/{len(values)}"])
    return values
