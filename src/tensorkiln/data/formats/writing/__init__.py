"""Turns batches of rows into the bytes of a file, a few megabytes at a time."""

from tensorkiln.data.formats.writing.formats import Format, format_of

__all__ = ["Format", "format_of"]
