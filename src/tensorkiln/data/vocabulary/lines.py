"""Reads the lines of vocabulary and embedding files, each with its place for messages."""

import functools
import io
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tensorkiln.data.formats.text import TextFile
from tensorkiln.errors import DataError
from tensorkiln.storage import InputFile

_LONGEST_LINE = 1 << 20
_NOT_TEXT = (
    "Expected lines of text. For a table, name the `column` to count; for binary word2vec, save it as text."
)


class Line(NamedTuple):
    file: InputFile
    number: int
    text: str

    @property
    def place(self) -> str:
        return f"Line {self.number:,} of {self.file.shown}"


def is_blank(text: str) -> bool:
    """Returns whether a line holds no token. One space is a token, in a vocabulary of characters."""
    return text != " " and not text.strip(" \t")


def lines_of(files: Iterable[InputFile]) -> Iterator[Line]:
    """Yields the lines that are not blank, without endings. Only LF, CRLF and CR end one: U+2028 may be a token."""
    for file in files:
        with TextFile.of(file).open() as stream:
            decoded = io.TextIOWrapper(stream, "utf-8")
            for number, text in enumerate(iter(functools.partial(decoded.readline, _LONGEST_LINE), ""), 1):
                line = Line(file, number, text.removesuffix("\n"))
                if "\0" in text or len(text) == _LONGEST_LINE:
                    raise DataError(f"{line.place} is binary, or over {_LONGEST_LINE:,} long. {_NOT_TEXT}")
                if not is_blank(line.text):
                    yield line
