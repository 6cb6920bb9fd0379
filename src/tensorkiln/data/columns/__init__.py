"""The rules by which a column's values become a tensor's."""
