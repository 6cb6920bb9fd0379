"""Writes batches of rows as part files, and publishes them with their schema."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from tensorkiln.data.formats.tfrecord import sidecar
from tensorkiln.data.formats.tfrecord.compression import BLOCK_BYTES, Compression
from tensorkiln.data.formats.tfrecord.encode import serialised
from tensorkiln.data.formats.tfrecord.framing import framed
from tensorkiln.data.formats.tfrecord.precision import Misfit, misfits, unfit_columns
from tensorkiln.storage import Draft, Part

PART_BYTES = 1 << 30  # publishing on S3 copies each part, which works up to 5 GB
_MOST_ROWS = 16384


def write_parts(
    draft: Draft, batches: Iterable[pa.RecordBatch], schema: pa.Schema, codec: Compression | None
) -> tuple[list[Part], list[Misfit]]:
    """Writes the rows, if any, as parts. Once a column does not fit its kind, it only searches for more misfits."""
    found: set[Misfit] = set()

    def encoded() -> Iterator[memoryview]:
        for rows in itertools.chain.from_iterable(map(_slices, batches)):
            found.update(misfits(rows, schema))
            if not unfit_columns(schema, found):
                yield framed(serialised(rows, schema))

    blocks = encoded()
    parts = [_add(draft, _one_part(itertools.chain([first], blocks)), codec) for first in blocks]
    return parts, sorted(found)


def publish(draft: Draft, parts: Sequence[Part], schema: pa.Schema, codec: Compression | None) -> None:
    suffix = codec.suffix if codec else ""
    parts = parts or [_add(draft, [], codec)]  # So that a glob still finds the data set.
    digits = max(5, len(str(len(parts) - 1)))
    named = {f"part-r-{number:0{digits}}.tfrecord{suffix}": part for number, part in enumerate(parts)}
    sizes = {name: part.size for name, part in named.items()}
    described = {name: draft.add([]) for name in sidecar.describing_names(schema, sizes)}
    draft.publish(named | described, sidecar.NAME, b"")


def _add(draft: Draft, blocks: Iterable[memoryview], codec: Compression | None) -> Part:
    return draft.add(codec.compress(blocks) if codec else blocks)


def _slices(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    step = max(1, min(_MOST_ROWS, BLOCK_BYTES * len(batch) // max(batch.nbytes, 1)))
    return (batch.slice(first, step) for first in range(0, len(batch), step))


def _one_part(blocks: Iterator[memoryview]) -> Iterator[memoryview]:
    size = 0
    for block in blocks:
        yield block
        size += block.nbytes
        if size >= PART_BYTES:
            return
