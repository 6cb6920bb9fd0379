"""Distributed TensorFlow training, fed from Spark."""
