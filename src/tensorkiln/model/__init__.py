"""Saving, exporting, loading and calling a model."""
