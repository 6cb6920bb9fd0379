"""CSV and TSV as people save them."""

from tensorkiln.data.delimited.reader import DelimitedSet, delimited_set

__all__ = ["DelimitedSet", "delimited_set"]
