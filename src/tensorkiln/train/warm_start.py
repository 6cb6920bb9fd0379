"""Starts a model from another run's weights."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from tensorkiln.data.nesting import listed
from tensorkiln.errors import ModelError
from tensorkiln.model.layers import finalise, set_table, table_layers, table_of
from tensorkiln.model.snapshot import Snapshot
from tensorkiln.model.weights import weight_names
from tensorkiln.train.embeddings import LookupUse


def warm_start(model: Any, old: Snapshot, uses: list[LookupUse], adapted: set[int]) -> str:
    """Copies the weights that match by name and shape, and returns a report. `adapted` holds layers' ids."""
    stored = dict(zip(old.names, old.weights, strict=True))
    moves = _row_moves(model, old, uses, adapted)
    copied, fresh, notes = 0, [], []
    for name, weight in zip(weight_names(model), model.weights, strict=True):
        values = stored.get(name)
        if values is not None and id(weight) in moves and values.shape[1:] == tuple(weight.shape[1:]):
            now, then, tokens = moves[id(weight)]
            is_there = then < len(values)
            table = np.array(weight.numpy())
            table[now[is_there]] = values[then[is_there]]
            values = table
            notes.append(f"In {name!r}, {is_there.sum():,} of {tokens:,} rows followed their tokens.")
        if values is None or values.shape != tuple(weight.shape):
            fresh.append(name)
            continue
        weight.assign(values)
        copied += 1
        del stored[name]
    if not copied:
        raise ModelError(
            f"No weight of `warm_start` matches this model by name and shape: it has {listed(old.names, 8)}, and "
            f"the model {listed(weight_names(model), 8)}. Give the layers the same names."
        )
    finalise(model)
    notes += [f"These start afresh: {listed(fresh)}."] if fresh else []
    notes += [f"These of the old run's found no place: {listed(stored)}."] if stored else []
    return " ".join([f"Warm start: {copied} of {len(model.weights)} weights were copied.", *notes])


def _row_moves(
    model: Any, old: Snapshot, uses: list[LookupUse], adapted: set[int]
) -> dict[int, tuple[np.ndarray, np.ndarray, int]]:
    """For each embedding table behind a changed vocabulary: rows now, their rows then, and the token count."""
    layers = table_layers(model)
    by_name = {table["layer"]: table for table in old.tables}
    names = {layer.name for layer in layers}
    renamed = [table for table in old.tables if table["layer"] not in names]
    name_of = dict(zip(map(id, model.weights), weight_names(model), strict=True))
    moves: dict[int, Any] = {}
    sources: dict[int, Any] = {}
    for layer in layers:
        before = by_name.get(layer.name) or (renamed.pop(0) if renamed else None)
        if isinstance(layer, keras.layers.Discretization):
            if (
                before
                and id(layer) in adapted
                and len(before.get("boundaries", ())) == len(layer.bin_boundaries)
            ):
                set_table(layer, before)  # the weights behind it were trained on these bins
            continue
        now = table_of(layer)
        use = next((use for use in uses if use.lookup is layer), None)
        if before is None or "tokens" not in before:
            if use and any(name_of.get(id(each.embeddings)) in old.names for each in use.embeddings):
                raise _refusal(layer, "`warm_start` has its Embedding, but no vocabulary for it")
            continue
        if use is None:
            if before["tokens"] != now["tokens"]:
                raise _refusal(layer, "what its output feeds cannot be traced, as under run_eagerly")
            continue
        for embedding in use.embeddings:
            change = (before["tokens"], now["tokens"])
            if sources.setdefault(id(embedding), change) != change:
                raise _refusal(layer, f"it shares Embedding {embedding.name!r} with another vocabulary")
        if before["tokens"] != now["tokens"]:
            if use.has_other_uses:
                raise _refusal(layer, "its output feeds more than Embedding layers")
            moves |= {id(embedding.embeddings): _matching_rows(before, now) for embedding in use.embeddings}
    return moves


def _matching_rows(before: Mapping[str, Any], now: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray, int]:
    rows_then = {token: row for row, token in enumerate(before["tokens"]) if row >= before["special"]}
    pairs = [(row, rows_then[token]) for row, token in enumerate(now["tokens"]) if token in rows_then]
    if before["tokens"][: before["special"]] == now["tokens"][: now["special"]]:
        pairs += [(row, row) for row in range(now["special"])]
    rows = np.array(pairs, np.int64).reshape(-1, 2)
    return rows[:, 0], rows[:, 1], len(now["tokens"])


def _refusal(layer: Any, reason: str) -> ModelError:
    return ModelError(
        f"The vocabulary of layer {layer.name!r} differs from that of `warm_start`, and the weights cannot "
        f"follow the tokens because {reason}. Give the layer the old vocabulary, or drop `warm_start`."
    )
