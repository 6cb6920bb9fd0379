"""Reads CSV and TSV as people save them."""

from tensorkiln.data.formats.delimited.layout import CsvOptions
from tensorkiln.data.formats.delimited.reader import DelimitedSet, delimited_set

__all__ = ["CsvOptions", "DelimitedSet", "delimited_set"]
