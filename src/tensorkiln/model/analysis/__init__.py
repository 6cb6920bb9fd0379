"""Proves that each row of a graph's result depends on that row alone, and not on its padding.

Only the operations in `rules` are known to be safe. Whatever another makes of the rows counts as mixed.
"""
