"""CSV and TSV as people save them."""

from tensorkiln.data.delimited.layout import CsvOptions
from tensorkiln.data.delimited.reader import DelimitedSet, delimited_set

__all__ = ["CsvOptions", "DelimitedSet", "delimited_set"]
