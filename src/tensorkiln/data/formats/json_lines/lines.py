"""Cuts a file into blocks of whole lines, and parses those.

Arrow's parser is faster, but it rounds large integers, refuses a column of mixed types and names no line.
"""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from tensorkiln.data.formats.text import MOST_ROW_BYTES, Block, TextFile
from tensorkiln.errors import DataError

_SMALLEST, _LARGEST = 256 << 10, 1 << 20  # Python's objects take many times the size of their text.
_PADDING = b" \t\x1a\x1e"  # DOS ends a file with Ctrl-Z, and `jq --seq` starts a line with a separator.
_START = re.compile(r"""[\s\x1e]*(\{\s*["'}]|\[\s*[\[{])""")
_NAME = re.compile(r"\.(jsonl|ndjson)(\.(gz|bz2|zstd?|lz4))?$", re.I)
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")


class Written(float):
    """A number that remembers its spelling."""

    def __init__(self, text: str) -> None:
        self.text = text


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        names = [name for name, _ in pairs]
        raise KeyError(
            next(name for name, kept in zip(names, [*members, None], strict=False) if name != kept)
        )
    return members


CHECKING = json.JSONDecoder(object_pairs_hook=_unique)
PLAIN = json.JSONDecoder()
SPELLING = json.JSONDecoder(parse_float=Written, parse_constant=Written)


def is_json(text: TextFile) -> bool | None:
    """Returns whether the file is JSON Lines, or None for a blank file, which fits any format."""
    return bool(_START.match(text.opening) or _NAME.search(text.file.name)) if text.opening else None


def blocks_of(text: TextFile) -> Iterator[tuple[Block, bytes]]:
    step = min(_LARGEST, max(_SMALLEST, text.file.size // 64))
    start, line, waiting = 0, 1, b""
    with text.open() as stream:
        while (more := stream.read(max(step, len(waiting)))) or waiting:
            waiting += more
            size = (waiting.rfind(b"\n") + 1 or waiting.rfind(b"\r", 0, -1) + 1) if more else len(waiting)
            if size:
                content, waiting = waiting[:size], waiting[size:]
                yield Block(start, size, line), content
                start, line = start + size, line + len(content.splitlines())
            elif waiting.lstrip().startswith(b"["):
                raise _array(line, text.file.shown)
            elif len(waiting) > MOST_ROW_BYTES:
                raise DataError(
                    f"Line {line:,} of {text.file.shown} is longer than {MOST_ROW_BYTES >> 20} MB, the limit. "
                    "Write each row as an object on a line of its own."
                )


def lines_of(block: Block, content: bytes) -> dict[int, bytes]:
    """Returns the lines that are not blank, by number. Files that were joined have byte order marks within."""
    lines = (line.removeprefix(codecs.BOM_UTF8).strip(_PADDING) for line in content.splitlines())
    return {number: line for number, line in enumerate(lines, block.line) if line}


def parse(lines: dict[int, bytes], shown: str, decoder: json.JSONDecoder) -> list[dict[str, Any]]:
    rows = []
    for number, line in lines.items():
        try:
            row = decoder.decode(line.decode())
            if decoder is CHECKING and _SURROGATE.search(line):
                json.dumps(row, ensure_ascii=False).encode()
        except (ValueError, KeyError, RecursionError) as error:
            raise _refusal(number, line, shown, error) from None
        if not isinstance(row, dict):
            raise _refusal(number, line, shown, None)
        rows.append(row)
    return rows


def _refusal(number: int, line: bytes, shown: str, error: Exception | None) -> DataError:
    if line.startswith(b"["):
        return _array(number, shown)
    text, remedy = line.decode(errors="replace"), "Write each row as one JSON object on a line of its own"
    if isinstance(error, json.JSONDecodeError):
        near = text[max(0, error.pos - 30) : error.pos + 30]
        fault = f"is not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1}: {near!r})"
        if error.pos == len(text):
            remedy = "If the file is cut off, copy it again. If it is indented, compact it with `jq -c .`"
    elif isinstance(error, KeyError):
        fault, remedy = f"has the key {error} twice", "Rename or remove one"
    elif isinstance(error, UnicodeEncodeError):
        fault = f"has half of a character, {error.object[error.start]!a}"
        remedy = "Remove it: the text was probably cut within an emoji"
    elif error:
        fault, remedy = "is nested too deeply, or has a number of thousands of digits", "Make that a string"
    else:
        fault = f"is {text[:60]!r}, which is not an object"
    return DataError(f"Line {number:,} of {shown} {fault}. {remedy}.")


def _array(number: int, shown: str) -> DataError:
    return DataError(
        f"Line {number:,} of {shown} starts a JSON array, but JSON Lines has one object on each line. Convert "
        """an array of objects with `jq -c '.[]'`, or with pandas' to_json(orient="records", lines=True)."""
    )
