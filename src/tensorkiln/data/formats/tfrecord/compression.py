"""Tells plain, GZIP and ZLIB files apart by their content, and streams them."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import pyarrow as pa

from tensorkiln.data.formats.tfrecord.framing import HEADER, length_at
from tensorkiln.errors import DataError
from tensorkiln.storage import InputFile

BLOCK_BYTES = 4 << 20
_EITHER = 32 + zlib.MAX_WBITS  # zlib then takes both kinds of header
_HEAD_BYTES = 16 << 10
_SAMPLE_BYTES = 256 << 10


@dataclass(frozen=True)
class Compression:
    suffix: str
    window_bits: int

    def compress(self, blocks: Iterable[memoryview]) -> Iterator[memoryview]:
        compressor = zlib.compressobj(wbits=self.window_bits)
        for block in blocks:
            yield memoryview(compressor.compress(block))
        yield memoryview(compressor.flush())


CODECS = {"gzip": Compression(".gz", 16 + zlib.MAX_WBITS), "zlib": Compression(".deflate", zlib.MAX_WBITS)}


def is_tfrecord(file: InputFile) -> bool:
    """Returns whether the file starts with a record or, like an empty part, holds nothing at all."""
    return _is_compressed(file) is not None


def is_compressed(file: InputFile) -> bool:
    found = _is_compressed(file)
    if found is None:
        raise DataError(
            f"{file.shown} has no record at offset 0: it is not a plain, GZIP or ZLIB TFRecord file, or its "
            "start is damaged. Name only the TFRecord files, for example with a glob."
        )
    return found


def _is_compressed(file: InputFile) -> bool | None:
    head = file.head(_HEAD_BYTES)
    # Plain first: a length can look like either magic number.
    if not head or length_at(head) is not None:
        return False
    try:
        start = next(inflated(pa.BufferReader(head), HEADER), b"")
    except zlib.error:
        return None
    return True if not start or length_at(start) is not None else None


def inflated(stream: pa.NativeFile, most: int = BLOCK_BYTES) -> Iterator[bytes]:
    """Decompresses all the members of a file, in blocks of at most that size. Raises zlib.error."""
    inflater, waiting = zlib.decompressobj(_EITHER), b""
    while True:
        waiting = waiting or stream.read(BLOCK_BYTES // 4)
        if inflater.eof:
            if not waiting:
                return
            inflater = zlib.decompressobj(_EITHER)
        if block := inflater.decompress(waiting, most):
            yield block
        elif not waiting and not inflater.eof:
            raise zlib.error("it ends too early")
        waiting = inflater.unused_data if inflater.eof else inflater.unconsumed_tail


def inflated_size(file: InputFile) -> int:
    """Estimates the decompressed size from the file's start. Exact for a small file."""
    sample, size = file.head(_SAMPLE_BYTES), 0
    try:
        for block in inflated(pa.BufferReader(sample)):
            size += len(block)
    except zlib.error:
        pass  # The sample is cut short. Real damage is reported by whoever reads that far.
    return size * file.size // len(sample)
