"""Takes an Arrow column apart into list lengths and plain values."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensorkiln.data.columns.numbers import doubles_of
from tensorkiln.data.columns.times import UNITS, counted, meaning_of
from tensorkiln.errors import DataError

STRING = "string"
_VECTOR_FIELDS = ["type", "size", "indices", "values"]


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_vector(kind: pa.DataType) -> bool:
    """Returns whether this is how Spark ML's dense and sparse vectors look in Arrow."""
    return pa.types.is_struct(kind) and [field.name for field in kind] == _VECTOR_FIELDS


def value_dtype(kind: pa.DataType) -> str | None:
    """Returns the NumPy type (or "string") of a column's values, or None if no tensor can hold them."""
    types = pa.types
    if is_list(kind) or types.is_dictionary(kind):
        return value_dtype(kind.value_type)
    if is_vector(kind) or types.is_decimal(kind) or types.is_float64(kind):
        return "float64"
    if types.is_floating(kind) or types.is_null(kind):
        return "float32"
    if types.is_integer(kind) or types.is_boolean(kind):
        return str(kind)
    if types.is_timestamp(kind) or types.is_date(kind) or types.is_duration(kind):
        return "int64"
    textual = (types.is_string, types.is_large_string, types.is_string_view)
    binary = (types.is_binary, types.is_large_binary, types.is_binary_view, types.is_fixed_size_binary)
    return STRING if any(test(kind) for test in textual + binary) else None


@dataclass(frozen=True)
class Level:
    """The lists at one depth of a column. A null list has length 0."""

    lengths: np.ndarray
    nulls: np.ndarray | None

    @property
    def present(self) -> np.ndarray:
        return self.lengths if self.nulls is None else self.lengths[~self.nulls]

    @property
    def null_count(self) -> int:
        return 0 if self.nulls is None else int(self.nulls.sum())

    def positions(self) -> np.ndarray:
        """Returns each item's place within its list."""
        starts = np.cumsum(self.lengths) - self.lengths
        return np.arange(self.lengths.sum()) - np.repeat(starts, self.lengths)


def take_apart(array: pa.Array, densify: bool = True) -> tuple[list[Level], pa.Array]:
    """Returns a column's list levels, outermost first, and its values as numbers, booleans or text.

    Without `densify`, a sparse vector has its full length but gives only the values it stores.
    """
    levels, leaves = unnest(array, densify)
    if pa.types.is_decimal(leaves.type):
        return levels, doubles_of(leaves)
    return levels, counted(leaves) if meaning_of(leaves.type) in UNITS else leaves


def unnest(array: pa.Array, densify: bool = True) -> tuple[list[Level], pa.Array]:
    """Splits a column into list levels and values, as `take_apart` does, but decimals and times keep their types."""
    levels = []
    while is_list(array.type):
        levels.append(Level(_lengths(array), _nulls(array)))
        array = array.flatten()
    if is_vector(array.type):
        level, array = _vector_values(array, densify)
        levels.append(level)
    return levels, _plain(array)


def leaf_type(kind: pa.DataType) -> pa.DataType:
    if is_list(kind) or pa.types.is_dictionary(kind):
        return leaf_type(kind.value_type)
    return pa.float64() if is_vector(kind) else kind


def list_lengths(array: pa.Array) -> np.ndarray:
    """Returns the length of each list or vector. A null has length 0."""
    return _vector_values(array, False)[0].lengths if is_vector(array.type) else _lengths(array)


def single(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def with_fixed_lengths(array: pa.Array) -> pa.Array:
    """Converts equally long lists to fixed-size ones, whose rows Arrow picks by memcpy."""
    if not is_list(array.type) or array.null_count or not len(array):
        return array
    lengths = _lengths(array)
    if lengths[0] == 0 or (lengths != lengths[0]).any():
        return array
    return pa.FixedSizeListArray.from_arrays(with_fixed_lengths(array.flatten()), int(lengths[0]))


def variable_lists(kind: pa.DataType) -> pa.DataType:
    return pa.list_(variable_lists(kind.value_type)) if is_list(kind) else kind


def longest_lists(array: pa.Array, groups: np.ndarray, group_count: int) -> np.ndarray:
    """Returns each group's longest list at each level. `groups` names each row's group."""
    levels, _ = take_apart(array, densify=False)
    longest = np.zeros((group_count, len(levels)), np.int64)
    for depth, level in enumerate(levels):
        np.maximum.at(longest[:, depth], groups, level.lengths)
        if depth + 1 < len(levels):
            groups = np.repeat(groups, level.lengths)
    return longest


def nearest(name: str, known: Iterable[str]) -> str:
    """Suggests the closest known name and lists them all, for an error about a name that was not found."""
    names = list(known)
    by_lower = {known_name.lower(): known_name for known_name in names}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1)
    guess = f"Did you mean {by_lower[close[0]]!r}? " if close else ""
    return f"{guess}There are: {listed(names)}."


def listed(names: Iterable[str], most: int = 20) -> str:
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more if names else "none"


def _lengths(array: pa.Array) -> np.ndarray:
    return pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)


def _nulls(array: pa.Array) -> np.ndarray | None:
    return array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None


def stored_places(array: pa.Array, stored: Level) -> np.ndarray:
    """Returns the place in its vector of each value that is stored."""
    places = stored.positions()
    if not (sparse := _is_sparse(array)).any():
        return places
    size, indices = (part.filter(sparse) for part in array.flatten()[1:3])
    indices, counts = _whole(indices, pa.large_list(pa.int64())), stored.lengths[sparse]
    given = indices.flatten().fill_null(-1).to_numpy()
    ends = np.repeat(_whole(size).fill_null(0).to_numpy(), counts)
    # Spark checks its own vectors, but a dict or a line of JSON can hold anything.
    if (_lengths(indices) != counts).any() or (given < 0).any() or (given >= ends).any():
        raise DataError("A sparse vector needs one index for each value, from 0 to below its size.")
    rows = np.repeat(np.arange(len(counts)), counts)
    follows = rows[1:] == rows[:-1]
    is_ascending = (np.diff(given)[follows] > 0).all()  # as Spark's are, which saves the sort
    if not is_ascending and not np.diff(given[np.lexsort((given, rows))])[follows].all():
        raise DataError("A sparse vector has an index twice. Add its values up, or drop one.")
    places[np.repeat(sparse, stored.lengths)] = given
    return places


def _whole(part: pa.Array, kind: pa.DataType | None = None) -> pa.Array:
    """Integers that have been through pandas beside a null arrive as floats."""
    try:
        return part.cast(kind or pa.int64())
    except pa.ArrowException as error:
        raise DataError(f"A vector's type, size and indices must be whole numbers: {error}") from None


def _is_sparse(array: pa.Array) -> np.ndarray:
    kind, _, indices, _ = array.flatten()
    sparse = _whole(kind).fill_null(1).to_numpy() == 0
    if is_list(indices.type) and _lengths(indices)[~sparse].any():
        raise DataError("A vector has indices, but its type is not 0. Set the type of a sparse vector to 0.")
    return sparse


def _vector_values(array: pa.Array, densify: bool) -> tuple[Level, pa.Array]:
    _, size, _, values = array.flatten()
    stored, sparse = Level(_lengths(values), _nulls(array)), _is_sparse(array)
    level = Level(np.where(sparse, _whole(size).fill_null(0).to_numpy(), stored.lengths), stored.nulls)
    if not densify or not sparse.any():
        return level, values.flatten()
    places = stored_places(array, stored) + np.repeat(
        np.cumsum(level.lengths) - level.lengths, stored.lengths
    )
    dense = np.zeros(level.lengths.sum())
    dense[places] = values.flatten().to_numpy(zero_copy_only=False)
    return level, pa.array(dense)


def _plain(values: pa.Array) -> pa.Array:
    kind, types = values.type, pa.types
    if types.is_dictionary(kind):
        return _plain(values.dictionary_decode())
    if types.is_null(kind) or types.is_float16(kind):
        return values.cast(pa.float32())
    if types.is_string_view(kind):
        return values.cast(pa.large_string())
    if types.is_binary_view(kind) or types.is_fixed_size_binary(kind):
        return values.cast(pa.large_binary())
    return values
