"""Reserves values to pad lists with, where the padding must be told from items that equal `pad`."""

from tensorkiln.data.columns.nesting import STRING

MARKABLE = (STRING, "int32", "int64", "bfloat16", "float32", "float64")
"""The types that hold a marker exactly, so that it survives a cast among the numeric ones."""


def marker(dtype: str, level: int = 0) -> int | str:
    """Returns the value that pads the lists at `level`. The outermost list is at level 0."""
    if dtype == STRING:
        return f"[tensorkiln padding {level}]" if level else "[tensorkiln padding]"
    return (level - 119) * 2**24
