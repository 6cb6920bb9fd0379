"""Runs the user's Keras callbacks as Keras's own `fit` does."""
