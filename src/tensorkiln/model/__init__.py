"""Analyses, hooks, exports and loads a model, and describes how columns feed it."""
