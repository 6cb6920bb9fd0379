"""Reads JSON Lines, which have an object on each line."""

from tensorkiln.data.formats.json_lines.lines import is_json
from tensorkiln.data.formats.json_lines.reader import JsonSet, json_set

__all__ = ["JsonSet", "is_json", "json_set"]
