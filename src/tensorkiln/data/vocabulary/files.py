"""Reads a vocabulary that is stored as text: tokens, tokens with counts, or word vectors."""

import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from tensorkiln.data.vocabulary.counts import UNKNOWN, UNKNOWN_INTEGER
from tensorkiln.data.vocabulary.embeddings import entries, holds_vectors
from tensorkiln.data.vocabulary.lines import Line, lines_of
from tensorkiln.errors import ArgumentError, DataError
from tensorkiln.storage import InputFile

_TABLE = re.compile(r"\.(csv|tsv|parquet|orc|avro|jsonl?|tfrecords?)(\.\w{2,6})?$", re.IGNORECASE)
_COUNTED = re.compile(r"([^\t]*)\t *(\d+)(?:\.0*)?\s*", re.ASCII)
_LOOKS_COUNTED = re.compile(r".*[,; ]\d+[)\]]?|\d+ .+", re.ASCII)
_INTEGER = re.compile(r"\s*[+-]?\d{1,19}\s*", re.ASCII)


def stored_tokens(
    files: Sequence[InputFile], min_count: int, max_size: int | None, as_integers: bool
) -> list[Any]:
    """Reads the tokens, in the order of the files and their lines."""
    for file in files:
        if _TABLE.search(file.name):
            raise ArgumentError(
                f"{file.shown} is a table by its name. Name the `column` to count, or store one token a line "
                "in a .txt file."
            )
    are_vectors = holds_vectors(files)
    lines = (
        (line._replace(text=token) for line, token, _ in entries(files)) if are_vectors else lines_of(files)
    )
    first_seen: dict[Any, Line] = {}
    for line in _frequent(lines, min_count):
        token = _integer(line) if as_integers else line.text
        # Further down, "[UNK]" stays: it holds a place, and Keras takes it there.
        if not first_seen and token in (UNKNOWN, UNKNOWN_INTEGER):
            continue
        if token in first_seen and not are_vectors:
            raise DataError(
                f"{line.place} repeats the token {token!r} of {first_seen[token].place}, so it would have two "
                "indices. Remove one, or name a `column` to count the tokens of a table."
            )
        first_seen.setdefault(token, line)
        if len(first_seen) == max_size:
            break
    if not first_seen:
        often = f" with a count of {min_count:,} or more" if min_count > 1 else ""
        raise DataError(f"{files[0].shown} holds no token{often}. Expected one token a line.")
    if not as_integers:
        _warn_of_doubts(list(first_seen.values()))
    return list(first_seen)


def _frequent(lines: Iterator[Line], min_count: int) -> Iterator[Line]:
    """Yields the lines that are frequent enough, without their counts. Either every line has one, or none."""
    first = None
    for line in lines:
        first, counted = first or line, _COUNTED.fullmatch(line.text)
        if ("\t" in line.text and not counted) or bool(counted) != ("\t" in first.text):
            like = "" if line is first else f", after {first.text[:60]!r} in line {first.number:,}"
            raise DataError(
                f"{line.place} holds {line.text[:60]!r}{like}. Expected a token on every line, or on every "
                "line a token, a tab and a whole count. Remove any title, header or other column."
            )
        if not counted and min_count > 1:
            raise ArgumentError(
                f"`min_count` needs counts, but {line.file.shown} has none after a tab. Use `max_size`, or "
                "count a `column`."
            )
        if not counted:
            yield line
        elif counted[1] and int(counted[2]) >= min_count:
            yield line._replace(text=counted[1])


def _integer(line: Line) -> int:
    if not _INTEGER.fullmatch(line.text) or not -(2**63) <= int(line.text) < 2**63:
        raise DataError(
            f'{line.place} holds {line.text[:60]!r}, which is no int64. Mend the line, or drop dtype="int64".'
        )
    return int(line.text)


def _warn_of_doubts(lines: list[Line]) -> None:
    """Warns of tokens with outer spaces or a count. As for TensorFlow, the whole line is the token."""
    if spaced := next((line for line in lines if line.text != line.text.strip(" ")), None):
        line, remedy = spaced, "with its spaces. Remove them if the data's tokens have none"
    elif len(lines) > 1 and all(_LOOKS_COUNTED.fullmatch(line.text) for line in lines):
        line, remedy = (
            lines[0],
            "with its number. If the numbers are counts, put each after its token and a tab",
        )
    else:
        return
    warnings.warn(f"{line.place} holds {line.text[:60]!r}. All of it is the token, {remedy}.", stacklevel=4)
