"""Finds the rows of sharded tables among the arrays that callbacks keep, such as those of `model.get_weights()`.

They are stored in the checkpoint's parts, so that no worker holds the others', and any number of workers can resume.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorkiln.collective.mesh import Mesh
from tensorkiln.dtypes import dtype_named
from tensorkiln.layers.sharding import RowShare
from tensorkiln.model.layers import sharded_layers
from tensorkiln.model.local_rows import LocalRows
from tensorkiln.model.weights import replicated

_SHARES = "callbacks/rows/"
_MATRIX = re.compile(r'\["array", "(\w+)", "([^"]+)", \[(\d+), (\d+)\]\]')
"""As `plain` encodes one. Within a string of the user's, the quotes would be escaped."""


def with_shares_apart(
    entries: list[Any], arrays: Mapping[str, np.ndarray], model: Any, mesh: Mesh
) -> tuple[list[Any], dict[str, np.ndarray], dict[str, Any]]:
    """Returns the entries, the other arrays, and the shares. Every worker must call this.

    A matrix is taken for a share if in each worker it has the shape of that worker's rows of one table, and is not the
    same in all. Were it something else, the same number of workers would still get it back as it was.
    """
    layers, shares = sharded_layers(model), dict[str, Any]()
    if not layers:
        return entries, dict(arrays), shares
    everyone = mesh.all_gather([found for _, text, _ in entries for found in _MATRIX.findall(text or "")])
    matrices = enumerate(zip(*everyone, strict=True) if len(set(map(len, everyone))) == 1 else ())
    dense = [tuple(weight.shape) for weight in replicated(model.weights)]

    def replaced(match: re.Match[str]) -> str:
        number, seen = next(matrices, (0, ()))
        shapes = [(int(rows), int(width)) for _, _, rows, width in seen]
        is_replicated = len({key for key, *_ in seen}) == 1 and shapes[0] in dense
        for layer in layers:
            counts = [RowShare(rank, mesh.size).count(layer.input_dim) for rank in range(mesh.size)]
            if shapes == [(count, layer.output_dim) for count in counts] and not is_replicated:
                rows = arrays[match[1]].view(dtype_named(match[2])).reshape(shapes[mesh.rank])
                shares[f"{_SHARES}{number}"] = LocalRows.of(layer, rows)
                return f'["rows", "{_SHARES}{number}"]'
        return match[0]

    entries = [[path, text and _MATRIX.sub(replaced, text), way] for path, text, way in entries]
    used = "".join(text or "" for _, text, _ in entries)
    return entries, {key: array for key, array in arrays.items() if key in used}, shares


def own_shares(stored: Mapping[str, Any], model: Any) -> dict[str, np.ndarray]:
    """Returns this worker's rows of each stored share. Every worker must call this."""
    found = {}
    for name in (name for name in stored if name.startswith(_SHARES)):
        rows = stored[name]
        share = next((layer.share for layer in sharded_layers(model)), RowShare())
        found[name] = LocalRows(rows.shape, rows.dtype, share, None).in_memory(rows)
    return found
