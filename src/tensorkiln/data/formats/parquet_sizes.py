"""Chooses how many rows of a Parquet row group make a batch. Its encodings may store gigabytes in a few bytes."""

import itertools
from collections.abc import Callable, Collection
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

_MOST_ROWS = 1 << 17
_FEW_ROWS = 64
_ROWS_OF_UNKNOWN_SIZE = 1024
_WORST_CASE_BUDGETS = 16
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}


def batch_rows(
    parquet: pq.ParquetFile,
    group: int,
    columns: Collection[str],
    budget: int,
    reopen: Callable[..., pq.ParquetFile],
) -> tuple[int, int]:
    """Returns the rows that take `budget` bytes as the footer has it, and those that are safe to decode at once.

    The second allows for every row to repeat the longest value of its column's dictionary.
    """
    metadata, schema = parquet.metadata.row_group(group), parquet.schema
    size, texts = 0, []
    for number in range(metadata.num_columns):
        chunk = metadata.column(number)
        if any(
            name in columns for name in itertools.accumulate(chunk.path_in_schema.split("."), "{}.{}".format)
        ):
            width = _WIDTHS.get(chunk.physical_type) or max(schema.column(number).length, 8)
            size += max(chunk.total_uncompressed_size, width * chunk.num_values)
            if chunk.physical_type == "BYTE_ARRAY":
                texts.append((number, chunk))
    rows = safe = max(1, min(_MOST_ROWS, budget * metadata.num_rows // max(size, 1)))
    if min(rows, metadata.num_rows) <= _FEW_ROWS or not texts:
        return rows, rows
    coded, worst = reopen(metadata=parquet.metadata, read_dictionary=[number for number, _ in texts]), 0
    for _, chunk in texts:
        longest = _longest_repeatable(coded, group, chunk)
        if longest is None:
            safe = min(safe, _ROWS_OF_UNKNOWN_SIZE)
        else:
            worst += longest * chunk.num_values
    return rows, max(1, min(safe, _WORST_CASE_BUDGETS * budget * metadata.num_rows // max(worst, 1)))


def _longest_repeatable(coded: pq.ParquetFile, group: int, chunk: Any) -> int | None:
    """Measures the longest value that the chunk may repeat without storing it again. None if Arrow can't tell."""
    encodings = set(chunk.encodings)
    is_coded = bool(encodings & {"RLE_DICTIONARY", "PLAIN_DICTIONARY"})
    # The first repeats the start of the value before. Arrow reads neither into a dictionary.
    if "DELTA_BYTE_ARRAY" in encodings or (is_coded and "DELTA_LENGTH_BYTE_ARRAY" in encodings):
        return None
    # The whole dictionary comes with the first value, which empty lists may put off.
    batches = coded.iter_batches(_ROWS_OF_UNKNOWN_SIZE, [group], [chunk.path_in_schema], use_threads=False)
    for batch in batches if is_coded else ():
        leaves = [_leaf(column) for column in batch.columns]
        if not all(pa.types.is_dictionary(leaf.type) for leaf in leaves):
            return None
        if all(len(leaf.dictionary) for leaf in leaves):
            return max(pc.max(pc.binary_length(leaf.dictionary)).as_py() for leaf in leaves)
    return 0


def _leaf(array: pa.Array) -> pa.Array:
    while array.type.num_fields:
        array = array.field(0) if pa.types.is_struct(array.type) else array.values
    return array
