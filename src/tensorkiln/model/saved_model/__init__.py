"""Writes, describes and loads SavedModels."""
