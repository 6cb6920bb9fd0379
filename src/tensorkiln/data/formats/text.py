"""Opens a text file as UTF-8, however it was compressed and encoded."""

import codecs
import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import pyarrow as pa

from tensorkiln.errors import DataError
from tensorkiln.storage import InputFile

MOST_ROW_BYTES = 64 << 20
_COMPRESSIONS = {
    rb"\x1f\x8b": "gzip",
    rb"BZh[1-9]1AY": "bz2",
    rb"\x28\xb5\x2f\xfd": "zstd",
    rb"\x04\x22\x4d\x18": "lz4",
}


@dataclass(frozen=True)
class Block:
    """A run of whole rows in a text file. The start and the size count bytes of UTF-8."""

    start: int
    size: int
    line: int


@dataclass(frozen=True)
class TextFile:
    file: InputFile
    compression: str | None
    encoding: str
    mark: int
    """The length of UTF-8's byte order mark, if the file has one."""
    opening: str
    """The first characters that are not blank."""
    remedy: str = "Save it as UTF-8, e.g. with `iconv -f CP1252 -t UTF-8` if it is Western text from Windows."

    @classmethod
    def of(cls, file: InputFile, encoding: str | None = None) -> "TextFile":
        """Examines a file's start. With no `encoding` it is UTF-8, or the UTF-16 or UTF-32 that its bytes announce."""
        head = file.head(8)
        compression = next((name for magic, name in _COMPRESSIONS.items() if re.match(magic, head)), None)
        with _unpacked(file, compression) as stream:
            head = stream.read(1 << 16)
        encoding = codecs.lookup(encoding or json.detect_encoding(head)).name.removesuffix("-sig")
        start = head.decode(encoding, "replace")
        if "\0" in start[:4096]:
            raise DataError(
                f"{file.shown} is not text in {encoding}. If it is a workbook or an archive, save or unpack it. "
                "If it is text, save it as UTF-8."
            )
        mark = len(head) - len(head.removeprefix(codecs.BOM_UTF8))
        return cls(file, compression, encoding, mark, start.lstrip("\ufeff").lstrip()[:256])

    @property
    def can_seek(self) -> bool:
        return self.compression is None and self.encoding == "utf-8"

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Opens the text as UTF-8. Bytes that are not valid in the file's encoding are an error."""
        source = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        with _unpacked(self.file, self.compression) as stream:
            try:
                yield io.BufferedReader(pa.transcoding_input_stream(stream, source, "utf-8"), 1 << 18)
            except UnicodeError as error:
                fault = str(error)
                if isinstance(error, UnicodeDecodeError):
                    fault = f"it has {error.object[max(0, error.start - 20) : error.end + 20]!r}"
                raise DataError(
                    f"{self.file.shown} is not {self.encoding.upper()} throughout: {fault}. {self.remedy}"
                ) from None

    def runs(self, blocks: Sequence[Block]) -> list[Sequence[Block]]:
        """Divides the file's blocks into runs that can be read independently."""
        return [[block] for block in blocks] if self.can_seek or not blocks else [blocks]

    def read(self, blocks: Sequence[Block]) -> Iterator[tuple[Block, bytes]]:
        """Reads blocks that follow each other. In a file that cannot seek, the first is at or near its start."""
        with self.file.open() if self.can_seek else self.open() as stream:
            if self.can_seek:
                stream.seek(self.mark + blocks[0].start)
            else:
                stream.read(blocks[0].start)
            for block in blocks:
                content = stream.read(block.size)
                if len(content) < block.size:
                    raise self.changed("it is shorter now")
                yield block, content

    def changed(self, cause: object) -> DataError:
        return DataError(f"{self.file.shown} changed while it was read ({cause}). Try again.")


@contextmanager
def _unpacked(file: InputFile, compression: str | None) -> Iterator[pa.NativeFile]:
    with file.open() as raw:
        try:
            yield pa.CompressedInputStream(raw, compression) if compression else raw
        except OSError as error:
            if not compression or not re.search("inflate|compress|truncated", str(error), re.I):
                raise
            raise DataError(
                f"{file.shown} is a damaged or cut-off {compression} file ({error}). Copy it again."
            ) from None
