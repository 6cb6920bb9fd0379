"""Turns batches of rows into the bytes of a file, a few megabytes at a time."""

from tensorkiln.data.writing.formats import CSV, Format, format_of

__all__ = ["CSV", "Format", "format_of"]
