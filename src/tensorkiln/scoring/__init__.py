"""Scores rows with a SavedModel, for `predict`."""
