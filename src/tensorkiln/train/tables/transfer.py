"""Moves sharded tables between the workers and files, a block at a time. Every worker must make the same calls."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln.cluster.node import Node
from tensorkiln.collective.mesh import Mesh
from tensorkiln.errors import StorageError
from tensorkiln.model.local_rows import LocalRows
from tensorkiln.runs.checkpoint import part_name
from tensorkiln.runs.commits import PROBE
from tensorkiln.storage import Folder
from tensorkiln.storage.table_rows import Block, StoredRows, Stripe, TableRows, bytes_of
from tensorkiln.train.file_transfer import WritePart

_SENDERS = 8
"""That relay through the chief at once, which bounds its memory."""


class DealtRows(TableRows):
    """Stored rows that the chief reads from the driver, and deals to the workers."""

    def __init__(self, stored: Any, mesh: Mesh) -> None:
        self.stored, self.mesh, self.shape, self.dtype = stored, mesh, stored.shape, stored.dtype

    def blocks(self) -> Iterator[Block]:
        read = self._read()
        while block := self.mesh.broadcast(next(read, None)):
            yield block

    def own_blocks(self) -> Iterator[Block]:
        read, size = self._read(), self.mesh.size
        nothing = np.zeros(0, np.int64), np.zeros((0, *self.shape[1:]), self.dtype)
        while self.mesh.broadcast((block := next(read, None)) is not None):
            ids, rows = block or nothing
            owners = ids % size
            cuts = [np.flatnonzero(owners == rank) for rank in range(size)]
            own_ids, own_rows = (self.mesh.all_to_all([each[cut] for cut in cuts])[0] for each in (ids, rows))
            yield own_ids, own_rows

    def _read(self) -> Iterator[Block]:
        return iter(()) if self.mesh.rank else self.stored.blocks()


class PartWriter:
    """Writes each worker's rows into a file of its own."""

    def __init__(self, node: Node, mesh: Mesh) -> None:
        self._node, self._mesh = node, mesh
        self._may_reach = True

    def written(self, arrays: Mapping[str, Any], folder: str | None = None) -> dict[str, Any]:
        """Returns the arrays, with StoredRows for the LocalRows.

        A worker writes into `folder` if it finds the probe there. Otherwise the chief adds its file to the upload.
        """
        tables = {name: rows for name, rows in sorted(arrays.items()) if isinstance(rows, LocalRows)}
        if not tables:
            return dict(arrays)
        stripes: dict[str, Stripe] = {}
        is_written = folder is not None and self._write(Folder(folder), self._chunks(tables, stripes))
        self._relay(iter(()) if is_written else self._chunks(tables, stripes))
        everyone = self._mesh.all_gather(stripes)
        return {**arrays} | {
            name: StoredRows(rows.shape, rows.dtype, [Stripe(*theirs[name]) for theirs in everyone])
            for name, rows in tables.items()
        }

    def _chunks(self, tables: Mapping[str, LocalRows], stripes: dict[str, Stripe]) -> Iterator[memoryview]:
        rank, offset = self._mesh.rank, 0
        for name, rows in tables.items():
            checksum = 0
            for first, stop in rows.spans(rows.count):
                chunk = bytes_of(rows.at(first, stop))
                checksum = zlib.crc32(chunk, checksum)
                yield chunk
            stripes[name] = Stripe(part_name(rank), offset, rank, self._mesh.size, rows.count, checksum)
            offset += rows.count * rows.row_bytes

    def _write(self, folder: Folder, chunks: Iterator[memoryview]) -> bool:
        try:
            if self._may_reach and folder.has(PROBE):
                folder.stream(part_name(self._mesh.rank), chunks)
                return True
        except (
            StorageError
        ):  # such as for want of credentials. The driver's own write tells if the store is at fault
            self._may_reach = False
        return False

    def _relay(self, chunks: Iterator[memoryview]) -> None:
        mesh, nothing = self._mesh, np.zeros(0, np.uint8)
        for first in range(0, mesh.size, _SENDERS):
            own = chunks if first <= mesh.rank < first + _SENDERS else iter(())
            while any(mesh.all_gather((chunk := next(own, None)) is not None)):
                sent = nothing if chunk is None else np.frombuffer(chunk, np.uint8)
                for rank, data in enumerate(mesh.all_to_all([sent, *[nothing] * (mesh.size - 1)])):
                    if len(data):
                        self._node.ask(WritePart(part_name(rank), data.tobytes()))


class GatheredRows:
    """Gives the chief neighbouring rows of the workers' tables, while the others `serve` it."""

    def __init__(self, mesh: Mesh, tables: Sequence[Any]) -> None:
        self._mesh, self._tables = mesh, tables

    def between(self, table: int, first: int, stop: int) -> np.ndarray:
        self._mesh.broadcast((table, first, stop))
        parts, size = self._sent(table, first, stop), self._mesh.size
        block = np.empty((stop - first, *parts[0].shape[1:]), parts[0].dtype)
        for rank, part in enumerate(parts):
            block[(rank - first) % size :: size] = part
        return block

    def close(self) -> None:
        self._mesh.broadcast(None)

    def serve(self) -> None:
        while wanted := self._mesh.broadcast(None):
            self._sent(*wanted)

    def _sent(self, table: int, first: int, stop: int) -> list[np.ndarray]:
        rows = self._tables[table]
        own = rows.at(rows.share.count(first), rows.share.count(stop))
        return self._mesh.all_to_all([own, *[own[:0]] * (self._mesh.size - 1)])


def fingerprint(rows: LocalRows, mesh: Mesh) -> int:
    """Hashes a table, to the same number however it is divided."""
    odd = np.random.default_rng(0).integers(2**63, size=rows.shape[1], dtype=np.uint64) * 2 + 1
    total = 0
    for ids, block in rows.own_blocks():
        hashes = block.view(f"u{block.itemsize}") @ odd + ids.astype(np.uint64)
        total += int(((hashes ^ hashes >> 32) * (2 * ids + 1).astype(np.uint64)).sum())
    return sum(mesh.all_gather(total)) % 2**64
