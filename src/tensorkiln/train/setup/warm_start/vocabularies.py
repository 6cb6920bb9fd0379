"""Merges an earlier run's vocabulary with the tokens of the new data."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorkiln.data.vocabulary.arrays import ABSENT, places_in

FRESH = ABSENT
"""The source of a row that has none."""


def merged(counts: np.ndarray, absences: np.ndarray, room: int | None, evicts: bool) -> np.ndarray:
    """Chooses a token for each place, by its number among the old tokens and then the new, most frequent first.

    `counts` are of all those in the new data. Old tokens keep their places. If `room` is too small and it `evicts`,
    the most frequent tokens stay, and old ones win ties. Of the tokens that the new data lacks, those stay that have
    been missing from the fewest runs in a row (`absences`, of the old ones).
    """
    tokens = np.arange(min(len(counts), room or len(counts)), dtype=np.int32)
    if len(tokens) == len(counts) or not evicts:
        return tokens
    ranks = -counts
    ranks[: len(absences)] += np.where(counts[: len(absences)], 0, absences)
    is_chosen = np.zeros(len(counts), bool)
    is_chosen[np.argsort(ranks, kind="stable")[:room]] = True
    tokens[~is_chosen[:room]] = len(tokens) + np.flatnonzero(is_chosen[room:])
    return tokens


def source_indices(before: Mapping[str, Any], now: Mapping[str, Any]) -> np.ndarray:
    """Maps each index of the table `now` to the index that stood for the same in `before`, or to FRESH."""
    then, special = before["tokens"].special, now["tokens"].special
    sources = []
    for index, mark in enumerate(special):
        buckets = [place for place, other in enumerate(then) if other == mark]
        # A hash modulo 6 tells the hash modulo 3, and nothing about the hash modulo 4.
        divides = bool(buckets) and special.count(mark) % len(buckets) == 0
        sources.append(buckets[special[:index].count(mark) % len(buckets)] if divides else FRESH)
    places = places_in(before["tokens"].array, now["tokens"].array)
    places[places != ABSENT] += len(then)
    return np.concatenate([np.array(sources, np.int32), places])


def source_rows(before: Mapping[str, Any], now: Mapping[str, Any], old_size: int, size: int) -> np.ndarray:
    """Like `source_indices`, for each row of a weight, which may have more rows than there are tokens.

    New tokens and spare rows take the old spare rows, which after a normalisation add to every result.
    """
    rows, tokens = np.full(size, FRESH, np.int32), source_indices(before, now)[:size]
    rows[: len(tokens)] = np.where(tokens < old_size, tokens, FRESH)
    spare = np.arange(len(before["tokens"]), old_size)
    vacant = np.flatnonzero(rows == FRESH)[: len(spare)]
    rows[vacant] = spare[: len(vacant)]
    return rows


def keeps_indices(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether each index that both tables have stands for the same token."""
    then, tokens = before["tokens"], now["tokens"]
    if len(then.special) != len(tokens.special):
        return all(one == other for one, other in zip(then, tokens, strict=False))
    shared = min(len(then.array), len(tokens.array))
    return then.special == tokens.special and then.array[:shared].equals(tokens.array[:shared])
