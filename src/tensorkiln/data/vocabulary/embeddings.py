"""Reads word vectors in the text formats of word2vec, fastText and GloVe."""

import itertools
import re
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from tensorkiln.data.columns.nesting import listed
from tensorkiln.data.vocabulary.lines import Line, lines_of
from tensorkiln.errors import DataError
from tensorkiln.storage import InputFile

_HEADER = re.compile(r"(\d+) (\d+)", re.ASCII)
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-]?(nan|inf)", re.ASCII | re.IGNORECASE)
_GAP = re.compile(r"[ \t]+")  # not str.split(): a no-break space is part of a token
_EXPECTED = "Expected a token and its numbers on each line, apart by spaces and with decimal points."


def matrix_for(tokens: Sequence[str], files: Sequence[InputFile]) -> np.ndarray:
    """Reads a row for each token: its first vector in the files, or zeros. Only those rows are parsed and kept."""
    missing = {token: row for row, token in enumerate(tokens)}
    matrix = None
    some: list[str] = []
    for line, token, numbers in entries(files):
        if len(some) < 5:
            some.append(token)
        if token in missing:
            vector = _vector(line, numbers)
            matrix = np.zeros((len(tokens), len(vector)), np.float32) if matrix is None else matrix
            matrix[missing.pop(token)] = vector
    if matrix is None:
        raise DataError(
            f"{files[0].shown} has a vector for none of the tokens. The vocabulary starts with "
            f"{listed(tokens[:5])}, and the file with {listed(some)}. Check the file, and the letter case."
        )
    if 2 * len(missing) > len(tokens):
        warnings.warn(
            f"{files[0].shown} has no vector for {len(missing):,} of the {len(tokens):,} tokens, such as "
            f"{listed(list(missing)[:5])}. Their rows are zero.",
            stacklevel=3,
        )
    return matrix


def entries(files: Sequence[InputFile]) -> Iterator[tuple[Line, str, str]]:
    """Yields each vector's line, token and numbers. A file that is cut short or uneven is an error."""
    width = None
    for file in files:
        promised, own_width, lines = _opened(file)
        width = width or own_width
        count = 0
        for line in lines:
            yield line, *_split(line, width)
            count += 1
        if promised not in (None, count):
            raise DataError(
                f"The first line of {file.shown} announces {promised:,} vectors, but it has {count:,}. Copy the "
                "file again or, if it was cut on purpose, remove that line."
            )


def holds_vectors(files: Sequence[InputFile]) -> bool:
    """Returns whether the files start as word vectors do, and not as a list of tokens that may end in a number."""
    start = [_tidied(line) for line in itertools.islice(lines_of(files), 4)]
    if len(start) > 1 and _HEADER.fullmatch(start[0]):
        del start[0]
    return any("." in text for text in start) and all(_width(text) > 1 for text in start)


def _opened(file: InputFile) -> tuple[int | None, int, Iterator[Line]]:
    """Returns the number of vectors if word2vec's header gives it, their width, and their lines."""
    lines = (line._replace(text=text) for line in lines_of([file]) if (text := _tidied(line)))
    start = list(itertools.islice(lines, 2))
    header = _HEADER.fullmatch(start[0].text) if start else None
    if header and (len(start) == 1 or _width(start[1].text) != 1 or header[2] == "1"):
        return int(header[1]), int(header[2]), itertools.chain(start[1:], lines)
    if start and not _width(start[0].text):
        raise DataError(f"{start[0].place} is no word vector: {start[0].text[:60]!r}. {_EXPECTED}")
    return None, _width(start[0].text) if start else 0, itertools.chain(start, lines)


def _tidied(line: Line) -> str:
    text = line.text.strip(" \t")
    return _GAP.sub(" ", text) if "\t" in text or "  " in text else text


def _width(text: str) -> int:
    return len(list(itertools.takewhile(_NUMBER.fullmatch, reversed(text.split(" ")[1:]))))


def _split(line: Line, width: int) -> tuple[str, str]:
    token, _, numbers = line.text.partition(" ")
    if numbers and numbers.count(" ") + 1 == width:
        return token, numbers
    if not width or _width(line.text) != width:
        raise DataError(
            f"{line.place} ends in {_width(line.text)} numbers, but the vectors have {width}: "
            f"{line.text[:60]!r}. {_EXPECTED}"
        )
    token = line.text.rsplit(" ", width)[0]  # some of GloVe's tokens have spaces
    return token, line.text[len(token) + 1 :]


def _vector(line: Line, numbers: str) -> np.ndarray:
    fields = numbers.split(" ")
    try:
        vector = np.array(fields, np.float64)
    except ValueError:
        wrong = next(field for field in fields if not _NUMBER.fullmatch(field))
        raise DataError(f"{line.place} has {wrong[:40]!r} in place of a number. {_EXPECTED}") from None
    if not (np.abs(vector) <= np.finfo(np.float32).max).all():
        raise DataError(f"{line.place} has a number that is not finite in float32. Mend or remove the line.")
    return vector
