"""What may be written, and under which names."""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from tensorkiln.errors import StorageError

Bytes: TypeAlias = bytes | bytearray | memoryview
Content: TypeAlias = Bytes | Sequence[Bytes]
Files: TypeAlias = Mapping[str, Content]

_TEMPORARY = re.compile(r"\.tensorkiln-[0-9a-f]{16}\.tmp")


def pieces(content: Content) -> list[memoryview]:
    """Flat views of the content's bytes, in order. Only a piece that is not contiguous is copied."""
    parts = content if isinstance(content, list | tuple) else [content]
    views = [memoryview(part) for part in parts]  # type: ignore[arg-type]
    return [v.cast("B") if v.c_contiguous else memoryview(v.tobytes()) for v in views if v.nbytes]


def checked_name(name: str) -> str:
    if "\0" in name or {"", ".", ".."} & set(name.split("/")):
        raise StorageError(
            f"{name!r} is not a name inside a folder. Use a relative name such as 'a/b', without '..'."
        )
    return name


def temporary_name() -> str:
    return f".tensorkiln-{secrets.token_hex(8)}.tmp"


def is_temporary(name: str) -> bool:
    return _TEMPORARY.fullmatch(name) is not None
