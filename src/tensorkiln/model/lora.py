"""Carries low-rank adapters (LoRA) from a snapshot to a model that has the same, other or no adapters."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.errors import ModelError
from tensorkiln.model.layers import all_layers
from tensorkiln.model.snapshot import Snapshot
from tensorkiln.model.weights import shape_of, weight_names


def lora_tables(model: Any) -> list[dict[str, Any]]:
    """Lists each LoRA adapter's scale, which is not among its weights, with the name of the weight that it tunes."""
    names = dict(zip(map(id, model.weights), weight_names(model), strict=True))
    return [
        {"layer": layer.name, "lora": names[id(weight)], "scale": float(layer.lora_alpha / layer.lora_rank)}
        for layer in all_layers(model)
        if getattr(layer, "lora_enabled", False)
        for weight in layer.weights
        if weight.name in ("kernel", "embeddings") and id(weight) in names
    ]


def with_adapters_placed(old: Snapshot, model: Any) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Returns the snapshot's weights by the model's names, and what became of each tuned weight's adapter.

    An adapter is "copied" into one of its own rank, and otherwise "merged" into the weight that it tunes.
    """
    stored = dict(zip(old.names, old.weights, strict=True))
    shapes = dict(zip(weight_names(model), map(shape_of, model.weights), strict=True))
    adapters, scales, old_scales = (
        adapter_names(list(shapes)),
        _scales(lora_tables(model)),
        _scales(old.tables),
    )
    taken = {base: [stored.pop(name) for name in pair] for base, pair in adapter_names(old.names).items()}
    fates = {}
    for base, (down, up) in taken.items():
        has_same_rank = base in scales and shapes[adapters[base][1]] == up.shape
        scale = old_scales.get(base, scales[base] if has_same_rank else 1.0)
        if has_same_rank and scales[base]:
            stored |= dict(zip(adapters[base], (down, up * (scale / scales[base])), strict=True))
            fates[base] = "copied"
        elif base in shapes:
            if stored[base].dtype.kind in "iu":
                raise ModelError(
                    f"In `warm_start`, {base!r} is quantised, so its LoRA adapter cannot be merged into it. "
                    f"Call enable_lora({len(up)}) on that layer."
                )
            stored[base] = (stored[base] + scale * (down @ up)).astype(stored[base].dtype)
            fates[base] = "merged"
    return stored, fates


def adapter_names(names: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Maps the name of each tuned weight to the names of its adapter's two weights.

    Their paths may lack the outer layers' names, so they are known by their place: right after their layer's.
    """
    own = [name.rpartition("/")[2].partition("#")[0] for name in names]
    found, latest = {}, {}
    for number, name in enumerate(names):
        latest[own[number]] = name
        for base in ("kernel", "embeddings"):
            if own[number : number + 2] == [f"lora_{base}_a", f"lora_{base}_b"] and base in latest:
                found[latest[base]] = (name, names[number + 1])
    return found


def _scales(tables: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    return {table["lora"]: table["scale"] for table in tables if "lora" in table}
