"""Opens a text file as UTF-8, however it was compressed and encoded."""

import codecs
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import pyarrow as pa

from tensorkiln.errors import DataError
from tensorkiln.storage import InputFile

_COMPRESSIONS = {
    rb"\x1f\x8b": "gzip",
    rb"BZh[1-9]1AY": "bz2",
    rb"\x28\xb5\x2f\xfd": "zstd",
    rb"\x04\x22\x4d\x18": "lz4",
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_CHUNK = 1 << 20
# Western text has accents here and there. Other scripts come in runs, and so does UTF-8 taken for it.
_NOT_WESTERN = re.compile(
    rb"[\xa1-\xff]{4}|(?<![A-Za-z\x80-\xff])[\xb0-\xff]{2,3}(?![A-Za-z\x80-\xff])|[\x81\x8d\x8f\x90\x9d]"
    rb"|[\xc2-\xc5][\x80-\xbf]|\xe2[\x80-\xbf]{2}"
)


@dataclass(frozen=True)
class TextFile:
    file: InputFile
    compression: str | None
    encoding: str
    mark: int
    """The length of the byte order mark."""

    @classmethod
    def of(cls, file: InputFile) -> "TextFile":
        """Reads the whole file unless it names its encoding: one late byte can rule out UTF-8."""
        head = file.head(8)
        compression = next((name for magic, name in _COMPRESSIONS.items() if re.match(magic, head)), None)
        with cls(file, compression, "utf-8", 0).open() as stream:
            head = stream.read(4096)
        for mark, encoding in _MARKS.items():
            if head.startswith(mark):
                return cls(file, compression, encoding, len(mark))
        even, odd = head[::2].count(0), head[1::2].count(0)
        if max(even, odd) > len(head) / 4 > 8 * min(even, odd):
            return cls(file, compression, "utf-16-be" if even > odd else "utf-16-le", 0)
        if even or odd:
            raise DataError(
                f"{file.shown} is not text. If it is a workbook or an archive, save or unpack it."
            )
        return cls(file, compression, _unmarked_encoding(cls(file, compression, "utf-8", 0)), 0)

    @property
    def can_seek(self) -> bool:
        return self.compression is None and self.encoding == "utf-8"

    @contextmanager
    def open(self, start: int = 0) -> Iterator[IO[bytes]]:
        """UTF-8 with no byte order mark, from byte `start` of that. Only a file that `can_seek` takes one."""
        with self.file.open() as raw:
            stream = pa.CompressedInputStream(raw, self.compression) if self.compression else raw
            try:
                if self.can_seek:
                    raw.seek(self.mark + start)
                else:
                    stream.read(self.mark)
                yield io.BufferedReader(pa.transcoding_input_stream(stream, self.encoding, "utf-8"), _CHUNK)
            except UnicodeDecodeError as error:
                raise DataError(
                    f"{self.file.shown} is not valid {self.encoding} ({error.reason}). Save it again as UTF-8."
                ) from None
            except OSError as error:
                if not self.compression or not re.search("inflate|compress|truncated", str(error), re.I):
                    raise
                raise DataError(
                    f"{self.file.shown} is a damaged or cut-off {self.compression} file ({error}). Copy it again."
                ) from None


@contextmanager
def open_text(file: InputFile) -> Iterator[IO[bytes]]:
    with TextFile.of(file).open() as stream:
        yield stream


def _unmarked_encoding(as_it_is: TextFile) -> str:
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        for chunk in _chunks(as_it_is):
            decoder.decode(chunk)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        line = 1
        for chunk in _chunks(as_it_is):
            if found := _NOT_WESTERN.search(chunk):
                line += chunk.count(b"\n", 0, found.start())
                raise DataError(
                    f"{as_it_is.file.shown} is not UTF-8 throughout, and its encoding cannot be told: line "
                    f"{line:,} is not Windows-1252 either. Save it as UTF-8, e.g. with `iconv -f GBK -t UTF-8`."
                ) from None
            line += chunk.count(b"\n")
        warnings.warn(f"{as_it_is.file.shown} is not UTF-8, so it is read as Windows-1252.", stacklevel=2)
        return "cp1252"
    return "utf-8"


def _chunks(text: TextFile) -> Iterator[bytes]:
    with text.open() as stream:
        while chunk := stream.read(_CHUNK):
            yield chunk + stream.readline(_CHUNK)
