"""Merges an earlier run's vocabulary with the tokens of the new data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

FRESH = -1
"""The source of a row that has none."""


def merged(
    old: Sequence[Any], absences: Mapping[Any, int], counts: Mapping[Any, int], room: int | None, evicts: bool
) -> list[Any]:
    """Returns the old tokens in their places, and then the new ones, in the order of `counts`.

    If `room` is too small and it `evicts`, the most frequent tokens stay, and old ones win ties. Of the tokens
    that the new data lacks, those stay that have been missing from the fewest runs in a row (`absences`).
    """
    tokens = list(dict.fromkeys([*old, *counts]))
    if room is None or len(tokens) <= room or not evicts:
        return tokens[:room]

    def rank(token: Any) -> tuple[int, int]:
        return (-counts[token], 0) if token in counts else (0, absences.get(token, 0))

    chosen = set(sorted(tokens, key=rank)[:room])
    waiting = (token for token in tokens[room:] if token in chosen)
    return [token if token in chosen else next(waiting) for token in tokens[:room]]


def source_indices(before: Mapping[str, Any], now: Mapping[str, Any]) -> np.ndarray:
    """Maps each index of the table `now` to the index that stood for the same in `before`, or to FRESH."""
    then, special = before["tokens"][: before["special"]], now["tokens"][: now["special"]]
    sources = []
    for index, mark in enumerate(special):
        buckets = [place for place, other in enumerate(then) if other == mark]
        # A hash modulo 6 tells the hash modulo 3, and nothing about the hash modulo 4.
        divides = bool(buckets) and special.count(mark) % len(buckets) == 0
        sources.append(buckets[special[:index].count(mark) % len(buckets)] if divides else FRESH)
    known = {token: index for index, token in enumerate(before["tokens"]) if index >= len(then)}
    return np.array(
        [*sources, *(known.get(token, FRESH) for token in now["tokens"][len(special) :])], np.int64
    )


def source_rows(before: Mapping[str, Any], now: Mapping[str, Any], old_size: int, size: int) -> np.ndarray:
    """Like `source_indices`, for each row of a weight, which may have more rows than there are tokens.

    New tokens and spare rows take the old spare rows, which after a normalisation add to every result.
    """
    rows, tokens = np.full(size, FRESH), source_indices(before, now)[:size]
    rows[: len(tokens)] = np.where(tokens < old_size, tokens, FRESH)
    spare = np.arange(len(before["tokens"]), old_size)
    vacant = np.flatnonzero(rows == FRESH)[: len(spare)]
    rows[vacant] = spare[: len(vacant)]
    return rows


def keeps_indices(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether each index that both tables have stands for the same token."""
    return all(then == token for then, token in zip(before["tokens"], now["tokens"], strict=False))
