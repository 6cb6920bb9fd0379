"""Reads a vocabulary that is stored as text: tokens, tokens with counts, or word vectors."""

import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from tensorkiln.data.embeddings import entries, holds_vectors
from tensorkiln.data.vocabulary_counts import MASK, UNKNOWN, UNKNOWN_INTEGER
from tensorkiln.data.vocabulary_lines import Line, lines_of
from tensorkiln.errors import ArgumentError, DataError
from tensorkiln.storage import InputFile

_TABLE = re.compile(r"\.(csv|tsv|parquet|orc|avro|jsonl?|tfrecords?)(\.\w{2,6})?$", re.IGNORECASE)
_COUNTED = re.compile(r"([^\t]*)\t *(\d+)\s*", re.ASCII)
_INTEGER = re.compile(r"\s*[+-]?\d{1,19}\s*", re.ASCII)


def stored_tokens(
    files: Sequence[InputFile], min_count: int, max_size: int | None, as_integers: bool
) -> list[Any]:
    """In the order of the files and their lines."""
    for file in files:
        if _TABLE.search(file.name):
            raise ArgumentError(
                f"{file.shown} is a table by its name. Name the `column` to count, or store one token a line "
                "in a .txt file."
            )
    are_vectors = holds_vectors(files)
    if are_vectors:
        lines = _with_counts(
            (line._replace(text=token) for line, token, _ in entries(files)), min_count, False
        )
    else:
        has_counts = all(_COUNTED.fullmatch(line.text) for line in lines_of(files))
        lines = _with_counts(lines_of(files), min_count, has_counts)

    first_seen: dict[Any, Line] = {}
    for line in lines:
        token = _integer(line) if as_integers else line.text
        # Further down, "[UNK]" stays: it holds a place, and Keras takes it there.
        if token == MASK or (not first_seen and token in (UNKNOWN, UNKNOWN_INTEGER)):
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
        _warn_of_spaces(list(first_seen.values()))
    return list(first_seen)


def _with_counts(lines: Iterator[Line], min_count: int, has_counts: bool) -> Iterator[Line]:
    """The lines that are frequent enough, without their counts."""
    for line in lines:
        if has_counts:
            token, _, count = line.text.partition("\t")
            if int(count) >= min_count:
                yield line._replace(text=token)
        elif min_count > 1:
            raise ArgumentError(
                f"`min_count` needs counts, but not every line of {line.file.shown} is a token, a tab and a "
                "count. Use `max_size`, or count a `column`."
            )
        else:
            yield line


def _integer(line: Line) -> int:
    if not _INTEGER.fullmatch(line.text) or not -(2**63) <= int(line.text) < 2**63:
        raise DataError(
            f'{line.place} holds {line.text[:60]!r}, which is no int64. Mend the line, or drop dtype="int64".'
        )
    return int(line.text)


def _warn_of_spaces(lines: list[Line]) -> None:
    """They are kept, as TensorFlow keeps them, but more often come from an editor than from the data."""
    odd = (line for line in lines if "\t" in line.text or line.text != line.text.strip(" "))
    for line in itertools.islice(odd, 1):
        warnings.warn(
            f"{line.place} holds {line.text[:60]!r}. The whole line is the token, with its spaces and tabs. "
            "Remove them if the data's tokens have none.",
            stacklevel=4,
        )
