"""What the nodes of a joined cluster must agree on, since each has its own arguments and its own copy of the data."""

import itertools
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from tensorkiln.data.files import image_set_of
from tensorkiln.data.fingerprint import row_hashes
from tensorkiln.data.frames import FrameSource
from tensorkiln.data.image_files import PATH
from tensorkiln.data.sources import FunctionSource, Source
from tensorkiln.data.tables import TableSource
from tensorkiln.errors import ArgumentError, DataError

Terms = Mapping[str, str]
"""By the name that a message gives each."""
_BATCH_BYTES = 1 << 20


def argument_terms(arguments: Mapping[str, Any]) -> dict[str, str]:
    return {f"`{name}`": _spelled(value) for name, value in arguments.items()}


def data_terms(name: str, source: Source) -> dict[str, str]:
    """A table is read whole. Of files, which no node reads whole, the sizes and the first rows stand in."""
    assert not isinstance(source, FrameSource)
    if isinstance(source, FunctionSource):
        return {name: "a function"}
    batches: Iterable[pa.RecordBatch]
    if isinstance(source, TableSource):
        table = source.table
        extent = f"{table.num_rows:,} rows"
        batches = table.to_batches(max(1, _BATCH_BYTES * table.num_rows // max(table.nbytes, 1)))
    else:
        sizes = [piece.size for piece in source.files.pieces(1)]
        extent = f"files of about {sum(sizes):,} bytes (digest {zlib.crc32(repr(sizes).encode()):08x})"
        batches = itertools.islice(source.read(source.columns), 1)
    # Nodes may mount the same images in different places.
    digests = {column: 0 for column in source.columns if not (column == PATH and image_set_of(source))}
    for batch in batches:
        for column in digests:
            digests[column] = zlib.crc32(row_hashes(batch[column]).tobytes(), digests[column])
    return {name: extent, f"the columns of {name}": repr(source.columns)} | {
        f"column {column!r} of {name}": f"digest {digest:08x}" for column, digest in digests.items()
    }


def require_same_arguments(names: Sequence[str], everyone: Sequence[Terms]) -> None:
    if difference := _first_difference(names, everyone):
        raise ArgumentError(f"{difference} Every node must make the same calls, with the same arguments.")


def require_same_data(names: Sequence[str], everyone: Sequence[Terms]) -> None:
    if difference := _first_difference(names, everyone):
        raise DataError(
            f"{difference} Each worker takes its own share, so give all the same rows in the same order: seed "
            "any split or shuffle. For shards of your own, pass a function as the data."
        )


def _first_difference(names: Sequence[str], everyone: Sequence[Terms]) -> str | None:
    chiefs = everyone[0]
    for name, theirs in zip(names, everyone, strict=True):
        for term in {**chiefs, **theirs}:
            if chiefs.get(term) != theirs.get(term):
                values = [terms.get(term, "none")[:200] for terms in (chiefs, theirs)]
                return f"The nodes differ in {term}: {names[0]} has {values[0]}, and {name} has {values[1]}."
    return None


def _spelled(value: Any) -> str:
    """Without what differs between equal values: a dict's order, or a function's address."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{key!r}: {_spelled(item)}" for key, item in value.items())) + "}"
    return "a function" if callable(value) else repr(value)
