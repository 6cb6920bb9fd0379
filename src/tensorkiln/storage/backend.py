"""The few operations that `Folder` needs of a store. They raise OSError or pyarrow's errors."""

from collections.abc import Iterable
from typing import Literal, Protocol, TypeAlias

import pyarrow as pa

Kind: TypeAlias = Literal["file", "folder"] | None


class Backend(Protocol):
    """Paths are those of `Location.path`. Listing or removing what is absent is not an error."""

    def kind(self, path: str) -> Kind: ...

    def names(self, path: str) -> list[str]: ...

    def sizes(self, path: str) -> dict[str, int]:
        """Every file below `path`, by relative name."""

    def size(self, path: str) -> int | None:
        """None unless `path` is a file."""

    def read(self, path: str) -> bytes: ...

    def open(self, path: str) -> pa.NativeFile: ...

    def put(self, path: str, pieces: Iterable[memoryview]) -> None:
        """Writes a file durably, and makes its parents."""

    def append(self, path: str, pieces: Iterable[memoryview]) -> None: ...

    def rename(self, source: str, target: str) -> None:
        """Replaces a file by a file, or an empty folder by a folder."""

    def remove(self, path: str) -> None:
        """Removes a file or a whole tree."""
