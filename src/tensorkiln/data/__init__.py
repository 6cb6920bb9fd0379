"""Turns any source into shards and batches. Imports neither TensorFlow nor, until it meets one, Spark."""
