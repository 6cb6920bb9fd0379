"""Checks that lists which are stacked item by item are equally long, so that no item gets another's values."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa

from tensorkiln.data.columns.nesting import is_list, is_vector, list_lengths, single
from tensorkiln.errors import DataError

Groups = Iterable[Sequence[str]]


def require_equal_lengths(rows: Mapping[str, pa.Array] | pa.RecordBatch, groups: Groups) -> None:
    """Raises unless each row's lists are equally long within each group of columns. A null list has no length."""
    for group in groups:
        _compare(group, [single(rows[name]) for name in group])


def _compare(names: Sequence[str], arrays: list[pa.Array]) -> None:
    pairs = [
        pair for pair in zip(names, arrays, strict=True) if is_list(pair[1].type) or is_vector(pair[1].type)
    ]
    if len(pairs) < 2:
        return
    names, arrays = [name for name, _ in pairs], [array for _, array in pairs]
    lengths = np.stack([list_lengths(array) for array in arrays])
    present = np.stack([array.is_valid().to_numpy(zero_copy_only=False) for array in arrays])
    if len(short := np.argwhere(present & (lengths < lengths.max(axis=0)))):
        place, row = short[0]
        longest = lengths[:, row].argmax()
        raise DataError(
            f"Column {names[place]!r} has a list of length {lengths[place, row]} in a row where {names[longest]!r} "
            f"has {lengths[longest, row]}, but they are stacked item by item. Make them equally long. Spark's "
            "collect_list drops nulls, so fill those first."
        )
    if all(is_list(array.type) for array in arrays):
        whole = present.all(axis=0)
        _compare(names, [(array if whole.all() else array.filter(whole)).flatten() for array in arrays])
