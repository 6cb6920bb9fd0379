"""Answers requests as TensorFlow Serving does."""
