"""Counts tokens. Each worker adds up the counts of those that hash to it, so none holds every worker's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from tensorkiln.collective.mesh import Mesh

_BUCKETS = 16
"""At least. Each is added up by itself, which bounds the hash tables."""
_WAITING_TOKENS = 1 << 18


class Ranking(NamedTuple):
    """Tokens in Keras's order: the most frequent first, and ties in descending order."""

    tokens: pa.Array
    """As a lookup's table holds them: bytes or integers."""
    counts: np.ndarray
    rows_with: np.ndarray | None
    rows: int

    def idf(self, places: Any = slice(None)) -> list[float]:
        """Returns the factors of the tokens at these places. A negative one stands for a token that no row has."""
        assert self.rows_with is not None
        rows_with = self.rows_with if isinstance(places, slice) else np.append(self.rows_with, 0)
        return list(np.log(1 + self.rows / (1 + rows_with[places])).tolist())


class TokenCounts:
    def __init__(self, mesh: Mesh, is_text: bool, counts_rows: bool) -> None:
        self._mesh, self._rows = mesh, 0
        fields = [("token", pa.large_binary() if is_text else pa.int64()), ("count", pa.int64())]
        self._schema = pa.schema([*fields, *[("rows", pa.int64())] * counts_rows])
        self._waiting: list[pa.Table] = []
        count = mesh.size * -(-_BUCKETS // mesh.size)
        self._buckets = [[self._schema.empty_table()] for _ in range(count)]
        """Bucket i is worker i % size's."""

    def add(self, values: np.ndarray, is_padding: np.ndarray | None = None) -> None:
        owners = np.repeat(np.arange(len(values)), values[:1].size)
        self.add_tokens(values.reshape(-1), owners, len(values), is_padding)

    def add_tokens(
        self, tokens: np.ndarray, owners: np.ndarray, rows: int, is_padding: np.ndarray | None
    ) -> None:
        """Counts the tokens that are not padding. `owners` is each token's row."""
        self._rows += rows
        if is_padding is not None:
            tokens, owners = tokens[~is_padding.reshape(-1)], owners[~is_padding.reshape(-1)]
        seen = pa.table({"token": pa.array(tokens, self._schema.field("token").type), "row": owners})
        counts = [("row", "count"), *[("row", "count_distinct")] * ("rows" in self._schema.names)]
        self._waiting.append(self._grouped(seen, counts))
        if sum(map(len, self._waiting)) > _WAITING_TOKENS:
            self._file()

    def merge_across_workers(self) -> None:
        """Leaves each worker the total counts of its own tokens. Every worker must call this."""
        self._file()
        mesh, own = self._mesh, []
        while self._buckets:
            parts = [self._summed(self._buckets.pop(0)) for _ in range(mesh.size)]
            own.append([self._summed(list(map(_from_bytes, mesh.all_to_all(list(map(_to_bytes, parts))))))])
        self._buckets, self._rows = own, sum(mesh.all_gather(self._rows))

    def ranking(self, skipped: Sequence[Any], limit: int | None = None) -> Ranking:
        """Returns the first `limit` tokens of all workers. Every worker must call this, after the merge."""
        unwanted = pa.array([each for each in skipped if each is not None], self._schema.field("token").type)
        tables = [each.filter(pc.invert(pc.is_in(each["token"], unwanted))) for (each,) in self._buckets]
        self._buckets = []
        least = self._least_count(tables, limit)
        found: list[pa.Table] = []
        while tables:
            table = tables.pop()
            own = _to_bytes(table.filter(pc.greater_equal(table["count"], least)))
            found += map(_from_bytes, self._mesh.all_to_all([own] * self._mesh.size))
            if limit and sum(map(len, found)) > 2 * limit:  # many tie for the last places
                found = [_ranked(found, limit)]
        ranked = _ranked(found, limit)
        rows_with = ranked["rows"].to_numpy() if "rows" in self._schema.names else None
        tokens = ranked["token"].chunk(0) if len(ranked) else unwanted[:0]
        return Ranking(tokens, ranked["count"].to_numpy(), rows_with, self._rows)

    def _least_count(self, tables: list[pa.Table], limit: int | None) -> int:
        """Returns the count of the last token within the limit."""
        own = np.unique(np.concatenate([each["count"].to_numpy() for each in tables]), return_counts=True)
        counts, tokens = map(np.concatenate, zip(*self._mesh.all_gather(tuple(own)), strict=True))
        order = np.argsort(-counts)
        place = np.searchsorted(np.cumsum(tokens[order]), limit or np.inf)
        return int(counts[order[place]]) if place < len(order) else 0

    def _file(self) -> None:
        """Moves the waiting counts into their buckets."""
        table, self._waiting = self._summed(self._waiting), []
        tokens, count = table["token"].to_numpy(), len(self._buckets)
        hashes = tokens
        if tokens.dtype == object:
            hashes = tf.strings.to_hash_bucket_fast(tf.constant(tokens, tf.string), count).numpy()
        numbers = hashes % count
        for number, parts in enumerate(self._buckets):
            parts.append(table.filter(numbers == number))
            if sum(map(len, parts[1:])) > len(parts[0]):
                parts[:] = [self._summed(parts)]

    def _summed(self, tables: list[pa.Table]) -> pa.Table:
        joined = pa.concat_tables([self._schema.empty_table(), *tables])
        return self._grouped(joined, [(name, "sum") for name in self._schema.names[1:]])

    def _grouped(self, table: pa.Table, totals: list[tuple[str, str]]) -> pa.Table:
        grouped = table.group_by("token", use_threads=False).aggregate(totals)
        return grouped.select(["token", *map("_".join, totals)]).rename_columns(self._schema.names)


def _ranked(tables: list[pa.Table], limit: int | None) -> pa.Table:
    """Empties the list, to free its memory before the sort."""
    table = pa.concat_tables(tables).combine_chunks()
    tables.clear()
    return table.take(pc.sort_indices(table, [("count", "descending"), ("token", "descending")])[:limit])


def _to_bytes(table: pa.Table) -> np.ndarray:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def _from_bytes(data: np.ndarray) -> pa.Table:
    table = pa.ipc.open_stream(pa.py_buffer(data)).read_all()
    table.validate(full=True)
    return table
