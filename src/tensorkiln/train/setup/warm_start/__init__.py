"""Starts a model from another run's weights and vocabularies."""
