"""Formats reports as text for people and as JSON for programs."""

import json
from collections.abc import Iterable, Sequence
from typing import Any


def strict_json(value: Any) -> str:
    """Encodes a value as JSON, in which NaN and infinity become null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2)


def section(title: str, rows: Iterable[Sequence[Any]]) -> str:
    """Formats a title over aligned columns."""
    cells = [[f"{cell:.6g}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return "\n  ".join([title, *(lines or ["none"])])


def readable_size(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.1f} GB"
