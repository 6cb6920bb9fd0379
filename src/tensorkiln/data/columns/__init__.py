"""Converts a column's values into a tensor's, by fixed rules."""
